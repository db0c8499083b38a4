import math
from functools import partial

import jax
import numpy as np
import pytest
from scipy import stats

from numpyro_ibp import IBP, FiniteIBP, StickBreakingIBP, left_ordered_log_prob
from tests import oracles

MATRICES = oracles.all_matrices(3, 3)
SIZES = {"num_rows": 3, "truncation": 3}


def ibp_case(alpha, beta, discount):
    prior = IBP(alpha, beta, discount=discount, **SIZES)
    return prior, oracles.ibp_probs(3, 3, alpha, beta, discount)


def finite_case(alpha, beta):
    a, counts = alpha * beta / 3, MATRICES.sum(-2)
    probs = stats.betabinom.pmf(counts, 3, a, beta) / np.array([1, 3, 3, 1])[counts]
    return FiniteIBP(alpha, beta, **SIZES), probs.prod(-1)


def stick_case(alpha):
    probs = [float(oracles.stick_breaking_prob(Z.sum(0), 3, alpha)) for Z in MATRICES]
    return StickBreakingIBP(alpha, **SIZES), np.array(probs)


CASES = {
    "one parameter": partial(ibp_case, 1.3, 1.0, 0.0),
    "two parameters": partial(ibp_case, 0.8, 4.0, 0.0),
    "three parameters": partial(ibp_case, 1.3, 0.5, 0.4),
    "negative beta": partial(ibp_case, 1.3, -0.3, 0.6),
    "far too few slots": partial(ibp_case, 150.0, 1.0, 0.0),
    "finite": partial(finite_case, 1.3, 2.0),
    "finite, small beta": partial(finite_case, 2.0, 0.02),
    "sticks": partial(stick_case, 1.5),
    "sticks, small alpha": partial(stick_case, 0.125),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param]()


@pytest.mark.parametrize("x64", [False, True])
def test_log_prob_matches_enumeration_and_sums_to_one(case, x64):
    prior, exact = case
    tolerance = 1e-5 if not x64 else 1e-6 if isinstance(prior, StickBreakingIBP) else 1e-11
    with jax.enable_x64(x64):
        log_probs = np.asarray(prior.log_prob(MATRICES))
    assert log_probs.dtype == (np.float64 if x64 else np.float32)
    np.testing.assert_allclose(log_probs, np.log(exact), atol=tolerance)
    assert np.exp(log_probs).sum() == pytest.approx(1, abs=tolerance)


def test_draws_match_enumeration(case):
    prior, exact = case
    Z = prior.sample(jax.random.key(0), (100_000,))
    assert Z.dtype == np.int32
    oracles.assert_frequencies(oracles.matrix_index(Z), exact)


def test_moments_match_enumeration(case):
    prior, exact = case
    mean = np.tensordot(exact, MATRICES, 1)
    np.testing.assert_allclose(prior.mean, mean, rtol=1e-5)
    np.testing.assert_allclose(prior.variance, np.tensordot(exact, (MATRICES - mean) ** 2, 1), 1e-5)


@pytest.mark.parametrize(
    ("beta", "discount", "mean"),
    [
        (1.0, 0.0, 2 * sum(1 / n for n in range(1, 13))),
        (2.0, 0.5, float(oracles.feature_rate(12, 2.0, 2.0, 0.5))),
        (1e-6, 0.0, 2),
        (1e6, 0.0, 24),
    ],
)
def test_with_slots_to_spare_the_ibp_is_the_infinite_process(beta, discount, mean):
    prior = IBP(2.0, beta, discount=discount, num_rows=12, truncation=56)
    Z = np.asarray(prior.sample(jax.random.key(1), (4000,)))
    oracles.assert_frequencies(Z.any(1).sum(-1), stats.poisson.pmf(np.arange(57), mean))
    for row in 0, 5, 11:
        oracles.assert_frequencies(Z[:, row].sum(-1), stats.poisson.pmf(np.arange(57), 2))
    # The sampler treats early and late rows differently, yet every pair must share as much.
    for first, second in (0, 1), (0, 11), (10, 11):
        shared, rate = (Z[:, first] & Z[:, second]).sum(), 4000 * 2 * (1 - discount) / (1 + beta)
        assert stats.poisson.ppf(1e-5, rate) <= shared <= stats.poisson.isf(1e-5, rate)


def test_the_finite_model_tends_to_the_ibp():
    features = np.array([[1, 0, 1], [1, 1, 0], [1, 0, 0], [0, 0, 1]])
    infinite = float(left_ordered_log_prob(features, 1.5, 2.0))
    gaps = []
    for truncation in 40, 4000:
        Z = np.pad(features, [(0, 0), (0, truncation - 3)])
        ibp, finite = (
            prior(1.5, 2.0, num_rows=4, truncation=truncation).log_prob(Z)
            for prior in (IBP, FiniteIBP)
        )
        assert ibp + math.log(math.perm(truncation, 3)) == pytest.approx(infinite, abs=2e-5)
        gaps.append(abs(finite - ibp))
    assert gaps[1] < gaps[0] / 50 and gaps[1] < 0.002


def test_log_prob_at_a_million_rows_in_float32():
    counts, num_rows = [400_000, 0, 999_999, 1, 2500, 0], 10**6
    prior = IBP(0.25, 2.0, discount=0.125, num_rows=num_rows, truncation=6)
    value = prior.log_prob(oracles.matrix_with_counts(counts, num_rows))
    assert value.dtype == np.float32
    exact = oracles.ibp_log_prob(counts, num_rows, 0.25, 2.0, 0.125)
    assert value == pytest.approx(float(exact), rel=1e-5)


@pytest.mark.slow
def test_draws_at_many_rows_have_the_right_counts():
    num_rows = 20_000
    prior = IBP(1.0, num_rows=num_rows, truncation=36)
    count = jax.jit(lambda key: prior.sample(key).sum(0))
    counts = np.concatenate([count(key) for key in jax.random.split(jax.random.key(2), 400)])
    # Features that m rows hold occur at rate α / m.
    m = np.arange(1, num_rows + 1)
    by_octave = np.bincount(np.log2(m).astype(int), 1 / m)
    oracles.assert_frequencies(np.log2(counts[counts > 0]).astype(int), by_octave)
