"""The density of a low-rank Normal where a noise variance is nearly zero."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

from numpyro_ibp.tracing.program import Program


@pytest.mark.parametrize("least", [0.5, 1e-3])
def test_a_models_density_keeps_its_digits(least):
    rng = np.random.default_rng(0)
    W, mean = np.float32(rng.normal(size=(6, 3))), np.float32(rng.normal(size=6))
    variances = np.float32([least, 0.5, 0.5, 1, 1, 2]) ** 2
    law = stats.multivariate_normal(mean, np.float64(W) @ W.T + np.diag(variances))
    X, seen = np.float32(law.rvs(50, rng)), np.arange(50) > 0

    def model():
        with numpyro.plate("rows", 50):
            fn = dist.LowRankMultivariateNormal(mean, W, variances)
            numpyro.sample("X", fn.mask(seen), obs=X)

    found = Program(model, (), {}).trace({})["X"]["fn"].log_prob(X)
    np.testing.assert_allclose(found, seen * law.logpdf(X), atol=2e-3)
