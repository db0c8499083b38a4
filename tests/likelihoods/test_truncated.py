"""The positive slab, against quadrature."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from numpyro_ibp.likelihoods import truncated


@pytest.mark.parametrize("xp", [np, jnp])
@pytest.mark.parametrize("loc", [0.0, 1.0])
@pytest.mark.parametrize(
    ("slope", "curvature"), [(0, 0), (3, 2), (-5, 4), (400, 100), (-130, 100), (-3e6, 1e6)]
)
def test_the_gain_the_mean_and_the_quantiles(xp, loc, slope, curvature):
    x = np.geomspace(1e-12, 12, 400_000)
    prior = stats.truncnorm.pdf(x, -loc / 0.7, np.inf, loc, 0.7)
    logs = slope * x - curvature * x**2 / 2
    masses = prior * np.exp(logs - logs.max()) * np.gradient(x)
    law = truncated.slab(xp.full(1, 1.0 * slope), xp.full(1, 1.0 * curvature), loc, 0.7, xp)
    assert law.gain[0] == pytest.approx(np.log(masses.sum()) + logs.max(), abs=2e-3)
    assert law.mean[0] == pytest.approx(masses @ x / masses.sum(), rel=2e-3)
    levels = np.array([0.05, 0.5, 0.95])
    expected = np.interp(1 - levels, masses.cumsum() / masses.sum(), x)
    np.testing.assert_allclose(law.draw(xp.asarray(levels)), expected, rtol=0.01)
