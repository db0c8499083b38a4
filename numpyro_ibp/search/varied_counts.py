"""The search for counts whose rates vary from cell to cell, in rows of unknown depth.

The Poisson search takes such variation for further features. So its result is fitted again under
the negative binomial law, and features are dropped for as long as noise could have made them.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from numpyro_ibp.search import counts
from numpyro_ibp.search.depths import correlated, evened, log_weights, rise_together, totals
from numpyro_ibp.search.score import Matrix
from numpyro_ibp.search.start import Start, sample_of

_MAX_CELLS = 2**17  # the search sees a sample of larger data, since it visits every cell
_LEAST_ROWS = 1000  # in that sample, so that a feature of one row in fifty shows
# A feature of pure noise gains half the square of √rows + √columns (Marchenko and Pastur 1967).
_MARGIN = 1.2
_TRACE = 0.15  # of the share of a row that a feature usually has; a smaller share is a trace
_TRIED = 3  # of the features that seem least needed, before the dropping ends
_VARIATIONS = np.geomspace(1e-4, 3, 40)


class _Fit(NamedTuple):
    """The last slot is the background, and its weights are the rows' depths times exposures."""

    X: Matrix
    seen: Matrix
    H: Matrix
    A: Matrix
    variation: float

    def terms(self, rate: Matrix) -> Matrix:
        """Each cell's log likelihood, but for what the rate does not change."""
        size = 1 / self.variation
        return -self.seen * (self.X * np.log1p(size / rate) + size * np.log1p(rate / size))

    @property
    def rate(self) -> Matrix:
        return self.H @ self.A + 1e-12

    @property
    def value(self) -> float:
        return float(self.terms(self.rate).sum())

    def climbed(self, passes: int, free_depths: bool = False) -> "_Fit":
        """Multiplicative updates, with each cell weighted by its Poisson share of the variance."""
        H = self.H.copy()
        A = self.A.copy()
        free = len(self.A) - (not free_depths)
        for turn in range(2 * passes):
            rate = H @ A + 1e-12
            trust = self.seen / (1 + self.variation * rate)
            ratios = trust * self.X / rate
            if turn % 2:
                A = np.maximum(A * (H.T @ ratios) / (H.T @ trust + 1e-30), 1e-12)
            else:
                H[:, :free] *= (ratios @ A[:free].T + 1e-12) / (trust @ A[:free].T + 1e-12)
        return self._replace(H=H, A=A)

    def with_variation(self) -> "_Fit":
        """That at which Pearson's statistic is the number of cells less the fit's freedom."""
        rate = self.rate
        rows, columns = self.X.shape
        counted = self.seen * rate / (rate + 0.2)  # tiny rates have wild residuals, and tell little
        errors = counted * (self.X - rate) ** 2 / rate
        room = max(1 - (len(self.A) - 1) * (0.6 / columns + 0.8 / rows), 0.3)  # many values are 0
        sums = np.array([(errors / (1 + x * rate)).sum() for x in _VARIATIONS])
        return self._replace(variation=float(np.interp(-room * counted.sum(), -sums, _VARIATIONS)))

    def replacements(self) -> list[tuple[float, int, Matrix]]:
        """For each feature: roughly what is lost if a mixture of the others takes its place."""
        from scipy.optimize import nnls  # it would double this package's import time

        rate = self.rate
        found = []
        precision = self.seen / (rate * (1 + self.variation * rate) + 0.1)
        for k, weights in enumerate(np.sqrt(self.H.T**2 @ precision)[:-1]):
            mixture, error = (
                nnls((np.delete(self.A[:-1], k, 0) * weights).T, self.A[k] * weights)
                if len(self.A) > 2
                else (np.zeros(0), 0.0)
            )
            found.append((error, k, np.append(mixture, 0)))
        return sorted(found, key=lambda each: each[0])

    def without(self, k: int, mixture: Matrix) -> "_Fit":
        H = np.delete(self.H, k, 1)
        A = np.delete(self.A, k, 0)
        # A multiplicative update cannot leave zero.
        H = H + np.outer(self.H[:, k], mixture)
        H[:, :-1] += 0.02 * H[:, :-1].mean(0)
        A = A + 0.02 * A.mean(1, keepdims=True) * self.A[k] / self.A[k].mean()
        return self._replace(H=H, A=A)

    def thinned(self) -> "_Fit":
        """Without each weight that gains its row less than a nat and a half."""
        H = self.H.copy()
        rate = self.rate
        for k in np.argsort(H[:, :-1].sum(0) * self.A[:-1].sum(1)):
            less = np.maximum(rate - np.outer(H[:, k], self.A[k]), 1e-6 * rate)
            idle = (self.terms(rate) - self.terms(less)).sum(1) < 1.5
            H[idle, k] = 0
            rate[idle] = less[idle]
        return self._replace(H=H)


def _pruned(fit: _Fit, least: float) -> _Fit:
    while len(fit.A) > 1:
        fit = fit.with_variation().climbed(10)
        tries = (fit.without(k, x).climbed(40) for _, k, x in fit.replacements()[:_TRIED])
        bar = fit.value - least
        if (smaller := next((x for x in tries if x.value > bar), None)) is None:
            break
        fit = smaller
    return fit


