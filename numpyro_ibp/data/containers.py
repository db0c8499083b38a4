"""Converting the user's data matrix from the forms that people have."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.core.checks import is_traced
from numpyro_ibp.data.cells import check_data, refuse_cells

if TYPE_CHECKING:
    from pandas import DataFrame, Index, Series

Table: TypeAlias = "ArrayLike | Matrix | DataFrame"  # data as a user holds it
Labelled: TypeAlias = "np.ndarray | DataFrame | Series"  # a result, with X's labels if it had any
Names: TypeAlias = "Index | None"


class Labels(NamedTuple):
    rows: Names = None
    columns: Names = None


def _is_frame(X: Table) -> TypeGuard["DataFrame"]:
    return "pandas" in sys.modules and isinstance(X, sys.modules["pandas"].DataFrame)


def _has_text(values: Iterable[object]) -> bool:
    return any(isinstance(value, str | bytes) for value in values)


def _from_frame(name: str, X: "DataFrame") -> np.ndarray:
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


def as_matrix(name: str, X: Table, allow_no_rows: bool = False) -> tuple[Matrix, Labels]:
    """X as a checked matrix of floats, with NaN in masked cells. X itself is not changed.

    A dense result is in C order and may share X's memory. A sparse one is a COO array.
    """
    if is_traced(X):
        raise TypeError(f"{name} is traced. Call fit outside jit, or use IBPGibbs with MCMC.")
    labels = Labels()
    if _is_frame(X):
        labels, X = Labels(X.index, X.columns), _from_frame(name, X)
    try:
        array: Matrix = sparse.coo_array(X) if sparse.issparse(X) else np.asanyarray(X)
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


def in_columns(name: str, X: Table, columns: Names) -> Table:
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


def as_ratings(name: str, X: Matrix) -> sparse.csr_array:
    """The observed cells: those that are not NaN, nor absent from a sparse matrix."""
    if sparse.issparse(X):
        cells = X.tocoo()
        seen = ~np.isnan(cells.data)
        values, where = cells.data[seen], tuple(index[seen] for index in cells.coords)
        times = sparse.csr_array((np.ones(len(values)), where), X.shape)
        refuse_cells(name, times, lambda x: x > 1, "rated {:g} times", "Keep one, or average.")
    else:
        where = np.nonzero(~np.isnan(X))
        values = X[where]
    return sparse.csr_array((values.astype(float), where), X.shape)
