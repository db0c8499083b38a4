"""Checks of a matrix's shape and cells, which name the first cell at fault."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from scipy import sparse

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.core.checks import is_traced
from numpyro_ibp.data.labels import Names

MOST_COUNTS = 10**9  # float32 rounds a rate of this size by a thousandth of its noise
_FEWEST_NUMBERED = 20  # rows; with fewer, measurements are consecutive by chance too often


def refuse_cells(
    name: str, X: Matrix, bad: Callable[[np.ndarray], np.ndarray], problem: str, fix: str
) -> None:
    """Name the first cell, row by row, that fails a test which absent cells pass."""
    if is_traced(X):
        return
    if sparse.issparse(X):
        cells = X.tocoo()
        found = np.flatnonzero(bad(cells.data))
        if not len(found):
            return
        first = found[np.lexsort((cells.col[found], cells.row[found]))[0]]
        row = cells.row[first]
        column = cells.col[first]
        value = cells.data[first]
    else:
        failed = bad(np.asarray(X))
        if not failed.any():
            return
        row, column = np.unravel_index(failed.argmax(), failed.shape)
        value = np.asarray(X)[row, column]
    raise ValueError(f"{name} is {problem.format(value)} in row {row}, column {column}. {fix}")


def check_data(name: str, X: Matrix, allow_no_rows: bool = False) -> None:
    """Require a non-empty matrix with no infinity. NaN is allowed: it marks a missing cell."""
    if len(shape := np.shape(X)) != 2:
        fix = f"Use {name}[None] for one row, or {name}[:, None] for one column."
        raise ValueError(
            f"{name} must be a 2-D matrix of rows by columns, but has shape {shape}. "
            + (fix if len(shape) == 1 else "Reshape it.")
        )
    if 0 in shape[allow_no_rows:]:
        raise ValueError(f"{name} is empty, with shape {shape}. It needs a row and a column.")
    fix = "Replace infinite cells with finite values, or with NaN to mark them missing."
    refuse_cells(name, X, np.isinf, "infinite", fix)


def check_counts(name: str, X: Matrix) -> None:
    fix = "Counts must be whole numbers from 0 up, or NaN if missing. Round them, or use a "
    fix += 'Gaussian model such as "sparse_coding".'
    refuse_cells(name, X, lambda x: (x < 0) | (x % 1 > 0), "{}", fix)
    fix = f'The largest count is {MOST_COUNTS:,}. Use "sparse_coding", or count in larger units.'
    refuse_cells(name, X, lambda x: x > MOST_COUNTS, "{}", fix)


def check_binary(name: str, X: Matrix) -> None:
    fix = "Binary data must be 0 or 1, or NaN if missing. Recode it, or use another model."
    refuse_cells(name, X, lambda x: (x != 0) & (x != 1) & (x == x), "{}", fix)


def nothing_observed(X: Matrix, absent: float) -> bool:
    if not sparse.issparse(X):
        return bool(np.isnan(X).all())
    return np.isnan(X.data).sum() == (X.nnz if np.isnan(absent) else X.shape[0] * X.shape[1])


def doubts(X: np.ndarray, columns: Names) -> Iterator[str]:
    """Warnings of columns that can be fitted, but were probably not meant to be."""

    def named(found: Iterable[np.integer]) -> list[object]:
        names = list(range(X.shape[1]) if columns is None else columns)
        return [names[j] for j in found]

    low, high = np.fmin.reduce(X), np.fmax.reduce(X)
    if empty := named(np.flatnonzero(np.isnan(low))):
        yield (
            f"The columns {empty} of X have no observed cell. Their predictions are only the "
            "other columns' level, and their intervals span all the other columns'. Drop them."
        )
    spanning = np.flatnonzero((high - low == len(X) - 1) & (len(X) >= _FEWEST_NUMBERED))
    numbered = (j for j in spanning if (np.diff(np.sort(X[:, j])) == 1).all())
    if numbers := named(numbered):
        yield (
            f"The columns {numbers} of X number its rows, as identifiers do, and may hide the "
            "features. Drop them, or move them into the index."
        )
