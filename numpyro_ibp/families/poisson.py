"""`PoissonFactors` with gamma features, weights and background."""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np
import scipy
from jax import Array
from numpyro.distributions import Distribution
from scipy import sparse, special

from numpyro_ibp import search
from numpyro_ibp.core import rng, shrinkage
from numpyro_ibp.core.axes import Matrix, Seed
from numpyro_ibp.core.checks import is_traced
from numpyro_ibp.core.parts import Parts
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.data.cells import check_counts
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.distributions import PoissonFactors
from numpyro_ibp.families import base
from numpyro_ibp.families.base import Conditions, Family, Sweep, require, require_law
from numpyro_ibp.families.law import Parameters, Rows, Slab, gamma_draw, gamma_ratio
from numpyro_ibp.likelihoods import conjugate, poisson
from numpyro_ibp.likelihoods.cells import Lines
from numpyro_ibp.samplers import count_splitting, poisson_gibbs
from numpyro_ibp.search.start import Outline, Start
from numpyro_ibp.tracing.program import Trace

_SHARP = 1e5  # counts in a row, which fix its weights to within about a percent
# Counts are split into tokens if the mean of the positive ones, and their sum, are at most these.
_SMALL, _MOST_TOKENS = 8, 2**27


class Prepared(NamedTuple):
    data: poisson.Data
    background: Matrix | None  # if it is fixed
    tokens: poisson.Tokens | None = None  # if the counts are to be split

    def filled(self, parts: Parts[Array]) -> Parts[Array]:
        return parts if self.background is None else parts._replace(offset=self.background[0])

    def rows(self, parts: Parts[Array], shard: Shard) -> Callable[[Array], Array]:
        """Each row's log likelihood, as a function of the overdispersion."""
        factors = poisson_gibbs.factors(self.data, self.filled(parts))
        rows = poisson.row_log_likelihood(self.data, *factors)
        return lambda overdispersion: shard.real(rows(overdispersion))


def exposure_of(observed: Observed) -> Matrix:
    return np.ones(observed.X.shape[0]) if observed.exposure is None else observed.exposure


def _excess(given: Parameters) -> np.ndarray | float:
    return 0.0 if given.dispersion is None else given.dispersion


def _zero_slope(given: Parameters) -> np.ndarray | float:
    return np.log1p(_excess(given)) / _excess(given) if _excess(given) else 1.0


