"""The search for X = (Z ⊗ V) A + noise, with Gaussian V.

Gibbs finds the features' span at once, but not their directions in it. So the search fits dense
factors, rotates them to where few rows hold each, and climbs the mean-field bound from there,
adding features from the residual and dropping those that do not pay for themselves.
"""

import copy
import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.special import expit

from numpyro_ibp.core.axes import Matrix as Cells
from numpyro_ibp.core.memory import chunks
from numpyro_ibp.data.containers import densified
from numpyro_ibp.search import factorisations
from numpyro_ibp.search.births import from_residuals, room, whitened, with_births
from numpyro_ibp.search.score import Matrix
from numpyro_ibp.search.spectral import leading, sparse_rotation
from numpyro_ibp.search.splitting import split_bundles
from numpyro_ibp.search.start import Outline, Start, sample_of

_MUCH = 0.01  # nats a cell


class _Bound:
    """A mean-field fit on data of unit scale, with the residual of its observed cells."""

    def __init__(self, X: Cells, outline: Outline) -> None:
        self.outline = outline
        rows, columns = X.shape
        if sparse.issparse(X):
            self.R = sparse.csr_array(X, dtype=np.float32, copy=True)
            self.cells = self.R.tocoo().coords
            self.M = self.R.copy()
            self.M.data[:] = 1
        else:
            self.R = np.nan_to_num(X).astype(np.float32)
            self.M = (~np.isnan(X)).astype(np.float32)
        self.H, self.P, self.A = (np.zeros((0, size), np.float32) for size in (rows, rows, columns))
        self.offset = np.zeros(columns)
        self.row_offset = np.zeros(rows)
        self.by_row = np.ones(rows, np.float32)
        self.by_column = np.ones(columns, np.float32)
        self.feature_variance = 1.0
        self.value = -np.inf
        self.shift()
        self.fit_noise()

    def subtract(self, H: ArrayLike, A: ArrayLike) -> None:
        H = np.asarray(H, np.float32)
        A = np.asarray(A, np.float32)
        if not sparse.issparse(self.R):
            change = H.T @ A
            change *= self.M
            self.R -= change
            return
        for h, a in zip(H, A, strict=True):
            self.R.data -= h[self.cells[0]] * a[self.cells[1]]

    def shift(self) -> None:
        """Fit the offsets. A rating's biases rest on few cells each, and need shrinking."""
        rows, columns = self.R.shape
        ridge = 3.0 if self.outline.ratings else 1e-6
        if self.outline.offset:
            step = (self.R.sum(0) - ridge * self.offset) / (self.M.sum(0) + ridge)
            self.offset = self.offset + step
            self.subtract([np.ones(rows)], [step])
        if self.outline.row_offset:
            step = (self.R.sum(1) - ridge * self.row_offset) / (self.M.sum(1) + ridge)
            self.row_offset = self.row_offset + step
            self.subtract([step], [np.ones(columns)])

    def fit_noise(self, extra: Matrix | float = 0.0) -> float:
        """One noise for the rows, or nearly one. Returns the expected log likelihood."""
        axis = 1 if self.outline.noise[1:] else 0
        errors = (self.R * self.R).sum(axis).astype(float) + extra
        cells = self.M.sum(axis)
        shared = errors.sum() / max(cells.sum(), 1) + 1e-7
        # A line with next to no noise would otherwise take over the whole fit.
        variance = np.maximum((errors + 5 * shared) / (cells + 5), shared / 10)
        variance = variance if self.outline.noise else np.full(len(cells), shared)
        setattr(self, "by_row" if axis else "by_column", (1 / variance).astype(np.float32))
        return -float((cells * np.log(variance) + errors / variance).sum()) / 2

    def sizes(self, variances: Matrix | float = 0.0) -> tuple[Matrix, Matrix]:
        """For each slot and row: the weighted squares of the feature, and their expectation."""
        squares = self.A**2 * self.by_column
        return (self.M @ squares.T).T, (self.M @ (squares + variances * self.by_column).T).T

    def weigh(
        self, k: int, dense: bool, sizes: tuple[Matrix, Matrix]
    ) -> tuple[Matrix, Matrix, float]:
        """Update who holds slot k. Returns the weights' means and variances, and Z's cost."""
        precision = 1 + self.by_row * sizes[1][k]
        slope = self.by_row * (self.R @ (self.A[k] * self.by_column) + self.H[k] * sizes[0][k])
        if dense:
            self.P[k] = 1
            return slope / precision, 1 / precision, 0.0
        gain = (slope**2 / precision - np.log(precision)) / 2
        least = 0.5 / (len(slope) + 1)
        share = min(max(float(self.P[k].sum()) / len(slope), least), 1 - least)
        P = self.P[k] = expit(gain + math.log(share / (1 - share)))
        surprise = P @ np.log(P / share + 1e-30) + (1 - P) @ np.log((1 - P) / (1 - share) + 1e-30)
        return slope / precision, 1 / precision, float(surprise)

    def climb(self, passes: int, dense: bool = False) -> None:
        """Coordinate ascent. From the third pass on, slots that lower the bound are dropped."""
        variances = np.zeros_like(self.A)
        for turn in range(passes):
            keep = np.ones(len(self.A), bool)
            cost = 0.0
            sizes = self.sizes(variances)
            H_squares = np.zeros_like(self.H)
            for k, (old_h, old_a) in enumerate(zip(self.H.copy(), self.A.copy(), strict=True)):
                mean, variance, surprise = self.weigh(k, dense, sizes)
                P = self.P[k]
                squares = mean**2 + variance
                unit = np.sqrt((P @ squares + 1) / (P.sum() + 1))
                h = P * mean / unit
                h_squares = P * squares / unit**2
                overlap, curvature = (np.array([h * old_h, h_squares]) * self.by_row) @ self.M
                slope = self.by_column * (self.R.T @ (h * self.by_row) + old_a * overlap)
                precision = self.by_column * curvature + 1 / self.feature_variance
                a = slope / precision
                variances[k] = 1 / precision
                divergence = surprise + P @ (squares / unit**2 - 1 - np.log(variance / unit**2)) / 2
                divergence += np.log(precision * self.feature_variance).sum() / 2 + np.log(len(h))
                if turn > 1 and a @ slope / 2 < divergence:
                    keep[k], h, h_squares = False, 0 * h, 0 * h
                else:
                    size = (a**2 + variances[k]).sum() / self.feature_variance
                    cost += divergence + (size - len(a)) / 2
                self.H[k] = h
                H_squares[k] = h_squares
                self.A[k] = a
                self.subtract([h, -old_h], [a, old_a])
            # What the factors' uncertainty adds to the squared errors.
            H2 = np.vstack([H_squares - self.H**2, H_squares])
            A2 = np.vstack([self.A**2, variances])
            if self.outline.noise[1:]:
                extra = ((self.M @ A2.T).T * H2).sum(0)
            else:
                extra = ((H2 @ self.M) * A2).sum(0)
            self.H, self.P, self.A, variances = (
                x[keep] for x in (self.H, self.P, self.A, variances)
            )
            self.feature_variance = float(((self.A**2 + variances).sum() + 0.1) / (self.A.size + 1))
            self.shift()
            self.value = self.fit_noise(extra) - cost

    def replace(
        self, keep: ArrayLike, A: Matrix, H: Matrix | None = None, share: float = 1.0
    ) -> None:
        """Keep some slots, and add new ones."""
        dropped = np.setdiff1d(np.arange(len(self.A)), keep)
        H = np.zeros((len(A), self.H.shape[1])) if H is None else H
        self.subtract(np.vstack([-self.H[dropped], H]), np.vstack([self.A[dropped], A]))
        new = H, np.full(H.shape, share), A
        self.H, self.P, self.A = (
            np.vstack([old[np.asarray(keep, int)], more]).astype(np.float32)
            for old, more in zip((self.H, self.P, self.A), new, strict=True)
        )

    def whitened(self) -> Cells:
        return self.R * np.sqrt(self.by_row)[:, None] * np.sqrt(self.by_column)


