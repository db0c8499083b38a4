"""Leading singular vectors, and the rotations of them in which few rows hold each direction."""

import numpy as np

from numpyro_ibp.core import axes
from numpyro_ibp.search.score import Matrix


def cosines(U: np.ndarray, V: np.ndarray) -> np.ndarray:
    """Between the rows of one matrix and those of another."""
    return U @ V.T / (np.outer(np.linalg.norm(U, axis=1), np.linalg.norm(V, axis=1)) + 1e-30)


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


def promax(loadings: Matrix) -> Matrix:
    """The oblique rotation towards the fourth powers of varimax (Hendrickson and White 1964).

    It leaves each factor a variance of 1.
    """
    rotation: Matrix = np.eye(loadings.shape[1])
    for _ in range(100):
        S = loadings @ rotation
        left, _, right = np.linalg.svd(loadings.T @ (S * (S * S - (S * S).mean(0))))
        rotation = left @ right
    S = loadings @ rotation
    S /= abs(S).max(0) + 1e-30
    rotation = np.linalg.lstsq(loadings, S * abs(S) ** 3)[0]
    return rotation * np.linalg.norm(np.linalg.pinv(rotation), axis=1)
