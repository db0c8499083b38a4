"""Checking and converting the user's data matrix."""

from typing import Any

import numpy as np
from scipy import sparse

from numpyro_ibp.checks import is_traced


def check_data(name: str, X: Any) -> None:
    """Require a non-empty matrix with no infinity. NaN is allowed: it marks a missing cell."""
    shape = np.shape(X)
    if len(shape) != 2:
        fix = f"Use {name}[:, None] for one column." if len(shape) == 1 else "Reshape it."
        raise ValueError(
            f"{name} must be a 2-D matrix of rows by columns, but has shape {shape}. {fix}"
        )
    if 0 in shape:
        raise ValueError(f"{name} is empty, with shape {shape}. It needs a row and a column.")
    if not is_traced(X) and np.isinf(X).any():
        row, column = np.argwhere(np.isinf(X))[0]
        raise ValueError(
            f"{name} is infinite in row {row}, column {column}. Replace infinite cells with "
            "finite values, or with NaN to mark them missing."
        )


def as_matrix(name: str, X: Any) -> np.ndarray:
    """X as a checked NumPy matrix of floats, with NaN in masked cells. X itself is not changed."""
    if is_traced(X):
        raise TypeError(f"{name} is traced. Call fit outside jit, or use IBPGibbs with MCMC.")
    try:
        array = X.toarray() if sparse.issparse(X) else np.asanyarray(X)
        if array.dtype.kind in "cUSmM":
            raise TypeError(f"its type is {array.dtype}")
        if array.dtype != np.float32:
            array = array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as cause:
        raise TypeError(
            f"{name} must be a rectangular matrix of real numbers ({cause}). Convert or drop the "
            "other columns, and use NaN for missing cells."
        ) from None
    matrix = np.asarray(np.ma.filled(array, np.nan), order="C")
    check_data(name, matrix)
    if np.isnan(matrix).all():
        raise ValueError(f"Every cell of {name} is missing (NaN), so there is nothing to fit.")
    return matrix
