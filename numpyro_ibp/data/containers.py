"""Converting the user's data matrix from the forms that people have."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.core.checks import is_traced
from numpyro_ibp.data.cells import check_data, refuse_cells
from numpyro_ibp.data.labels import Labels
from numpyro_ibp.data.tables import NotNumbers, Table, has_text, read_table


def unmasked(X: Table) -> Table:
    """With NaN in the masked cells of an array, or of a list of rows."""
    if isinstance(X, list | tuple) and any(isinstance(row, np.ma.MaskedArray) for row in X):
        X = np.ma.stack(X)
    if isinstance(X, np.ma.MaskedArray):
        return (
            np.where(np.ma.getmaskarray(X), np.nan, X.data) if X.dtype.kind in "biufO" else X.data
        )
    return X


def _once(X: Matrix) -> Matrix:
    """A truth value that is stored twice is still true, and not 2."""
    if sparse.issparse(X) and X.dtype == bool and not getattr(X, "has_canonical_format", True):
        X = X.copy()
        X.sum_duplicates()
    return X


def _floats(name: str, X: Table) -> Matrix:
    try:
        array: Matrix = (
            sparse.coo_array(_once(X)) if sparse.issparse(X) else np.asarray(unmasked(X))
        )
        if array.dtype.kind == "U" or (array.dtype == object and has_text(array.flat)):
            raise NotNumbers(f"its type is {array.dtype}")
        if array.dtype.kind in "cSTmM":
            raise TypeError(f"its type is {array.dtype}")
        if sparse.issparse(X):
            return sparse.coo_array((array.data.astype(float), array.coords), array.shape)
        if array.dtype == object:  # pandas' NA has no float
            array = np.where(array.astype(str) == "<NA>", np.nan, array)
        return np.asarray(array, np.float32 if array.dtype == np.float32 else np.float64, "C")
    except (TypeError, ValueError) as cause:
        text = isinstance(cause, NotNumbers)
        raise (NotNumbers if text else TypeError)(
            f"{name} must be a rectangular matrix of real numbers ({cause}). Convert or drop the "
            'other columns, and use NaN for missing cells. For text, use the template "mixed".'
        ) from None


def check_storage(name: str, X: Matrix, absent: float) -> None:
    if np.isnan(absent) and sparse.issparse(X) and X.format in ("bsr", "dia") and not X.data.all():
        raise ValueError(
            f"{name} is stored as {X.format.upper()}, which pads with zeros, so a rating of 0 "
            f"looks like a missing one. Use {name}.tocsr(), then eliminate_zeros() if none is 0."
        )


def as_matrix(
    name: str, X: Table, allow_no_rows: bool = False, absent: float = 0.0, layer: str | None = None
) -> tuple[Matrix, Labels]:
    """X as a checked matrix of floats, with NaN in masked cells. X itself is not changed.

    A dense result is in C order and may share X's memory. A sparse one is a COO array.

    :param absent: what a cell that a sparse matrix lacks will be taken for.
    """
    if is_traced(X):
        raise TypeError(f"{name} is traced. Call fit outside jit, or use IBPGibbs with MCMC.")
    X, labels = read_table(name, X, absent, layer)
    check_storage(name, X, absent)
    check_data(name, matrix := _floats(name, X), allow_no_rows)
    return matrix, labels


def as_data(name: str, X: Table, absent: float = 0.0) -> Matrix:
    """The same for a model or a density, where X may be traced or batched, and keeps its type."""
    plain = isinstance(X, Array) or (type(X) is np.ndarray and X.dtype.kind in "biuf")
    if plain or sparse.issparse(X):
        check_storage(name, X, absent)
        return _once(X)
    return jnp.asarray(X) if is_traced(X) else _floats(name, read_table(name, X, absent)[0])


def as_ratings(name: str, X: Matrix) -> sparse.csr_array:
    """The observed cells: those that are not NaN, nor absent from a sparse matrix."""
    if sparse.issparse(X):
        cells = X.tocoo()
        seen = ~np.isnan(cells.data)
        values = cells.data[seen]
        where = tuple(index[seen] for index in cells.coords)
        times = sparse.csr_array((np.ones(len(values)), where), X.shape)
        refuse_cells(name, times, lambda x: x > 1, "rated {:g} times", "Keep one, or average.")
    else:
        where = np.nonzero(~np.isnan(X))
        values = X[where]
    return sparse.csr_array((values.astype(float), where), X.shape)


def densified(X: Matrix, absent: float) -> np.ndarray:
    """With this value in the cells that a sparse matrix lacks."""
    if not sparse.issparse(X):
        return np.asarray(X)
    stored = sparse.csr_array(X).tocoo()
    cells = np.full(X.shape, absent)
    cells[stored.coords] = stored.data
    return cells
