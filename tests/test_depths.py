"""Sparse counts whose rows differ in depth, with covariates and overdispersion."""

import functools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse, special, stats

from numpyro_ibp import Fit, IBPGibbs, models
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.families.law import Description
from numpyro_ibp.families.poisson import POISSON
from numpyro_ibp.fitting.noise import choose_noise
from numpyro_ibp.fitting.placement import Placement
from numpyro_ibp.models import TEMPLATES
from numpyro_ibp.results.new_rows import _explore
from tests.fits import quiet


def counts(seed, rows=656, columns=600, features=4, spread=0.7, excess=0, batches=False):
    """About a tenth of the cells are not zero."""
    rng = np.random.default_rng(seed)
    Z, A = rng.random((rows, features)) < 0.25, rng.gamma(0.1, 0.7, (features, columns))
    depth = rng.lognormal(0, spread, rows)
    batch, effects = rng.integers(2, size=rows), batches * rng.normal(0, 0.8, columns)
    rates = depth[:, None] * (Z @ A + rng.gamma(2, 0.03, columns))
    rates *= np.exp(np.outer(batch - 0.5, effects))
    X = rng.poisson(rng.gamma(rates / excess, excess) if excess else rates)
    return sparse.csr_array(1.0 * X), A, depth, batch, effects


def found(A, result):
    return np.corrcoef(A, result.features)[: len(A), len(A) :].max(1).min()


@pytest.mark.parametrize("rows", [200, 656, 3000])
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({"features": 0}, {"depths"}),
        ({}, {"depths"}),
        ({"spread": 0}, set()),
        ({"spread": 0, "features": 0}, set()),
        ({"features": 0, "excess": 1}, {"depths", "overdispersed"}),
    ],
)
def test_the_model_follows_the_data_and_not_its_size(case, expected, rows):
    X, template = counts(0, rows, **case)[0], TEMPLATES["poisson"]
    chosen, arguments = choose_noise(template, {}, "gibbs", Observed(X), Placement(rows))
    assert chosen is template and set(arguments) == expected


@functools.cache
def fitted():
    case = counts(1)
    return case, quiet(case[0], num_warmup=100, num_samples=100, num_chains=2)


def test_it_finds_the_features_and_the_depths(tmp_path):
    (X, A, depth, _, _), result = fitted()
    assert result.stable().num_features == 4 and found(A, result.stable()) > 0.95
    assert np.corrcoef(result.noise["depth"], depth)[0, 1] > 0.95
    result.save(tmp_path / "fit")
    loaded = Fit.load(tmp_path / "fit")
    assert abs(loaded.transform(X[:50]) - result.assignments[:50]).mean() < 0.07
    totals = loaded.given(X[:50]).impute().sum(1)
    assert np.corrcoef(totals, X[:50].sum(1))[0, 1] > 0.98
    assert loaded.resume(10, progress_bar=False).traces["depth_shape"].shape == (2, 110)


def test_a_new_rows_density_matches_an_average_over_the_prior():
    rng = np.random.default_rng(0)
    A, background, shares = rng.gamma(1, 1, (2, 6)), np.full(6, 0.4), np.array([0.3, 0.5])
    given = Description(A, background, *[shares] * 2, 0, 0, 0, V_prior=np.array([3.0, 3.0]))
    given = given._replace(row_factor_prior=np.array([2.0, 2.0]))
    held = (rng.random((10**5, 2)) < shares) * rng.gamma(3, 1 / 3, (10**5, 2))
    rates = rng.gamma(2, 1 / 2, (10**5, 1)) * (held @ A + background)
    X = rng.poisson(rates[:10])
    exact = [special.logsumexp(stats.poisson.logpmf(x, rates).sum(1)) - np.log(10**5) for x in X]
    rows = POISSON.new_rows(Observed(sparse.csr_array(1.0 * X)), given)
    assert abs(_explore(rows, shares, 2000, 0).log_density - exact).max() < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_depths_alone_give_no_stable_feature(seed):
    assert not quiet(counts(seed, columns=200, features=0)[0]).stable().num_features


@pytest.mark.slow
def test_overdispersion_is_learned():
    X, A, *_ = counts(0, excess=1)
    result = quiet(X)
    assert abs(result.overdispersion - 1) < 0.1
    assert result.stable().num_features == 4 and found(A, result.stable()) > 0.95


@pytest.mark.slow
def test_batches_are_taken_out():
    X, A, _, batch, effects = counts(0, batches=True)
    result = quiet(X, covariates=batch)
    assert result.noise["model"] == "plain" and result.stable().num_features == 4
    assert found(A, result.stable()) > 0.95
    low, high = result.effect_interval()
    assert 0.85 < ((low < effects) & (effects < high)).mean() < 0.95


def test_a_site_on_the_edge_of_its_support_does_not_freeze_the_others():
    X = np.random.default_rng(0).poisson(2.0, (20, 6))
    kernel = IBPGibbs(partial(models.poisson, depths=True, truncation=4), search=False)
    state = kernel.init(jax.random.key(0), 0, None, (X,), {})
    state = state._replace(z=state.z | {"background_shape": jnp.ones(())})
    moved = jax.jit(lambda state: kernel.sample(state, (X,), {}))(state)
    assert moved.z["alpha"] != state.z["alpha"]