def _span(rng: np.random.Generator, fit: _Bound, limit: int) -> None:
    """Add dense factors, for as long as all the new ones survive."""
    while (count := min(max(len(fit.A), 4), limit - len(fit.A), *fit.R.shape)) > 0:
        _, values, directions = leading(rng, fit.whitened(), count)
        wanted = len(fit.A) + count
        size = values[:, None] / np.sqrt(fit.by_row.sum())
        fit.replace(range(len(fit.A)), size * directions / np.sqrt(fit.by_column))
        fit.climb(8, dense=True)
        if len(fit.A) < wanted:
            return


def _rotate(rng: np.random.Generator, fit: _Bound, power: int) -> None:
    H = fit.H.astype(float)
    A = fit.A.astype(float)
    centred = (H - H.mean(1, keepdims=True) * fit.outline.offset) * np.sqrt(fit.by_row)
    U, values, back = np.linalg.svd(centred.T, full_matrices=False)
    rotation = sparse_rotation(rng, U, power)
    values = np.maximum(values, 1e-6 * values[0] + 1e-12)
    H = rotation.T @ (back / values[:, None]) @ H
    A = rotation.T @ (back * values[:, None]) @ A
    # If most rows lack a feature, then its median is what none of it looks like.
    H -= np.median(H, axis=1, keepdims=True) * fit.outline.offset
    unit = 2 * H.std(1, keepdims=True) + 1e-12
    fit.replace([], A * unit, H / unit, share=0.3)
    fit.shift()
    fit.climb(12)


