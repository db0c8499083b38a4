"""Every template with every capability: it finds the planted features, or says why it cannot."""

import functools

import numpy as np
import pytest
from scipy import sparse

from numpyro_ibp import compare
from numpyro_ibp.estimator import IBPTransformer
from numpyro_ibp.models import TEMPLATES
from numpyro_ibp.results import archive
from tests import cases, networks, planted, tables
from tests.fits import quiet

FEATURES = 2
SHORT = {"truncation": 8, "num_warmup": 60, "num_samples": 40, "num_chains": 1}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@functools.cache
def data(name):
    """X with a twentieth of its cells missing, X whole, and each row's amount of each feature."""
    rng = np.random.default_rng(0)
    if name == "mixed":
        whole, held = tables.planted_table(0, 150, 12, FEATURES)[:2]
        return whole.mask(rng.random(whole.shape) < 0.05), whole, held
    if name == "network":
        X, held = networks.binary(networks.communities(0, 90, 24, count=FEATURES + 1))
        whole, gaps = X.toarray(), np.triu(rng.random(X.shape) < 0.05)
        return np.where(gaps | gaps.T, np.nan, whole), whole, held
    if name == "gaussian":
        case = cases.flat(0, rows=150, columns=30, features=FEATURES, share=0.3)
    else:
        case = planted.TEMPLATES[name](0, rows=150, columns=100, features=FEATURES)
    whole = case.X.toarray() if name == "ratings" else case.X
    whole = np.where(whole == 0, np.nan, whole) if name == "ratings" else 1.0 * whole
    held = case.Z
    if name in ("sparse_coding", "factor_analysis", "ratings", "parts", "poisson"):
        # The weights are not kept, but given the features a regression recovers them.
        centred = np.nan_to_num(whole - np.nanmean(whole, 0))
        held = np.linalg.lstsq(case.A.T, centred.T)[0].T
    return np.where(rng.random(whole.shape) < 0.05, np.nan, whole), whole, held


def assert_found(name, weights):
    held = data(name)[2]
    count = held.shape[1]
    assert abs(np.corrcoef(held.T, np.transpose(weights))[:count, count:]).max(1).min() > 0.8


def options(name):
    return SHORT | ({"noise": "plain"} if "noise" in TEMPLATES[name].options else {})


@functools.cache
def fitted(name):
    return quiet(data(name)[0], name, **options(name))


def missing_cells(name, _):
    X, whole, _ = data(name)
    guesses = fitted(name).impute()
    if name == "mixed":
        assert not guesses.isna().any(axis=None)
        X, whole, guesses = (x[["real_0", "real_6"]].to_numpy() for x in (X, whole, guesses))
    gaps = np.isnan(X) & ~np.isnan(whole)
    assert (guesses - whole)[gaps].std() < (np.nanmean(X, 0) - whole)[gaps].std()
    assert_found(name, fitted(name).weights)


def sparse_input(name, _):
    X = data(name)[0]
    X = X.select_dtypes("number").to_numpy(float) if name == "mixed" else X
    stored = sparse.csr_array(np.nan_to_num(X) if name == "ratings" else X)
    dense = quiet(X, name, **options(name)) if name == "mixed" else fitted(name)
    np.testing.assert_allclose(quiet(stored, name, **options(name)).impute(), dense.impute(), 1e-3)


def covariates(name, _, method="gibbs"):
    """A covariate that is the first feature takes that feature's place."""
    X, _, held = data(name)
    lengths = {} if method == "gibbs" else {"num_warmup": None}
    result = quiet(X, name, method, covariates=1.0 * held[:, 0], **options(name) | lengths)
    found = abs(np.corrcoef(held.T, np.transpose(result.weights))[:FEATURES, FEATURES:])
    assert found[1].max() > 0.8 and np.isfinite(result.effects).all(axis=None)
    # Counts add a feature to their rates, while a covariate multiplies them.
    assert name == "poisson" or found[0].max() < 0.8


def covariates_by_svi(name, folder):
    covariates(name, folder, "svi")


def covariates_by_nuts(name, folder):
    covariates(name, folder, "nuts")


def views(name, _):
    X = data("mixed")[0]
    result = quiet({"first": X.iloc[:, :6], "second": X.iloc[:, 6:]}, name, **options(name))
    assert_found(name, result.weights)


def transform(name, _):
    assert_found(name, fitted(name).transform(data(name)[1], weighted=True))


def comparison(name, _):
    models = {"one slot": {"truncation": 1}, "enough": {}}
    table = compare(data(name)[0], models, model=name, progress_bar=False, **options(name))
    assert list(table.index) == ["enough", "one slot"] and np.isfinite(table).all(axis=None)
    assert -4 < table["log_density"].iloc[0] < 0


def transformer(name, _):
    step = IBPTransformer(name, **options(name))
    assert_found(name, step.fit_transform(data(name)[0]))
    assert np.isfinite(step.score(data(name)[1][:5]))


def checkpoint(name, folder):
    def write_and_stop(*args):
        write(*args)
        raise KeyboardInterrupt

    write, saving = archive.write, {"checkpoint": folder / "run", "checkpoint_seconds": 0}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(archive, "write", write_and_stop)
        quiet(data(name)[0], name, **saving, **options(name))
    resumed = quiet(data(name)[0], name, **saving, **options(name))
    np.testing.assert_array_equal(resumed.features, fitted(name).features)


def svi(name, _, method="svi"):
    result = quiet(data(name)[0], name, method, **options(name) | {"num_warmup": None})
    assert_found(name, result.weights)
    ours, exact = (x.traces["log_likelihood"] for x in (result, fitted(name)))
    assert np.ptp(ours) > 0 and ours.mean() > exact.mean() - 0.1 * abs(exact.mean())


def nuts(name, folder):
    svi(name, folder, "nuts")


COVARIATES = covariates, covariates_by_svi, covariates_by_nuts
CAPABILITIES = missing_cells, sparse_input, transform, transformer, checkpoint, comparison
CAPABILITIES += views, svi, nuts, *COVARIATES
REFUSED = {(x, views): 'only the template "mixed" takes' for x in TEMPLATES if x != "mixed"}
REFUSED |= {("network", x): "a link belongs to two rows" for x in COVARIATES}
QUICK = {*REFUSED, *(("network", x) for x in CAPABILITIES[:6])}


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        pytest.param(name, x, marks=[] if (name, x) in QUICK else pytest.mark.slow)
        for name in TEMPLATES
        for x in CAPABILITIES
    ],
)
def test_a_template_with_a_capability(name, capability, tmp_path):
    if reason := REFUSED.get((name, capability)):
        with pytest.raises((TypeError, ValueError), match=reason):
            capability(name, tmp_path)
    else:
        capability(name, tmp_path)
