"""The prior of one side of a factorisation, with the mean-field law of that side's entries.

Given the other side, each entry x has the log likelihood slope · x − curvature · x² / 2. A side
turns those into moments, and refits its prior to them by empirical Bayes (Wang and Stephens 2021).
"""

import copy
import math
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from numpyro_ibp.likelihoods.correlated import STRENGTHS
from numpyro_ibp.search.score import Matrix

# The log likelihood gained over zero, and the first two moments, of entries that are not zero.
Slab = tuple[Matrix, Matrix, Matrix]

_SPREAD = 1 / 3  # of weights over their mean, which puts zero three deviations away
_ROUNDING = 1e-4  # of a curvature; a slope from products in float32 resolves no less
_TINY = 1e-9  # keeps a scale or a curvature off zero, far below the data's unit scale


class Gaps(NamedTuple):
    """The missing cells. They hold the fit's own values, which must not count as evidence."""

    lines: np.ndarray  # of each, on the side that is being updated
    across: np.ndarray  # on the other
    other: Matrix  # that side's means
    weights: Matrix | float  # of the cells
    squares: Matrix  # (slots, lines): the other side's, weighted and summed over a line's gaps


class Side:
    """Slots by lines. This base has no prior but that its entries are not negative."""

    least = 0.0  # that an entry can be
    learning = True  # whether the slab's scale is

    def __init__(self, values: Matrix) -> None:
        self.mean = np.array(values, float)
        self.square = self.mean**2
        self.on = np.full(values.shape, 0.5)  # the probability that an entry is not zero
        self.cost = np.zeros(len(values))  # each slot's divergence from its prior
        self.scale = self.square.sum(1) / (abs(self.mean).sum(1) + _TINY) + _TINY

    def divergence(self) -> float:
        return float(self.cost.sum())

    def fresh(self, lines: int) -> Self:
        """For other lines, under the same prior."""
        new = type(self)(np.zeros((len(self.mean), lines)))
        new.scale = self.scale
        new.learning = False
        new.on[:] = self.on.mean(1, keepdims=True)
        return new

    def take(self, slots: np.ndarray) -> Self:
        new = copy.copy(self)
        vars(new).update({name: x[slots] for name, x in vars(self).items()})
        return new

    def gram(self, weights: Matrix | float = 1.0) -> Matrix:
        """The expected products of pairs of slots, summed over the lines."""
        gram = (self.mean * weights) @ self.mean.T
        np.fill_diagonal(gram, (self.square * weights).sum(1))
        return gram

    def sweep(
        self,
        slopes: Matrix,
        gram: Matrix,
        precision: Matrix | float = 1.0,
        gaps: Gaps | None = None,
    ) -> None:
        """Update each slot in turn, given the other side's products with the data and itself."""
        moved = np.zeros(len(gaps.lines) if gaps else 0)  # the fit, since the gaps were filled
        for k, own in enumerate(np.diag(gram)):
            slope = slopes[k] - gram[k] @ self.mean + own * self.mean[k]
            if gaps is None:
                self.update(k, precision * slope, precision * own + _TINY)
                continue
            other = gaps.other[k][gaps.across]
            moved -= self.mean[k][gaps.lines] * other
            slope += np.bincount(gaps.lines, gaps.weights * other * moved, len(slope))
            curvature = np.maximum(own - gaps.squares[k], _ROUNDING * own)
            self.update(k, precision * slope, precision * curvature + _TINY)
            moved += self.mean[k][gaps.lines] * other

    def separable(self) -> Matrix:
        """As much of the mean squares as can leave the Gram matrix for a missing cell."""
        return self.square

    def unit(self) -> Matrix:
        """The size of each slot's entries under its prior."""
        return self.scale

    def draw(self, rng: np.random.Generator) -> Matrix:
        """Entries that cannot be negative are drawn from the gamma law with their two moments."""
        mean = self.mean / (self.on + _TINY)
        variance = np.maximum(self.square / (self.on + _TINY) - mean**2, _TINY**2)
        if self.least:
            values = mean + np.sqrt(variance) * rng.standard_normal(mean.shape)
        else:
            mean = np.maximum(mean, _TINY)
            values = rng.gamma(mean**2 / variance, variance / mean)
        return values * (rng.random(mean.shape) < self.on)

    def update(self, k: int, slope: Matrix, curvature: Matrix) -> None:
        self.mean[k] = np.maximum(slope / curvature, 0)
        self.square[k] = self.mean[k] ** 2


class Signed(Side):
    """Zero or normal. A subclass has another slab."""

    least = -math.inf

    def slab(self, slope: Matrix, curvature: Matrix, scale: float) -> Slab:
        return _normal(slope, curvature, 0.0, scale)

    def refit(self, mean: float, square: float) -> float:
        """The slab's scale, from its entries' moments."""
        return math.sqrt(square)

    def update(self, k: int, slope: Matrix, curvature: Matrix) -> None:
        share = (self.on[k].sum() + 0.5) / (len(slope) + 1)
        gain, first, second = self.slab(slope, curvature, self.scale[k])
        odds = gain + math.log(share / (1 - share))
        on = self.on[k] = special.expit(odds)
        mean = self.mean[k] = on * first
        square = self.square[k] = on * second
        evidence = np.maximum(odds, 0) - np.log(np.maximum(on, 1 - on)) + math.log1p(-share)
        self.cost[k] = (slope * mean - curvature * square / 2 - evidence).sum()
        if self.learning:
            held = on.sum() + _TINY
            self.scale[k] = self.refit(mean.sum() / held, square.sum() / held) + _TINY


