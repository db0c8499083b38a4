"""New rows of counts, at the cost of their stored cells."""

from collections.abc import Callable

import numpy as np
import scipy

from numpyro_ibp.data.observed import Observed
from numpyro_ibp.families.law import Law, Numbers, Parameters, Rows, Slab, gamma_draw, gamma_ratio
from numpyro_ibp.likelihoods import poisson

LEAST_POWER = 0.05  # of the likelihood, below which the features have yet to take their share
_SHARP = 1e5  # counts in a row, which fix its weights to within about a percent


def excess_of(given: Parameters) -> np.ndarray | float:
    return 0.0 if given.dispersion is None else given.dispersion


def _zero_slope(given: Parameters) -> np.ndarray | float:
    return np.log1p(excess_of(given)) / excess_of(given) if excess_of(given) else 1.0


def draw_depths(
    u: float,
    power: float,
    old: np.ndarray,
    held: np.ndarray,
    given: Parameters,
    scoring: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
) -> tuple[np.ndarray, Numbers]:
    """As `Slab.draw`, with the depths' products with the weights held, which the counts fix.

    :param scoring: the log likelihood's slope and information in the log of each depth.
    """
    prior = np.asarray(given.row_factor_prior, float)
    shape, rate = np.asarray(given.V_prior, float)
    holds = np.count_nonzero(held, axis=0)
    total = rate * old * held.sum(0)
    mode = old
    for _ in range(8):  # Newton's steps in the logarithm
        slope, information = scoring(mode)
        slope = power * slope + prior[0] - prior[1] * mode - shape * holds + total / mode
        curvature = power * information + prior[1] * mode + total / mode
        mode = mode * np.exp(np.clip(slope / curvature, -1, 1))
    return gamma_draw(u, curvature, curvature / mode, prior)


class CountRows(Rows):
    """A gamma law with the right mode and curvature stands in for each weight's."""

    def __init__(self, observed: Observed, given: Parameters, law: Law) -> None:
        self.counts, missing = poisson.split(observed.X)
        self.cells = self.counts.tocoo().coords
        self.given = given
        self.law = law
        self.per_rate = _zero_slope(given)
        self.A = np.vstack([given.A, given.offset]).astype(float)
        exposure = np.ones(missing.shape[0]) if observed.exposure is None else observed.exposure
        if exposure.ndim == 2:  # with the effects of covariates
            self.costs = self.A @ (exposure * (1 - missing.toarray())).T
        else:
            self.costs = np.maximum(self.A.sum(1) - missing @ self.A.T, 0).T * exposure
        self.exposure = exposure[self.cells[: exposure.ndim]]
        self.held = np.zeros(self.costs[:-1].shape)
        self.rates = self.background = self._feature(-1)
        self.strength = 400.0  # so that the cooling starts at a hundredth of the counts
        self.depths = np.ones(missing.shape[0])
        if given.row_factor_prior is not None:
            usual = np.append(given.next_row, 1) @ self.costs
            self._deepen((self.counts.sum(1) + 1) / (usual + 1))

    def _deepen(self, depths: np.ndarray) -> None:
        """Change the depths, and the weights against them."""
        change = depths / self.depths
        self.depths = depths
        self.exposure = self.exposure * change[self.cells[0]]
        self.costs = self.costs * change
        self.held = self.held / change
        features = np.maximum(self.rates - self.background, 0)
        self.background = self._feature(-1)
        self.rates = features + self.background

    def begin(self, u: float, power: float) -> Numbers:
        if self.given.row_factor_prior is None or power < LEAST_POWER:
            return 0.0
        features = np.maximum(self.rates - self.background, 0)
        x = self.counts.data

        def scoring(depths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            change = depths / self.depths
            share = 1 - features / (features + self.background * change[self.cells[0]])
            slope = self._total(x * share) - self.costs[-1] * change
            return slope, self._total(x * share**2)

        quasi_power = power / (1 + float(excess_of(self.given)))
        depths, correction = draw_depths(
            u, quasi_power, self.depths, self.held, self.given, scoring
        )
        self._deepen(depths)
        return correction

    def row_factors(self) -> np.ndarray:
        return self.depths[:, None]

    def _feature(self, k: int) -> np.ndarray:
        return self.A[k, self.cells[1]] * self.exposure

    def _total(self, cells: np.ndarray) -> np.ndarray:
        return np.bincount(self.cells[0], cells, self.held.shape[1])

    def _without(self, k: int, feature: np.ndarray) -> np.ndarray:
        return np.maximum(self.rates - self.held[k, self.cells[0]] * feature, self.background)

    def _cells(self, rates: np.ndarray) -> np.ndarray:
        """The positive counts' log likelihood, less what they would have as zeros."""
        terms = self.law.log_prob(self.counts.data, rates, self.given)
        return self._total(terms + self.per_rate * rates)

    def slab(self, k: int, power: float) -> Slab:
        feature = self._feature(k)
        x = self.counts.data
        rows = self.cells[0]
        rest = self._without(k, feature)

        def gain(weight: np.ndarray) -> np.ndarray:
            step = weight[rows] * feature
            cost = self.per_rate * weight * self.costs[k]
            if self.given.dispersion is not None:
                return power * (self._cells(rest + step) - self._cells(rest) - cost)
            return power * (self._total(x * np.log1p(step / rest)) - cost)

        if self.given.V_prior is None:
            return Slab(gain(np.ones(self.held.shape[1])))
        shape, rate = self.given.V_prior.astype(float)
        quasi_power = power / (1 + excess_of(self.given))
        cost = rate + quasi_power * self.costs[k]
        mode = (shape + quasi_power * self._total(x)) / cost
        for _ in range(7):
            share = 1 - rest / (rest + mode[rows] * feature)
            first, second = (quasi_power * self._total(x * each) for each in (share, share**2))
            mode = mode * (shape + second) / np.maximum(cost * mode - first + second, shape)

        law = shape + second, (shape + second) / mode, np.array([shape, rate])
        return Slab(gain(mode) + gamma_ratio(mode, *law), mode, lambda u: gamma_draw(u, *law))

    def settle(self) -> None:
        """Large counts leave each weight no room to move alone, so fit them all at once."""
        if self.given.V_prior is None or not len(self.held):
            return
        for i in np.flatnonzero(self._total(self.counts.data) > _SHARP):
            cells = slice(*self.counts.indptr[i : i + 2])
            x = self.counts.data[cells]
            A = self.A[:, self.cells[1][cells]] * self.exposure[cells]
            # What the features would add to the row's zeros is one more cell, with no count.
            A = np.column_stack([A, np.maximum(self.costs[:, i] - A.sum(1), 0)])
            x = np.append(x, 0)
            deviations = np.sqrt(x + 1)
            held = scipy.optimize.nnls((A[:-1] / deviations).T, (x - A[-1]) / deviations)[0]
            self.held[:, i] = held
            self.rates[cells] = (held @ A[:-1] + A[-1])[:-1]

    def set(self, k: int, held: np.ndarray) -> None:
        feature = self._feature(k)
        self.rates = self._without(k, feature) + held[self.cells[0]] * feature
        self.held[k] = held

    def evaluate(self) -> tuple[np.ndarray, np.ndarray]:
        whole = (self.held * self.costs[:-1]).sum(0) + self.costs[-1]
        return self._cells(self.rates) - self.per_rate * whole, self.held
