"""New rows under fixed features: what each would gain from a slot, given its other slots."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from numpyro_ibp.likelihoods.poisson import split
from numpyro_ibp.results.observations import Counts, Observation, Values


class Slab(NamedTuple):
    """A slot's law in each row, if the row holds it."""

    gain: np.ndarray  # in log likelihood, over not holding it
    mean: Any = 1.0
    # From a uniform number: the weight, and the log of its prior density over this law's.
    draw: Callable[[float], tuple[Any, Any]] = lambda u: (1.0, 0.0)


class Rows:
    """Under any likelihood, with Gaussian weights or none."""

    burn = 4  # sweeps

    def __init__(self, X: np.ndarray, values: Values, observation: Observation) -> None:
        self.X, self.seen = np.nan_to_num(X), ~np.isnan(X)
        self.values, self.observation, self.A = values, observation, values["A"].astype(float)
        self.held = np.zeros((len(self.A), len(X)))
        self.predictor = np.zeros(X.shape) + values["offset"]
        self.strength = ((self.A / values.get("spread", 1.5)) ** 2).sum(1).max(initial=1)

    def heats(self) -> np.ndarray:
        """Powers of the likelihood, from one at which no feature stands out."""
        span = np.log(max(self.strength / 4, 1))
        return np.exp(np.linspace(-span, 0, 2 + int(self.burn / 2 * span)))

    def _log_likelihood(self, predictor: np.ndarray) -> np.ndarray:
        return (self.observation.log_prob(self.X, predictor, self.values) * self.seen).sum(1)

    def slab(self, k: int, heat: float) -> Slab:
        without = self.predictor - np.outer(self.held[k], self.A[k])
        zero = self._log_likelihood(without)

        def gain(weight: Any) -> np.ndarray:
            return heat * (self._log_likelihood(without + np.outer(weight, self.A[k])) - zero)

        if "V_prior" not in self.values:
            return Slab(gain(1.0))
        # Two Newton steps, on differences, find a Normal to stand in for the weight's law.
        (loc, scale), step = self.values["V_prior"].astype(float), 0.05 / self.strength**0.5
        mode = np.where(self.held[k] == 0, loc, self.held[k])
        for _ in range(2):
            below, at, above = (gain(mode + each) for each in (-step, 0, step))
            precision = np.maximum(2 * at - below - above, 0) / step**2 + scale**-2
            slope = (above - below) / (2 * step) - (mode - loc) / scale**2
            peak = at - ((mode - loc) / scale) ** 2 / 2 + slope**2 / (2 * precision)
            mode = mode + slope / precision
        narrowing = np.log(precision * scale**2) / 2

        def draw(u: float) -> tuple[np.ndarray, np.ndarray]:
            weight = mode + special.ndtri(u) / np.sqrt(precision)
            return weight, (special.ndtri(u) ** 2 - ((weight - loc) / scale) ** 2) / 2 - narrowing

        return Slab(peak - narrowing, mode, draw)

    def set(self, k: int, held: np.ndarray) -> None:
        self.predictor += np.outer(held - self.held[k], self.A[k])
        self.held[k] = held

    def evaluate(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's log likelihood, and its weights."""
        return self._log_likelihood(self.predictor), self.held


class NormalRows(Rows):
    """On each row's sufficient statistics. A sparse X holds only the observed cells."""

    burn = 10

    def __init__(self, X: Any, values: Values) -> None:
        A, precision = values["A"].astype(float), np.ones(X.shape[1]) / values["spread"] ** 2
        if sparse.issparse(X):
            seen = sparse.csr_array((np.ones(X.nnz), X.indices, X.indptr), X.shape)
            R = X - seen * values["offset"]
        else:
            seen, R = 1.0 * ~np.isnan(X), np.nan_to_num(X - values["offset"])
        weighted, self.held = A * precision, np.zeros((len(A), X.shape[0]))
        self.slopes = (R @ weighted.T).T
        self.gram = np.zeros((len(A), X.shape[0], len(A)))
        for k, feature in enumerate(A):
            self.gram[k] = seen @ (weighted * feature).T
        self.base = (seen @ np.log(precision / (2 * np.pi)) - (R * R) @ precision) / 2
        self.weighted = "V_prior" in values
        self.loc, self.scale = np.asarray(values.get("V_prior", (1, 0)), float)
        self.strength = (weighted * A).sum(1).max(initial=0) * (self.loc**2 + self.scale**2)

    def slab(self, k: int, heat: float) -> Slab:
        curvature = self.gram[k, :, k]
        slope = self.slopes[k] - np.einsum("nj,jn->n", self.gram[k], self.held)
        slope, curvature = heat * (slope + curvature * self.held[k]), heat * curvature
        gain, rest = self.loc * (slope - curvature * self.loc / 2), slope - curvature * self.loc
        if not self.weighted:
            return Slab(gain)
        precision = curvature + self.scale**-2
        mean = self.loc + rest / precision
        gain += (rest**2 / precision - np.log(precision * self.scale**2)) / 2
        # `evaluate` integrates the weights out, so their draw needs no correction.
        return Slab(gain, mean, lambda u: (mean + special.ndtri(u) / np.sqrt(precision), 0.0))

    def set(self, k: int, held: np.ndarray) -> None:
        self.held[k] = held

    def evaluate(self) -> tuple[np.ndarray, np.ndarray]:
        centre = self.loc * (self.held != 0)
        overlaps = np.einsum("knj,jn->kn", self.gram, centre)
        total = self.base + (centre * (self.slopes - overlaps / 2)).sum(0)
        if not self.weighted:
            return total, centre
        on, rows = self.held.T != 0, np.arange(self.held.shape[1])[:, None]
        slots = np.argsort(~on, axis=1, kind="stable")[:, : on.sum(1).max()]
        scales = self.scale * on[rows, slots]
        gram = self.gram[slots[:, :, None], rows[:, :, None], slots[:, None]]
        precision = gram * scales[:, :, None] * scales[:, None] + np.eye(slots.shape[1])
        slopes = (self.slopes - overlaps)[slots, rows] * scales
        means = np.linalg.solve(precision, slopes[..., None])[..., 0]
        centre[slots, rows] += means * scales
        return total + ((slopes * means).sum(1) - np.linalg.slogdet(precision)[1]) / 2, centre


class CountRows(Rows):
    """A gamma law with the right mode and curvature stands in for each weight's."""

    def __init__(self, X: Any, exposure: np.ndarray, values: Values) -> None:
        self.counts, missing = split(X)
        self.cells, self.values, self.observation = self.counts.tocoo().coords, values, Counts()
        self.A = np.vstack([values["A"], values["offset"]]).astype(float)
        self.costs = np.maximum(self.A.sum(1) - missing @ self.A.T, 0).T * exposure
        self.exposure, self.held = exposure[self.cells[0]], np.zeros(self.costs[:-1].shape)
        self.rates = self.background = self._feature(-1)
        self.strength = 400.0

    def _feature(self, k: int) -> np.ndarray:
        return self.A[k, self.cells[1]] * self.exposure

    def _total(self, cells: np.ndarray) -> np.ndarray:
        return np.bincount(self.cells[0], cells, self.held.shape[1])

    def _without(self, k: int, feature: np.ndarray) -> np.ndarray:
        return np.maximum(self.rates - self.held[k, self.cells[0]] * feature, self.background)

    def _cells(self, rates: np.ndarray) -> np.ndarray:
        """The positive counts' log likelihood, less what they would have as zeros."""
        terms = self.observation.log_prob(self.counts.data, rates, self.values)
        return self._total(terms + Counts().zero_slope(self.values) * rates)

    def slab(self, k: int, heat: float) -> Slab:
        feature, x, rows = self._feature(k), self.counts.data, self.cells[0]
        rest, per_rate = self._without(k, feature), Counts().zero_slope(self.values)

        def gain(weight: np.ndarray) -> np.ndarray:
            step, cost = weight[rows] * feature, per_rate * weight * self.costs[k]
            if "spread" in self.values:
                return heat * (self._cells(rest + step) - self._cells(rest) - cost)
            return heat * (self._total(x * np.log1p(step / rest)) - cost)

        if "V_prior" not in self.values:
            return Slab(gain(np.ones(self.held.shape[1])))
        shape, rate = self.values["V_prior"].astype(float)
        power = heat / (1 + self.values.get("spread", 0))
        cost = rate + power * self.costs[k]
        mode = (shape + power * self._total(x)) / cost
        for _ in range(7):
            share = 1 - rest / (rest + mode[rows] * feature)
            first, second = (power * self._total(x * each) for each in (share, share**2))
            mode = mode * (shape + second) / np.maximum(cost * mode - first + second, shape)

        def log_ratio(weight: np.ndarray) -> np.ndarray:
            size = shape + second
            prior = shape * np.log(rate * weight) - rate * weight - special.gammaln(shape)
            scaled = size * weight / mode
            return prior - (size * np.log(scaled) - scaled - special.gammaln(size))

        def draw(u: float) -> tuple[np.ndarray, np.ndarray]:
            weight = np.maximum(special.gammaincinv(shape + second, u), 1e-100)
            weight *= mode / (shape + second)
            return weight, log_ratio(weight)

        return Slab(gain(mode) + log_ratio(mode), mode, draw)

    def set(self, k: int, held: np.ndarray) -> None:
        feature = self._feature(k)
        self.rates = self._without(k, feature) + held[self.cells[0]] * feature
        self.held[k] = held

    def evaluate(self) -> tuple[np.ndarray, np.ndarray]:
        whole = (self.held * self.costs[:-1]).sum(0) + self.costs[-1]
        return self._cells(self.rates) - Counts().zero_slope(self.values) * whole, self.held
