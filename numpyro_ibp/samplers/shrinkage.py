"""Slice sampling by shrinking an interval (Neal 2003).

The points that the method would try depend only on the earlier ones having failed. So they are
listed in advance and scored in one batch, which costs far less than a loop of tiny operations.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_ibp import rng

# Each try about halves the interval. Staying put if all fail keeps the step reversible.
_TRIES = 23


def step(
    seed: rng.Seed, log_density: Callable[[Array], Array], x: Array, low: Array, high: Array
) -> Array:
    """Redraw each entry of `x` within (low, high). `log_density` works entry by entry."""
    uniforms = rng.uniform(seed, (1 + _TRIES, *x.shape))

    def shrink(interval: tuple[Array, Array], u: Array) -> tuple[tuple[Array, Array], Array]:
        low, high = interval
        y = low + (high - low) * u
        return (jnp.where(y < x, y, low), jnp.where(y < x, high, y)), y

    points = jnp.concatenate([lax.scan(shrink, (low, high), uniforms[1:])[1], x[None]])
    densities = jax.vmap(log_density)(points)
    inside = densities - densities[-1] > jnp.log(uniforms[0])
    first = inside.at[-1].set(True).argmax(0)
    return jnp.take_along_axis(points, first[None], axis=0)[0]


def sweep(
    seed: rng.Seed, log_density: Callable[[Array], Array], x: Array, width: float = 4.0
) -> Array:
    """Redraw the entries of a vector in turn, each within a window placed at random around it."""
    lows = x - width * rng.uniform(seed, x.shape)

    def visit(i: Array, x: Array) -> Array:
        def along(y: Array) -> Array:
            return log_density(jnp.where(jnp.arange(len(x)) == i, y, x))

        return x.at[i].set(step(rng.fold(seed, 1 + i), along, x[i], lows[i], lows[i] + width))

    return lax.fori_loop(0, len(x), visit, x)
