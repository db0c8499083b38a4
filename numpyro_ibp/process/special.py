"""Special functions that keep their relative accuracy, and their gradients', in float32.

At a million rows a log-gamma is about 10⁷ and float32 knows it to the nearest whole number, so
differences of log-gammas are never formed here by subtraction.
"""

import math
from collections.abc import Sequence
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from numpyro_ibp.core.axes import Num, Numbers, Weights
from numpyro_ibp.core.elementary import log1p

# Arguments are moved this far up, where the asymptotic series are good to about 1e-14.
SHIFT = 8

# log Γ(z) exceeds Stirling's formula by this polynomial in 1/z², divided by z.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)


def as_floats(*values: object) -> list[Array]:
    """The values as arrays of JAX's default floating-point type."""
    return [jnp.asarray(value, dtype=float) for value in values]


def polynomial(coefficients: Sequence[ArrayLike], x: Array) -> Array:
    """Σ coefficients[i] · xⁱ."""
    return reduce(lambda total, c: total * x + c, reversed(coefficients), jnp.zeros_like(x))


def exprel(x: Array) -> Array:
    """(eˣ − 1) / x, smooth through 0."""
    small = jnp.abs(x) < 0.25  # where the gradient cancels; 12 terms reach float64's rounding
    near = jnp.where(small, x, 0.0)
    far = jnp.where(small, 1.0, x)
    series = polynomial([1 / math.factorial(i + 1) for i in range(12)], near)
    return jnp.where(small, series, jnp.expm1(far) / far)


def logrel(x: Array) -> Array:
    """log(1 + x) / x, smooth through 0."""
    small = jnp.abs(x) < 0.25  # where the gradient cancels; 9 terms reach float64's rounding
    near = jnp.where(small, x, 0.0)
    far = jnp.where(small, 1.0, x)
    # log(1 + x) = 2 atanh(x / (2 + x)), whose series converges much faster.
    series = polynomial([2 / (2 * i + 1) for i in range(9)], (near / (2 + near)) ** 2)
    return jnp.where(small, series / (2 + near), jnp.log1p(far) / far)


@jax.jit
def log_rising_ratio(start: Num, offset: Num, length: Num) -> Array:
    """log[(start + offset)ₙ / (start)ₙ], where (x)ₙ = Γ(x + n) / Γ(x) and n is `length`.

    Needs start > 0, start + offset > 0 and length ≥ 0. The length need not be whole.
    """
    x, d, n = jnp.broadcast_arrays(*as_floats(start, offset, length))

    def step(x: Array, d: Array, n: Array) -> Array:
        # What the result loses when x grows by one.
        return jnp.log1p(d / x * (n / (x + d + n)))

    shifted = step(x[..., None] + jnp.arange(SHIFT), d[..., None], n[..., None]).sum(-1)
    x = x + SHIFT
    # Stirling's formula for the four log-gammas, grouped so that no term dwarfs the result.
    leading = n * jnp.log1p(d / (x + n)) + d * jnp.log1p(n / (x + d)) - (x - 0.5) * step(x, d, n)
    inverse = 1 / jnp.stack([x + n + d, x + n, x + d, x])
    # The four 1/(12z) are combined by hand, or a tiny offset would be lost in their rounding.
    first = _STIRLING[0] * (d * inverse[2]) * (n * inverse[1]) * (inverse[0] + inverse[3])
    rest = inverse**3 * polynomial(_STIRLING[1:], inverse**2)
    return shifted + leading + first + ((rest[0] - rest[1]) - (rest[2] - rest[3]))


def stirling_error(x: Array) -> Array:
    """log Γ(x + 1) less Stirling's formula for it, for x > 0."""
    large, small = jnp.maximum(x, SHIFT), jnp.minimum(x, SHIFT)
    direct = jax.lax.lgamma(small + 1) - (small + 0.5) * jnp.log(small) + small
    series = polynomial(_STIRLING, large**-2) / large
    return jnp.where(x > SHIFT, series, direct - math.log(2 * math.pi) / 2)


def deviance(x: Array, mean: Array) -> Array:
    """x log(x / mean) + mean − x, for positive arguments, which may be huge and close."""
    gap = (mean - x) / x
    near = abs(gap) < 0.5  # farther out, a difference of logs does not cancel
    log_ratio = jnp.where(near, log1p(jnp.where(near, gap, 0)), jnp.log(mean) - jnp.log(x))
    return mean - x - x * log_ratio


def log_beta(a: Numbers, b: Numbers) -> Array:
    """log B(a, b), for tiny and huge arguments alike."""
    return jnp.log(1 / a + 1 / b) - log_rising_ratio(1.0, a, b)


def logit_from_log(log_weights: Array) -> Array:
    """logit(π) from log π, without forming π."""
    return log_weights - jnp.log(-jnp.expm1(log_weights))


def never_rising(values: Weights) -> Weights:
    """Undo the rounding that lets a decreasing sequence rise, leaving gradients as they are."""
    fixed = jax.lax.stop_gradient(values)
    lowest = jax.lax.cummin(fixed, axis=values.ndim - 1)
    return values + jnp.where(lowest < fixed, lowest - fixed, 0.0)
