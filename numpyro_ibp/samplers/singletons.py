"""Births and deaths: each slot with at most one row is redrawn among empty and any one row.

A row's number is its shard's index times the shard's length, plus its place there. Every shard
makes the same decisions, from the few rows that are holders or are proposed.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import logsumexp

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import ByEntry, ByRow, BySlot, Pair, Seed, T
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.likelihoods.cells import dot
from numpyro_ibp.process.odds import SlotOdds

NO_ROW = -1


def census(Z: ByEntry, shard: Shard) -> tuple[BySlot, BySlot]:
    """For each slot: how many rows hold it, and the one that does, or `NO_ROW`."""
    # A product is the fastest way to both. In two digits of 12 bits, a number is exact in float32.
    rows = shard.index * len(Z) + jnp.arange(len(Z))
    digits = jnp.stack([jnp.ones_like(rows), *jnp.divmod(rows, 4096)]).astype(Z.dtype)
    counts, high, low = shard.sum(dot(digits, Z).astype(int))
    return counts, jnp.where(counts == 1, 4096 * high + low, NO_ROW)


def places(rows: Array, length: int, shard: Shard) -> Array:
    """Where this shard keeps these rows; `length`, which is out of bounds, for those it lacks."""
    local = rows - shard.index * length
    return jnp.where((local >= 0) & (local < length), local, length)


def fetch(read: Callable[[Array], T], rows: Array, length: int, shard: Shard) -> T:
    """What `read` gives for these rows, from whichever shards have them; zero for `NO_ROW`."""
    local = places(rows, length, shard)
    found = read(jnp.minimum(local, length - 1))
    return shard.sum(jax.tree.map(lambda x: jnp.where(local < length, x.T, 0).T, found))


def _propose_rows(seed: Seed, logits: ByRow, count: int, shard: Shard) -> Pair:
    """`count` rows drawn in proportion to exp(logits), and the log of the total.

    Picking a shard, a block of √N rows and then a row takes one pass over the rows for all draws,
    and has none of the rounding of a long cumulative sum.
    """
    size = math.isqrt(len(logits) - 1) + 1
    seeds = rng.stream(seed)
    blocks = jnp.pad(logits, (0, -len(logits) % size), constant_values=-jnp.inf).reshape(-1, size)
    totals = logsumexp(blocks, axis=1)
    block = rng.categorical(next(seeds), jnp.broadcast_to(totals, (count, len(totals))))
    rows = block * size + rng.categorical(next(seeds), blocks[block])
    rows = jnp.minimum(rows, len(logits) - 1)
    total = logsumexp(totals)
    if shard.axis is None:
        return rows, total
    totals = shard.gather(total)
    chosen = rng.categorical(next(seeds), jnp.broadcast_to(totals, (count, len(totals))))
    rows = jnp.where(chosen == shard.index, chosen * len(logits) + rows, 0)
    return shard.sum(rows), logsumexp(totals)


def step(
    seed: Seed,
    rows: BySlot,
    counts: BySlot,
    odds: SlotOdds,
    statistics: Pair,
    log_ratio: Callable[[Array, Array, Array], Array],
    shard: Shard,
) -> BySlot:
    """Redraw `rows`, as `census` gives them, by one Metropolis step for each slot in turn.

    `log_ratio(*statistics, j)` is the log likelihood that a row gains from one more feature of its
    own when it has j. The proposal is the conditional law at j = 0, with the gain capped: otherwise
    a row far from the rest would draw every proposal even after it has the feature that it needs.
    """
    slots = len(rows)
    length = len(statistics[0])
    seeds = rng.stream(seed)
    logits = jnp.minimum(log_ratio(*statistics, jnp.array(0)), math.log(shard.num_rows))
    proposals, total = _propose_rows(next(seeds), shard.real(logits, -jnp.inf), slots, shard)
    coins = rng.logistic(next(seeds), (slots,))
    bars = jnp.log(rng.uniform(next(seeds), (slots,)))
    open_slots = counts <= 1
    both = jnp.stack([rows, proposals], 1).ravel()
    table = fetch(lambda at: [x[at] for x in (logits, *statistics)], both, length, shard)

    def visit(k: Array, rows: BySlot) -> BySlot:
        others = jnp.arange(slots) != k
        birth = odds.log_birth(k, (others & open_slots & (rows == NO_ROW)).sum())
        pair = jnp.stack([rows[k], jnp.where(birth + total + coins[k] > 0, proposals[k], NO_ROW)])
        sharing = (others & (rows == pair[:, None])).sum(1)
        proposed, error, cells = (x.reshape(slots, 2, *x.shape[1:])[k] for x in table)
        weight = jnp.where(pair == NO_ROW, 0, log_ratio(error, cells, sharing) - proposed)
        accept = open_slots[k] & (bars[k] < weight[1] - weight[0])
        return rows.at[k].set(jnp.where(accept, pair[1], pair[0]))

    return lax.fori_loop(0, slots, visit, rows)