class Poisson(Family[Prepared, Array]):
    """Poisson counts, or negative binomial ones where there is a dispersion."""

    counts = keeps_sparse = True
    light, every_cell, cell_bytes = False, False, (100, 40)
    run_length = 0.5  # an iteration on sparse cells costs several dense ones
    # Under the large shapes in the middle of their priors, the first sweep would undo the search.
    first_values = ("feature_shape", 0.3), ("weight_shape", 0.3)

    def read(self, name: str, X: Matrix) -> Matrix:
        X = sparse.csr_array(X, dtype=float, copy=True)
        X.sum_duplicates()
        X.eliminate_zeros()
        check_counts(name, X)
        return X

    def mean(self, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        return predictor

    def variance(self, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        return predictor * (1 + _excess(given))

    def log_prob(self, x: np.ndarray, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        rate, excess = np.maximum(np.asarray(predictor, float), 1e-300), float(_excess(given))
        if not excess:
            return scipy.stats.poisson.logpmf(x, rate)
        return scipy.stats.nbinom.logpmf(x, rate / excess, 1 / (1 + excess))

    def deviance(self, x: np.ndarray, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        return 2 * special.kl_div(x, np.maximum(predictor, 1e-300))

    def sample(
        self, rng: np.random.Generator, predictor: np.ndarray, given: Parameters
    ) -> np.ndarray:
        rate, excess = np.maximum(predictor, 0), _excess(given)
        return 1.0 * rng.poisson(rng.gamma(rate / excess, excess) if excess else rate)

    def new_rows(self, observed: Observed, given: Parameters) -> Rows:
        return CountRows(observed, given)

    def covers(self, fn: Distribution) -> bool:
        return type(fn) is PoissonFactors

    def roles(self, trace: Trace, X: str) -> Parts[str]:
        check_counts(X, trace[X]["value"])
        roles, fn = base.factor_roles(trace, X), trace[X]["fn"]
        shapes = [fn.event_shape[1:], *([] if roles.offset else [()])]
        require(np.shape(fn.offset) in shapes, "the background is not a vector over the columns")
        for name in filter(None, (roles.A, roles.V, roles.offset)):
            require_law(trace[name], conjugate.Gamma, by_column=name != roles.V)
        dispersion = base.swept_dispersion(trace, fn.overdispersion, "overdispersion")
        return roles._replace(dispersion=dispersion)

    def dispersion(self, fn: Distribution) -> Array:
        return fn.overdispersion

    def prepare(self, observed: Observed, complete: bool | None = None) -> Prepared:
        X, small = observed.X, complete is None and not is_traced(observed.X)
        if small:  # shards must all take one sweep, so they take the general one
            counts = poisson.split(X)[0]
            small = 0 < counts.sum() <= min(_SMALL * counts.nnz, _MOST_TOKENS)
        data = poisson.prepare(X, exposure_of(observed), complete, allow_dense=not small)
        tokens = poisson.Tokens.of(cast(Lines, data.counts.rows)) if small else None
        return Prepared(data, observed.offset, tokens)

    def search(self, rng: np.random.Generator, observed: Observed, outline: Outline) -> Start:
        counts, missing = poisson.split(observed.X)
        start = search.counts.find(rng, counts, missing, exposure_of(observed), outline.slots)
        return search.counts.without_weights(start) if outline.weight_mean is None else start

    def extend(self, observed: Observed, start: Start) -> Start:
        return search.counts.extend(*poisson.split(observed.X), exposure_of(observed), start)

    def sweep(self, seed: Seed, data: Prepared, parts: Parts[Array], given: Conditions) -> Sweep:
        seeds, (_, priors, dispersion, _, shard) = rng.stream(seed), given
        if data.tokens and dispersion is None:
            arguments = data.data, data.tokens, data.filled(parts), given
            new, counts, total = count_splitting.step(next(seeds), *arguments)
            return new if priors.offset else new._replace(offset=None), counts, total
        new, counts = poisson_gibbs.step(next(seeds), data.data, data.filled(parts), given)
        parts = new if priors.offset else new._replace(offset=None)
        rows = data.rows(parts, shard)
        if priors.dispersion:
            before = rows(dispersion)

            def gain(x: Array) -> Array:
                return shard.sum((rows(x) - before).sum())

            dispersion = shrinkage.positive(next(seeds), priors.dispersion, gain, dispersion, False)
            parts = parts._replace(dispersion=dispersion)
        return parts, counts, shard.sum(rows(dispersion).sum())

    def summarise(self, data: Prepared, parts: Parts[Array], given: Conditions) -> Array:
        return given.shard.sum(data.rows(parts, given.shard)(given.dispersion).sum())


POISSON = Poisson()


class CountRows(Rows):
    """A gamma law with the right mode and curvature stands in for each weight's."""

    def __init__(self, observed: Observed, given: Parameters) -> None:
        (self.counts, missing), exposure = poisson.split(observed.X), exposure_of(observed)
        self.cells, self.given, self.per_rate = (
            self.counts.tocoo().coords,
            given,
            _zero_slope(given),
        )
        self.A = np.vstack([given.A, given.offset]).astype(float)
        self.costs = np.maximum(self.A.sum(1) - missing @ self.A.T, 0).T * exposure
        self.exposure, self.held = exposure[self.cells[0]], np.zeros(self.costs[:-1].shape)
        self.rates, self.background = self._feature(-1), self._feature(-1)
        self.strength = 400.0  # so that the cooling starts at a hundredth of the counts

    def _feature(self, k: int) -> np.ndarray:
        return self.A[k, self.cells[1]] * self.exposure

    def _total(self, cells: np.ndarray) -> np.ndarray:
        return np.bincount(self.cells[0], cells, self.held.shape[1])

    def _without(self, k: int, feature: np.ndarray) -> np.ndarray:
        return np.maximum(self.rates - self.held[k, self.cells[0]] * feature, self.background)

    def _cells(self, rates: np.ndarray) -> np.ndarray:
        """The positive counts' log likelihood, less what they would have as zeros."""
        terms = POISSON.log_prob(self.counts.data, rates, self.given)
        return self._total(terms + self.per_rate * rates)

    def slab(self, k: int, heat: float) -> Slab:
        feature, x, rows = self._feature(k), self.counts.data, self.cells[0]
        rest = self._without(k, feature)

        def gain(weight: np.ndarray) -> np.ndarray:
            step, cost = weight[rows] * feature, self.per_rate * weight * self.costs[k]
            if self.given.dispersion is not None:
                return heat * (self._cells(rest + step) - self._cells(rest) - cost)
            return heat * (self._total(x * np.log1p(step / rest)) - cost)

        if self.given.V_prior is None:
            return Slab(gain(np.ones(self.held.shape[1])))
        shape, rate = self.given.V_prior.astype(float)
        power = heat / (1 + _excess(self.given))
        cost = rate + power * self.costs[k]
        mode = (shape + power * self._total(x)) / cost
        for _ in range(7):
            share = 1 - rest / (rest + mode[rows] * feature)
            first, second = (power * self._total(x * each) for each in (share, share**2))
            mode = mode * (shape + second) / np.maximum(cost * mode - first + second, shape)

        law = shape + second, (shape + second) / mode, np.array([shape, rate])
        return Slab(gain(mode) + gamma_ratio(mode, *law), mode, lambda u: gamma_draw(u, *law))

    def settle(self) -> None:
        """Large counts leave each weight no room to move alone, so fit them all at once."""
        if self.given.V_prior is None or not len(self.held):
            return
        for i in np.flatnonzero(self._total(self.counts.data) > _SHARP):
            cells = slice(*self.counts.indptr[i : i + 2])
            x, A = self.counts.data[cells], self.A[:, self.cells[1][cells]] * self.exposure[cells]
            # What the features would add to the row's zeros is one more cell, with no count.
            A, x = np.column_stack([A, np.maximum(self.costs[:, i] - A.sum(1), 0)]), np.append(x, 0)
            deviations = np.sqrt(x + 1)
            held = scipy.optimize.nnls((A[:-1] / deviations).T, (x - A[-1]) / deviations)[0]
            self.held[:, i], self.rates[cells] = held, (held @ A[:-1] + A[-1])[:-1]

    def set(self, k: int, held: np.ndarray) -> None:
        feature = self._feature(k)
        self.rates = self._without(k, feature) + held[self.cells[0]] * feature
        self.held[k] = held

    def evaluate(self) -> tuple[np.ndarray, np.ndarray]:
        whole = (self.held * self.costs[:-1]).sum(0) + self.costs[-1]
        return self._cells(self.rates) - self.per_rate * whole, self.held
