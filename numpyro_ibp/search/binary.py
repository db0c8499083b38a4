"""The search for probit data.

The linear search finds who holds what. But it also fits the link's curvature, with features that
are the overlaps of true ones. A probit regression on its result shows those to be idle.
"""

import numpy as np
from scipy.special import betaln, log_ndtr, ndtr

from numpyro_ibp.search import covariates, linear
from numpyro_ibp.search.births import room, with_births
from numpyro_ibp.search.score import Matrix
from numpyro_ibp.search.spectral import leading
from numpyro_ibp.search.start import Start

_MAX_ROWS = 4000  # the search sees a sample of larger data, as the linear one does


def _signs(X: Matrix) -> Matrix:
    return np.nan_to_num(2 * X - 1.0)


def _regress(signs: Matrix, Z: Matrix, known: Matrix, variance: float) -> tuple[Matrix, Matrix]:
    """Each column's posterior mode and covariance, with the known terms last."""
    design = np.column_stack([Z, known])
    ridge = np.append(np.full(Z.shape[1], 1 / variance), np.full(known.shape[1], 0.25))
    modes = np.zeros((signs.shape[1], len(ridge)))
    for _ in range(7):
        margin = signs * (design @ modes.T)
        hazard = np.exp(-(margin**2) / 2 - log_ndtr(margin)) / np.sqrt(2 * np.pi)
        weights = abs(signs) * hazard * (hazard + margin)
        curvature = np.stack([(design.T * w) @ design for w in weights.T]) + np.diag(ridge)
        slope = (signs * hazard).T @ design - ridge * modes
        modes += np.linalg.solve(curvature, slope[..., None])[..., 0]
    return modes, np.linalg.inv(curvature)


def _prune(Z: Matrix, modes: Matrix, covariance: Matrix, variance: float) -> np.ndarray:
    """The slots to keep, dropping the least useful while the Laplace evidence rises."""
    keep = np.ones(Z.shape[1], bool)
    counts = Z.sum(0)
    prior = betaln(counts, len(Z) - counts + 1)
    while keep.any():
        variances = np.diagonal(covariance, 0, 1, 2)[:, (slots := np.flatnonzero(keep))]
        worth = (modes[:, slots] ** 2 / variances + np.log(variances / variance)).sum(0) / 2
        worth += prior[keep]
        if worth.min() > 0:
            break
        k = slots[worth.argmin()]
        along = covariance[:, k] / covariance[:, k, k, None]
        modes = modes - along * modes[:, k, None]
        covariance = covariance - along[:, :, None] * covariance[:, k, None]
        keep[k] = False
    return keep


def _assign(signs: Matrix, Z: Matrix, start: Start) -> Matrix:
    """Two greedy passes over the slots."""
    Z = Z.copy()
    A = start.A
    shares = (start.Z.sum(0) + 0.5) / (len(start.Z) + 1)
    predictor = Z @ A + start.offset
    current = log_ndtr(signs * predictor).sum(1)
    for k in [*range(len(A))] * 2:
        step = 1 - 2 * Z[:, k]
        moved = predictor + np.outer(step, A[k])
        other = log_ndtr(signs * moved).sum(1)
        flip = other - current + step * np.log(shares[k] / (1 - shares[k])) > 0
        Z[flip, k] = 1 - Z[flip, k]
        predictor[flip] = moved[flip]
        current[flip] = other[flip]
    return Z


def _settled(rng: np.random.Generator, R: Matrix) -> bool:
    """Whether the residuals have no more structure than they would with random signs."""
    found, null = (leading(rng, M, 1)[1][0] for M in (R, R * rng.choice([-1, 1], R.shape)))
    return bool(found <= 1.15 * null)


def extend(X: Matrix, start: Start, C: Matrix | None = None) -> Start:
    found = []
    for rows in np.array_split(np.arange(len(X)), -(-len(X) // _MAX_ROWS)):
        own = start if C is None else start._replace(offset=start.offset + start.known(C[rows]))
        found.append(_assign(_signs(X[rows]), np.zeros((len(rows), len(start.A))), own))
    return start._replace(Z=np.vstack(found) > 0, V=np.vstack(found))


def find(rng: np.random.Generator, X: Matrix, limit: int, C: Matrix | None = None) -> Start:
    if len(X) > _MAX_ROWS:
        rows = rng.permutation(len(X))[:_MAX_ROWS]
        return extend(X, find(rng, X[rows], limit, None if C is None else C[rows]), C)
    X = np.asarray(X, float)
    Z = covariates.around(lambda x: linear.find(rng, x, True, limit), X, C).Z.astype(float)
    known = np.column_stack([np.ones(len(X)), *([] if C is None else [C])])
    signs = _signs(X)
    variance = 1.0
    for turn in range(3):
        Z = Z[:, Z.any(0)]
        Z = Z[:, _prune(Z, *_regress(signs, Z, known, variance), variance)]
        A, rest = np.split(_regress(signs, Z, known, variance)[0].T, [Z.shape[1]])
        variance = ((A**2).sum() + 1) / (A.size + 1)
        start = Start(Z > 0, A, known @ rest, 1.0 * (Z > 0), feature_scale=variance**0.5)
        Z = _assign(signs, Z, start) if turn < 2 else Z
    probs = ndtr(Z @ A + start.offset)
    R = np.nan_to_num((X - probs) / np.sqrt(probs * (1 - probs) + 0.05))
    start = start._replace(offset=rest[0], effects=rest[1:])
    if _settled(rng, R):
        return start._replace(weight_scale=0.15)
    return with_births(rng, R, start._replace(weight_scale=1.0), room(len(A), len(X), limit))
