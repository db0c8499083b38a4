"""A diagonal metric for HMC that follows Z.

A feature's posterior precision grows with the rows that hold it. A metric adapted while its slot
was empty is far too wide after a birth, and HMC then rejects everything. So each precision is
base + rate · holders, the number of rows that bear on the entry, which HMC holds fixed.

The base and the rate are learned in warm-up from squared gradients, whose mean under the target
is the precision.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from numpyro_ibp.core.axes import AnyArray, Shape


class Precision(NamedTuple):
    """Both parts have length 1 along the axes over which the holders vary."""

    base: Array
    rate: Array

    def at(self, holders: AnyArray) -> Array:
        return self.base + self.rate * holders


def init(shape: Shape, holders: AnyArray) -> Precision:
    ones = jnp.ones([1 if n > 1 else size for size, n in zip(shape, holders.shape, strict=True)])
    return Precision(ones, ones)


def adapt(precision: Precision, holders: AnyArray, gradient: Array, iteration: Array) -> Precision:
    """Move each part towards the squared gradients of the entries for which it is responsible."""
    total = precision.at(holders)
    surprise = jnp.nan_to_num(gradient**2 / total, nan=1.0)
    pooled = tuple(axis for axis, size in enumerate(holders.shape) if size > 1)
    step = jnp.maximum(4 / (iteration + 5), 0.02)  # forgets the start fast, and goes on following Z

    def update(part: Array, share: Array) -> Array:
        # A part that nothing depends on, such as the rate while all slots are empty, stays put.
        seen, expected = (x.sum(pooled, keepdims=True) + 0.1 for x in (share * surprise, share))
        return part * (1 - step + step * jnp.minimum(seen / expected, 100))  # caps a wild gradient

    share = precision.base / total
    return Precision(update(precision.base, share), update(precision.rate, 1 - share))
