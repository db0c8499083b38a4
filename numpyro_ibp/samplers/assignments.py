"""One Gibbs scan of Z's slots in the linear-Gaussian model, for all rows at once.

With its noise drawn in advance, an entry is on if being on lowers half the squared residual by
more than a threshold. A row in which no entry would change first does not change at all. So one
test of every entry finds the rows that change, and where they are few, only they are scanned.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import (
    Arrays,
    ByColumn,
    ByEntry,
    ByRow,
    BySlot,
    Features,
    Fn,
    Scalar,
    Seed,
)
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.likelihoods.cells import dot
from numpyro_ibp.likelihoods.gaussian import Data, Factors, residual
from numpyro_ibp.samplers import blocks

_FEW = 16  # one row in so many is few: the short scan costs that share, however few change
_LEAST_ROWS = 2048  # below this, finding them saves less than it costs to compile

_Scan = tuple[ByEntry, ByRow]  # Z, and each row's squared residual


def step(
    seed: Seed,
    data: Data,
    factors: Factors,
    counts: BySlot,
    noise_scale: Scalar,
    logits: BySlot,
    shard: Shard,
) -> _Scan:
    """Returns Z and each row's squared residual, given each slot's weight as a logit.

    A slot that would become empty keeps its rows, and an empty one stays empty: births and deaths
    are another step.
    """
    seed = shard.own(seed)
    length = len(factors.Z)
    logits = jnp.where(counts > 0, logits, -jnp.inf)
    # Shards would have to confer after each block, and so more often the longer they were.
    if length <= blocks.MOST_ROWS or shard.size is not None:
        return _block(seed, data, factors, counts, 0 * counts, noise_scale, logits, shard)

    def visit(i: Array, first: Array, size: int, carry: tuple[_Scan, Array]) -> tuple[_Scan, Array]:
        (Z, errors), counts = carry
        part, old = _some_rows(data, Z, lambda x: blocks.take(x, first, size))
        outside = counts - _holders(old, counts, shard)
        held = factors._replace(Z=old)
        # Each block has noise of its own, so it is exact to visit a row in two of them.
        new = _block(rng.fold(seed, i), part, held, counts, outside, noise_scale, logits, shard)
        return blocks.put((Z, errors), first, new), outside + _holders(new[0], counts, shard)

    return blocks.each_block(length, visit, ((factors.Z, jnp.zeros(length)), counts))[0]


def _some_rows(data: Data, Z: ByEntry, take: Fn) -> tuple[Data, Array]:
    by_row = {k: getattr(data, k) for k in ("X", "observed", "row_squares", "row_cells")}
    return data._replace(**jax.tree.map(take, by_row)), take(Z)


def _holders(Z: ByEntry, like: BySlot, shard: Shard) -> BySlot:
    return shard.sum(Z.sum(0).astype(like.dtype))


def _block(
    seed: Seed,
    data: Data,
    factors: Factors,
    counts: BySlot,
    outside: BySlot,
    noise_scale: Scalar,
    logits: BySlot,
    shard: Shard,
) -> _Scan:
    """`step` for some of the rows. `counts` includes the holders that are `outside` them."""
    Z = factors.Z
    length, slots = factors.Z.shape
    places = jnp.arange(slots, dtype=jnp.uint32)
    scan = _scan_complete if data.observed is None else _scan_missing

    def thresholds(rows: ByRow) -> ByEntry:
        noise = rng.logistic_at(seed, rows.astype(jnp.uint32)[:, None] * slots + places)
        real = rows[:, None] < (length if shard.size is None else shard.size)
        return jnp.where(real, -(noise_scale**2) * (logits + noise), jnp.inf)

    def all_rows() -> _Scan:
        return scan(data, factors, thresholds(jnp.arange(length)), outside, shard)

    def few_rows() -> _Scan:
        (rows,) = jnp.nonzero(changing, size=length // _FEW, fill_value=length)
        part, old = _some_rows(data, Z, lambda x: jnp.take(x, rows, axis=0, fill_value=0))
        others = counts - _holders(old, counts, shard)
        new, changed = scan(part, factors._replace(Z=old), thresholds(rows), others, shard)
        return Z.at[rows].set(new, mode="drop"), errors.at[rows].set(changed, mode="drop")

    if length < _LEAST_ROWS:
        Z, errors = all_rows()
    else:
        errors = _errors_at_rest(data, factors, thresholds(jnp.arange(length)))
        changing = jnp.isinf(errors)
        Z, errors = lax.cond(shard.sum(1 * (changing.sum() > length // _FEW)), all_rows, few_rows)
    if data.observed is None:
        # The errors came from differences of products, which cancel when the noise is faint.
        size = data.row_squares.mean() + (factors.offset**2).sum()
        sound = jnp.finfo(Z.dtype).eps * size < 4e-3 * noise_scale**2  # 0.002 nats a row
        new = factors._replace(Z=Z)
        errors = lax.cond(sound, lambda: errors, lambda: (residual(data, new) ** 2).sum(1))
    return Z, shard.real(errors)


def _project(data: Data, A: Features, offset: ByColumn) -> tuple[ByEntry, ByRow]:
    """(X − offset) Aᵀ, and the squares of each row of X − offset."""
    # As one more row of A, the offset would double the product's time: it works in tiles of 32.
    squares = data.row_squares - 2 * dot(data.X, offset) + dot(offset, offset)
    return dot(data.X, A.T) - dot(A, offset), squares


def _errors_at_rest(data: Data, factors: Factors, threshold: ByEntry) -> ByRow:
    """Each row's squared residual, or infinity if one of its entries would change."""
    Z, A, offset = factors
    if data.observed is None:
        gram = dot(A, A.T)
        alone, base = _project(data, A, offset)
        overlap = dot(Z, gram)
        gain = alone - overlap + (Z - 0.5) * jnp.diag(gram)
        terms = Z * (overlap - 2 * alone)
    else:
        R = residual(data, factors)
        gain = dot(R, A.T) + (Z - 0.5) * dot(data.observed, (A**2).T)
        base = (R**2).sum(1)
        terms = jnp.zeros(())
    return base + jnp.where((gain > threshold) == (Z > 0), terms, jnp.inf).sum(1)


