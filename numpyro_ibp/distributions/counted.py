"""A matrix prior at a sampler's present counts, with the sticks if it needs them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ibp.core.axes import BySlot, Seed
from numpyro_ibp.distributions.binary_matrix import BinaryMatrix
from numpyro_ibp.process import sticks
from numpyro_ibp.process.odds import SlotOdds


class Counted(NamedTuple):
    fn: BinaryMatrix
    counts: BySlot
    sticks: BySlot | None = None
    transitions: Array | None = None  # which take the counts' place, if the rows are ordered

    @classmethod
    def at(cls, fn: BinaryMatrix, Z: Array, sticks: BySlot | None = None) -> "Counted":
        return cls(fn, Z.sum(0).astype(int), sticks, fn.count(Z) if fn.is_ordered else None)

    @classmethod
    def start(cls, fn: BinaryMatrix, Z: Array) -> "Counted":
        held = sticks.init(Z.sum(0), fn.num_rows, fn.alpha) if fn.holds_sticks else None
        return cls.at(fn, Z, held)

    @property
    def _seen(self) -> Array:
        return self.counts if self.transitions is None else self.transitions

    def redraw_sticks(self, seed: Seed, moving: Array | bool = True) -> tuple["Counted", Array]:
        """Redraw all sticks but the last. The caller must put the slots in the order returned."""
        assert self.sticks is not None
        new = sticks.redraw_larger(seed, self.sticks, self.counts, self.fn.num_rows)
        new = jnp.where(moving, new, self.sticks)
        order = jnp.argsort(-new)
        return Counted(self.fn, self.counts[order], new[order]), order

    def redraw_last_stick(self, seed: Seed) -> "Counted":
        fn, counts, old, _ = self
        assert old is not None
        return Counted(fn, counts, sticks.redraw_smallest(seed, old, counts, fn.num_rows, fn.alpha))

    def odds(self, seed: Seed) -> SlotOdds:
        if self.sticks is not None:
            return SlotOdds(logits := sticks.logits(self.sticks), logits)
        return self.fn.slot_odds(jax.random.wrap_key_data(seed, impl="threefry2x32"), self._seen)

    def log_kernel(self, fn: BinaryMatrix) -> Array:
        """The log density of other parameters, up to a constant."""
        if self.sticks is None:
            return fn.log_kernel(self._seen, self.fn)
        return sticks.log_kernel(self.sticks, self.counts, fn.num_rows, self.fn.alpha, fn.alpha)

    def move_to(self, fn: BinaryMatrix) -> "Counted":
        """Take up new parameters, along the path on which `log_kernel` scored them."""
        old, counts, held, _ = self
        held = None if held is None else sticks.stretch(held, counts, old.alpha, fn.alpha)
        return self._replace(fn=fn, sticks=held)

    def log_density(self) -> Array:
        """log P(Z), or the joint density of Z and the log sticks where those are held."""
        if self.sticks is None:
            return self.fn.log_prob_of_counts(self._seen)
        return sticks.log_density(self.sticks, self.counts, self.fn.num_rows, self.fn.alpha)

    def tail_mass(self) -> Array:
        if self.sticks is None:
            return self.fn.tail_mass()
        return -jnp.expm1(-self.fn.num_rows * self.fn.alpha * jnp.exp(self.sticks[-1]))
