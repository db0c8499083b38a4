"""Features that the residuals suggest, for a climb or a sampler to judge."""

import numpy as np
from scipy import sparse

from numpyro_ibp.core.axes import Matrix as Cells
from numpyro_ibp.search.score import Matrix
from numpyro_ibp.search.start import Start

_SHARE = 0.15  # of the rows: enough to shape a feature, and few enough to leave it
_WILD = 10  # deviations; one cell beyond that would draw every proposal to itself


def whitened(X: Cells, start: Start) -> Cells:
    """The residuals over their noise, and zero where a cell is missing."""
    more = np.zeros(X.shape[0]) if start.row_offset is None else start.row_offset
    if not sparse.issparse(X):
        R = start.held.astype(np.float32) @ -start.A.astype(np.float32)
        R += X - start.offset
        R -= more[:, None]
        R /= start.noise_scale
        return np.nan_to_num(R, copy=False).clip(-_WILD, _WILD)
    i, j = X.tocoo().coords
    R = X.data - start.offset[j] - more[i]
    for held, feature in zip(start.held.T, start.A, strict=True):
        R -= held[i] * feature[j]
    return sparse.csr_array((R, X.indices, X.indptr), X.shape)


def from_residuals(rng: np.random.Generator, R: Cells, count: int) -> Matrix:
    """Directions along which a few rows of R reach far, each grown from a badly fitted row."""
    R = sparse.csr_array(R) if sparse.issparse(R) else R  # a product is COO, which lacks rows
    errors = np.asarray((R * R).sum(1), float) ** 2 + 1e-12
    A = R[rng.choice(len(errors), count, replace=False, p=errors / errors.sum())]
    A = A.toarray() if sparse.issparse(A) else A
    for _ in range(3):
        scores = R @ (A / (np.linalg.norm(A, axis=1, keepdims=True) + 1e-20)).T
        A = (R.T @ (scores * scores**2)).T / (((scores**2) ** 2).sum(0)[:, None] + 1e-20)
        A *= np.quantile(abs(scores), 0.98, axis=0)[:, None]
    return A


def room(found: int, rows: int, limit: int) -> int:
    """How many to propose: enough to double the features, but a quarter of the slots stay empty."""
    return max(min(found + 24, limit * 3 // 4 - found, rows // 2), 0)


def with_births(rng: np.random.Generator, R: Cells, start: Start, count: int) -> Start:
    """With the features that the whitened residuals R suggest, as holders with no values yet.

    A search's score is too strict on features that overlap. The sampler is the better judge, and
    sheds one far more easily than it grows one.
    """
    if not count:
        return start
    scores = R @ from_residuals(rng, R, count).T
    Z = abs(scores) >= np.quantile(abs(scores), 1 - _SHARE, axis=0)
    V = scores / np.sqrt((Z * scores**2).sum(0) / Z.sum(0) + 1e-30)
    A = np.pad(start.A, ((0, count), (0, 0)))
    return start._replace(Z=np.hstack([start.Z, Z]), V=np.hstack([start.held, V]), A=A)
