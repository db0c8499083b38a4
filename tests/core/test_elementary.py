import jax
import numpy as np
import pytest
from scipy import special

from numpyro_ibp.core.elementary import log1p, normal_quantile


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_quantile_keeps_its_digits_into_both_tails(dtype):
    p = np.append(np.logspace(-37, -0.31, 20_000), 1 - np.logspace(-7, -0.31, 20_000)).astype(dtype)
    with jax.enable_x64(dtype == np.float64):
        np.testing.assert_allclose(
            jax.jit(normal_quantile)(p), special.ndtri(p.astype(float)), 3e-6
        )


def test_log1p_keeps_its_digits_under_jit_and_has_the_right_ends_and_slope():
    x = np.append(np.logspace(-30, 30, 20_000), -np.logspace(-30, -1e-6, 20_000)).astype(np.float32)
    np.testing.assert_allclose(jax.jit(log1p)(x), np.log1p(x.astype(float)), 3e-7)
    ends = np.array([-1, 0, np.inf, np.nan], np.float32)
    np.testing.assert_array_equal(jax.jit(log1p)(ends), [-np.inf, 0, np.inf, np.nan])
    np.testing.assert_allclose(jax.vmap(jax.grad(log1p))(x), 1 / (1 + x.astype(float)), 1e-6)
