"""Slice sampling by shrinking an interval (Neal 2003).

The points that the method would try depend only on the earlier ones having failed. So they are
listed in advance and scored in one batch, which costs far less than a loop of tiny operations.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpyro.distributions import Distribution

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import Fn, Pair, Seed, Shape

# Each try about halves the interval. Staying put if all fail keeps the step reversible.
_TRIES = 23  # the bits of a float32


def step(
    seed: Seed, log_density: Fn, x: Array, low: Array, high: Array, batched: bool = True
) -> Array:
    """Redraw each entry of `x` within (low, high). `log_density` works entry by entry.

    Unbatched, the points are scored one by one until the step is decided, which suits a costly
    density of one number.
    """
    uniforms = rng.uniform(seed, (1 + _TRIES, *x.shape))

    def shrink(interval: Pair, u: Array) -> tuple[Pair, Array]:
        low, high = interval
        y = low + (high - low) * u
        return (jnp.where(y < x, y, low), jnp.where(y < x, high, y)), y

    points = jnp.concatenate([lax.scan(shrink, (low, high), uniforms[1:])[1], x[None]])
    if not batched:
        level = log_density(x) + jnp.log(uniforms[0])

        def fails(i: Array) -> Array:
            return (i < _TRIES) & ~(log_density(points[i]) > level)

        return points[lax.while_loop(fails, lambda i: i + 1, jnp.array(0))]
    densities = jax.vmap(log_density)(points)
    inside = densities - densities[-1] > jnp.log(uniforms[0])
    first = inside.at[-1].set(True).argmax(0)
    return jnp.take_along_axis(points, first[None], axis=0)[0]


def factors(seed: Seed, log_density: Fn, shape: Shape, batched: bool = True) -> Array:
    """A factor for each entry, given the density of its log. The window spans a ratio of e²."""
    seeds = rng.stream(seed)
    low = -2 * rng.uniform(next(seeds), shape)
    return jnp.exp(step(next(seeds), log_density, jnp.zeros_like(low), low, low + 2, batched))


def prior_change(prior: Distribution, old: Array, new: Array) -> Array:
    """Of the log density of independent entries; −∞ if one has left the support."""
    inside = prior.support(new)
    change = prior.log_prob(jnp.where(inside, new, old)) - prior.log_prob(old)
    return jnp.where(inside, change, -jnp.inf).sum()


def positive(seed: Seed, prior: Distribution, gain: Fn, x: Array, batched: bool = True) -> Array:
    """Redraw independent positive entries on the log scale, given their prior and likelihood."""

    def log_density(t: Array) -> Array:
        new = x * jnp.exp(t)
        inside = prior.support(new)
        log_prior = prior.log_prob(jnp.where(inside, new, x))
        return jnp.where(inside, log_prior + gain(new) + t, -jnp.inf)

    return x * factors(seed, log_density, jnp.shape(x), batched)


def sweep(seed: Seed, log_density: Fn, x: Array, width: float = 4.0, batched: bool = True) -> Array:
    """Redraw the entries of a vector in turn, each within a window placed at random around it."""
    lows = x - width * rng.uniform(seed, x.shape)  # generous, since a window can only shrink

    def visit(i: Array, x: Array) -> Array:
        def along(y: Array) -> Array:
            return log_density(jnp.where(jnp.arange(len(x)) == i, y, x))

        return x.at[i].set(step(rng.fold(seed, i), along, x[i], lows[i], lows[i] + width, batched))

    return lax.fori_loop(0, len(x), visit, x)