def _grow(rng: np.random.Generator, fit: _Bound, limit: int) -> None:
    """Propose the residuals of badly fitted rows as features, while the bound rises."""
    for _ in range(8):
        before = fit.value
        found = len(fit.A)
        directions = fit.A / (np.linalg.norm(fit.A, axis=1, keepdims=True) + 1e-20)
        twins = np.triu(abs(directions @ directions.T), 1) > 0.95
        keep = np.flatnonzero(~twins.any(0))
        count = min(max(len(keep) // 2, 4), limit - len(keep), fit.R.shape[0])
        A = from_residuals(rng, fit.whitened(), count)
        fit.replace(keep, A / np.sqrt(fit.by_column * fit.by_row.mean()), share=0.05)
        fit.climb(8)
        # With no new feature, a slow rise is only the polishing that the sampler does anyway.
        if fit.value < before + (5 if len(fit.A) > found else _MUCH * fit.M.sum()) or not count:
            return


def _search(rng: np.random.Generator, empty: _Bound, limit: int) -> tuple[_Bound, bool]:
    """The best fit, and whether a rotation of the dense factors was enough."""
    fit = copy.deepcopy(empty)
    _span(rng, fit, limit)
    if len(fit.A):
        fits = [fit, copy.deepcopy(fit)]
        for each, power in zip(fits, (4, 3), strict=True):
            _rotate(rng, each, power)
        fit = max(fits, key=lambda each: each.value)
    rank = len(fit.A)
    rotated = fit.value
    _grow(rng, fit, limit)
    if fit.value - rotated < _MUCH * empty.M.sum() or len(fit.A) <= rank + 1:
        return fit, True
    # There are more features than dimensions. Rows themselves are then the better first guess.
    rows = empty.R[rng.permutation(empty.R.shape[0])[: min(limit, 4 * len(fit.A))]]
    empty.replace([], 0.7 * (rows.toarray() if sparse.issparse(rows) else rows), share=0.02)
    empty.climb(20)
    _grow(rng, empty, limit)
    return empty if empty.value > fit.value - (fit.value - rotated) / 2 else fit, False


def _weights(fit: _Bound) -> tuple[np.ndarray, Matrix]:
    Z = fit.P > 0.5
    return Z.T, np.where(Z, fit.H / np.maximum(fit.P, 0.5), 0).T


def extend(X: Cells, start: Start) -> Start:
    """Z and V for these rows, with the features held."""
    parts = []
    unit = start.feature_scale
    for rows in chunks(*X.shape):
        part = densified(X[rows], np.nan)
        fit = _Bound((part - start.offset) / unit, Outline(0))
        fit.by_column[:] = (unit / start.noise_scale) ** 2
        A = start.A / unit
        weighted = A * fit.by_column
        H = np.linalg.solve(weighted @ A.T + np.eye(len(A)), weighted @ fit.R.T)
        fit.replace([], A, H)
        sizes = fit.sizes()
        for _ in range(6):
            for k, share in enumerate(start.Z.mean(0)):
                fit.P[k] = share
                h = fit.weigh(k, False, sizes)[0] * fit.P[k]
                fit.subtract([h - fit.H[k]], [fit.A[k]])
                fit.H[k] = h
        parts.append(_weights(fit))
    Z, V = map(np.vstack, zip(*parts, strict=True))
    return start._replace(Z=Z, V=V)


def find(rng: np.random.Generator, X: Cells, outline: Outline) -> Start:
    """X is dense with NaN for a missing cell, or sparse with only the observed ones stored."""
    if kind := factorisations.of_factors(outline):
        return factorisations.find_factors(rng, X, kind, outline.room)
    rows_alike = not (outline.row_offset or outline.noise[1:])
    if rows_alike and (rows := sample_of(rng, X.shape)) is not None:
        start, settled = _find(rng, X[rows], outline)
        start = extend(X, start)
    else:
        start, settled = _find(rng, X, outline)
    if not settled:
        count = room(len(start.A), X.shape[0], outline.slots)
        return with_births(rng, whitened(X, start), start, count)
    return split_bundles(rng, X, start, outline.slots // 2) if rows_alike else start


def _find(rng: np.random.Generator, X: Cells, outline: Outline) -> tuple[Start, bool]:
    # Sums of squares would cancel in float32 if the offset stayed in.
    centre = np.zeros(())
    values = X.data if sparse.issparse(X) else X
    if (outline.offset or outline.row_offset) and not np.isnan(values).all():
        centre = np.nanmean(values, dtype=float)
    unit = float(np.sqrt(np.nansum((values - centre) ** 2) / max(values.size, 1))) or 1.0
    values = (values - centre) / unit
    X = sparse.csr_array((values, X.indices, X.indptr), X.shape) if sparse.issparse(X) else values

    fit, settled = _search(rng, _Bound(X, outline), outline.slots)
    used = np.flatnonzero((fit.P > 0.5).any(1))
    fit.replace(used[np.argsort(-fit.P[used].sum(1))], fit.A[:0])
    noise = unit / np.sqrt(fit.by_row[:, None] if outline.noise[1:] else fit.by_column)
    Z, V = _weights(fit)
    noise = noise if outline.noise else noise[0]
    offset = unit * fit.offset + centre * outline.offset
    row_offset = unit * fit.row_offset + centre * (not outline.offset)
    feature = unit * np.sqrt(fit.feature_variance)
    return Start(Z, unit * fit.A, offset, V, row_offset, noise, feature), settled
