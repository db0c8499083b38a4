"""The law of a mixed table's cells against SciPy, simulation, and sums over everything hidden."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

from numpyro_ibp.core.layout import Layout, Link
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.families.law import Description
from numpyro_ibp.families.mixed import Mixed
from numpyro_ibp.likelihoods import intervals, nominal
from numpyro_ibp.results.new_rows import _explore

LINKS = [
    Link("real"),
    Link("positive", curve=[1.0, 1.0, 0, 1e4]),
    Link("count", curve=[2.0, 0.0, 0.5, 1e4]),
    Link("binary", cuts=[0.3]),
    Link("ordinal", cuts=[-1.0, 0, 0.4, 1.5]),
    Link("nominal", levels=3),
]
LAW = Mixed(Layout.of(LINKS))
GIVEN = Description(*[None] * 7)._replace(
    dispersion=np.array([0.6, 0.7, 0.8, 1, 0.5, 1, 1, 1]),
    noise_shares=np.array([[0.9, 0.08, 0.02, 1e-9]]),
    links=np.array([0.5, -0.5, 1, 0, -1]),
)
PREDICTOR = np.array([[0.2, 0.1, 0.5, -0.4, 0.3, 1.0, 0.0, -0.5]])


def test_an_interval_keeps_its_digits_in_float32_far_out_and_when_narrow():
    low, width = np.array([-1e4, -40, 30, -0.5, 2, 5]), np.array([9970, 1, 0.5, 1e-6, 1e-3, 0.1])
    upper = low + width / 2 > 0
    ends = np.where(upper, -low, low + width), np.where(upper, -low - width, low)
    expected = special.logsumexp(special.log_ndtr(ends), 0, b=[[1], [-1]]) - np.log(width)
    found = intervals.log_mean_pdf(*map(jnp.asarray, (low, low + width, width)))
    np.testing.assert_allclose(found, expected, rtol=2e-5)


@pytest.mark.parametrize("levels", [3, 10, 100])
def test_a_nominal_cell_has_the_probability_of_its_integral(levels):
    predictor, groups = np.random.default_rng(0).normal(0, 2, (levels, 8)), np.zeros(levels, int)

    def exact(m):
        def integrand(e):
            return stats.norm.pdf(e) * special.ndtr(e + m[0] - m[1:]).prod()

        return np.log(integrate.quad(integrand, -8, 14, epsabs=0, points=[0, 3, 6])[0])

    expected, x = list(map(exact, predictor.T)), np.eye(levels)[:, :1] + 0 * predictor
    found = nominal.log_prob(jnp.asarray(x), jnp.asarray(predictor), groups)[0]
    print(f"{levels} levels: off by {abs(found - np.array(expected)).max():.1e} nats")
    np.testing.assert_allclose(found, expected, atol=3e-3)
    np.testing.assert_allclose(
        nominal.probabilities(predictor, groups)[0], np.exp(expected), atol=1e-3
    )


def test_means_variances_and_probabilities_are_those_of_draws():
    draws = LAW.sample(np.random.default_rng(0), np.repeat(PREDICTOR, 200_000, 0), GIVEN)
    error = draws.std(0) / np.sqrt(len(draws))
    assert (abs(draws.mean(0) - LAW.mean(PREDICTOR, GIVEN)) < 4.5 * error).all()
    np.testing.assert_allclose(draws.var(0), LAW.variance(PREDICTOR, GIVEN)[0], rtol=0.06)
    for j, value, step in ((1, 0, 1), (2, 0, 0.5), (2, 2.5, 0.5), (3, 1, 1), (4, 2, 1), (6, 1, 1)):
        x, share = np.eye(8)[None, j] * value, np.mean(draws[:, j] == value)
        found = step * np.exp(LAW.log_prob(x, PREDICTOR, GIVEN)[0, j])
        assert abs(found - share) < 4.5 * np.sqrt(share / len(draws))
    grid = np.linspace(1e-9, 2, 2001)
    density = np.exp(
        LAW.log_prob(np.outer(grid, np.eye(8)[1]), PREDICTOR + 0 * grid[:, None], GIVEN)
    )
    share = np.mean((draws[:, 1] > 0) & (draws[:, 1] < 2))
    assert abs(integrate.trapezoid(density[:, 1], grid) - share) < 4.5 * np.sqrt(share / len(draws))


def test_new_rows_match_a_sum_over_features_and_weights():
    rng, probs = np.random.default_rng(0), np.array([0.3, 0.6])
    given = GIVEN._replace(
        A=rng.normal(size=(2, 8)), offset=PREDICTOR[0], V_prior=np.array([1, 0.5])
    )
    held = (rng.random((20, 2)) < probs) * rng.normal(1, 0.5, (20, 2))
    X = LAW.sample(rng, held @ given.A + given.offset, given)
    X[0, 0] = X[1, 5:] = np.nan
    V = stats.norm(1, 0.5).ppf(stats.qmc.Sobol(2, seed=0).random(256))
    ways, totals = np.array([*itertools.product((0, 1), repeat=2)]), []
    for z in ways:
        x, mean = np.repeat(X, len(V), 0), np.tile((z * V) @ given.A + given.offset, (len(X), 1))
        cells = np.where(np.isnan(x), 0, LAW.log_prob(np.nan_to_num(x), mean, given))
        prior = stats.bernoulli.logpmf(z, probs).sum() - np.log(len(V))
        totals.append(special.logsumexp(cells.sum(1).reshape(len(X), -1), axis=1) + prior)

    found = _explore(LAW.new_rows(Observed(X), given), probs, 1000, 0)
    density = abs(found.log_density - special.logsumexp(totals, axis=0)).mean()
    assignment = abs(found.assignments - special.softmax(totals, axis=0).T @ ways).mean()
    print(f"density off by {density:.3f}, assignments by {assignment:.3f}")
    assert density < 0.15 and assignment < 0.03
