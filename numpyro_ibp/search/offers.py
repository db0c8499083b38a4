"""Features that the residuals suggest, for a climb or a sampler to judge."""

import numpy as np
from scipy import sparse

from numpyro_ibp.core.axes import Matrix as Cells
from numpyro_ibp.search.score import Matrix
from numpyro_ibp.search.start import Start

_SHARE = 0.15  # of the rows: enough to shape a feature, and few enough to leave it


def from_residuals(rng: np.random.Generator, R: Cells, count: int) -> Matrix:
    """Directions along which a few rows of R reach far, each grown from a badly fitted row."""
    R = sparse.csr_array(R) if sparse.issparse(R) else R  # a product is COO, which lacks rows
    errors = np.asarray((R * R).sum(1), float) ** 2 + 1e-12
    A = R[rng.choice(len(errors), count, replace=False, p=errors / errors.sum())]
    A = A.toarray() if sparse.issparse(A) else A
    for _ in range(3):
        scores = R @ (A / (np.linalg.norm(A, axis=1, keepdims=True) + 1e-20)).T
        A = (R.T @ scores**3).T / ((scores**4).sum(0)[:, None] + 1e-20)
        A *= np.quantile(abs(scores), 0.98, axis=0)[:, None]
    return A


def with_offers(rng: np.random.Generator, R: Cells, start: Start, limit: int) -> Start:
    """With the features that the whitened residuals R suggest, as holders with no values yet.

    A search's score is too strict on features that overlap. The sampler is the better judge, and
    sheds one far more easily than it grows one. A quarter of the slots stay empty.
    """
    found, rows = len(start.A), len(start.Z)
    count = max(min(found + 24, limit * 3 // 4 - found, rows // 2), 0)
    if not count:
        return start
    scores = R @ from_residuals(rng, R, count).T
    Z = abs(scores) >= np.quantile(abs(scores), 1 - _SHARE, axis=0)
    V = scores / np.sqrt((Z * scores**2).sum(0) / Z.sum(0) + 1e-30)
    A = np.pad(start.A, ((0, count), (0, 0)))
    return start._replace(Z=np.hstack([start.Z, Z]), V=np.hstack([start.held, V]), A=A)
