import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from numpyro_ibp import GaussianFactors

rng = np.random.default_rng(0)
Z, V = rng.integers(2, size=(2, 4, 3))
A, X = rng.standard_normal((3, 5)), rng.standard_normal((4, 5))
NOISE, OFFSET = rng.uniform(0.5, 2, (2, 5))


def test_density_skips_missing_cells():
    fn = GaussianFactors(Z, A, NOISE, weights=V + 0.5, offset=OFFSET)
    X_missing = np.where(X > 0.8, np.nan, X)
    expected = np.nansum(stats.norm.logpdf(X_missing, (Z * (V + 0.5)) @ A + OFFSET, NOISE))
    np.testing.assert_allclose(jax.jit(lambda fn: fn.log_prob(X_missing))(fn), expected, rtol=1e-5)
    slope = jax.grad(lambda A: GaussianFactors(Z, A, 1.0).log_prob(X_missing))(A)
    np.testing.assert_allclose(slope, Z.T @ np.nan_to_num(X_missing - Z @ A), atol=1e-5)


def test_draws_and_batches():
    fn = GaussianFactors(Z.astype(bool), np.stack([A, 2 * A]), NOISE)
    assert (fn.batch_shape, fn.event_shape) == ((2,), (4, 5))
    draws = fn.sample(jax.random.key(0), (500,))
    standard = (draws - np.stack([Z @ A, 2 * Z @ A])) / NOISE
    assert stats.kstest(standard.ravel(), "norm").pvalue > 1e-3
    np.testing.assert_allclose(fn.variance, jnp.broadcast_to(NOISE**2, (2, 4, 5)), rtol=1e-6)
    assert fn.log_prob(draws).shape == (500, 2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: GaussianFactors(Z, A.T, 1.0), "same number of slots"),
        (lambda: GaussianFactors(Z, A, 0.0), "noise_scale must be positive"),
        (lambda: GaussianFactors(Z, A, np.ones(4)), "noise_scale must broadcast"),
        (lambda: GaussianFactors(Z, A, 1.0, weights=V.T), "weights must broadcast"),
        (lambda: GaussianFactors(Z, A, 1.0).log_prob(X[0]), "event shape"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()
