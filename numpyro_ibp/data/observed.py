"""X with whatever else has an entry for each of its rows, and X's units."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike, DTypeLike
from scipy import sparse

from numpyro_ibp.core.axes import AnyArray, Matrix, Numbers
from numpyro_ibp.core.checks import check_positive, is_traced
from numpyro_ibp.core.memory import aligned, chunks


class Observed(NamedTuple):
    """Data that follows the rows. It is cut, padded, pooled and passed on only as a whole.

    The predictor is exposure · (features + offset). Covariates enter through `Law.known`.
    """

    X: Matrix
    exposure: AnyArray | None = None  # (rows,), or after `Law.known` one for each cell
    offset: AnyArray | None = None  # known, (rows, columns); an axis of length 1 broadcasts
    covariates: np.ndarray | None = None  # (rows, covariates)

    def companions(self) -> dict[str, np.ndarray]:
        """The fields besides X that have an entry for each row."""
        found = {k: x for k, x in self._asdict().items() if k != "X" and x is not None}
        return {name: x for name, x in found.items() if name != "offset" or len(x) != 1}

    def take(self, rows: slice | np.ndarray) -> "Observed":
        return self._replace(X=self.X[rows], **{k: x[rows] for k, x in self.companions().items()})

    def padded(self, length: int) -> "Observed":
        """With further rows that hold nothing."""

        def pad(x: Matrix, value: float) -> Matrix:
            if sparse.issparse(x):
                return _stack([x, sparse.csr_array((length - x.shape[0], x.shape[1]))])
            return _stack([x, np.full((length - len(x), *x.shape[1:]), value, x.dtype)])

        others = {name: pad(x, 1) for name, x in self.companions().items()}
        return self._replace(X=pad(self.X, np.nan), **others)

    def joined(self, parts: Sequence[Sequence[Matrix]]) -> "Observed":
        """The rows of all these parts of it."""
        whole = zip(*(Observed(*part) for part in parts), strict=True)
        fields = dict(zip(self._fields, whole, strict=True))
        return self._replace(**{k: _stack(fields[k]) for k in ("X", *self.companions())})

    def predictor(self, features: np.ndarray, rows: slice = slice(None)) -> np.ndarray:
        """Of some rows, from what their features add up to."""
        _, exposure, offset, _ = self._replace(**{k: x[rows] for k, x in self.companions().items()})
        features = features if offset is None else features + offset
        return features if exposure is None else features * np.atleast_2d(exposure.T).T


def _stack(parts: Sequence[Matrix]) -> Matrix:
    return sparse.vstack(parts, "csr") if sparse.issparse(parts[0]) else np.concatenate(parts)


def checked_exposure(exposure: ArrayLike | None, rows: int) -> AnyArray | None:
    """One positive number for each row."""
    if exposure is None:
        return None
    check_positive("exposure", exposure)
    if np.shape(exposure) not in ((), (rows,)):
        raise ValueError(
            f"exposure must be one number, or one for each of the {rows} rows, but has shape "
            f"{np.shape(exposure)}."
        )
    return np.ones(rows) * (exposure if is_traced(exposure) else np.asarray(exposure))


def checked_offset(offset: ArrayLike | None, shape: tuple[int, ...]) -> np.ndarray | None:
    if offset is None:
        return None
    offset = np.asarray(offset, float)
    if offset.shape not in (shape, (shape[0], 1)) or not np.isfinite(offset).all():
        raise ValueError(f"offset must be finite, and of shape {shape} or {(shape[0], 1)}.")
    return offset


class Units(NamedTuple):
    """X is `location + scale ·` what the sampler sees. Each is a number, or one for each column."""

    location: Numbers = 0.0
    scale: Numbers = 1.0

    def remove(self, X: Matrix, dtype: DTypeLike = float, limit: float = np.inf) -> Matrix:
        if sparse.issparse(X):
            values = (X.data - self.location) / self.scale
            return sparse.csr_array((values, X.indices, X.indptr), X.shape)
        result = aligned(X.shape, dtype)
        for rows in chunks(*X.shape):
            values = (np.asarray(X[rows], float) - self.location) / self.scale
            np.clip(values, -limit, limit, result[rows])
        return result
