"""`VariedCounts`: counts with a depth for each row, and a gamma factor on each cell's rate.

Every cell counts here, zeros included, so the sweep is dense.
"""

from types import ModuleType

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax
from numpyro.distributions import Distribution
from scipy import sparse

from numpyro_ibp import search
from numpyro_ibp.core import rng, shrinkage
from numpyro_ibp.core.axes import Fn, Seed
from numpyro_ibp.core.parts import Parts
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.distributions.robust import VariedCounts
from numpyro_ibp.families import base
from numpyro_ibp.families.base import Conditions, Sweep, dense, site_of
from numpyro_ibp.families.count_rows import LEAST_POWER, draw_depths
from numpyro_ibp.families.law import (
    Numbers,
    Parameters,
    Rows,
    Slab,
    gamma_draw,
    gamma_ratio,
    with_new_depths,
)
from numpyro_ibp.families.poisson import Poisson, Prepared, exposure_of, patterns_of
from numpyro_ibp.likelihoods import poisson
from numpyro_ibp.likelihoods.cells import dot, from_dense, masked
from numpyro_ibp.samplers import count_effects, poisson_gibbs
from numpyro_ibp.tracing.program import Trace


def _variation(given: Parameters) -> float:
    return float(np.asarray(given.dispersion))


class Varied(Poisson):
    every_cell = True
    few_cells = 2**14

    def variance(self, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        return predictor * (1 + _variation(given) * predictor)

    def log_prob(self, x: np.ndarray, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        rate = np.asarray(predictor, float)
        size = 1 / _variation(given)
        return scipy.stats.nbinom.logpmf(x, size, size / (size + np.maximum(rate, 1e-15 * size)))

    def sample(
        self, rng: np.random.Generator, predictor: np.ndarray, given: Parameters
    ) -> np.ndarray:
        predictor = with_new_depths(rng, predictor, given)
        variation = _variation(given)
        return 1.0 * rng.poisson(rng.gamma(1 / variation, variation * np.maximum(predictor, 0)))

    def new_rows(self, observed: Observed, given: Parameters) -> Rows:
        return VariedRows(observed, given)

    def covers(self, fn: Distribution) -> bool:
        return type(fn) is VariedCounts

    def roles(self, trace: Trace, X: str) -> Parts[str]:
        """Only the template builds this likelihood, so its priors need no checks."""
        variation, depth = (
            site_of(trace, x) for x in (trace[X]["fn"].variation, trace[X]["fn"].row_factor)
        )
        base.require(variation and depth, "the variation or the depth is fixed")
        return base.factor_roles(trace, X)._replace(dispersion=variation, row_factor=depth)

    def dispersion(self, fn: Distribution) -> Array:
        return fn.variation

    def prepare(self, observed: Observed, complete: bool | None = None) -> Prepared:
        exposure = jnp.asarray(exposure_of(observed), float)
        patterns = patterns_of(observed, complete)
        return Prepared(
            poisson.Data(from_dense(dense(observed), complete), None, exposure, patterns), None
        )

    def _search(self, depths: bool) -> ModuleType:
        return search.varied_counts

    def sweep(self, seed: Seed, data: Prepared, parts: Parts[Array], given: Conditions) -> Sweep:
        seeds = rng.stream(seed)
        _, priors, old, _, shard = given
        parts, counts = poisson_gibbs.step(next(seeds), data.data, parts, given, varied=True)
        if priors.effects:
            side = data.data.counts.columns
            rate = _rates(data.data, parts)
            effects = count_effects.on_every_cell(
                next(seeds), side, rate, parts, priors.effects, shard
            )
            parts = parts._replace(effects=effects)
        rows = _by_row(data.data, parts, shard)
        rate = _rates(data.data, parts)

        def width(variation: Array) -> Array:
            """For a Metropolis step on its log, from the information that the cells have on it."""
            share = masked(data.data.counts.rows, variation * rate / (1 + variation * rate))
            return 2 * lax.rsqrt(shard.sum(shard.real(share**2).sum()) / 2 + 0.5)

        # The density is costly, so this is one step.
        noise = rng.normal(next(seeds))
        bar = rng.uniform(next(seeds))
        there = width(old)
        step = there * noise
        back = width(old * jnp.exp(step))
        log_ratio = shrinkage.prior_change(priors.dispersion, old, old * jnp.exp(step)) + step
        log_ratio += jnp.log(there / back) + (noise**2 - (step / back) ** 2) / 2
        new = jnp.where(jnp.isfinite(log_ratio), old * jnp.exp(step), old)
        before, after = lax.map(rows, jnp.stack([old, new]))
        accept = jnp.log(bar) < log_ratio + shard.sum((after - before).sum())
        total = shard.sum(jnp.where(accept, after, before).sum())
        return parts._replace(dispersion=jnp.where(accept, new, old)), counts, total

    def summarise(self, data: Prepared, parts: Parts[Array], given: Conditions) -> Array:
        return given.shard.sum(_by_row(data.data, parts, given.shard)(given.dispersion).sum())


VARIED = Varied()


def _rates(data: poisson.Data, parts: Parts[Array]) -> Array:
    held, features = poisson_gibbs.factors(data, parts)
    return dot(held.T, features) * jnp.exp(base.known(parts))


def _by_row(data: poisson.Data, parts: Parts[Array], shard: Shard) -> Fn:
    """Each row's log likelihood, as a function of the variation."""
    side = data.counts.rows
    rate = _rates(data, parts)
    return lambda x: shard.real(masked(side, poisson.varied_log_pmf(side.values, rate, x)).sum(1))


class VariedRows(Rows):
    """Gamma laws with the right mode and curvature stand in for the weights' and the depth's."""

    def __init__(self, observed: Observed, given: Parameters) -> None:
        X = observed.X.toarray() if sparse.issparse(observed.X) else np.asarray(observed.X)
        self.X = np.nan_to_num(X)
        self.seen = ~np.isnan(X)
        self.given = given
        self.A = given.A.astype(float)
        self.background = given.offset.astype(float)
        self.exposure = np.atleast_2d(exposure_of(observed).T).T
        self.variation = _variation(given)
        self.held = np.zeros((len(self.A), len(X)))
        self.unit = np.zeros(X.shape) + self.background
        self.depth = self.exposure
        self._weights_prior = np.asarray(given.V_prior, float)
        self.strength = 400.0  # so that the cooling starts at a hundredth of the counts

    def _law(
        self, rest: np.ndarray, part: np.ndarray, power: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The shape and rate for the multiple of `part` that each row has on top of `rest`."""
        prior = self._weights_prior
        mode = (prior[0] + self.X.sum(1)) / (prior[1] + (self.seen * part).sum(1))
        for _ in range(7):
            rate = rest + mode[:, None] * part
            share = 1 - rest / rate
            trust = power * self.seen / (1 + self.variation * rate)
            first, second = ((trust * self.X * each).sum(1) for each in (share, share**2))
            cost = prior[1] + (trust * part).sum(1)
            mode = mode * (prior[0] + second) / np.maximum(cost * mode - first + second, prior[0])
        return prior[0] + second, (prior[0] + second) / mode, prior

    def begin(self, u: float, power: float) -> Numbers:
        if power < LEAST_POWER:
            return 0.0
        old = (self.depth / self.exposure)[:, 0]
        rest = self.depth * (self.held.T @ self.A)
        part = self.exposure * self.background

        def scoring(depth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            mean = rest + depth[:, None] * part
            share = 1 - rest / mean
            trust = self.seen / (1 + self.variation * mean)
            return (trust * share * (self.X - mean)).sum(1), (trust * share**2 * mean).sum(1)

        depth, correction = draw_depths(u, power, old, self.held, self.given, scoring)
        self.depth = self.exposure * depth[:, None]
        self.held = self.held * old / depth
        self.unit = self.background + self.held.T @ self.A
        return correction

    def row_factors(self) -> np.ndarray:
        return (self.depth / self.exposure)[:, :1]

    def _without(self, k: int) -> np.ndarray:
        return np.maximum(self.unit - np.outer(self.held[k], self.A[k]), self.background)

    def slab(self, k: int, power: float) -> Slab:
        rest = self.depth * self._without(k)
        part = self.depth * self.A[k]
        law = self._law(rest, part, power)
        size = 1 / self.variation
        mode = law[0] / law[1]
        step = mode[:, None] * part
        cells = self.X * np.log1p(step / rest) - (self.X + size) * np.log1p(step / (rest + size))
        gain = power * (self.seen * cells).sum(1) + gamma_ratio(mode, *law)
        return Slab(gain, mode, lambda u: gamma_draw(u, *law))

    def set(self, k: int, held: np.ndarray) -> None:
        self.unit = self._without(k) + np.outer(held, self.A[k])
        self.held[k] = held

    def evaluate(self) -> tuple[np.ndarray, np.ndarray]:
        terms = VARIED.log_prob(self.X, self.depth * self.unit, self.given)
        return (self.seen * terms).sum(1), self.held