class Indicator(Signed):
    """Zero or one."""

    least = 0.0

    def slab(self, slope: Matrix, curvature: Matrix, scale: float) -> Slab:
        return slope - curvature / 2, np.ones(()), np.ones(())

    def unit(self) -> Matrix:
        return np.ones(len(self.mean))

    def draw(self, rng: np.random.Generator) -> Matrix:
        return 1.0 * (rng.random(self.on.shape) < self.on)


class Dense(Signed):
    """Normal, and never zero."""

    def update(self, k: int, slope: Matrix, curvature: Matrix) -> None:
        gain, mean, square = self.slab(slope, curvature, self.scale[k])
        self.on[k] = 1
        self.mean[k] = mean
        self.square[k] = square
        self.cost[k] = (slope * mean - curvature * square / 2 - gain).sum()
        self.scale[k] = math.sqrt(square.mean()) + _TINY


class Binary(Signed):
    """Zero, or near a size of the slot's own."""

    least = 0.0

    def slab(self, slope: Matrix, curvature: Matrix, scale: float) -> Slab:
        return _normal(slope, curvature, scale, _SPREAD * scale)

    def refit(self, mean: float, square: float) -> float:
        return abs(mean)


class Positive(Signed):
    """Zero or exponential."""

    least = 0.0

    def slab(self, slope: Matrix, curvature: Matrix, scale: float) -> Slab:
        deviation = curvature**-0.5
        z = np.maximum((slope - 1 / scale) * deviation, -1e3)  # beyond, the terms below cancel
        ratio = z * z / 2 + special.log_ndtr(z) + math.log(2 * math.pi) / 2
        first = z + np.exp(-ratio)
        return np.log(deviation / scale) + ratio, deviation * first, (1 + z * first) / curvature

    def refit(self, mean: float, square: float) -> float:
        return mean


class Correlated(Side):
    """Normal in every line, with a covariance between the slots that is learned."""

    least = -math.inf

    def __init__(self, values: Matrix) -> None:
        super().__init__(values)
        self.on[:] = 1
        # Of one line's entries, given the data.
        self.covariance: Matrix = np.zeros((len(values),) * 2)

    def take(self, slots: np.ndarray) -> Self:
        new = super().take(slots)
        new.covariance = new.covariance[:, slots]
        return new

    def gram(self, weights: Matrix | float = 1.0) -> Matrix:
        return self.mean @ self.mean.T + self.mean.shape[1] * self.covariance

    def prior(self) -> Matrix:
        """The expected precision, under the weakest prior of `likelihoods.correlated`."""
        slots, lines = self.mean.shape
        rows = STRENGTHS[0]
        return np.linalg.inv(self.gram() + rows * np.eye(slots)) * (lines + rows + slots)

    def separable(self) -> Matrix:
        return self.mean**2  # without its diagonal, the covariance would not be positive

    def unit(self) -> Matrix:
        return np.sqrt(self.square.mean(1))

    def draw(self, rng: np.random.Generator) -> Matrix:
        root = np.linalg.cholesky(self.covariance)
        return self.mean + root @ rng.standard_normal(self.mean.shape)

    def sweep(
        self,
        slopes: Matrix,
        gram: Matrix,
        precision: Matrix | float = 1.0,
        gaps: Gaps | None = None,
    ) -> None:
        """All lines share the covariance of one that lacks no cell."""
        lines = self.mean.shape[1]
        prior = self.prior()
        self.covariance = np.linalg.inv(gram + prior)
        self.mean = self.covariance @ slopes
        self.square = self.mean**2 + np.diag(self.covariance)[:, None]
        # Each slot's divergence, given the other slots, is what the bound would regain without it.
        own = np.diag(prior)
        errors = ((prior @ self.gram()) * prior).sum(1) / own
        narrowing = np.log(np.diag(gram + prior) / own)
        self.cost = (errors + lines * (narrowing - 1)) / 2

    def divergence(self) -> float:
        prior = self.prior()
        narrowing = np.linalg.slogdet(prior @ self.covariance)[1] + len(prior)
        return float((prior * self.gram()).sum() - self.mean.shape[1] * narrowing) / 2


class Uncorrelated(Correlated):
    def prior(self) -> Matrix:
        return np.eye(len(self.mean))


def _normal(slope: Matrix, curvature: Matrix, loc: float, scale: float) -> Slab:
    precision = curvature + scale**-2
    first = (slope + loc / scale**2) / precision
    gain = (precision * first**2 - np.log(precision * scale**2) - (loc / scale) ** 2) / 2
    return gain, first, first**2 + 1 / precision
