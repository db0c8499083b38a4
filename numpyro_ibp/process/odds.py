"""The prior odds that samplers need: of a slot's rows, and of one entry given all the others."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import ByRow, BySlot, Num, Numbers, Seed
from numpyro_ibp.process.density import log_singleton_weight


class SlotOdds(NamedTuple):
    """Given these, a slot with m > 0 rows has log odds birth + (m − 1) · logit against being empty.

    An empty slot gets the weight that it would have with one row, so a birth leaves it valid.

    >>> odds = SlotOdds(logits=jnp.zeros(2), birth=jnp.full(2, -3.0))
    >>> float(odds.log_birth(0, other_free=1))
    -3.0
    """

    logits: BySlot  # log odds that a row holds a slot that is in use
    birth: BySlot  # log odds of "only row n" against "empty"
    pooled: bool = False  # whether the free slots share those odds among them
    # For weights that integrate out: given m rows, one is Beta(m + a, N − m + b) for this (a, b).
    shapes: tuple[Numbers, Numbers] | None = None
    # Under a Markov prior `logits` are the odds of switching on, and these of staying on.
    stays: BySlot | None = None
    starts: ByRow | None = None  # whether each row is then the first of a sequence

    @property
    def ordered(self) -> bool:
        return self.stays is not None

    def log_birth(self, slot: Array | int, other_free: Array | int) -> Array:
        """The log odds of a birth in one slot, when `other_free` other slots are empty."""
        return self.birth[slot] - (jnp.log1p(other_free) if self.pooled else 0)


def beta_logits(seed: Seed, a: Numbers, b: Numbers) -> Array:
    logs = rng.log_gamma(seed, jnp.stack([a, b]))
    return logs[0] - logs[1]


def ibp(
    seed: Seed, counts: BySlot, num_rows: int, alpha: Numbers, beta: Numbers, discount: Numbers
) -> SlotOdds:
    held = jnp.maximum(counts, 1)
    logits = beta_logits(seed, held - discount, num_rows - held + beta + discount)
    birth = log_singleton_weight(num_rows, alpha, beta, discount)
    return SlotOdds(logits, jnp.full(counts.shape, birth), True, (-discount, beta + discount))


def finite(seed: Seed, counts: BySlot, num_rows: int, alpha: Numbers, beta: Numbers) -> SlotOdds:
    a = alpha * beta / len(counts)
    held = jnp.maximum(counts, 1)
    logits = beta_logits(seed, a + held, num_rows - held + beta)
    birth = jnp.log(a) - jnp.log(num_rows - 1 + beta)
    return SlotOdds(logits, jnp.full(counts.shape, birth), False, (a, beta))


def _per_entry(*parameters: Num) -> list[Array]:
    return [jnp.asarray(parameter, float)[..., None, None] for parameter in parameters]


def ibp_entries(Z: Array, alpha: Num, beta: Num, discount: Num) -> Array:
    """w(m + 1) / w(m) where m other rows hold the feature, and else w(1) over the free slots."""
    num_rows = Z.shape[-2]
    counts = Z.sum(-2, keepdims=True)
    alpha, beta, discount = _per_entry(alpha, beta, discount)
    others = counts - Z
    shared = (jnp.maximum(others, 1) - discount) / (num_rows - 1 - others + beta + discount)
    free = (counts == 0).sum(-1, keepdims=True) + (counts > 0)
    alone = log_singleton_weight(num_rows, alpha, beta, discount) - jnp.log(free)
    return jnp.where(others > 0, jnp.log(shared), alone)


def finite_entries(Z: Array, alpha: Num, beta: Num) -> Array:
    num_rows, truncation = Z.shape[-2:]
    alpha, beta = _per_entry(alpha, beta)
    others = Z.sum(-2, keepdims=True) - Z
    return jnp.log((others + alpha * beta / truncation) / (num_rows - 1 - others + beta))
