"""Splitting a weighted feature that stands for several like it.

Where features outnumber the dimensions, a climb settles on one feature for each bundle of nearby
directions, and a sampler takes thousands of sweeps to part them. The sign of a bundle is that its
holders' residuals vary along some direction by more than noise can.
"""

import numpy as np

from numpyro_ibp.search.score import Matrix
from numpyro_ibp.search.spectral import leading
from numpyro_ibp.search.start import Start

_MARGIN = 1.1  # over the largest eigenvalue that noise gives (Marchenko and Pastur 1967)
_MAX_HOLDERS = 2**14  # of a feature, from which its direction is estimated


def split_bundles(rng: np.random.Generator, X: Matrix, start: Start, most: int) -> Start:
    """Split features, the clearest bundle first, until none is left or there are `most`."""
    found = len(start.A)
    noise = start.noise_scale
    if not 0 < found < most:
        return start
    H = np.pad(start.held.astype(np.float32), ((0, 0), (0, most - found)))
    A = np.pad(start.A, ((0, most - found), (0, 0)))

    def residuals(rows: np.ndarray) -> Matrix:
        return np.nan_to_num(X[rows] - start.offset - H[rows] @ A)

    def examine(k: int) -> tuple[float, Matrix]:
        """The largest variance of the residuals over what noise allows, and its direction."""
        rows = rng.permutation(np.flatnonzero(H[:, k]))[:_MAX_HOLDERS]
        weights = np.minimum(abs(H[rows, k]), 1).astype(float) ** 2
        R = residuals(rows) / noise * np.sqrt(weights / weights.sum())[:, None]
        _, values, directions = leading(rng, R, 1)
        edge = (1 + np.sqrt(X.shape[1] * (weights**2).sum()) / weights.sum()) ** 2
        return values[0] ** 2 / edge, directions[0] / noise

    bundles = {k: examine(k) for k in range(found) if H[:, k].any()}
    while found < most and bundles:
        k = max(bundles, key=lambda k: bundles[k][0])
        excess, direction = bundles.pop(k)
        if excess < _MARGIN:
            break
        rows = np.flatnonzero(H[:, k])
        R = residuals(rows)
        weights = H[rows, k]
        leaves = weights * (R @ direction) > 0
        if leaves.all() or not leaves.any():
            continue
        H[rows[leaves], k] = 0
        H[rows[leaves], found] = weights[leaves]
        A[found] = A[k]
        for slot, part in ((k, ~leaves), (found, leaves)):
            A[slot] += weights[part] @ R[part] / (weights[part] @ weights[part] + 1)
        bundles |= {slot: examine(slot) for slot in (k, found)}
        found += 1
    return start._replace(Z=H[:, :found] != 0, V=H[:, :found], A=A[:found])
