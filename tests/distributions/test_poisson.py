import jax
import numpy as np
import pytest
from scipy import sparse, stats

from numpyro_ibp import PoissonFactors

rng = np.random.default_rng(0)
Z, V = rng.integers(2, size=(30, 3)), rng.gamma(2, size=(30, 3))
A, BACKGROUND, EXPOSURE = (
    rng.gamma(0.1, size=(3, 20)),
    rng.uniform(0.01, 0.1, 20),
    1 + rng.random(30),
)
RATE = EXPOSURE[:, None] * ((Z * V) @ A + BACKGROUND)


def law(rate, overdispersion):
    if overdispersion is None:
        return stats.poisson(rate)
    return stats.nbinom(rate / overdispersion, 1 / (1 + overdispersion))


@pytest.mark.parametrize("overdispersion", [None, 1.5])
def test_density_of_dense_and_sparse_counts_of_any_size(overdispersion, monkeypatch):
    monkeypatch.setattr(sparse.csr_array, "toarray", None)
    density = jax.jit(lambda fn, X: fn.cell_log_prob(X))
    for level in (1e6, 1):
        options = {"weights": V, "exposure": level * EXPOSURE, "overdispersion": overdispersion}
        fn, exact = PoissonFactors(Z, A, BACKGROUND, **options), law(level * RATE, overdispersion)
        X = np.where(rng.random(RATE.shape) < 0.1, np.nan, exact.rvs(random_state=0))
        expected = np.nan_to_num(exact.logpmf(X))
        np.testing.assert_allclose(density(fn, X), expected, atol=5e-3)
    found = jax.jit(lambda fn: fn.log_prob(sparse.csr_array(X)))(fn)
    np.testing.assert_allclose(found, expected.sum(), rtol=1e-5)


@pytest.mark.parametrize("overdispersion", [None, 1.5])
def test_draws_have_the_stated_moments(overdispersion):
    fn = PoissonFactors(np.ones((1, 1)), np.array([[3.0]]), 0.5, overdispersion=overdispersion)
    draws, exact = np.asarray(fn.sample(jax.random.key(0), (20_000,))), law(3.5, overdispersion)
    np.testing.assert_allclose([fn.mean[0, 0], fn.variance[0, 0]], exact.stats(), rtol=1e-6)
    assert abs(draws.mean() - 3.5) < 4.5 * np.sqrt(exact.var() / draws.size)
    assert draws.var() == pytest.approx(exact.var(), rel=0.08)


def test_the_gradient_is_finite_at_missing_cells_and_tiny_rates():
    X = np.where(RATE > 1, np.nan, 0)
    slope = jax.jit(jax.grad(lambda A: PoissonFactors(Z, A, 1e-30).log_prob(X)))(0 * A)
    np.testing.assert_allclose(slope, -Z.T @ (X == 0), rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"background": 0.0}, "background must be positive"),
        ({"A": -A}, "A must be in"),
        ({"exposure": np.ones(3)}, "exposure must have a shape"),
        ({"overdispersion": 0.0}, "overdispersion must be positive"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        PoissonFactors(**{"Z": Z, "A": A, "background": 1.0} | options)
