"""The priors of the large sites, which a sampler sees only through a few sums."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import AnyArray, Arrays, Pair, Seed, Shape
from numpyro_ibp.core.elementary import log1p
from numpyro_ibp.likelihoods import intervals, truncated


class Normal(NamedTuple):
    loc: Array
    scale: Array

    def draw(self, seed: Seed, shape: Shape) -> Array:
        return self.loc + self.scale * rng.normal(seed, shape)

    def fill(self, seed: Seed, old: Array, active: Array) -> Array:
        """With the entries that are not active drawn, given the others."""
        return jnp.where(active, old, self.draw(seed, old.shape))

    def given(self, seed: Seed, slope: Array, curvature: Array) -> "Normal":
        """A mixture of Normals would draw one of them here, given a quadratic log likelihood."""
        return self

    def slab(self, seed: Seed, slope: Array, curvature: Array) -> Pair:
        """The log likelihood gained over zero, with the value integrated out, and a draw of it."""
        loc, scale = self
        precision = curvature + scale**-2
        rest = slope - curvature * loc
        gain = loc * (slope + rest) + rest**2 / precision - log1p(curvature * scale**2)
        noise = rng.normal(seed, slope.shape)
        return gain / 2, loc + rest / precision + noise * lax.rsqrt(precision)

    def sums(self, x: AnyArray, active: AnyArray | bool) -> Arrays:
        """Over the active entries of a matrix whose `loc` is fixed; by column if the scale is."""
        active = jnp.broadcast_to(active, x.shape).astype(x.dtype)
        axis = 0 if self.scale.ndim else None
        return active.sum(axis), (active * (x - self.loc) ** 2).sum(axis)

    def log_density(self, count: Array, squares: Array) -> Array:
        terms = count * jnp.log(math.sqrt(2 * math.pi) * self.scale) + squares / (2 * self.scale**2)
        return -terms.sum()

    def change(self, old: "Normal", count: Array, squares: Array) -> Array:
        """`log_density` less the old prior's, free of the rounding of its huge terms."""
        step = jnp.log1p((self.scale - old.scale) / old.scale)
        return -(count * step + squares / (2 * old.scale**2) * jnp.expm1(-2 * step)).sum()


class PositiveNormal(Normal):
    """Its positive part."""

    def draw(self, seed: Seed, shape: Shape) -> Array:
        return self.slab(seed, jnp.zeros(shape), jnp.zeros(()))[1]

    def slab(self, seed: Seed, slope: Array, curvature: Array) -> Pair:
        law = truncated.slab(slope, curvature, *self)
        return jnp.asarray(law.gain), jnp.asarray(law.draw(rng.uniform(seed, slope.shape)))

    def log_density(self, count: Array, squares: Array) -> Array:
        return super().log_density(count, squares) - (count * _log_mass(self)).sum()

    def change(self, old: Normal, count: Array, squares: Array) -> Array:
        masses = count * (_log_mass(self) - _log_mass(old))
        return super().change(old, count, squares) - masses.sum()


def _log_mass(law: Normal) -> AnyArray:
    return intervals.log_cdf(law.loc / law.scale)


class Gamma(NamedTuple):
    shape: Array
    rate: Array

    def draw(self, seed: Seed, shape: Shape) -> Array:
        logs = rng.log_gamma(seed, jnp.broadcast_to(self.shape, shape))
        return positive(jnp.exp(logs - jnp.log(self.rate)))

    def fill(self, seed: Seed, old: Array, active: Array) -> Array:
        return jnp.where(active, old, self.draw(seed, old.shape))

    def renew(self, seed: Seed, old: Array) -> Array:
        """A draw, but the old value where its first try fails, which is exact too, and cheaper."""
        logs = rng.log_gamma(seed, jnp.broadcast_to(self.shape, old.shape), once=True)
        return jnp.where(logs == jnp.inf, old, positive(jnp.exp(logs - jnp.log(self.rate))))

    def sums(self, x: AnyArray, active: AnyArray | bool) -> Arrays:
        active = jnp.broadcast_to(active, x.shape).astype(x.dtype)
        axis = 0 if self.shape.ndim or self.rate.ndim else None
        logs = jnp.log(jnp.where(active > 0, x, 1))
        return active.sum(axis), (active * x).sum(axis), logs.sum(axis)

    def _constant(self) -> Array:
        return self.shape * jnp.log(self.rate) - lax.lgamma(self.shape)

    def log_density(self, count: Array, total: Array, logs: Array) -> Array:
        return (count * self._constant() - self.rate * total + (self.shape - 1) * logs).sum()

    def change(self, old: "Gamma", count: Array, total: Array, logs: Array) -> Array:
        terms = count * (self._constant() - old._constant()) - (self.rate - old.rate) * total
        return (terms + (self.shape - old.shape) * logs).sum()


def positive(x: Array) -> Array:
    """Values too small for a float stand at a floor, far below any effect on a rate."""
    return jnp.maximum(x, 1e12 * jnp.finfo(x.dtype).tiny)  # a count over it must not overflow


Law = Normal | Gamma
