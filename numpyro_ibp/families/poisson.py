"""`PoissonFactors` with gamma features, weights and background."""

from collections.abc import Callable
from types import ModuleType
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
from numpyro_ibp.families.count_rows import CountRows, excess_of
from numpyro_ibp.families.law import Parameters, Rows, with_new_depths
from numpyro_ibp.likelihoods import conjugate, poisson
from numpyro_ibp.likelihoods.cells import Lines
from numpyro_ibp.likelihoods.rate_ratios import Patterns
from numpyro_ibp.samplers import count_effects, count_splitting, poisson_gibbs
from numpyro_ibp.search.factorisations import Factorisation
from numpyro_ibp.search.start import Outline, Start
from numpyro_ibp.tracing.program import Trace

# Counts are split into tokens if the mean of the positive ones, and their sum, are at most these.
_SMALL = 8
_MOST_TOKENS = 2**27


class Prepared(NamedTuple):
    data: poisson.Data
    background: Matrix | None  # if it is fixed
    tokens: poisson.Tokens | None = None  # if the counts are to be split

    def filled(self, parts: Parts[Array]) -> Parts[Array]:
        return parts if self.background is None else parts._replace(offset=self.background[0])

    def rows(self, parts: Parts[Array], shard: Shard) -> Callable[[Array], Array]:
        """Each row's log likelihood, as a function of the overdispersion."""
        factors = poisson_gibbs.factors(self.data, self.filled(parts))
        rows = poisson.row_log_likelihood(self.data, *factors, self.data.ratios(parts.effects))
        return lambda overdispersion: shard.real(rows(overdispersion))


def exposure_of(observed: Observed) -> Matrix:
    return np.ones(observed.X.shape[0]) if observed.exposure is None else observed.exposure


def patterns_of(observed: Observed, complete: bool | None) -> Patterns | None:
    """Shards, which are told whether they are `complete`, must all have one shape."""
    known = observed.covariates
    return None if known is None else Patterns.of(known, pooled=complete is None)


class Poisson(Family[Prepared, Array]):
    """Poisson counts, or negative binomial ones where there is a dispersion."""

    counts = keeps_sparse = True
    light = False
    every_cell = False
    cell_bytes = (100, 40)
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
        return predictor * (1 + excess_of(given))

    def log_prob(self, x: np.ndarray, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        rate = np.maximum(np.asarray(predictor, float), 1e-300)
        excess = float(excess_of(given))
        if not excess:
            return scipy.stats.poisson.logpmf(x, rate)
        return scipy.stats.nbinom.logpmf(x, rate / excess, 1 / (1 + excess))

    def deviance(self, x: np.ndarray, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        return 2 * special.kl_div(x, np.maximum(predictor, 1e-300))

    def sample(
        self, rng: np.random.Generator, predictor: np.ndarray, given: Parameters
    ) -> np.ndarray:
        rate = np.maximum(with_new_depths(rng, predictor, given), 0)
        excess = excess_of(given)
        return 1.0 * rng.poisson(rng.gamma(rate / excess, excess) if excess else rate)

    def new_rows(self, observed: Observed, given: Parameters) -> Rows:
        return CountRows(observed, given, self)

    def covers(self, fn: Distribution) -> bool:
        return type(fn) is PoissonFactors

    def roles(self, trace: Trace, X: str) -> Parts[str]:
        check_counts(X, trace[X]["value"])
        roles = base.factor_roles(trace, X)
        fn = trace[X]["fn"]
        shapes = [fn.event_shape[1:], *([] if roles.offset else [()])]
        require(np.shape(fn.offset) in shapes, "the background is not a vector over the columns")
        for name in filter(None, (roles.A, roles.V, roles.offset)):
            require_law(trace[name], conjugate.Gamma, by_column=name != roles.V)
        dispersion = base.swept_dispersion(trace, fn.overdispersion, "overdispersion")
        depth = base.site_of(trace, fn.row_factor)
        require(depth or fn.row_factor is None, "the depth is fixed")
        return roles._replace(dispersion=dispersion, row_factor=depth)

    def dispersion(self, fn: Distribution) -> Array:
        return fn.overdispersion

    def prepare(self, observed: Observed, complete: bool | None = None) -> Prepared:
        X = observed.X
        small = complete is None and not is_traced(X) and observed.covariates is None
        if small:  # shards must all take one sweep, so they take the general one
            counts = poisson.split(X)[0]
            small = 0 < counts.sum() <= min(_SMALL * counts.nnz, _MOST_TOKENS)
        data = poisson.prepare(X, exposure_of(observed), complete, allow_dense=not small)
        tokens = poisson.Tokens.of(cast(Lines, data.counts.rows)) if small else None
        return Prepared(
            data._replace(patterns=patterns_of(observed, complete)), observed.offset, tokens
        )

    def search(self, rng: np.random.Generator, observed: Observed, outline: Outline) -> Start:
        X, missing = poisson.split(observed.X)
        exposure = exposure_of(observed)

        def find(X: sparse.csr_array) -> Start:
            return self._search(outline.row_factor).find(rng, X, missing, exposure, outline.slots)

        start = search.covariates.around_counts(
            rng, find, X, missing, exposure, observed.covariates
        )
        return search.counts.without_weights(start) if outline.weight_mean is None else start

    def factorisation(self, outline: Outline) -> Factorisation | None:
        return search.factorisations.PARTS if outline.weight_mean is not None else None

    def gaussian_cells(self, observed: Observed, mean: Parameters) -> Matrix:
        """Square roots, whose noise is even (Bartlett 1936), of the counts at one exposure."""
        X = sparse.csr_array(observed.X, dtype=float, copy=True)
        rows, columns = X.tocoo().coords
        X.data /= exposure_of(observed)[rows]
        if observed.covariates is not None and mean.effects is not None:
            X.data /= np.exp(np.vecdot(observed.covariates[rows], mean.effects.T[columns]))
        if mean.row_factor is not None:
            X.data /= np.divide(*search.depths.totals(*poisson.split(X), np.ones(X.shape[0])))[rows]
        return search.factorisations.compact(X.sqrt())

    def extend(self, observed: Observed, start: Start) -> Start:
        X, missing = poisson.split(observed.X)
        X = search.covariates.removed_from_counts(X, observed.covariates, start)
        return self._search(start.row_factor is not None).extend(
            X, missing, exposure_of(observed), start
        )

    def _search(self, depths: bool) -> ModuleType:
        return search.depths if depths else search.counts

    def sweep(self, seed: Seed, data: Prepared, parts: Parts[Array], given: Conditions) -> Sweep:
        seeds = rng.stream(seed)
        _, priors, dispersion, _, shard = given
        if data.tokens:
            arguments = data.data, data.tokens, data.filled(parts), given
            new, counts, total = count_splitting.step(next(seeds), *arguments)
            parts = new if priors.offset else new._replace(offset=None)
            if dispersion is not None:
                now = parts.dispersion if priors.dispersion else dispersion
                total = data.rows(parts, shard)(cast(Array, now)).sum()
            return parts, counts, total
        new, counts = poisson_gibbs.step(next(seeds), data.data, data.filled(parts), given)
        parts = new if priors.offset else new._replace(offset=None)
        if priors.effects and parts.effects is not None:
            factors = poisson_gibbs.factors(data.data, data.filled(parts))
            known = parts.effects, priors.effects, dispersion, shard
            effects = count_effects.on_stored_cells(next(seeds), data.data, factors, *known)
            parts = parts._replace(effects=effects)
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
