"""A prior under which each feature has its own size in each view, or is absent from it.

The size is one of a grid, so it can be summed out. Given it, a value is Normal of that size or, as
often, of a tenth of it: a feature tends to act on some of a view's columns only.
"""

import os
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import log_softmax, logsumexp

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import AnyArray, Arrays, Pair, Seed, Shape
from numpyro_ibp.likelihoods.cells import dot
from numpyro_ibp.likelihoods.conjugate import Normal
from numpyro_ibp.likelihoods.intervals import log_pdf

_ABSENT = 1e-4  # a size that no data can tell from zero
_SIZES = np.append(_ABSENT, np.geomspace(float(os.environ.get("LEAST", 0.02)), 4, 10))
_SLIGHT = float(os.environ.get("SLIGHT", 0.1))
_SHARE_ABSENT = float(os.environ.get("ABSENT", 0.3))  # where there are several views
_SPREAD = float(os.environ.get("SPREAD", 1.2))  # of the log of a size, about its view's typical one
_BOTH = np.stack([_SIZES, _SLIGHT * _SIZES])[..., None]


class ByView(NamedTuple):
    logs: Array  # (sizes, views): the log probability of each
    member: Array  # (columns, views), of 0 and 1

    @classmethod
    def of(cls, typical: Array, member: AnyArray) -> "ByView":
        logs = log_softmax(-((jnp.log(_SIZES[1:, None] / typical) / _SPREAD) ** 2) / 2, axis=0)
        absent = _SHARE_ABSENT if member.shape[1] > 1 else 1e-30
        logs = jnp.pad(logs + np.log1p(-absent), ((1, 0), (0, 0)), constant_values=np.log(absent))
        return cls(logs, jnp.asarray(member, float))

    @property
    def overall(self) -> Normal:
        """A Normal of the same variance in each column."""
        variances = dot((_BOTH**2).mean(0)[:, 0], jnp.exp(self.logs))
        return Normal(jnp.zeros(()), jnp.sqrt(dot(self.member, variances)))

    def _spread(self, seed: Seed, logits: Array) -> Array:
        """A size for each view from its logits (..., views, sizes), repeated for its columns."""
        return dot(jnp.asarray(_SIZES)[rng.categorical(seed, logits)], self.member.T)

    def draw(self, seed: Seed, shape: Shape) -> Array:
        seeds, logits = rng.stream(seed), self.logs.T + jnp.zeros((*shape[:-1], 1, 1))
        factors = jnp.where(rng.uniform(next(seeds), shape) < 0.5, 1, _SLIGHT)
        return self._spread(next(seeds), logits) * factors * rng.normal(next(seeds), shape)

    def given(self, seed: Seed, slope: Array, curvature: Array) -> Normal:
        """One slot's Normal, drawn given its quadratic log likelihood with its values summed out."""
        seeds = rng.stream(seed)

        def terms(scale: AnyArray) -> Pair:
            """The likelihood's gain is the first times the exponential of the second."""
            root = lax.rsqrt(1 + curvature * scale**2)
            return root, (slope * scale * root) ** 2 / 2

        def odds(size: AnyArray) -> Arrays:
            (root, power), (slight_root, slight_power) = terms(size), terms(_SLIGHT * size)
            return root, slight_root * jnp.exp(slight_power - power), power

        whole, slight, power = odds(_SIZES[:, None])
        totals = dot(power + jnp.log(whole + slight), self.member)
        size = self._spread(next(seeds), (self.logs + totals).T)
        whole, slight, _ = odds(size)
        is_whole = rng.uniform(next(seeds), size.shape) * (whole + slight) < whole
        return Normal(jnp.zeros(()), jnp.where(is_whole, size, _SLIGHT * size))

    def sums(self, x: AnyArray, active: AnyArray | bool) -> Arrays:
        """Which slots count, and each one's log density at each size, in each view."""
        z = x[:, None] / _SIZES[:, None]
        slight = jnp.exp(-(_SLIGHT**-2 - 1) * z**2 / 2) / _SLIGHT
        terms = log_pdf(z) + jnp.log((1 + slight) / (2 * _SIZES[:, None]))
        return jnp.broadcast_to(active, x.shape)[:, :1], dot(terms, self.member)

    def log_density(self, active: Array, terms: Array) -> Array:
        return jnp.where(active, logsumexp(terms + self.logs, axis=1), 0).sum()

    def change(self, old: "ByView", active: Array, terms: Array) -> Array:
        terms -= terms.max(1, keepdims=True)
        return self.log_density(active, terms) - old.log_density(active, terms)
