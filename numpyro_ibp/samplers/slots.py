"""What a sweep needs from each matrix prior: a weight for every slot, and the odds of a birth."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from numpyro_ibp import rng
from numpyro_ibp.process.density import log_singleton_weight


class SlotOdds(NamedTuple):
    logits: Array  # (slots,) log odds that a row holds a slot that is in use
    birth: Array  # (slots,) log odds of "only row n" against "empty"
    pooled: bool  # whether the free slots share those odds among them


def _beta_logits(seed: rng.Seed, a: Array, b: Array) -> Array:
    logs = rng.log_gamma(seed, jnp.stack([a, b]))
    return logs[0] - logs[1]


def ibp(
    seed: rng.Seed, counts: Array, num_rows: int, alpha: Array, beta: Array, discount: Array
) -> SlotOdds:
    held = jnp.maximum(counts, 1)  # an empty slot has no weight, and its draw goes unused
    logits = _beta_logits(seed, held - discount, num_rows - held + beta + discount)
    birth = log_singleton_weight(num_rows, alpha, beta, discount)
    return SlotOdds(logits, jnp.full(counts.shape, birth), pooled=True)


def finite(seed: rng.Seed, counts: Array, num_rows: int, alpha: Array, beta: Array) -> SlotOdds:
    a = alpha * beta / len(counts)
    logits = _beta_logits(seed, a + counts, num_rows - counts + beta)
    birth = jnp.log(a) - jnp.log(num_rows - 1 + beta)
    return SlotOdds(logits, jnp.full(counts.shape, birth), pooled=False)


def given(logits: Array) -> SlotOdds:
    """Slots whose weights are part of the state."""
    return SlotOdds(logits, logits, pooled=False)
