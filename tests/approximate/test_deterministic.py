"""The beam search and EP on problems small enough to enumerate."""

from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from numpyro_ibp import IBP, FiniteIBP
from numpyro_ibp.approximate import beam_search, power_ep
from numpyro_ibp.distributions.counted import Counted
from numpyro_ibp.likelihoods.gaussian import Scales
from tests.linear_gaussian import FEATURE, NOISE, log_joints, marginal_errors, posed, tiny
from tests.oracles import all_matrices, patterns


@pytest.mark.parametrize(
    "prior",
    [
        IBP(4.0, 2.0, discount=0.3, num_rows=4, truncation=3),
        FiniteIBP(4.0, num_rows=4, truncation=3),
    ],
)
def test_a_wide_beam_finds_the_most_probable_class(prior):
    odds = jax.jit(Counted.odds)(Counted(prior, jnp.zeros(3)), jnp.zeros(2, jnp.uint32))
    scales, missed = Scales(NOISE, FEATURE, None, 0.0), 0
    keys = [patterns(Z) for Z in all_matrices(4, 3)]
    for seed in range(8):
        X, classes = (1 + seed % 3) * tiny(seed), defaultdict(lambda: -np.inf)
        for key, value in zip(keys, log_joints(prior, X), strict=True):
            classes[key] = np.logaddexp(classes[key], value)
        start = (np.random.default_rng(seed).random((4, 3)) < 0.5 * (seed % 2)).astype(np.float32)
        for width in (2, 4096):
            Z, gain = beam_search.step(X, np.ones_like(X), start, scales, odds, width)
            assert abs(classes[patterns(Z)] - classes[patterns(start)] - gain) < 1e-3 and gain >= 0
            missed += classes[patterns(Z)] < max(classes.values()) - 1e-6
        assert classes[patterns(Z)] > max(classes.values()) - 1e-6
    assert missed, "the problems are so easy that the narrow beam solves them all"


def test_ep_is_nearer_the_enumerated_marginals_than_mean_field():
    errors = {power: marginal_errors(power, range(10)).mean(0) for power in (0.01, 0.5)}
    print(errors)
    assert (errors[0.5] < errors[0.01]).all()


def test_ep_is_exact_for_one_cell_and_a_sure_feature():
    problem, beliefs = posed(np.array([[-0.8]]), 1, 0)
    variance = 1 / (NOISE**-2 + FEATURE**-2)
    mean, scale = -0.8 * variance / NOISE**2, variance**0.5
    exact = stats.norm(mean, scale), stats.truncnorm(-mean / scale, np.inf, mean, scale)
    for nonnegative, law in enumerate(exact):
        sure = problem._replace(alpha=1e9)
        state = power_ep.init(sure, jax.tree.map(jnp.copy, beliefs))
        for _ in range(60):
            state = power_ep.step(sure, state, 1.0, nonnegative=bool(nonnegative))
        np.testing.assert_allclose(np.ravel(state.beliefs[1:3]), law.stats(), rtol=1e-4)


def test_moments_of_a_positive_gaussian_far_into_the_tail():
    t = np.array([-30, -8, -2.01, -1.99, 0, 3, 40])
    expected = stats.truncnorm(-t, np.inf, 2 * t, 2).stats()
    np.testing.assert_allclose(power_ep.positive_moments(2 * t, 4.0), expected, rtol=1e-4)
    np.testing.assert_allclose(power_ep.positive_moments(-1e5, 1.0), [1e-5, 1e-10], rtol=1e-4)
