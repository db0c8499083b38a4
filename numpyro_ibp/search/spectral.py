"""Leading singular vectors, and the rotations of them in which few rows hold each direction."""

import numpy as np

from numpyro_ibp.core import axes
from numpyro_ibp.search.score import Matrix


def leading(rng: np.random.Generator, M: axes.Matrix, count: int) -> tuple[Matrix, Matrix, Matrix]:
    """U, s and Vᵀ of a dense or sparse matrix, by subspace iteration."""
    Q = rng.standard_normal((M.shape[1], min(count + 6, *M.shape))).astype(M.dtype)
    for _ in range(5):
        Q = np.linalg.qr(M.T @ np.linalg.qr(M @ Q)[0])[0]
    U, values, rotation = np.linalg.svd(M @ Q, full_matrices=False)
    return U[:, :count], values[:count], (rotation @ Q.T)[:count]


def sparse_rotation(rng: np.random.Generator, U: Matrix, power: int) -> Matrix:
    """The rotation of orthonormal columns with the largest sum of powers: 4 is varimax."""
    rotation = np.linalg.qr(rng.standard_normal((U.shape[1],) * 2))[0].astype(U.dtype)
    for _ in range(60):
        S = U @ rotation
        # Taking out what Gaussian columns would give turns a slow ascent into Newton's method.
        slope = U.T @ (S * S * S - 2 / len(U) * S if power == 4 else S * S)
        left, _, right = np.linalg.svd(slope)
        rotation = left @ right
    return rotation
