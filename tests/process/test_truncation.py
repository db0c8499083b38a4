import itertools

import jax
import numpy as np
import pytest
from scipy import stats

from numpyro_ibp import IBP, FiniteIBP, StickBreakingIBP, choose_truncation
from tests import oracles


@pytest.mark.parametrize("truncation", [1, 20, 40, 70])
def test_the_ibp_error_is_the_poisson_tail(truncation):
    exact = stats.poisson.sf(truncation, float(oracles.feature_rate(100, 2.0, 3.0, 0.1)))
    prior = IBP(2.0, 3.0, discount=0.1, num_rows=100, truncation=truncation)
    assert prior.truncation_error() == pytest.approx(exact, rel=2e-4)


@pytest.mark.parametrize(("alpha", "truncation"), [(0.5, 4), (1.0, 8), (3.0, 20)])
def test_the_stick_breaking_error_bounds_the_chance_of_a_lost_feature(alpha, truncation):
    rng = np.random.default_rng(0)
    weights = rng.beta(alpha, 1, (40_000, 120)).cumprod(-1)[:, truncation:]
    lost = 1 - ((1 - weights) ** 5).prod(-1)
    bound = StickBreakingIBP(alpha, num_rows=5, truncation=truncation).truncation_error()
    assert lost.mean() - 4 * lost.std() / 200 < bound < 1.5 * lost.mean()


@pytest.mark.parametrize("beta", [0.3, 1.0, 5.0])
@pytest.mark.parametrize("truncation", [10, 1000])
def test_the_finite_error_bounds_the_total_variation(beta, truncation):
    # With two rows, a class is the number of copies of each of three patterns.
    alpha, copies = 0.8, np.array(list(itertools.product(range(11), repeat=3)))
    copies = copies[copies.sum(-1) <= truncation]
    rates = alpha / (1 + beta) * np.array([beta, beta, 1])
    infinite = stats.poisson.pmf(copies, rates).prod(-1)
    none, one, both = stats.betabinom.pmf([0, 1, 2], 2, alpha * beta / truncation, beta)
    with_empty = np.column_stack([copies, truncation - copies.sum(-1)])
    finite = stats.multinomial.pmf(with_empty, truncation, [one / 2, one / 2, both, none])
    distance = 1 - np.minimum(infinite, finite).sum()
    bound = FiniteIBP(alpha, beta, num_rows=2, truncation=truncation).truncation_error()
    assert distance < bound < 20 * distance


@pytest.mark.parametrize(
    ("construction", "prior", "tolerance"),
    [("ibp", IBP, 1e-9), ("stick_breaking", StickBreakingIBP, 1e-4), ("finite", FiniteIBP, 0.05)],
)
def test_the_chosen_truncation_is_the_smallest_that_will_do(construction, prior, tolerance):
    slots = choose_truncation(2.0, num_rows=30, tolerance=tolerance, construction=construction)
    with jax.enable_x64(True):
        errors = [
            prior(2.0, num_rows=30, truncation=k).truncation_error() for k in (slots, slots - 1)
        ]
        assert errors[0] <= tolerance < errors[1]


def test_a_batch_gets_the_truncation_of_its_largest_member():
    exact = stats.poisson.isf(1e-6, float(oracles.feature_rate(100, 10.0, 1.0, 0.0)))
    assert choose_truncation([1.0, 10.0], num_rows=100) == exact


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tolerance": 0.0}, "tolerance must be between"),
        ({"construction": "sticks"}, "construction must be one of"),
        ({"construction": "finite", "discount": 0.5}, "has no discount"),
        ({"construction": "stick_breaking", "beta": 2.0}, "needs beta=1"),
        ({"construction": "finite", "tolerance": 1e-12}, "Raise tolerance"),
    ],
)
def test_bad_requests(arguments, message):
    with pytest.raises(ValueError, match=message):
        choose_truncation(2.0, num_rows=30, **arguments)
