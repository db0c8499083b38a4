"""Coordinate ascent on the mean-field bound of X = rowsᵀ columns + offset + Gaussian noise.

Each side has a prior of its own, from `sides`. X enters a sweep through two products, so a sparse
X costs only its stored cells. NaN is a missing cell, which takes the fit's value after each sweep.
"""

import copy
import math

import numpy as np
from scipy import sparse

from numpyro_ibp.core.axes import Matrix as Cells
from numpyro_ibp.search.score import Matrix
from numpyro_ibp.search.sides import Gaps, Side
from numpyro_ibp.search.spectral import cosines

_SETTLING = 10  # sweeps from a start, before a slot's gain says much about it
_LEAST_NOISE = 0.05**2  # of the columns' mean variance; less would let one column rule the fit
_OVERLAP = 0.7  # the least cosine of a pair that is worth a merge: half of each is the other


class Ascent:
    """:param pooled: the share of each column's noise variance that is the mean of all."""

    def __init__(self, X: Cells, rows: Side, columns: Side, pooled: float = 0.0) -> None:
        self.X, self.centre, self.missing = centred(X)
        self.rows = rows
        self.columns = columns
        self.pooled = pooled
        self.cells = X.shape[0] - np.bincount(self.missing[1], minlength=X.shape[1])
        self.holes = sparse.csr_array((1, 1))
        self._places = np.ravel_multi_index(self.missing, X.shape)
        self._measure()
        variance = self.squares / X.shape[0] - self.means**2
        self.floor: Matrix | float = _LEAST_NOISE * (variance.mean() or 1.0)
        self.offset = self.means - rows.mean.mean(1) @ columns.mean
        self.precision = np.full(X.shape[1], 1 / (variance.mean() + self.floor))
        self.gains = np.zeros(len(rows.mean))  # what the bound would lose with each slot
        self.value = -np.inf

    def discount_missing_cells(self) -> None:
        """From now on they are no evidence, and the bound is that of the observed cells.

        A search is better without: as evidence they keep a slot from running off where it is free.
        """
        self.holes = sparse.csr_array((np.ones(len(self.missing[0])), self.missing), self.X.shape)

    def _measure(self) -> None:
        self.means = np.asarray(self.X.sum(0, dtype=float)) / self.X.shape[0]
        self.squares = np.asarray((self.X * self.X).sum(0, dtype=float))

    def _impute(self) -> None:
        i, j = self.missing
        if len(i) and sparse.issparse(self.X):
            pairs = zip(self.rows.mean, self.columns.mean, strict=True)
            self.X[i, j] = sum((row[i] * column[j] for row, column in pairs), self.offset[j])
        elif len(i):
            fitted = self.rows.mean.T.astype(np.float32) @ self.columns.mean.astype(np.float32)
            fitted += self.offset.astype(np.float32)
            self.X.put(self._places, fitted.take(self._places))

    def _products(self) -> Matrix:
        """Of the rows' slots with X less its offset."""
        W = self.rows.mean
        return W.astype(np.float32) @ self.X - np.outer(W.sum(1), self.offset)

    def _slopes(self) -> Matrix:
        self._impute()
        weighted = self.columns.mean * self.precision
        return (self.X @ weighted.T.astype(np.float32)).T - (weighted @ self.offset)[:, None]

    def sweep_rows(self) -> None:
        gaps = None
        if self.holes.nnz:
            i, j = self.missing
            squares = (self.columns.square * self.precision) @ self.holes.T
            gaps = Gaps(i, j, self.columns.mean, self.precision[j], squares)
        self.rows.sweep(self._slopes(), self.columns.gram(self.precision), gaps=gaps)

    def regress_rows(self, sweeps: int) -> None:
        """With all else held. Without missing cells, that takes one product."""
        gram = self.columns.gram(self.precision)
        for _ in range(sweeps if len(self.missing[0]) else 1):
            slopes = self._slopes()
            self.rows.mean = np.linalg.lstsq(gram, slopes)[0].clip(self.rows.least)
            for _ in range(sweeps):
                self.rows.sweep(slopes, gram)

    def regress_columns(self, sweeps: int) -> None:
        """With the rows held. Centring them takes the offset out, which would slow each step."""
        means = self.rows.mean.mean(1)
        count = self.X.shape[0]
        gram = self.rows.gram()
        for turn in range(sweeps):
            if not turn % _SETTLING:
                self._impute()
                self._measure()
                raw = self.rows.mean.astype(np.float32) @ self.X
            centred = raw - count * np.outer(means, self.means)
            self.columns.sweep(centred, gram - count * np.outer(means, means), self.precision)
            self.fit_noise(raw - count * np.outer(means, self.offset), gram)

    def sweep_columns(self) -> tuple[Matrix, Matrix]:
        gaps = None
        if self.holes.nnz:
            self._impute()
            i, j = self.missing
            gaps = Gaps(j, i, self.rows.mean, 1.0, self.rows.separable() @ self.holes)
        products = self._products()
        gram = self.rows.gram()
        self.columns.sweep(products, gram, self.precision, gaps)
        return products, gram

    def fit_noise(self, products: Matrix | None = None, gram: Matrix | None = None) -> None:
        """And the offset. The arguments are those of the last `sweep_columns`, if at hand."""
        if len(self._places):
            self._measure()
        products = self._products() if products is None else products
        gram = self.rows.gram() if gram is None else gram
        rows = self.X.shape[0]
        A = self.columns.mean
        offset = self.means - self.rows.mean.mean(1) @ A
        products = products + np.outer(self.rows.mean.sum(1), self.offset - offset)
        self.offset = offset
        own = np.diag(gram)[:, None]
        means = squares = own
        if self.holes.nnz:
            means, squares = (
                own - x @ self.holes for x in (self.rows.mean**2, self.rows.separable())
            )
        fitted = gram @ A
        errors = self.squares + rows * offset * (offset - 2 * self.means)
        errors += ((fitted - 2 * products - means * A) * A + squares * self.columns.square).sum(0)
        variance = errors / np.maximum(self.cells, 1)
        variance += self.pooled * (variance.mean() - variance)
        self.precision = 1 / np.maximum(variance, self.floor)
        # A slot also pays for its prior's parameters, as in the Bayesian information criterion.
        penalty = math.log(rows * len(offset))
        gains = A * (products - fitted + means * A) - squares * self.columns.square / 2
        gains -= rows * (self.rows.mean.mean(1)[:, None] * A) ** 2 / 2  # the offset could do that
        self.gains = gains @ self.precision - self.rows.cost - self.columns.cost - penalty
        self.value = (self.cells @ np.log(self.precision) - errors @ self.precision) / 2
        self.value -= self.divergence() + penalty * len(A)

    def divergence(self) -> float:
        return self.rows.divergence() + self.columns.divergence()

    def follow_batches(self, rng: np.random.Generator, size: int, steps: int) -> None:
        """Refit the columns to running means of batches' sums (Hoffman and others 2013)."""
        count = self.X.shape[0]
        products = self._products()
        gram = self.rows.gram()
        for done in range(steps):
            X = self.X[rng.choice(count, size, replace=False)]
            batch = Ascent(X, self.rows.fresh(size), self.columns)
            batch.offset = self.offset - batch.centre
            batch.precision = self.precision
            batch.regress_rows(_SETTLING)
            # The start has seen every row, so it counts for one pass of steps.
            rate = 1 / (1 + count / size + done**0.7)
            products += rate * (count / size * batch._products() - products)
            gram += rate * (count / size * batch.rows.gram() - gram)
            self.columns.sweep(products, gram, self.precision)

    def take(self, slots: np.ndarray) -> "Ascent":
        """A copy with only these slots."""
        new = copy.copy(self)
        new.rows = self.rows.take(slots)
        new.columns = self.columns.take(slots)
        new.gains = self.gains[slots]
        return new

    def climbed(self, sweeps: int, deaths: bool = True) -> "Ascent":
        """Slots that cover for each other may each seem idle, so one dies at a time."""
        fit = self
        done = 0
        while done < sweeps:
            fit.sweep_rows()
            fit.fit_noise(*fit.sweep_columns())
            done += 1
            if deaths and done >= min(_SETTLING, sweeps) and fit.gains.min(initial=0) < 0:
                fit = fit.take(np.delete(np.arange(len(fit.gains)), fit.gains.argmin()))
                done = min(done, sweeps - 1)
        return fit

    def merged(self) -> "Ascent":
        """Merge the pair of slots that overlap most on either side, while the bound rises."""
        fit = self
        while len(fit.gains) > 1:
            W = fit.rows.mean
            A = fit.columns.mean
            sides = (x - x.mean(1, keepdims=True) for x in (W, A * np.sqrt(fit.precision)))
            overlaps = np.triu(np.maximum(*(abs(cosines(x, x)) for x in sides)), 1)
            if overlaps.max() < _OVERLAP:
                break
            pair = np.unravel_index(overlaps.argmax(), overlaps.shape)
            weak, strong = sorted(map(int, pair), key=lambda k: fit.gains[k])
            new = fit.take(np.arange(len(W)))
            # The stronger takes over as much of the weaker as one side of it can.
            pairs = ((new.columns, W), (new.rows, A))
            side, other = max(pairs, key=lambda x: abs(cosines(x[1], x[1])[weak, strong]))
            share = other[weak] @ other[strong] / (other[strong] @ other[strong])
            side.mean[strong] += share * side.mean[weak]
            side.square[strong] = side.mean[strong] ** 2
            new = new.take(np.delete(np.arange(len(W)), weak)).climbed(_SETTLING)
            fit = fit.climbed(_SETTLING)  # or else the further sweeps would decide
            if new.value < fit.value:
                break
            fit = new
        return fit


def centred(X: Cells) -> tuple[Cells, Matrix, tuple[np.ndarray, ...]]:
    """A copy in float32, what was taken from each column, and the missing cells, which are zero.

    Sums of squares would cancel in float32 if a large offset stayed in.
    """
    if sparse.issparse(X):
        X = sparse.csr_array(X, dtype=np.float32, copy=True)
        missing = np.isnan(X.data)
        X.data[missing] = 0
        return X, np.zeros(X.shape[1]), tuple(x[missing] for x in X.tocoo().coords)
    missing = np.isnan(X)
    centre = np.nansum(X, 0, float) / np.maximum(len(X) - missing.sum(0), 1)
    return np.where(missing, 0, X - centre).astype(np.float32), centre, missing.nonzero()