def _with_depths(fit: _Fit, exposure: Matrix, least: float) -> _Fit | None:
    """If a feature is the background in disguise: without it, and with its weights as the depths.

    Any feature in that place would fit about as well. The one in disguise is the largest part of
    the sum of weights that differs least between rows.
    """
    weights = fit.H[:, :-1] / exposure[:, None]
    k = int((np.linalg.lstsq(weights, np.ones(len(weights)))[0] * weights.mean(0)).argmax())
    H = np.delete(fit.H, k, 1)
    A = np.delete(fit.A, k, 0)
    sizes = fit.A.sum(1)
    H[:, -1] += fit.H[:, k] * sizes[k] / sizes[-1]
    A[-1] = (fit.H[:, [k, -1]].sum(0) @ fit.A[[k, -1]]) / H[:, -1].sum()
    merged = fit._replace(H=H, A=A).climbed(100, free_depths=True)
    share = merged.H[:, -1] * merged.A[-1].sum() / merged.rate.sum(1)
    bar = merged.value + least
    if np.quantile(share, 0.05) <= 0.1 * np.median(share) or fit.value > bar:
        return None
    # A true feature has a direction that free depths cannot supply.
    return None if fit.climbed(100, free_depths=True).value > bar else merged


def _narrowed(fit: _Fit, least: float, free_depths: bool) -> _Fit:
    """Features that lack some background fit as well, if every row has a trace of each."""
    shares = (fit.H * fit.A.sum(1) / fit.rate.sum(1, keepdims=True))[:, :-1]
    H = fit.H * np.column_stack([shares > _TRACE * counts.usual(shares), np.ones(len(shares))])
    cut = fit._replace(H=H).climbed(200, free_depths)
    fit = fit.thinned().climbed(20, free_depths)
    # Each weight that is gone had fitted half a nat of noise.
    allowed = least + (np.count_nonzero(fit.H) - np.count_nonzero(H))
    return cut if cut.value > fit.value - allowed else fit


def _follow_depths(start: Start) -> bool:
    """Whether a row's amounts of the features rise and fall with that of the background."""
    depths = np.asarray(start.row_factor)
    amounts = start.held * depths
    Z, logs = log_weights(amounts / (amounts.sum(0) / start.Z.sum(0)))
    return correlated((logs * log_weights(depths)[1]).sum(), Z.sum())


def _start(fit: _Fit, exposure: Matrix) -> Start:
    depths = np.maximum(fit.H[:, -1] / exposure, 1e-6 * (fit.H[:, -1] / exposure).mean())
    level = depths.mean()
    held = fit.H[:, :-1] / (exposure * depths / level)[:, None]
    sizes = np.count_nonzero(held, axis=0)
    order = np.argsort(-sizes)[: np.count_nonzero(sizes)]
    Z = held[:, order] > 0
    unit = held.sum(0)[order] / sizes[order]
    # The mode has many exact zeros, which a sampler would take long to leave.
    A = fit.A + 0.05 / (fit.H.sum(0)[:, None] + 1 / fit.A.mean(1, keepdims=True))
    start = Start(Z, A[order] * unit[:, None], A[-1] * level, np.where(Z, held[:, order] / unit, 1))
    return start._replace(noise_scale=fit.variation, row_factor=depths[:, None] / level)


def find(
    rng: np.random.Generator,
    X: sparse.csr_array,
    missing: sparse.csr_array,
    exposure: Matrix,
    limit: int,
) -> Start:
    if (rows := sample_of(rng, X.shape, _MAX_CELLS, _LEAST_ROWS)) is not None:
        return extend(
            X, missing, exposure, find(rng, X[rows], missing[rows], exposure[rows], limit)
        )
    return refit(X, missing, exposure, counts.find(rng, X, missing, exposure, limit))


def refit(X: sparse.csr_array, missing: sparse.csr_array, exposure: Matrix, start: Start) -> Start:
    """From the result of the Poisson search."""
    held = start.held + 0.02 * start.Z.mean(0)
    H = np.column_stack([held, np.ones(len(held))]) * exposure[:, None]
    if differ := not len(start.A) or rise_together(start.held):
        H[:, -1] *= np.divide(*totals(X, missing, exposure))
    fit = _Fit(X.toarray(), 1 - missing.toarray(), H, np.vstack([start.A, start.offset]), 1.0)
    least = _MARGIN * np.sqrt(X.shape).sum() ** 2 / 2
    fit = _pruned(fit.with_variation().climbed(40), least).climbed(60)

    def finished(fit: _Fit, free_depths: bool) -> Start:
        fit = _narrowed(fit, least, free_depths)
        if free_depths:
            H, A = evened(fit.H, fit.A, exposure)
            fit = fit._replace(H=H, A=A).climbed(20, free_depths=True)
        return _start(fit.thinned().climbed(20).thinned().with_variation(), exposure)

    if len(fit.A) > 1 and (merged := _with_depths(fit, exposure, least)):
        found = finished(merged, True)
        # Otherwise it is a feature that all rows hold, and no depth.
        if differ or _follow_depths(found):
            return found
    found = finished(fit, differ)
    # Features that the Poisson search had mixed may show the depths only now.
    return refit(X, missing, exposure, found) if not differ and rise_together(found.held) else found


def has_depths(start: Start) -> bool:
    return bool(np.ptp(np.asarray(start.row_factor)) > 1e-6)


def extend(X: sparse.csr_array, missing: sparse.csr_array, exposure: Matrix, start: Start) -> Start:
    """Z, V and the depths for these rows, with the features held."""
    depths = np.divide(*totals(X, missing, exposure)) if has_depths(start) else np.ones(X.shape[0])
    return counts.extend(X, missing, exposure * depths, start)._replace(row_factor=depths[:, None])