def _scan_complete(
    data: Data, factors: Factors, threshold: ByEntry, others: BySlot, shard: Shard
) -> _Scan:
    """The scan as the solution of a triangular system. `others` counts holders in other rows.

    Slot k depends on the new slots before it and the old ones after it. Substituting all slots at
    once settles at least one more slot a round, and ends on the very matrix that the scan gives.
    It takes as many rounds as the longest chain of flips in one row, which is far fewer than there
    are slots, and each round is one matrix product.
    """
    old, A, offset = factors
    gram = dot(A, A.T)
    alone, base = _project(data, A, offset)
    alone -= jnp.diag(gram) / 2
    margin = alone - dot(old, jnp.tril(gram, -1)) - threshold
    earlier = jnp.triu(gram, 1)

    def substitute(carry: Arrays) -> Arrays:
        rounds, Z, _, _ = carry
        overlap = dot(Z, earlier)
        new = (margin > overlap).astype(Z.dtype)
        new = jnp.where(others + shard.sum(new.max(0)) > 0, new, old)
        return rounds + 1, new, overlap, shard.sum(abs(new - Z).max()) > 0

    start: Arrays = jnp.array(0), old, old, jnp.array(True)
    _, Z, overlap, _ = lax.while_loop(lambda x: x[3] & (x[0] <= old.shape[1]), substitute, start)
    return Z, base - 2 * (Z * (alone - overlap)).sum(1)


def _scan_missing(
    data: Data, factors: Factors, threshold: ByEntry, others: BySlot, shard: Shard
) -> _Scan:
    """Every row has a Gram matrix of its own, so this walks the slots and keeps the residual."""
    Z, A, _ = factors
    observed = jnp.asarray(data.observed)
    threshold = threshold - (Z - 0.5) * dot(observed, (A**2).T)

    def visit(R: Array, slot: Arrays) -> tuple[Array, ByRow]:
        old, feature, threshold, others = slot
        new = (dot(R, feature) > threshold).astype(R.dtype)
        new = jnp.where(others + shard.sum(new.max()) > 0, new, old)
        return R - observed * jnp.outer(new - old, feature), new

    R, slots = lax.scan(visit, residual(data, factors), (Z.T, A, threshold.T, others))
    return slots.T, (R**2).sum(1)
