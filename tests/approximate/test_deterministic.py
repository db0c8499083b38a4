"""Coordinate ascent, the beam search and EP on problems small enough to enumerate."""

from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

from numpyro_ibp import IBP, FiniteIBP, StickBreakingIBP
from numpyro_ibp.approximate import beam_search, coordinate_ascent, power_ep
from numpyro_ibp.distributions.counted import Counted
from numpyro_ibp.likelihoods.gaussian import Scales
from tests import cases
from tests.linear_gaussian import FEATURE, NOISE, log_joints, marginal_errors, posed, tiny
from tests.oracles import all_matrices, patterns

both = pytest.mark.parametrize("sticks", [False, True])


@both
def test_the_bound_rises_and_stays_below_the_evidence(sticks):
    prior = (StickBreakingIBP if sticks else FiniteIBP)(1.5, num_rows=4, truncation=3)
    for seed in range(4):
        X = cases.hide(tiny(seed), 0.2 * (seed % 2), seed)[0]
        problem, beliefs = posed(X, 3, seed, sticks=sticks)
        state, bounds = coordinate_ascent.init(problem, beliefs), []
        for _ in range(40):
            bounds.append(float(coordinate_ascent.bound(problem, state)))
            state = coordinate_ascent.step(problem, state)
        assert np.diff(bounds).min() > -1e-6 * abs(bounds[-1]) and bounds[-1] > bounds[0] + 1
        assert bounds[-1] < logsumexp(log_joints(prior, X))


@both
def test_the_bound_is_its_expectation_and_the_fixed_point_its_peak(sticks):
    X, rng = cases.hide(tiny(0))[0], np.random.default_rng(0)
    problem, beliefs = posed(X, 3, 0, sticks=sticks)
    state = coordinate_ascent.step(problem, coordinate_ascent.init(problem, beliefs))
    (probs, mean, variance, *_), shapes = jax.tree.map(lambda x: np.array(x, float), state)
    laws = stats.bernoulli(probs), stats.norm(mean, variance**0.5), stats.beta(*shapes)
    Z, A, v = (law.rvs((50_000, *law.mean().shape), rng) for law in laws)
    weights = (v.cumprod(1) if sticks else v)[:, None]
    terms = [
        stats.norm(Z @ A, NOISE).logpdf(X),
        stats.bernoulli(weights).logpmf(Z) - laws[0].logpmf(Z),
        stats.norm(0, FEATURE).logpdf(A) - laws[1].logpdf(A),
        stats.beta(1.5 if sticks else 0.5, 1).logpdf(v) - laws[2].logpdf(v),
    ]
    total = sum(np.nansum(x.reshape(len(x), -1), 1) for x in terms)
    gap, error = total.mean() - coordinate_ascent.bound(problem, state), total.std() / 50_000**0.5
    # The sticks' bound has one more inequality.
    assert -4.5 * error < gap < (np.inf if sticks else 4.5 * error)

    for _ in range(500):
        state = coordinate_ascent.step(problem, state)
    gradient = jax.jit(jax.grad(coordinate_ascent.bound, 1))
    slopes = gradient(problem, state)
    assert max(abs(x).max() for x in (slopes.shapes, *slopes.beliefs[1:3])) < 0.01
    # On so little data the two scales have no joint peak with the rest, so they get one step.
    state = state._replace(beliefs=coordinate_ascent.update_features(problem, state.beliefs, True))
    assert max(map(abs, gradient(problem, state).beliefs[3:])) < 0.01


def test_minibatches_reach_the_bound_of_full_passes():
    case, rng = cases.flat(0, rows=400, columns=20, features=3, share=0.4), np.random.default_rng(0)
    problem, beliefs = posed(case.X, 3, 0)
    start = beliefs._replace(mean=beliefs.mean + 0.5 * case.A, variance=beliefs.variance / 100)
    full = coordinate_ascent.update_assignments(problem, coordinate_ascent.init(problem, start))
    state, first = jax.tree.map(jnp.copy, full), coordinate_ascent.bound(problem, full)
    for t in range(400):
        full = coordinate_ascent.step(problem, full) if t < 50 else full
        state = coordinate_ascent.minibatch_step(
            problem, state, rng.permutation(400)[:50], 2 / (t + 2)
        )
    best = coordinate_ascent.bound(problem, full)
    assert first + 1000 < best - 3 < coordinate_ascent.bound(problem, state) < best + 0.1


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
    errors = {power: marginal_errors(power, range(10)).mean(0) for power in (None, 0.5)}
    print(errors)
    assert (errors[0.5] < errors[None]).all()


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
