"""Two functions that sweeps take of every cell, written so that XLA vectorises them.

On a CPU, XLA's own `log1p` slows the whole loop that holds it threefold, and its `erf_inv` uses it.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

_SHIFT = 6.0
_FARTHEST = 100.0
_DEGREE = 15


def log1p(x: Array) -> Array:
    """log(1 + x), with the rounding of the sum made good to first order."""
    total = jnp.maximum(1 + x, 0)  # the maximum keeps XLA from cancelling the ones below
    exact = (total == 0) | (total == jnp.inf)
    return jnp.log(total) + jnp.where(exact, 0, (x - (total - 1)) / jnp.where(exact, 1, total))


def _ratio(y: np.ndarray) -> np.ndarray:
    """The quantile of p over (2p − 1) / y, where y⁻² = `_SHIFT` − log 4p(1 − p). It is smooth."""
    variance = np.exp(_SHIFT - y**-2)
    gap = np.sqrt(1 - variance)
    return -special.ndtri(variance / (2 + 2 * gap)) * y / gap


_ENDS = np.array([_SHIFT + _FARTHEST, _SHIFT]) ** -0.5
_FIT = np.polynomial.Chebyshev.interpolate(_ratio, _DEGREE, _ENDS)
_POWERS = np.polynomial.chebyshev.cheb2poly(_FIT.coef).tolist()


def normal_quantile(p: Array) -> Array:
    """The standard normal's, to within 2 parts in 10⁶, for 10⁻³⁷ ≤ p < 1."""
    root = jnp.sqrt(_SHIFT - jnp.log(4 * p * (1 - p)))
    shift, stretch = map(float, _FIT.mapparms())
    y = shift + stretch * root / jnp.maximum(root**2, 1)
    total = _POWERS[-1]
    for coefficient in _POWERS[-2::-1]:
        total = total * y + coefficient
    return (2 * p - 1) * root * total
