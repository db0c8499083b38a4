"""What a sweep needs from each matrix prior: a weight for every slot, and the odds of a birth."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from numpyro_ibp import rng
from numpyro_ibp.process.density import log_singleton_weight
from numpyro_ibp.shard import Shard


class SlotOdds(NamedTuple):
    """Given these, a slot with m > 0 rows has log odds birth + (m − 1) · logit against being empty.

    An empty slot gets the weight that it would have with one row, so a birth leaves it valid.
    """

    logits: Array  # (slots,) log odds that a row holds a slot that is in use
    birth: Array  # (slots,) log odds of "only row n" against "empty"
    pooled: bool  # whether the free slots share those odds among them
    # For weights that integrate out: given m rows, one is Beta(m + a, N − m + b) for this (a, b).
    shapes: tuple[Array, Array] | None = None

    def log_birth(self, slot: Array, other_free: Array) -> Array:
        """The log odds of a birth in one slot, when `other_free` other slots are empty."""
        return self.birth[slot] - (jnp.log1p(other_free) if self.pooled else 0)


def _beta_logits(seed: rng.Seed, a: Array, b: Array) -> Array:
    logs = rng.log_gamma(seed, jnp.stack([a, b]))
    return logs[0] - logs[1]


def ibp(
    seed: rng.Seed, counts: Array, num_rows: int, alpha: Array, beta: Array, discount: Array
) -> SlotOdds:
    held = jnp.maximum(counts, 1)
    logits = _beta_logits(seed, held - discount, num_rows - held + beta + discount)
    birth = log_singleton_weight(num_rows, alpha, beta, discount)
    return SlotOdds(logits, jnp.full(counts.shape, birth), True, (-discount, beta + discount))


def finite(seed: rng.Seed, counts: Array, num_rows: int, alpha: Array, beta: Array) -> SlotOdds:
    a, held = alpha * beta / len(counts), jnp.maximum(counts, 1)
    logits = _beta_logits(seed, a + held, num_rows - held + beta)
    birth = jnp.log(a) - jnp.log(num_rows - 1 + beta)
    return SlotOdds(logits, jnp.full(counts.shape, birth), False, (a, beta))


def given(logits: Array) -> SlotOdds:
    """Slots whose weights are part of the state."""
    return SlotOdds(logits, logits, pooled=False)


def redraw(
    seed: rng.Seed, odds: SlotOdds, counts: Array, k: Array, old: Array, gains: Array, shard: Shard
) -> tuple[Array, Array]:
    """Redraw which rows hold slot k, given what each would gain in log likelihood.

    Independent draws have the right law but for the odds of the empty slot, which a Metropolis
    test mends. So this step gives births and deaths too. Returns the slot and the new counts.
    """
    seeds = rng.stream(seed)
    logit, birth = odds.logits[k], odds.log_birth(k, (counts == 0).sum() - (counts[k] == 0))
    new = shard.real(gains + logit + rng.logistic(shard.own(next(seeds)), old.shape) > 0, False)
    count = shard.sum(new.sum(dtype=counts.dtype))
    born = jnp.sign(count) - jnp.sign(counts[k])
    log_ratio = jnp.where((born == 0) | (birth == logit), 0, born * (birth - logit))
    accept = jnp.log(rng.uniform(next(seeds))) < log_ratio
    return jnp.where(accept, new, old), counts.at[k].set(jnp.where(accept, count, counts[k]))
