"""The choice of the noise, and the searches under robust noise. Nothing here is compiled."""

import numpy as np
import pytest

from numpyro_ibp import search
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.fitting.noise import needs_robust, outline_of
from numpyro_ibp.fitting.placement import Placement
from numpyro_ibp.models import TEMPLATES
from numpyro_ibp.search import varied_counts
from tests import cases, tables
from tests.fits import CASES
from tests.misfits import MISFITS, scaled_rows

# The features explain these two, in pieces that the test of replication then discards.
ABSORBED = {"correlated", "graded"}


def chosen(X, model):
    template = TEMPLATES[model]
    return needs_robust(template, Observed(template.family.read("X", 1.0 * X)), Placement(len(X)))


def start_of(X, model):
    template = TEMPLATES[model].robust
    X = template.scaling(Observed(template.family.read("X", 1.0 * X)), lambda x: [x])[0]
    outline = outline_of(TEMPLATES[model], X.shape[1])
    with search.one_blas_thread():
        observed = Observed(X.T if model == "factor_analysis" else X)
        return template.family.search(np.random.default_rng(0), observed, outline)


@pytest.mark.parametrize("model", ["gaussian", "sparse_coding", "factor_analysis", "poisson"])
def test_clean_data_keeps_plain_noise(model):
    X = CASES[model](1).X
    assert not chosen(X, model) and not chosen(cases.hide(X)[0], model)


@pytest.mark.parametrize("name", sorted(MISFITS.keys() - ABSORBED))
def test_a_misfit_is_noticed_and_its_features_found(name):
    make, model = MISFITS[name]
    case = make(1)
    assert chosen(case.X, model)
    start = start_of(case.X, model)
    assert case.found(start.A).all() and len(start.A) <= len(case.A) + 2


@pytest.mark.parametrize(
    "options", [{}, {"spread": 0.2}, {"share": 0.12}, {"share": 0.6, "features": 4}]
)
def test_no_feature_stands_in_for_the_depths(options):
    case = scaled_rows(0, **options)
    start = start_of(case.X, "poisson")
    assert len(start.A) == len(case.A) and case._replace(threshold=0.98).found(start.A).all()
    depths = case.X.sum(1) / (case.Z @ case.A.sum(1) + 300)
    assert np.corrcoef(np.log(depths), np.log(start.row_factor[:, 0]))[0, 1] > 0.7


def test_a_feature_of_every_row_is_not_taken_for_the_depths():
    rng = np.random.default_rng(0)
    Z, A = rng.random((200, 4)) < [1, 0.3, 0.3, 0.3], rng.gamma(0.5, 20, (4, 60))
    start = start_of(rng.poisson(Z * rng.gamma(4, 1 / 4, Z.shape) @ A), "poisson")
    assert len(start.A) == 4 and not varied_counts.has_depths(start)


@pytest.mark.parametrize("level", [0.0, 0.8])
def test_effects_on_counts_are_told_from_features_depths_and_exposure(level):
    case = tables.planted_batches(3, "poisson")
    C, rng = 1.0 * (case.batch[:, None] == ["b", "c"]), np.random.default_rng(0)
    exposure = np.where(case.batch == "c", 0.5, 1.0)
    X = rng.binomial(case.X, exposure[:, None] * np.exp(-level * C[:, :1]))
    family = TEMPLATES["poisson"].robust.family
    observed = Observed(family.read("X", 1.0 * X), exposure, covariates=C - C.mean(0))
    start = family.search(rng, observed, outline_of(TEMPLATES["poisson"], X.shape[1]))
    errors = start.effects - case.effects + np.array([[level], [0]])
    assert errors.std() < 0.1 and abs(errors.mean(1)).max() < 0.1
    assert len(start.A) == 4 and np.corrcoef(case.Z.T, start.held.T)[:4, 4:].max(1).min() > 0.9


def test_one_gross_error_is_noticed_beyond_the_sample_and_a_long_matrix_is_assigned():
    case = cases.flat(0, rows=30_000, columns=40, features=4)
    assert not chosen(case.X, "gaussian")
    case.X[12_345, 7] = -1e30
    assert chosen(case.X, "gaussian")
    Z = start_of(case.X, "gaussian").Z
    assert (
        Z.shape == case.Z.shape and (Z[:, :, None] == case.Z[:, None]).mean(0).max(0).min() > 0.999
    )


@pytest.mark.parametrize("model", ["gaussian", "sparse_coding"])
@pytest.mark.parametrize("sizes", [[1000], [5, 1e6], [30] * 4])
def test_columns_of_pure_noise_get_no_features(model, sizes):
    case = cases.flat(1, rows=300, columns=29, features=4, share=0.3)
    X = np.column_stack([case.X, np.random.default_rng(0).normal(0, sizes, (300, len(sizes)))])
    assert model != "gaussian" or chosen(X, model)
    start = start_of(X, model)
    assert case.found(start.A[:, :29]).all() and len(start.A) == 4


def test_cells_at_a_bound_are_no_reason_for_heavy_tails():
    X = np.maximum(cases.flat(0, rows=300, columns=30, features=4).X, 0)
    assert not chosen(X, "gaussian")
    X[3, 3] = 999
    assert chosen(X, "gaussian")


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("model", ["gaussian", "sparse_coding", "factor_analysis", "poisson"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 6), (30, 1), (2, 2), (30, 5)])
def test_degenerate_data_gives_a_finite_start(model, shape):
    counts = 1.0 * np.random.default_rng(0).poisson(3, shape)
    holed = counts.copy()
    holed[1:2], holed[:, 1:2] = np.nan, np.nan
    for X in (counts, holed, np.zeros(shape), np.ones(shape)):
        assert chosen(X, model) in (True, False)
        parts = start_of(X, model).parts()
        assert all(np.isfinite(x).all() for _, x in parts.items())
        assert (parts.dispersion > 0).all() and (parts.row_factor > 0).all()


def test_correlated_noise_in_many_columns_does_not_cut_features_in_pieces():
    rng = np.random.default_rng(0)
    case = cases.flat(0, rows=80, columns=2000, features=4, share=0.4)
    noise = (rng.normal(size=(80, 60)) / np.arange(2, 62) ** 0.7) @ rng.normal(size=(60, 2000))
    start = start_of(case.Z @ case.A + 0.3 * noise + rng.normal(0, 0.05, noise.shape), "gaussian")
    assert case.found(start.A).all() and len(start.A) <= 6


def test_small_counts_get_robust_noise_only_if_their_variation_has_no_structure():
    rng = np.random.default_rng(0)
    Z, A = rng.random((100, 4)) < 0.3, rng.gamma(0.2, 5, (4, 150))
    rate = Z @ A + rng.gamma(1, 0.2, 150)
    faint = (rng.normal(size=(100, 40)) / np.arange(3, 43) ** 0.5) @ rng.normal(size=(40, 150))
    assert chosen(rng.poisson(rate * rng.gamma(2, 0.5, rate.shape)), "poisson")
    assert not chosen(rng.poisson(rate * np.exp(0.45 * faint)), "poisson")
