"""What the sweeps share: their conditions, and the redrawing of one slot of Z."""

from typing import Generic, NamedTuple

import jax.numpy as jnp
from jax import Array

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import ByRow, BySlot, Seed, T
from numpyro_ibp.core.parts import Priors
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.process.odds import SlotOdds
from numpyro_ibp.samplers import paths

_MOST_OPEN = 0.25  # of the empty slots, which bounds their cost
_SPARE = 4  # that are tried beyond need, so that a small α does not stop births


class Conditions(NamedTuple, Generic[T]):
    """What a sweep holds fixed."""

    counts: BySlot  # before it
    priors: Priors[T]
    dispersion: Array  # None if the law has none
    odds: SlotOdds
    shard: Shard


def open_chance(odds: SlotOdds, num_rows: int) -> Array:
    """That a sweep tries an empty slot. It tries about twice as many as the prior would fill."""
    slots = len(odds.birth)
    wanted = num_rows * jnp.exp(odds.birth).sum() / (slots if odds.pooled else 1)
    chance = jnp.minimum((2 * wanted + _SPARE) / slots, _MOST_OPEN)
    return chance / 4 if odds.ordered else chance  # a path costs about four scans of the rows


def open_slots(seed: Seed, counts: BySlot, odds: SlotOdds, num_rows: int) -> BySlot:
    """Those in use, and a few of the empty ones at random. A sweep need visit no other."""
    return (counts > 0) | (rng.uniform(seed, counts.shape) < open_chance(odds, num_rows))


def holders(seed: Seed, odds: SlotOdds, k: Array, gains: ByRow) -> ByRow:
    """Which rows hold slot k, at the odds of a slot in use. A gain may be infinite."""
    if odds.stays is None or odds.starts is None:
        return gains + odds.logits[k] + rng.logistic(seed, gains.shape) > 0
    moves = paths.moves_of(odds.logits[k], odds.stays[k])
    return paths.draw(seed, jnp.stack([-gains, gains]).clip(max=0), moves, odds.starts) > 0


def redraw(
    seed: Seed,
    odds: SlotOdds,
    counts: BySlot,
    k: Array,
    old: ByRow,
    gains: ByRow,
    shard: Shard,
    opened: BySlot | None = None,
) -> tuple[ByRow, BySlot]:
    """Redraw which rows hold slot k, given what each would gain in log likelihood.

    `holders` has the right law but for the odds of the empty slot, which a Metropolis
    test mends. So this step gives births and deaths too. Returns the slot and the new counts.

    Given `open_slots`, a closed slot stays empty, and an open one is likelier to be in use.
    """
    seeds = rng.stream(seed)
    logit = odds.logits[k]
    birth = odds.log_birth(k, (counts == 0).sum() - (counts[k] == 0))
    new = shard.real(holders(shard.own(next(seeds)), odds, k, gains + jnp.zeros(old.shape)), False)
    count = shard.sum(new.sum(dtype=counts.dtype))
    born = jnp.sign(count) - jnp.sign(counts[k])
    log_ratio = jnp.where((born == 0) | (birth == logit), 0, born * (birth - logit))
    if opened is not None:
        log_ratio -= born * jnp.log(open_chance(odds, shard.num_rows))
        log_ratio = jnp.where(opened[k], log_ratio, -jnp.inf)
    accept = jnp.log(rng.uniform(next(seeds))) < log_ratio
    return jnp.where(accept, new, old), counts.at[k].set(jnp.where(accept, count, counts[k]))
