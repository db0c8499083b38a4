import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from numpyro_ibp import BernoulliProcess
from tests import oracles

MATRICES = oracles.all_matrices(2, 4)
PROBS = np.array([0.2, 0.0, 1.0, 0.7])


@pytest.mark.parametrize("weights", [{"probs": PROBS}, {"logits": special.logit(PROBS)}])
def test_the_law_matches_scipy(weights):
    process = BernoulliProcess(**weights, num_rows=2)
    exact = stats.bernoulli.pmf(MATRICES, PROBS).prod((1, 2))
    np.testing.assert_allclose(np.exp(process.log_prob(MATRICES)), exact, rtol=1e-5)
    Z = process.sample(jax.random.key(0), (20_000,))
    oracles.assert_frequencies(oracles.matrix_index(Z), exact)
    np.testing.assert_allclose(process.probs, PROBS, rtol=1e-6)
    np.testing.assert_allclose(process.logits, special.logit(PROBS), rtol=1e-6)
    np.testing.assert_allclose(process.mean, [PROBS] * 2, rtol=1e-6)
    np.testing.assert_allclose(process.variance, [PROBS * (1 - PROBS)] * 2, rtol=1e-6)


def test_gradients_at_the_awkward_points():
    Z = oracles.matrix_with_counts([0, 5, 4, 0, 5], 5)

    @jax.jit
    def gradient(weights):
        return jax.grad(lambda w: BernoulliProcess(**w, num_rows=5).log_prob(Z))(weights)

    found = gradient({"logits": jnp.array([0, 0, 0, -jnp.inf, jnp.inf])})
    np.testing.assert_allclose(found["logits"], [-2.5, 2.5, 1.5, 0, 0])
    found = gradient({"probs": jnp.array([0.5, 0.5, 0.5, 0, 1])})
    np.testing.assert_allclose(found["probs"], [-10, 10, 6, -5, 5])


def test_extreme_logits_keep_their_digits():
    process = BernoulliProcess(logits=[-900.0, 40.0], num_rows=1)
    assert process.log_prob(np.array([[1, 0]])) == pytest.approx(-940)
    np.testing.assert_allclose(process.variance[0, 1], np.exp(-40), rtol=1e-5)


def test_negligible_weights_put_no_stray_entries_in_a_large_matrix():
    # One float32 uniform an entry would give about six.
    Z = BernoulliProcess(logits=np.full(50, -40.0), num_rows=10**6).sample(jax.random.key(0))
    assert not np.asarray(Z).any()
