"""Random numbers that fuse into the arithmetic that uses them.

On CPU, JAX's Threefry costs three times the two matrix products of a sweep, and each call site
adds a loop to compile. So an iteration draws one 64-bit seed from its JAX key, and expands
it with a keyed integer hash of the position in the array.
"""

import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from numpyro_ibp.core.axes import Arrays, Seed, Shape
from numpyro_ibp.core.elementary import log1p, normal_quantile


def seed_of(key: Array) -> Seed:
    """From a JAX key of any kind, some of which have four words."""
    return jax.random.key_data(key)[:2]


def split(key: Array) -> tuple[Array, Seed]:
    """The next JAX key, and a seed."""
    key, other = jax.random.split(key)
    return key, seed_of(other)


def _mix(x: Array) -> Array:
    # The shifts and multipliers are those of MurmurHash3's finaliser (Appleby).
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def fold(seed: Seed, index: ArrayLike) -> Seed:
    """A seed for each index. Nested folds make a polynomial of their indices, so order counts."""
    # Any large odd words would do. A full hash would be compiled into every loop that draws.
    base, step = np.array([[0x2C9277B3, 0xAC564B07], [0x9E3779B9, 0xBB67AE85]], np.uint32)
    return seed * base + (jnp.asarray(index).astype(jnp.uint32) + 1) * step


def stream(seed: Seed) -> Iterator[Seed]:
    """As many seeds as a step asks for. In the body of a JAX loop, fold in the turn as well."""
    return (fold(seed, index) for index in itertools.count())


def _places(shape: Shape) -> Array:
    return lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)


def _integers(seed: Seed, position: Array, bits: int) -> Array:
    word = _mix(_mix(position ^ seed[0]) + seed[1])
    return (word >> (32 - bits)).astype(jnp.int32).astype(float)


def uniform(seed: Seed, shape: Shape = ()) -> Array:
    """Uniform on the open unit interval, in steps of 2⁻³¹ near zero, so rare events stay rare."""
    u = (_integers(seed, _places(shape), 31) + 0.5) * 2.0**-31
    return jnp.minimum(u, 1 - jnp.finfo(u.dtype).epsneg)


def normal(seed: Seed, shape: Shape = ()) -> Array:
    # With 23 bits, float32 holds each midpoint exactly, and so none rounds to 0 or 1.
    return normal_quantile((_integers(seed, _places(shape), 23) + 0.5) * 2.0**-23)


def categorical(seed: Seed, logits: Array) -> Array:
    """One index along the last axis, which should be short: its running sum rounds."""
    sums = jnp.exp(logits - logits.max(-1, keepdims=True)).cumsum(-1)
    return (sums < uniform(seed, (*logits.shape[:-1], 1)) * sums[..., -1:]).sum(-1)


def _attempt(seed: Seed, turn: ArrayLike, d: Array) -> Array:
    """One try of Marsaglia and Tsang's method, for the log of Gamma(d + ⅓) / d. ∞ is a failure."""
    x = normal(fold(seed, turn), d.shape)
    y = x * lax.rsqrt(9 * d)
    proposal = 3 * log1p(y)
    bound = x**2 / 2 + d * (proposal - y * (3 + y * (3 + y)))
    accept = (y > -1) & (jnp.log(uniform(fold(seed, turn + 1), d.shape)) < bound)
    return jnp.where(accept, proposal, jnp.inf)


def log_gamma(seed: Seed, shape_parameter: Array, once: bool = False) -> Array:
    """Logs of Gamma draws, all entries at once. With `once`, up to 5% fail, and are ∞."""
    # Gamma(a) is Gamma(a + 1) · U^(1/a), which holds below a = 1 and cannot underflow in logs.
    d = shape_parameter + 2 / 3

    def again(carry: Arrays) -> Arrays:
        i, log_cube = carry
        return i + 2, jnp.where(jnp.isinf(log_cube), _attempt(seed, i, d), log_cube)

    if once:
        log_cube = _attempt(seed, 1, d)
    else:
        start: Arrays = jnp.array(1), jnp.where(jnp.isfinite(d), jnp.inf, jnp.zeros_like(d))
        log_cube = lax.while_loop(lambda carry: jnp.isinf(carry[1]).any(), again, start)[1]
    return jnp.log(d) + log_cube + jnp.log(uniform(seed, d.shape)) / shape_parameter


def logistic(seed: Seed, shape: Shape = ()) -> Array:
    """Standard logistic noise: `logit + noise > 0` is a Bernoulli draw."""
    return logistic_at(seed, _places(shape))


def logistic_at(seed: Seed, places: Array) -> Array:
    """Some entries of the flattened `logistic`, without the rest."""
    integer = _integers(seed, places, 32)
    # The sign comes apart from the size, so that both tails have the fine steps of `uniform`.
    tail = (abs(integer + 0.5)) * 2.0**-32
    return jnp.sign(integer + 0.5) * jnp.log(1 / tail - 1)
