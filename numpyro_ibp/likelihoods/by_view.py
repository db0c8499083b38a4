"""A prior under which each feature has a size of its own, and may be absent from a view.

Its values are Normal of that size. The size is one of a grid, so that it can be summed out. All
views share it: given one each, features drift apart by view, and predict a missing view worse.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import log_softmax, logsumexp

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import AnyArray, Arrays, Pair, Seed, Shape
from numpyro_ibp.likelihoods.cells import dot
from numpyro_ibp.likelihoods.conjugate import Normal

# The first stands for absence: no data can tell it from zero.
_SIZES = np.append(1e-4, np.geomspace(0.02, 4, 10))
_ABSENT = 0.3  # the chance of that, where there are several views
_SPREAD = 1.2  # of the log of a size, about the typical one


class ByView(NamedTuple):
    logs: Array  # the log probability of each size but the first
    member: Array  # (columns, views), of 0 and 1

    @classmethod
    def of(cls, typical: Array, member: AnyArray) -> "ByView":
        logs = log_softmax(-((jnp.log(_SIZES[1:] / typical) / _SPREAD) ** 2) / 2)
        return cls(logs, jnp.asarray(member, float))

    @property
    def overall(self) -> Normal:
        """A Normal of the same variance, in a view that has the feature."""
        return Normal(jnp.zeros(()), jnp.sqrt(dot(_SIZES[1:] ** 2, jnp.exp(self.logs))))

    def _over_views(self, terms: Array) -> Pair:
        """From log likelihoods (..., sizes, views): each size's, and its log odds in each view."""
        if self.member.shape[1] == 1:
            return terms[..., 1:, 0], jnp.full_like(terms[..., 1:, :], jnp.inf)
        out = terms[..., :1, :] + math.log(_ABSENT)
        within = terms[..., 1:, :] + math.log1p(-_ABSENT)
        return jnp.logaddexp(out, within).sum(-1), within - out

    def _sizes(self, seed: Seed, terms: Array) -> Array:
        """A draw of each column's."""
        seeds = rng.stream(seed)
        totals, odds = self._over_views(terms)
        place = rng.categorical(next(seeds), self.logs + totals)[..., None]
        odds = jnp.take_along_axis(odds, place[..., None], axis=-2)[..., 0, :]
        within = odds + rng.logistic(next(seeds), odds.shape) > 0
        sizes = jnp.where(within, jnp.asarray(_SIZES[1:])[place], _SIZES[0])
        return sizes[..., self.member.argmax(1)]

    def draw(self, seed: Seed, shape: Shape) -> Array:
        seeds = rng.stream(seed)
        even = jnp.zeros((*shape[:-1], len(_SIZES), self.member.shape[1]))
        return self._sizes(next(seeds), even) * rng.normal(next(seeds), shape)

    def fill(self, seed: Seed, old: Array, active: Array) -> Array:
        return jnp.where(active, old, self.draw(seed, old.shape))

    def given(self, seed: Seed, slope: Array, curvature: Array) -> Normal:
        """One slot's Normal, drawn given a quadratic log likelihood with the values summed out."""
        narrowing = 1 + curvature * _SIZES[:, None] ** 2
        gains = ((slope * _SIZES[:, None]) ** 2 / narrowing - jnp.log(narrowing)) / 2
        return Normal(jnp.zeros(()), self._sizes(seed, dot(gains, self.member)))

    def sums(self, x: AnyArray, active: AnyArray | bool) -> Arrays:
        """Which slots count, and each one's log density at each size."""
        squares = dot(x**2, self.member)[:, None]
        sizes = _SIZES[:, None]
        terms = -squares / (2 * sizes**2) - self.member.sum(0) * np.log(
            math.sqrt(2 * math.pi) * sizes
        )
        return jnp.broadcast_to(active, x.shape)[:, 0], self._over_views(terms)[0]

    def log_density(self, active: Array, terms: Array) -> Array:
        return jnp.where(active, logsumexp(terms + self.logs, axis=1), 0).sum()

    def change(self, old: "ByView", active: Array, terms: Array) -> Array:
        terms -= terms.max(1, keepdims=True)
        return self.log_density(active, terms) - old.log_density(active, terms)
