import itertools
from functools import partial

import jax
import numpy as np
import pytest
from scipy import special, stats

from numpyro_ibp import expected_num_features
from numpyro_ibp.process.moments import feature_rate, num_features_log_probs
from tests import oracles


@pytest.mark.parametrize(("x64", "rtol", "grad_rtol"), [(False, 2e-6, 1e-5), (True, 1e-12, 1e-11)])
def test_the_rate_and_its_gradient(x64, rtol, grad_rtol):
    betas, discounts = np.float32([1e-8, 1e-3, 1, 30, 1e8]), np.float32([0, 1e-7, 0.3, 0.99])
    cases = [*itertools.product(betas.tolist(), discounts.tolist()), (-0.25, 0.5), (0.0, 0.5)]
    with jax.enable_x64(x64):
        evaluate = jax.jit(jax.value_and_grad(feature_rate, (1, 2, 3)))
        for num_rows, (beta, discount) in itertools.product([1, 2, 9, 10, 100, 10**6], cases):
            exact, point = partial(oracles.feature_rate, num_rows), (2.0, beta, discount)
            value, gradient = evaluate(num_rows, *point)
            np.testing.assert_allclose(value, float(exact(*point)), rtol=rtol)
            # The slope in β vanishes as the discount nears 1, while its terms do not.
            np.testing.assert_allclose(
                gradient,
                oracles.gradient(exact, point),
                rtol=grad_rtol / (1 - discount),
                atol=1e-40,
            )


def test_one_parameter_gives_a_harmonic_number():
    for num_rows in [1, 100, 10**12]:
        harmonic = special.digamma(num_rows + 1) + np.euler_gamma
        assert expected_num_features(3, num_rows=num_rows) == pytest.approx(3 * harmonic, rel=1e-6)


def test_the_limits_in_beta():
    limits = expected_num_features(3.0, np.array([1e-9, 1e10]), num_rows=50)
    np.testing.assert_allclose(limits, [3, 150], rtol=1e-6)


@pytest.mark.parametrize("rate", [1e-6, 5.0, 1900.0, 1e7])
def test_the_truncated_poisson_law(rate):
    exact = special.softmax(stats.poisson.logpmf(np.arange(2001), rate))
    log_probs = jax.jit(num_features_log_probs, static_argnums=1)(rate, 2000)
    np.testing.assert_allclose(np.exp(log_probs), exact, rtol=5e-5, atol=1e-12)
