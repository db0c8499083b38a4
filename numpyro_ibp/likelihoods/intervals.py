"""A standard normal within an interval: its probability, and a draw. `xp` is NumPy or JAX's."""

import math
from types import ModuleType

import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special

from numpyro_ibp.core.axes import AnyArray
from numpyro_ibp.core.elementary import normal_quantile

FAR = 12.0  # the tail beyond this is near the least float32
_NARROW = 0.02  # of a width times its distance, below which a difference of tails loses digits


def special(xp: ModuleType) -> ModuleType:
    return scipy.special if xp is np else jax.scipy.special


def log_pdf(z: AnyArray) -> AnyArray:
    return -(z**2 + math.log(2 * math.pi)) / 2


def log_cdf(z: AnyArray, xp: ModuleType = jnp) -> AnyArray:
    """With one logarithm, where JAX's own has three. Far out it is right to 5 parts in 10⁶."""
    far = z < -FAR
    inverse = -1 / xp.minimum(z, -FAR)
    series = inverse * (1 - inverse**2 + 3 * inverse**4)
    near = special(xp).erfc(-xp.maximum(z, -FAR) / math.sqrt(2)) / 2
    return xp.log(xp.where(far, series, near)) + xp.where(far, log_pdf(z), 0)


def _lower_side(
    low: AnyArray, high: AnyArray, xp: ModuleType
) -> tuple[AnyArray, AnyArray, AnyArray, AnyArray]:
    """Mirrored to where tails keep their digits: the sign, the upper bound, its log cdf, and the
    share of that cdf that lies within the interval."""
    flip = low + high > 0
    low, high = xp.where(flip, -high, low), xp.where(flip, -low, high)
    below = log_cdf(high, xp)
    share = xp.maximum(-xp.expm1(log_cdf(low, xp) - below), 1e-20)
    return xp.where(flip, -1.0, 1.0), high, below, share


def log_mean_pdf(low: AnyArray, high: AnyArray, width: AnyArray, xp: ModuleType = jnp) -> AnyArray:
    """The log of the probability over the width, which is given apart since it may be tiny."""
    middle = (low + high) / 2
    narrow = width * (1 + abs(middle)) < _NARROW
    wide = log_mass(low, high, xp) - xp.log(xp.where(narrow, 1, width))
    return xp.where(narrow, log_pdf(middle) + (middle**2 - 1) * width**2 / 24, wide)


def log_mass(low: AnyArray, high: AnyArray, xp: ModuleType = jnp) -> AnyArray:
    _, _, below, share = _lower_side(low, high, xp)
    return below + xp.log(share)


def draw_below(log_share: AnyArray, high: AnyArray, below: AnyArray, xp: ModuleType) -> AnyArray:
    """The point whose cdf is this share of that of `high`, whose log cdf is `below`."""
    level = xp.clip(xp.exp(log_share + below), 1e-37, 1 - xp.finfo(below.dtype).epsneg)
    # Far out, the tail is Rayleigh's to within 1%.
    far = -xp.sqrt(high**2 - 2 * log_share)
    near = scipy.special.ndtri(level) if xp is np else normal_quantile(jnp.asarray(level))
    return xp.minimum(xp.where(log_share + below > -80, near, far), high)


def draw(uniform: AnyArray, low: AnyArray, high: AnyArray, xp: ModuleType = jnp) -> AnyArray:
    sign, top, below, share = _lower_side(low, high, xp)
    log_share = xp.log(1 - share + share * uniform)
    return xp.clip(sign * draw_below(log_share, top, below, xp), low, high)
