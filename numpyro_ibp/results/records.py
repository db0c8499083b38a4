"""Long data: an observed site whose values name their rows and columns through index arrays."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from numpyro_ibp.core.memory import check_memory
from numpyro_ibp.tracing.program import Program
from numpyro_ibp.tracing.structure import SlotAxis
from numpyro_ibp.tracing.terms import Owners, Probe, owners


class Records(NamedTuple):
    """The cell of X to which each of a site's values belongs."""

    row: np.ndarray
    column: np.ndarray
    shape: tuple[int, int]
    coupled: bool = False  # whether the columns are the rows again, as in a list of links

    def _places(self) -> np.ndarray:
        return np.ravel_multi_index((self.row, self.column), self.shape).ravel()

    @property
    def distinct(self) -> bool:
        return len(np.unique(self._places())) == self.row.size

    def owners(self, ndim: int) -> np.ndarray:
        """The row of each place along the first `ndim` axes."""
        return self.row.reshape(*self.row.shape[:ndim], -1)[..., 0]

    def on(self, rows: np.ndarray) -> "Records":
        """Those of some rows, which are in order and are numbered afresh."""
        kept = np.isin(self.owners(1), rows)
        row = np.searchsorted(rows, self.row[kept])
        return Records(row, self.column[kept], (len(rows), self.shape[1]))

    def matrix(self, values: np.ndarray) -> np.ndarray:
        """The mean of each cell's values, or NaN if it has none."""
        size = self.shape[0] * self.shape[1]
        check_memory("Long data as a matrix", 24 * size, "Use the run's draws as they are.")
        values = np.broadcast_to(values, self.row.shape).ravel()
        seen = ~np.isnan(values)
        totals, counts = (np.bincount(self._places()[seen], x, size) for x in (values[seen], None))
        return np.where(counts, totals / np.maximum(counts, 1), np.nan).reshape(self.shape)


def _spread(found: Owners, shape: tuple[int, ...]) -> np.ndarray:
    row = np.asarray(found.row)
    return np.broadcast_to(row.reshape(row.shape + (1,) * (len(shape) - row.ndim)), shape)


def read(
    probe: Probe, name: str, shape: tuple[int, ...], rows: Owners, axes: dict[str, SlotAxis]
) -> Records:
    """The columns are those of a site with values for each slot, if each record touches just one.

    Failing that, they are the site's own further axes.
    """
    row = _spread(rows, shape)
    for site, (_, axis, by_entry) in axes.items():
        if site in probe.parents[name] and len(probe.free_shapes[site]) == 2 and not by_entry:
            width = probe.free_shapes[site][1 - axis]
            bits = probe.touching(site, 1 - axis, [name])[name]
            if not (bits[0] & bits[1]).any():
                return Records(row, _spread(owners(bits, width), shape), (rows.rows, width))
    column = np.arange(row[0].size).reshape(shape[1:])
    return Records(row, np.broadcast_to(column, shape), (rows.rows, column.size))


def pairs(probe: Probe, program: Program, Z: str, name: str, size: int) -> Records | None:
    """If two of the arguments list the two rows of Z that touch each of `size` values."""
    rows = probe.shapes[Z].shape[0]
    bits = probe.touching(Z, 0, [name])[name]
    leaves = map(
        np.asarray,
        filter(lambda x: np.shape(x) == (size,), jax.tree.leaves((program.args, program.kwargs))),
    )
    indices = [x for x in leaves if x.dtype.kind in "iu" and 0 <= x.min() <= x.max() < rows]
    for i, j in itertools.combinations(indices if bits.shape == (2, size) else [], 2):
        if not ((bits[0] & i & j) | (bits[1] & ~i & ~j)).any():
            return Records(i, j, (rows, rows), coupled=True)
    return None


def with_arguments(program: Program, change: Callable[[ArrayLike], ArrayLike]) -> Program:
    args, kwargs = jax.tree.map(change, (program.args, program.kwargs))
    return replace(program, args=args, kwargs=kwargs)


def at_cells(program: Program, name: str, old: Records, i: np.ndarray, j: np.ndarray) -> Program:
    """The model with a record for each of these cells, whose value only stands in."""
    data = program.read(lambda trace: trace[name]["value"])

    def change(x: ArrayLike) -> ArrayLike:
        if np.shape(x)[:1] != old.row.shape[:1]:
            return x
        for before, after in ((old.row, i), (old.column, j), (data, np.resize(data, i.shape))):
            if np.ndim(x) == 1 and np.array_equal(x, before):
                return after
        raise ValueError(
            f"The records of {name!r} have more to them than a row and a column, so a cell does "
            "not say what to predict. Use impute(), or NumPyro's Predictive on new records."
        )

    return with_arguments(program, change)
