import math
from functools import cache

import jax
import numpy as np
import pytest

from numpyro_ibp.process.quadrature import stick_breaking_log_prob
from tests import oracles


def hard_counts(num_rows, truncation):
    def padded(*counts):
        return np.array([*counts] + [0] * truncation)[:truncation]

    return {
        "empty": padded(),
        "in order": padded(num_rows * 4 // 5, num_rows // 2, num_rows // 7, num_rows // 100, 1),
        "out of order": padded(1, num_rows // 7, num_rows // 2, num_rows),
        "last slot only": padded(num_rows // 2)[::-1],
        "tied": np.full(truncation, num_rows // 3),
        "full": np.full(truncation, num_rows),
    }


@cache
def exact_value_and_gradient(counts, num_rows, alpha):
    below, exact, above = (
        oracles.stick_breaking_log_prob(counts, num_rows, alpha * factor)
        for factor in (0.999, 1, 1.001)
    )
    return np.array([exact, (above - below) / 0.002])


def test_the_two_oracles_agree():
    for counts in hard_counts(7, 4).values():
        exact = math.log(oracles.stick_breaking_prob(counts, 7, 1.5))
        assert oracles.stick_breaking_log_prob(counts, 7, 1.5) == pytest.approx(exact, abs=1e-10)


@pytest.mark.parametrize(
    ("num_rows", "truncation", "x64", "tolerance"),
    [
        (1, 60, False, 2e-4),
        (100_000, 2, False, 5e-6),
        *(
            pytest.param(num_rows, truncation, x64, tolerance, marks=pytest.mark.slow)
            for num_rows, truncation, single in [
                (1, 3, 5e-6),
                (1, 500, 5e-4),
                (10, 100, 5e-5),
                (1000, 32, 1e-5),
                (100_000, 6, 5e-6),
                (1_000_000, 3, 5e-6),
            ]
            for x64, tolerance in [(False, single), (True, 5e-6)]
        ),
    ],
)
def test_values_and_gradients(num_rows, truncation, x64, tolerance):
    """Errors are absolute below 1 and relative above. The gradient is in log α."""
    errors = []
    with jax.enable_x64(x64):
        evaluate = jax.jit(jax.value_and_grad(stick_breaking_log_prob, 2), static_argnums=1)
        for counts in hard_counts(num_rows, truncation).values():
            for alpha in [2.0**-7, 2.0, 1000.0]:
                expected = exact_value_and_gradient(tuple(counts), num_rows, alpha)
                found = np.array(evaluate(counts, num_rows, alpha), np.float64) * [1, alpha]
                errors.append(np.abs(found - expected) / np.maximum(np.abs(expected), 1))
    value_error, gradient_error = np.max(errors, axis=0)
    print(f"\n{num_rows=} {truncation=} {x64=} {value_error=:.1e} {gradient_error=:.1e}")
    assert value_error < tolerance
    assert gradient_error < max(tolerance, 5e-6 if x64 else 3e-4)
