import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_ibp.process.special import log_beta, log_rising_ratio, never_rising
from tests.oracles import mp

PRECISIONS = pytest.mark.parametrize(("x64", "rtol"), [(False, 2e-6), (True, 1e-11)])


@PRECISIONS
def test_log_rising_ratio_keeps_its_relative_accuracy(x64, rtol):
    starts, offsets = [2.0**-20, 1, 7.5, 1e6], [2.0**-12, 0.5, 30, 1e6]
    cases = list(itertools.product(starts, offsets, [0, 1, 2.5, 1e6]))
    exact = [float(mp.log(mp.rf(mp.mpf(x) + d, n) / mp.rf(x, n))) for x, d, n in cases]
    with jax.enable_x64(x64):
        found = log_rising_ratio(*np.array(cases).T)
    np.testing.assert_allclose(found, exact, rtol=rtol)


@PRECISIONS
def test_log_beta(x64, rtol):
    cases = list(itertools.product([2.0**-20, 0.25, 3, 1e6], repeat=2))
    exact = [float(mp.log(mp.beta(a, b))) for a, b in cases]
    with jax.enable_x64(x64):
        np.testing.assert_allclose(log_beta(*jnp.array(cases).T), exact, rtol=2 * rtol)


def test_never_rising_changes_values_but_not_gradients():
    values = jnp.array([3.0, 2.0, 2.25, 1.0])
    assert jax.jit(never_rising)(values).tolist() == [3, 2, 2, 1]
    np.testing.assert_array_equal(jax.jit(jax.jacobian(never_rising))(values), np.eye(4))
