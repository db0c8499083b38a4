"""Checking the user's data matrix, and converting it from the forms that people have."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from numpyro_ibp.checks import is_traced


class Labels(NamedTuple):
    """A DataFrame's two indexes."""

    rows: Any
    columns: Any


def _refuse_cells(name: str, X: Any, bad: Callable[[Any], Any], problem: str, fix: str) -> None:
    """Name the first cell, row by row, that fails a test which zero passes."""
    if is_traced(X):
        return
    if sparse.issparse(X):
        cells = X.tocoo()
        found = np.flatnonzero(bad(cells.data))
        if not len(found):
            return
        first = found[np.lexsort((cells.col[found], cells.row[found]))[0]]
        row, column, value = cells.row[first], cells.col[first], cells.data[first]
    else:
        failed = bad(np.asarray(X))
        if not failed.any():
            return
        row, column = np.unravel_index(failed.argmax(), failed.shape)
        value = np.asarray(X)[row, column]
    raise ValueError(f"{name} is {problem.format(value)} in row {row}, column {column}. {fix}")


def check_shape(name: str, shape: tuple[int, ...], allow_no_rows: bool = False) -> None:
    if len(shape) != 2:
        fix = f"Use {name}[None] for one row, or {name}[:, None] for one column."
        raise ValueError(
            f"{name} must be a 2-D matrix of rows by columns, but has shape {shape}. "
            + (fix if len(shape) == 1 else "Reshape it.")
        )
    if 0 in shape[allow_no_rows:]:
        raise ValueError(f"{name} is empty, with shape {shape}. It needs a row and a column.")


def check_data(name: str, X: Any, allow_no_rows: bool = False) -> None:
    """Require a non-empty matrix with no infinity. NaN is allowed: it marks a missing cell."""
    check_shape(name, np.shape(X), allow_no_rows)
    fix = "Replace infinite cells with finite values, or with NaN to mark them missing."
    _refuse_cells(name, X, np.isinf, "infinite", fix)


def check_counts(name: str, X: Any) -> None:
    fix = "Counts must be whole numbers from 0 up, or NaN if missing. Round them, or use a "
    fix += 'Gaussian model such as "sparse_coding".'
    _refuse_cells(name, X, lambda x: (x < 0) | (x % 1 > 0), "{}", fix)


def check_binary(name: str, X: Any) -> None:
    fix = "Binary data must be 0 or 1, or NaN if missing. Recode it, or use another model."
    _refuse_cells(name, X, lambda x: (x != 0) & (x != 1) & (x == x), "{}", fix)


def _is_frame(X: Any) -> bool:
    return "pandas" in sys.modules and isinstance(X, sys.modules["pandas"].DataFrame)


def _has_text(values: Any) -> bool:
    return any(isinstance(value, str | bytes) for value in values)


def _from_frame(name: str, X: Any) -> np.ndarray:
    if not X.columns.is_unique:
        twice = X.columns[X.columns.duplicated()].unique().tolist()
        raise ValueError(f"{name} has more than one column named {twice}. Rename or drop them.")
    if unnamed := np.flatnonzero(X.columns.to_flat_index().isna()).tolist():
        raise ValueError(f"{name} has no name for its columns at positions {unnamed}. Name them.")
    wrong = {}
    for label, column in X.items():
        kind = column.dtype.kind if column.dtype == object or column.dtype.kind != "O" else "U"
        if kind not in "biufO" or (kind == "O" and _has_text(column)):
            wrong[label] = str(column.dtype)
    if wrong:
        raise TypeError(
            f"These columns of {name} do not hold real numbers: {wrong}. Convert or drop them, or "
            "move a column of labels into the index with set_index."
        )
    objects = (X.dtypes == np.dtype(object)).any()
    return (X.where(X.notna(), np.nan) if objects else X).to_numpy(np.float64, na_value=np.nan)


def as_matrix(name: str, X: Any, allow_no_rows: bool = False) -> tuple[Any, Labels | None]:
    """X as a checked matrix of floats, with NaN in masked cells. X itself is not changed.

    A dense result is in C order and may share X's memory. A sparse one is a COO array.
    """
    if is_traced(X):
        raise TypeError(f"{name} is traced. Call fit outside jit, or use IBPGibbs with MCMC.")
    labels = None
    if _is_frame(X):
        X, labels = _from_frame(name, X), Labels(X.index, X.columns)
    try:
        array = sparse.coo_array(X) if sparse.issparse(X) else np.asanyarray(X)
        if array.dtype.kind in "cUSTmM" or (array.dtype == object and _has_text(array.flat)):
            raise TypeError(f"its type is {array.dtype}")
        if sparse.issparse(X):
            matrix = sparse.coo_array((array.data.astype(float), array.coords), array.shape)
        else:
            array = array if array.dtype == np.float32 else array.astype(np.float64, copy=False)
            matrix = np.asarray(np.ma.filled(array, np.nan), order="C")
    except (TypeError, ValueError) as cause:
        raise TypeError(
            f"{name} must be a rectangular matrix of real numbers ({cause}). Convert or drop the "
            "other columns, and use NaN for missing cells."
        ) from None
    check_data(name, matrix, allow_no_rows)
    return matrix, labels


def in_columns(name: str, X: Any, columns: Any) -> Any:
    """A DataFrame with exactly these columns, in their order. Anything else passes through."""
    if columns is None or not _is_frame(X) or not X.columns.is_unique:
        return X
    lacking, unknown = (
        a[~a.isin(b)].tolist() for a, b in ((columns, X.columns), (X.columns, columns))
    )
    if lacking or unknown:
        raise ValueError(
            f"{name} must have the columns that were fitted, but it lacks {lacking} and has the "
            f"unknown {unknown}. Use {name}.reindex(columns=fit.columns), which drops unknown "
            "columns and marks the lacking ones as missing."
        )
    return X[columns]


def as_ratings(name: str, X: Any) -> sparse.csr_array:
    """The observed cells: those that are not NaN, nor absent from a sparse matrix."""
    if sparse.issparse(X):
        cells = X.tocoo()
        seen = ~np.isnan(cells.data)
        values, where = cells.data[seen], tuple(index[seen] for index in cells.coords)
        times = sparse.csr_array((np.ones(len(values)), where), X.shape)
        _refuse_cells(name, times, lambda x: x > 1, "rated {:g} times", "Keep one, or average.")
    else:
        where = np.nonzero(~np.isnan(X))
        values = X[where]
    return sparse.csr_array((values.astype(float), where), X.shape)
