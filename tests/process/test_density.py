import itertools
from functools import partial

import jax
import numpy as np
import pytest

from numpyro_ibp.process import density
from tests import oracles

N = 10**6
COUNTS = np.array(
    [
        [0, 0, 0, 0, 0, 0, 0, 0],
        [1, 0, 0, 2, 1, 0, 0, 0],
        [N, N - 1, 0, 1, 0, 0, 0, 0],
        [500_000, 1234, 7, 0, 1, 999_000, 0, 30],
    ]
)
ALPHAS, BETAS = [2.0**-7, 3.0], [2.0**-13, 1.0, 50.0, 1e5]
IBP_POINTS = [*itertools.product(ALPHAS, BETAS, [0.0, 0.375]), (3.0, -0.25, 0.5)]
FINITE_POINTS = list(itertools.product(ALPHAS, BETAS))


@pytest.mark.parametrize(("x64", "rtol"), [(False, 1e-5), (True, 1e-12)])
@pytest.mark.parametrize(
    ("log_prob", "oracle", "points"),
    [
        (density.ibp_log_prob, oracles.ibp_log_prob, IBP_POINTS),
        (density.finite_log_prob, oracles.finite_log_prob, FINITE_POINTS),
    ],
    ids=["ibp", "finite"],
)
def test_values_and_gradients_at_a_million_rows(log_prob, oracle, points, x64, rtol):
    with jax.enable_x64(x64):
        evaluate = jax.jit(jax.value_and_grad(lambda point, counts: log_prob(counts, N, *point)))
        for counts, point in itertools.product(COUNTS, points):
            exact = partial(oracle, counts, N)
            value, gradient = evaluate(point, counts)
            np.testing.assert_allclose(value, float(exact(*point)), rtol=rtol)
            np.testing.assert_allclose(gradient, oracles.gradient(exact, point), rtol=20 * rtol)


@pytest.mark.parametrize(
    ("kernel", "oracle", "points"),
    [
        (density.ibp_log_kernel, oracles.ibp_log_prob, [(3, 1, 0), (2, 1.5, 0), (0.5, 4, 0.25)]),
        (density.finite_log_kernel, oracles.finite_log_prob, [(3, 1), (2, 1.5), (0.5, 4)]),
    ],
    ids=["ibp", "finite"],
)
def test_kernels_resolve_small_changes_of_a_huge_density(kernel, oracle, points):
    counts = COUNTS[-1]
    exact = [oracle(counts, N, *point) for point in points]
    values = np.asarray(kernel(counts, N, *np.array(points, float).T))
    assert np.spacing(np.float32(-exact[0])) > 0.05
    np.testing.assert_allclose(values - values[0], [float(x - exact[0]) for x in exact], atol=1e-4)


def test_many_empty_slots_do_not_add_up_to_an_error():
    counts = np.zeros(20_000, int)
    counts[:3] = 5, 1, 9
    exact = float(oracles.finite_log_prob(counts, 10, 2, 0.5))
    assert density.finite_log_prob(counts, 10, 2.0, 0.5) == pytest.approx(exact, rel=2e-6)


def test_the_singleton_weight_is_the_last_rows_rate_of_new_features():
    for num_rows, point in itertools.product([1, 2, N], IBP_POINTS):
        exact = float(oracles.mp.log(oracles.new_feature_rate(num_rows - 1, *point)))
        value = density.log_singleton_weight(num_rows, *point)
        assert value == pytest.approx(exact, rel=2e-6, abs=1e-6)
