"""The robust laws against SciPy's, and their new rows against sums over everything hidden."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from numpyro_ibp.data.observed import Observed
from numpyro_ibp.families.law import Description
from numpyro_ibp.families.robust import ROBUST
from numpyro_ibp.families.varied_counts import VARIED
from numpyro_ibp.likelihoods import poisson, robust
from numpyro_ibp.results.new_rows import _explore


def mixture(noise, df, rate):
    return np.log((1 - rate) * stats.t.pdf(noise, df) + rate * stats.cauchy.pdf(noise, 0, 30))


@pytest.mark.parametrize("df", [2.5, 7.0, 200.0])
def test_the_noise_is_student_or_cauchy_to_float32s_last_digits(df):
    noise = np.array([0, 0.3, -2, 9, 1e4, -1e9])
    found = robust.log_density(jnp.asarray(noise), jnp.float32(1 / df), jnp.float32(0.01))
    np.testing.assert_allclose(found, mixture(noise, df, 0.01), rtol=1e-6, atol=3e-7)


@pytest.mark.parametrize("variation", [1e-4, 0.05, 3.0])
def test_varied_counts_are_negative_binomial(variation):
    x, rate = np.array([0.0, 0, 3, 40, 1.001e6]), np.array([1e-3, 30, 2.5, 60, 1e6])

    def expected(rate):
        return stats.nbinom.logpmf(x, 1 / variation, 1 / (1 + variation * rate))

    given, arrays = Description(*[None] * 7, dispersion=variation), jnp.array([x, rate])
    np.testing.assert_allclose(VARIED.log_prob(x, rate, given), expected(rate), 1e-7)
    np.testing.assert_allclose(
        poisson.varied_log_pmf(*arrays, variation), expected(rate), 1e-4, 1e-5
    )
    gain = poisson.varied_gain(*arrays, arrays[1] / 8, variation)
    np.testing.assert_allclose(gain, expected(rate * 1.125) - expected(rate), 1e-4, 1e-5)


@pytest.mark.parametrize("kind", ["binary", "weights", "counts"])
def test_new_rows_match_a_sum_over_features_weights_and_row_factors(kind):
    rng, counts, probs = np.random.default_rng(0), kind == "counts", np.array([0.3, 0.6])
    weights = {"weights": stats.norm(), "counts": stats.gamma(3, scale=1 / 3)}.get(kind)
    A = rng.gamma(1, 6, (2, 8)) if counts else rng.standard_normal((2, 8))
    law, factors = VARIED if counts else ROBUST, stats.gamma(4, scale=1 / 4)
    given = Description(A, np.full(8, 2.0), None, probs, None, None, None)._replace(
        V_prior={"weights": np.array([0, 1.0]), "counts": np.array([3.0, 3])}.get(kind),
        dispersion=np.array(0.1) if counts else np.linspace(0.4, 1, 8),
        df=np.array(4.0),
        outlier_rate=np.array(0.02),
        row_factor_prior=np.array([4.0, 4]),
    )
    held = (rng.random((20, 2)) < probs) * (weights.rvs((20, 2), rng) if weights else 1)
    X = law.sample(rng, held @ A + given.offset, given)
    X[0, 0], X[1, 1] = np.nan, X[1, 1] if counts else 999

    points, ways = (
        stats.qmc.Sobol(3, seed=0).random(2**12),
        np.array([*itertools.product((0, 1), repeat=2)]),
    )
    V, factor, totals = weights.ppf(points[:, :2]) if weights else 1, factors.ppf(points[:, 2:]), []
    for z in ways:
        mean, x = (z * V) @ A + given.offset, X[:, None]
        if counts:
            cells = stats.nbinom.logpmf(x, 10, 1 / (1 + 0.1 * factor * mean))
        else:
            scale = given.dispersion / np.sqrt(factor)
            cells = mixture((x - mean) / scale, 4, 0.02) - np.log(scale)
        prior = stats.bernoulli.logpmf(z, probs).sum() - np.log(len(points))
        totals.append(special.logsumexp(np.nansum(cells, -1), axis=1) + prior)

    found = _explore(law.new_rows(Observed(X), given), probs, 1000, 0)
    density = abs(found.log_density - special.logsumexp(totals, axis=0)).mean()
    assignment = abs(found.assignments - special.softmax(totals, axis=0).T @ ways).mean()
    print(f"{kind}: density off by {density:.3f}, assignments by {assignment:.3f}")
    assert density < 0.1 and assignment < 0.03
