import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from numpyro_ibp.core import rng
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.likelihoods import gaussian


def test_under_faint_noise_a_feature_of_every_observed_row_follows_the_priors():
    """Each column has another number of observed cells, which fix the feature plus the offset."""
    X = np.where(np.triu(np.ones((400, 400))), 3.0, np.nan)
    data, zero = gaussian.prepare(jnp.asarray(X), complete=False, centered=False), jnp.zeros(400)
    factors = gaussian.Factors(jnp.ones((400, 1)), zero[None] + 0.3, zero + 2.7)
    scales = gaussian.Scales(jnp.array(1e-4), jnp.array(1.0), jnp.array(1.0), zero)
    _, A, offset = gaussian.draw_features(
        rng.split(jax.random.key(0))[1], data, factors, scales, Shard(400)
    )
    np.testing.assert_allclose(A[0] + offset, 3, atol=1e-3)
    assert stats.kstest(A[0], stats.norm(1.5, 0.5**0.5).cdf).pvalue > 1e-3
