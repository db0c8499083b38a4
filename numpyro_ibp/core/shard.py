"""One device's share of the rows.

A sweep is written for a shard, and sums over rows go through it. On one device the shard is all
the rows and those sums are left as they are, so the same code runs on one device and on many.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import Seed, Size

Gather = Callable[[object], list]  # on the host: every process's value, with tuples as lists


@dataclass(frozen=True)
class Shard:
    num_rows: int  # of all shards together
    axis: str | None = None  # the mesh axis over which the rows are split
    size: Size | None = None  # how many of this shard's rows are real; the rest are padding

    def sum(self, parts: PyTree[Array]) -> PyTree[Array]:
        """Each shard's part, added over the shards."""
        return parts if self.axis is None else lax.psum(parts, self.axis)

    def gather(self, part: Array) -> Array:
        """Each shard's part, along a new first axis."""
        return part[None] if self.axis is None else lax.all_gather(part, self.axis)

    @property
    def index(self) -> Size:
        return 0 if self.axis is None else lax.axis_index(self.axis)

    def own(self, seed: Seed) -> Seed:
        """A seed for this shard's rows alone. Any other seed is the same on every shard."""
        return seed if self.axis is None else rng.fold(seed, self.index)

    def real(self, values: Array, padding: float = 0) -> Array:
        """The values, with `padding` in the rows that only make up the shard's length."""
        if self.size is None:
            return values
        real = jnp.arange(len(values)) < self.size
        return jnp.where(real.reshape(-1, *[1] * (values.ndim - 1)), values, padding)
