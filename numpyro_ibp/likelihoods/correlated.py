"""Factors that are normal in each row, with an inverse Wishart covariance that is summed out.

With ν + K degrees of freedom for K slots, any of the slots have the same law as they would alone.
So the empty slots integrate out, and the truncation changes nothing. ν is one of a grid, and is
summed out too, so that factors with no sign of correlation are held near none.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import logsumexp

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import AnyArray, Arrays, Pair, Seed, Shape
from numpyro_ibp.likelihoods.cells import dot
from numpyro_ibp.likelihoods.conjugate import Normal

# ν − 1, in rows' worth. A variance has a mean of 1, and a correlation a deviation of 0.3 to 0.04.
STRENGTHS = np.array([8.0, 64.0, 512.0])


def _roots(A: AnyArray, used: AnyArray) -> tuple[Array, Array]:
    """For each strength c: the Cholesky factor of I + A Aᵀ / c, and the log density of A."""
    slots, rows = A.shape
    A = jnp.where(used[:, None], A, 0)
    roots = jnp.linalg.cholesky(jnp.eye(slots) + dot(A, A.T) / STRENGTHS[:, None, None])
    freedom = STRENGTHS[:, None] + 1 + jnp.cumsum(used)
    terms = lax.lgamma((freedom + rows) / 2) - lax.lgamma(freedom / 2)
    terms -= rows * np.log(math.pi * STRENGTHS[:, None]) / 2
    logs = jnp.log(jnp.diagonal(roots, axis1=1, axis2=2)).sum(1)
    return roots, (used * terms).sum(1) - (freedom[:, -1] + rows) * logs


def _inverse(lower: Array) -> Array:
    """By substitution. LAPACK would start threads of its own, and crawl beside the chains'."""

    def row(inverse: Array, k: Array) -> tuple[Array, None]:
        return inverse.at[k].set(((places == k) - dot(lower[k], inverse)) / lower[k, k]), None

    places = jnp.arange(len(lower))
    return lax.scan(row, jnp.zeros_like(lower), places)[0]


class Regressions(NamedTuple):
    """A draw of the precision, as Tᵀ T. Each row of T regresses a slot on those before it, where
    the slots in use come first."""

    T: Array
    used: Array
    strength: Array

    def given(self, k: Array, A: Array) -> Normal:
        """The law of a slot in use, given the others in use."""
        column = jnp.where(self.used, self.T[:, k], 0)
        precisions = dot(column, self.T)
        own = jnp.where(self.used[k], precisions[k], 1)
        return Normal(A[k] - dot(precisions, A) / own, lax.rsqrt(own))

    def complete(self, seed: Seed, A: Array) -> Array:
        """With the empty slots drawn given the others."""
        used = self.used[:, None]
        rest = rng.normal(seed, A.shape) - dot(self.T, jnp.where(used, A, 0))
        system = jnp.where(used | used.T, jnp.eye(len(A)), self.T)
        return jnp.where(used, A, dot(_inverse(system), rest))

    def covariance(self) -> Array:
        """Of the slots in use, and the identity elsewhere."""
        used = self.used[:, None]
        root = _inverse(jnp.where(used & used.T, self.T, jnp.eye(len(used))))
        return dot(root, root.T)

    def rescaling(self) -> Pair:
        """For `samplers.rescale`, when the covariance shrinks with its factor: the power of the
        factor in the density, and the cost of its square."""
        return self.strength + 1 + len(self.T), self.strength * (self.T**2).sum(0) / 2


class Correlated(NamedTuple):
    """The prior of (slots, rows), as `conjugate`'s are."""

    overall: Normal = Normal(np.zeros(()), np.ones(()))  # type: ignore[arg-type]

    def regressions(self, seed: Seed, A: Array, used: Array) -> Regressions:
        """By Bartlett's decomposition, given the slots in use."""
        seeds = rng.stream(seed)
        rank = jnp.where(used, used.cumsum(), used.sum() + (~used).cumsum())
        roots, densities = _roots(A, used)
        place = rng.categorical(next(seeds), densities)
        strength = jnp.asarray(STRENGTHS, float)[place]
        freedom = strength + 1 + rank + A.shape[1] * used
        diagonal = jnp.sqrt(2 * jnp.exp(rng.log_gamma(next(seeds), freedom / 2)))
        noise = rng.normal(next(seeds), (len(A), len(A)))
        B = jnp.where(rank < rank[:, None], noise, 0) + jnp.diag(diagonal)
        T = jnp.where(used[:, None], dot(B, _inverse(roots[place])), B) * lax.rsqrt(strength)
        return Regressions(T, used, strength)

    def fill(self, seed: Seed, old: Array, active: Array) -> Array:
        seeds = rng.stream(seed)
        return self.regressions(next(seeds), old, active[:, 0]).complete(next(seeds), old)

    def draw(self, seed: Seed, shape: Shape) -> Array:
        return self.fill(seed, jnp.zeros(shape), jnp.zeros((shape[0], 1), bool))

    def sums(self, x: AnyArray, active: AnyArray | bool) -> Arrays:
        """The log density itself, since this prior has no parameter."""
        used = jnp.broadcast_to(active, x.shape)[:, 0]
        return (logsumexp(_roots(x, used)[1]) - math.log(len(STRENGTHS)),)

    def log_density(self, total: Array) -> Array:
        return total

    def change(self, old: "Correlated", total: Array) -> Array:
        return jnp.zeros(())
