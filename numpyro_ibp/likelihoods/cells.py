"""The cells of a data matrix, seen from its rows or from its columns.

A sweep updates one *side* at a time: every row given the columns' values, or the reverse. A side
offers the same few operations whether the matrix is dense or sparse, so an update is written once.
Its `own` axis is the one being updated. Factors have the slots on their first axis.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce
from types import ModuleType
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Shaped
from numpy.typing import DTypeLike
from scipy import sparse

from numpyro_ibp.core.axes import Operand, T

# The default precision on recent GPUs keeps ten bits, which is too few for differences of products.
dot = partial(jnp.matmul, precision=lax.Precision.HIGHEST)

Dense = Shaped[Operand, "#rows #columns"]
Factor = Shaped[Operand, "slots _"]  # by rows or by columns
Chunks = Shaped[Operand, "width _"]

_WIDTH = 8  # cells in a chunk of a sparse line: wider ones scatter less and pad more
_DENSE_ABOVE = 0.3  # a fuller matrix takes less time and memory as a grid


def for_each(wanted: Shaped[Array, " _"], body: Callable[[Array, T], T], carry: T) -> T:
    """A loop over the places that are true. The others cost nothing; but it has no gradient."""
    (order,) = jnp.nonzero(wanted, size=len(wanted)) if len(wanted) > 1 else (jnp.zeros(1, int),)
    return lax.fori_loop(0, wanted.sum(), lambda i, carry: body(order[i], carry), carry)


class Grid(NamedTuple):
    """A side of a dense matrix."""

    values: Dense
    stored: Dense | None  # 0.0 and 1.0, or any precisions; None if every cell counts
    axis: int

    def own(self, x: Operand) -> Array:
        return jnp.expand_dims(x, 1 - self.axis)

    def other(self, x: Operand) -> Array:
        return jnp.expand_dims(x, self.axis)

    def total(self, cells: Operand) -> Operand:
        return cells.sum(1 - self.axis)

    def product(self, own: Factor, other: Factor, used: Array | None = None) -> Array:
        """`used` may say which slots are not zero."""
        return dot(other.T, own) if self.axis else dot(own.T, other)

    def thin_product(self, own: Factor, other: Factor) -> Array:
        """`product` for a few slots. XLA fuses it with what follows, and so never stores it."""
        pairs = zip(own, other, strict=True)
        return reduce(jnp.add, [self.own(x) * self.other(y) for x, y in pairs])

    def held_product(self, own: Factor, other: Factor) -> Array:
        """`product`, where each line holds few of the slots."""
        return self.product(own, other)

    def project(self, cells: Operand, other: Factor) -> Float[Array, "slots _"]:
        if self.axis:
            return dot(other, cells)
        # The idle maximum keeps XLA from transposing the cells in place of the small result.
        return jnp.maximum(dot(cells, other.T), np.finfo(np.float32).min).T

    def adopt(self, cells: Array) -> Array:
        """Cells that are laid out for the other side."""
        return cells


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Lines:
    """A side of a sparse matrix: each line's stored cells, padded to whole chunks.

    A scatter is slow on CPU. Summing each chunk first leaves an eighth as much to scatter.
    """

    values: Chunks
    stored: Chunks
    index: Chunks  # along the other axis
    source: Chunks  # where the other side keeps the same cell: chunk · width + place
    owner: Shaped[Operand, " _"]  # each chunk's line, ascending
    size: int = field(metadata={"static": True})

    def own(self, x: Operand) -> Array:
        return _take(x, self.owner)

    def other(self, x: Operand) -> Array:
        return _take(x, self.index)

    def total(self, cells: Operand) -> Operand:
        return self.totals(cells)[0]

    def totals(self, *cells: Operand) -> Array:
        """Several at once, which share one scatter."""
        # A reduction would go to XLA's library, with the logs before it, at thrice the cost.
        chunks = jnp.stack([reduce(jnp.add, list(x)) for x in cells], -1)
        return jax.ops.segment_sum(chunks, self.owner, self.size, indices_are_sorted=True).T

    def product(self, own: Factor, other: Factor, used: Array | None = None) -> Array:
        # Slot by slot, so that memory does not grow as cells times slots.
        def add(total: Array, slot: tuple[Operand, Operand]) -> tuple[Array, None]:
            return total + self.own(slot[0]) * self.other(slot[1]), None

        if used is not None:
            zeros = jnp.zeros(self.index.shape, own.dtype)
            return for_each(used, lambda k, total: add(total, (own[k], other[k]))[0], zeros)
        first = self.own(own[0]) * self.other(other[0])
        return first if len(own) == 1 else lax.scan(add, first, (own[1:], other[1:]))[0]

    def thin_product(self, own: Factor, other: Factor) -> Array:
        return self.product(own, other)

    def each_held(
        self, own: Factor, other: Factor, body: Callable[[Array, Array, T], T], carry: T
    ) -> T:
        """`carry = body(slots, terms, carry)`, cell by cell, for each line's slots in turn.

        It takes as many turns as a line has values in `own` that are not zero, and has no gradient.
        """
        on = own != 0
        count, width = other.shape
        places = jnp.arange(count, dtype=jnp.int32)[:, None]

        def turn(_: Array, state: tuple[Array, T]) -> tuple[Array, T]:
            slot = jnp.where(on & (places > state[0]), places, count).min(0)
            values = jnp.take_along_axis(own, slot[None], 0, mode="fill", fill_value=0)[0]
            slots = self.own(jnp.minimum(slot, count - 1))
            terms = self.own(values) * _take(other.ravel(), slots * width + self.index)
            return slot, body(slots, terms, state[1])

        first = jnp.full(self.size, -1, jnp.int32)
        return lax.fori_loop(0, on.sum(0).max(), turn, (first, carry))[1]

    def held_product(self, own: Factor, other: Factor) -> Array:
        zeros = jnp.zeros(self.index.shape, own.dtype)
        return self.each_held(own, other, lambda _, terms, total: total + terms, zeros)

    def project(self, cells: Operand, other: Factor) -> Float[Array, "slots _"]:
        def one(x: Operand) -> Array:
            return self.total(cells * self.other(x))

        return one(other[0])[None] if len(other) == 1 else lax.map(one, other)

    def _places(self, like: Operand) -> Operand:
        return self.source % _WIDTH * like.shape[1] + self.source // _WIDTH

    def adopt(self, cells: Array) -> Array:
        return _take(cells.ravel(), self._places(cells)) * self.stored

    def hand_back(self, cells: Array, like: Operand) -> Array:
        """The transpose of `adopt`: sums of these cells, laid out for the other side."""
        return (
            jnp.zeros(like.size, cells.dtype).at[self._places(like)].add(cells).reshape(like.shape)
        )


def in_tokens(side: Lines) -> Lines:
    """A stored cell for each unit of the counts, whose value is how many of its count come before.

    It adopts cells that are laid out for `side`.
    """
    owner = np.asarray(side.owner)
    counts = np.asarray(side.values).T.astype(np.int32, order="C")
    last = np.flatnonzero(np.diff(owner, append=side.size))  # each line's last chunk
    totals = np.diff(counts.sum(1).cumsum()[last], prepend=0)
    padding = -totals % _WIDTH
    counts[last, -1] += padding
    source = np.repeat(np.arange(counts.size, dtype=np.int32), counts.ravel())
    marks = np.tile(np.array([1, 0], side.values.dtype), len(last))
    stored = np.repeat(marks, np.column_stack([totals, padding]).ravel())
    ranks = np.arange(len(source), dtype=np.int32)
    ranks -= (counts.cumsum(dtype=np.int32) - counts.ravel())[source]
    flat = ranks.astype(stored.dtype), stored, np.asarray(side.index).T.ravel()[source], source
    values, ones, index, places = (cast(Operand, x.reshape(-1, _WIDTH).T.copy()) for x in flat)
    owner = owner[source[::_WIDTH] // _WIDTH]
    return Lines(values, ones, index, places, cast(Operand, owner), side.size)


def _take(x: Operand, index: Operand) -> Array:
    return jnp.asarray(x).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


Side = Grid | Lines


class DenseCells(NamedTuple):
    values: Dense  # zero where not stored
    stored: Dense | None

    @property
    def rows(self) -> Grid:
        return Grid(self.values, self.stored, 0)

    @property
    def columns(self) -> Grid:
        return Grid(self.values, self.stored, 1)


class SparseCells(NamedTuple):
    rows: Lines
    columns: Lines


Cells = DenseCells | SparseCells


def masked(side: Side, cells: Array) -> Array:
    return cells if side.stored is None else cells * side.stored


def from_dense(X: Operand, complete: bool | None = None) -> DenseCells:
    """The cells that are not NaN. In a shard said to be complete, NaN is only padding."""
    xp: ModuleType = jnp if isinstance(X, jax.core.Tracer) else np
    X = xp.asarray(X, jnp.result_type(float))
    missing = xp.isnan(X)
    if xp is np and not missing.any() and complete is not False:
        return DenseCells(X, None)
    return DenseCells(xp.where(missing, 0, X), None if complete else (~missing).astype(X.dtype))


def from_sparse(X: sparse.sparray | sparse.spmatrix, allow_dense: bool = True) -> Cells:
    """The stored cells of a matrix that has no duplicates."""
    entries = X.tocoo()
    real = jnp.result_type(float)
    if allow_dense and X.nnz > _DENSE_ABOVE * X.shape[0] * X.shape[1]:
        values, stored = np.zeros((2, *X.shape), real)
        values[entries.coords] = entries.data
        stored[entries.coords] = 1
        return DenseCells(values, stored)

    owners = []
    places = []
    for line, size in zip(entries.coords, X.shape, strict=True):
        order = np.argsort(line, kind="stable")
        rank = np.empty(X.nnz, int)
        lengths = np.bincount(line, minlength=size)
        rank[order] = np.arange(X.nnz) - np.repeat(lengths.cumsum() - lengths, lengths)
        chunks = -(-lengths // _WIDTH)
        chunks[-1] = max(chunks[-1], 1)  # so that there is at least one
        owners.append(np.repeat(np.arange(size, dtype=np.int32), chunks))
        places.append((chunks.cumsum() - chunks)[line] * _WIDTH + rank)

    def side(axis: int) -> Lines:
        def lay(values: np.ndarray | int, dtype: DTypeLike) -> Operand:
            cells = np.zeros((_WIDTH, len(owners[axis])), dtype)
            cells[places[axis] % _WIDTH, places[axis] // _WIDTH] = values
            return cast(Operand, cells)

        index = lay(entries.coords[1 - axis], np.int32)
        source = lay(places[1 - axis], np.int32)
        owner = cast(Operand, owners[axis])
        return Lines(lay(entries.data, real), lay(1, real), index, source, owner, X.shape[axis])

    return SparseCells(side(0), side(1))
