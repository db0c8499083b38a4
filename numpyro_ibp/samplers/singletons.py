"""Births and deaths: each slot with at most one row is redrawn among empty and any one row."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.nn import logsumexp

from numpyro_ibp import rng
from numpyro_ibp.samplers.slots import SlotOdds

NO_ROW = -1


def sole_rows(Z: Array, counts: Array) -> Array:
    """For each slot, the one row that holds it, or `NO_ROW`."""
    # A product is the fastest way to find it. In two digits, the index is exact in float32.
    digits = jnp.stack(jnp.divmod(jnp.arange(len(Z)), 4096)).astype(Z.dtype)
    high, low = jnp.matmul(digits, Z, precision=lax.Precision.HIGHEST).astype(int)
    return jnp.where(counts == 1, 4096 * high + low, NO_ROW)


def _propose_rows(seed: rng.Seed, logits: Array, count: int) -> tuple[Array, Array]:
    """`count` rows drawn in proportion to exp(logits), and the log of the total.

    Picking a block of √N rows and then a row in it takes one pass over the rows for all draws,
    and has none of the rounding of a long cumulative sum.
    """
    size = math.isqrt(len(logits) - 1) + 1
    blocks = jnp.pad(logits, (0, -len(logits) % size), constant_values=-jnp.inf).reshape(-1, size)
    totals = logsumexp(blocks, axis=1)
    block = rng.categorical(seed, jnp.broadcast_to(totals, (count, len(totals))))
    rows = block * size + rng.categorical(rng.fold(seed, 1), blocks[block])
    return jnp.minimum(rows, len(logits) - 1), logsumexp(totals)


def step(
    seed: rng.Seed,
    rows: Array,
    counts: Array,
    odds: SlotOdds,
    log_ratio: Callable[[Array, Array], Array],
    num_rows: int,
) -> Array:
    """Redraw `rows`, as `sole_rows` gives them, by one Metropolis step for each slot in turn.

    `log_ratio(n, j)` is the log likelihood that row n gains from one more feature of its own when
    it has j. The proposal is the conditional law at j = 0, with the gain capped: otherwise a row
    far from the rest would draw every proposal even after it has the feature that it needs.
    """
    slots = len(rows)
    logits = jnp.minimum(log_ratio(jnp.arange(num_rows), jnp.array(0)), math.log(num_rows))
    proposals, total = _propose_rows(seed, logits, slots)
    coins = rng.logistic(rng.fold(seed, 2), (slots,))
    bars = jnp.log(rng.uniform(rng.fold(seed, 3), (slots,)))
    open_slots = counts <= 1

    def visit(k: Array, rows: Array) -> Array:
        others = jnp.arange(slots) != k
        birth = odds.log_birth(k, (others & open_slots & (rows == NO_ROW)).sum())
        pair = jnp.stack([rows[k], jnp.where(birth + total + coins[k] > 0, proposals[k], NO_ROW)])
        sharing = (others & (rows == pair[:, None])).sum(1)
        weight = jnp.where(pair == NO_ROW, 0, log_ratio(pair, sharing) - logits[pair])
        accept = open_slots[k] & (bars[k] < weight[1] - weight[0])
        return rows.at[k].set(jnp.where(accept, pair[1], pair[0]))

    return lax.fori_loop(0, slots, visit, rows)
