"""`method="variational"`, under each template that it covers."""

import numpy as np
import pytest

from numpyro_ibp import Fit
from numpyro_ibp.fitting.ensemble import Ensemble
from tests import cases
from tests.fits import CASES, quiet
from tests.test_coarse import wandering

TEMPLATES = "gaussian", "sparse_coding", "factor_analysis", "parts"


@pytest.mark.parametrize("model", TEMPLATES)
def test_it_finds_the_features_and_predicts_hidden_cells(model, tmp_path):
    case = CASES[model](0)
    X, hidden = cases.hide(case.X)
    result = quiet(X, model, "variational")
    stable = result.stable()
    assert case.found(stable.features).all() and stable.num_features <= len(case.A) + 1
    low, high = result.impute_interval()
    assert 0.86 < ((low < case.X) & (high > case.X))[hidden].mean() < 0.93
    found = np.corrcoef(stable.transform(X, weighted=True).T, stable.weights.T)
    assert np.diag(found, stable.num_features).min() > 0.95
    result.save(tmp_path / "fit")
    np.testing.assert_array_equal(Fit.load(tmp_path / "fit").impute(), result.impute())
    new = result.sample_predictive(10, num_rows=200)
    np.testing.assert_allclose(new.std((0, 1)).mean(), case.X.std(0).mean(), rtol=0.15)


@pytest.mark.parametrize("model", TEMPLATES)
def test_the_effects_of_covariates_are_found(model):
    case, rng = CASES[model](0), np.random.default_rng(1)
    known, effects = rng.normal(size=(len(case.X), 2)), rng.normal(size=(2, case.X.shape[1]))
    result = quiet(case.X + known @ effects, model, "variational", covariates=known)
    # A regression to which the features are noise has these errors.
    errors = np.linalg.lstsq(known - known.mean(0), case.X)[0]
    assert (result.effects - effects).std() < 1.5 * errors.std()


@pytest.mark.parametrize("options", [{"num_warmup": 0}, {"batch_size": 30, "num_warmup": 30}])
@pytest.mark.parametrize("model", TEMPLATES)
def test_no_sweeps_or_small_batches_keep_the_searchs_fit(model, options):
    X = CASES[model](0).X
    whole, other = (quiet(X, model, "variational", num_samples=20, **x) for x in ({}, options))
    assert (other.impute() - X).std() < 1.1 * (whole.impute() - X).std()


def test_no_sampler_runs_even_where_support_is_in_doubt(monkeypatch):
    monkeypatch.setattr(Ensemble, "__init__", lambda *_: pytest.fail("A sampler was set up."))
    result = quiet(wandering(0, 120, 40).X, "parts", "variational")
    assert result.num_features > result.stable().num_features > 0
