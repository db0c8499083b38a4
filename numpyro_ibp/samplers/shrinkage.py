"""Slice sampling by shrinking an interval (Neal 2003), for independent scalars at once."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from numpyro_ibp import rng

# Enough to shrink any interval to nothing. Staying put after that keeps the step reversible.
_MAX_TRIES = 100


def step(
    seed: rng.Seed, log_ratio: Callable[[Array], Array], x: Array, low: Array, high: Array
) -> Array:
    """Redraw each entry of `x` within (low, high).

    `log_ratio(y)` is the log density at y less that at x, entry by entry: the caller can often
    compute that difference where float32 would round away either density's detail.
    """
    level = jnp.log(rng.uniform(seed, x.shape))

    def attempt(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        tries, y, low, high, done = carry
        y = jnp.where(done, y, low + (high - low) * rng.uniform(rng.fold(seed, tries), x.shape))
        done = done | (log_ratio(y) > level) | (y == x)
        return tries + 1, y, jnp.where(y < x, y, low), jnp.where(y < x, high, y), done

    start = (jnp.array(1), x, low, high, jnp.zeros(x.shape, bool))
    _, y, _, _, done = lax.while_loop(
        lambda carry: ~carry[4].all() & (carry[0] <= _MAX_TRIES), attempt, start
    )
    return jnp.where(done, y, x)


def sweep(
    seed: rng.Seed, log_density: Callable[[Array], Array], x: Array, width: float = 4.0
) -> Array:
    """Redraw the entries of a vector in turn, each within a window placed at random around it.

    It is one flat loop, so that `log_density`, which may be a whole model, is compiled once.
    The first pass, at entry -1, only evaluates the start.
    """

    def attempt(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, i, tries, x, density, level, low, high = carry
        pick, drop, placing = rng.uniform(rng.fold(seed, count), (3,))
        shift = low + (high - low) * pick
        y = x + jnp.where(jnp.arange(len(x)) == i, shift, 0)
        proposed = log_density(y)
        accept = (i < 0) | (proposed - density > level)
        done = accept | (tries >= _MAX_TRIES)
        return (
            count + 1,
            i + done,
            jnp.where(done, 0, tries + 1),
            jnp.where(accept, y, x),
            jnp.where(accept, proposed, density),
            jnp.where(done, jnp.log(drop), level),
            jnp.where(done, -width * placing, jnp.where(shift < 0, shift, low)),
            jnp.where(done, width * (1 - placing), jnp.where(shift < 0, high, shift)),
        )

    zero = jnp.zeros((), x.dtype)
    start = (jnp.array(0), jnp.array(-1), jnp.array(0), x, zero, zero, zero, zero)
    return lax.while_loop(lambda carry: carry[1] < len(x), attempt, start)[3]
