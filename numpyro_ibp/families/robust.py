"""`RobustFactors`: real cells whose noise has scales by column and row, tails and gross errors."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution
from scipy import special

from numpyro_ibp import search
from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import Matrix, Seed
from numpyro_ibp.core.parts import Parts
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.distributions.robust import RobustFactors
from numpyro_ibp.families import base
from numpyro_ibp.families.base import Conditions, Family, Sweep, dense, site_of
from numpyro_ibp.families.law import Description, Numbers, Parameters, Rows, Slab, gamma_draw
from numpyro_ibp.families.normal import NOISE_FLOOR
from numpyro_ibp.likelihoods import gaussian, robust
from numpyro_ibp.likelihoods.cells import DenseCells, from_dense
from numpyro_ibp.samplers import gaussian_gibbs, robust_noise, shear, split_merge, weighted_gibbs
from numpyro_ibp.search.start import Outline, Start
from numpyro_ibp.tracing.program import Trace


def _terms(R: np.ndarray, scale: Numbers, given: Parameters) -> tuple[np.ndarray, np.ndarray]:
    tails = 1 / np.asarray(given.df, float)
    rate = np.asarray(given.outlier_rate, float)
    ordinary, gross = robust.log_terms(R / scale, tails, rate, np)
    return np.asarray(ordinary), np.asarray(gross)


class Robust(Family[DenseCells, Array]):
    """Means, variances and draws are of a cell's true value, and so leave gross errors out."""

    least_dispersion = NOISE_FLOOR
    light = False
    cell_bytes = (16, 48)
    run_length = 0.5  # an iteration costs several plain ones

    def in_rows(
        self, predictor: np.ndarray, given: Parameters, factor: np.ndarray
    ) -> tuple[np.ndarray, Parameters]:
        scale = np.asarray(given.dispersion) / np.sqrt(factor)
        return predictor, given._replace(dispersion=scale, row_factor_prior=None)

    def mean(self, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        return predictor

    def variance(self, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        prior = given.row_factor_prior
        df = np.asarray(given.df)
        rows = 1 if prior is None else prior[1] / (prior[0] - 1)
        return np.asarray(given.dispersion) ** 2 * rows * df / (df - 2)

    def log_prob(self, x: np.ndarray, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        scale = np.asarray(given.dispersion, float)
        return np.logaddexp(*_terms(x - predictor, scale, given)) - np.log(scale)

    def gross(self, x: np.ndarray, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        ordinary, gross = _terms(x - predictor, np.asarray(given.dispersion, float), given)
        return special.expit(gross - ordinary)

    def sample(
        self, rng: np.random.Generator, predictor: np.ndarray, given: Parameters
    ) -> np.ndarray:
        if (prior := given.row_factor_prior) is not None:
            factor = rng.gamma(prior[0], 1 / prior[1], (*predictor.shape[:-1], 1))
            predictor, given = self.in_rows(predictor, given, factor)
        noise = rng.standard_t(np.asarray(given.df), predictor.shape)
        return predictor + np.asarray(given.dispersion) * noise

    def new_rows(self, observed: Observed, given: Parameters) -> Rows:
        return RobustRows(observed, given)

    def covers(self, fn: Distribution) -> bool:
        return type(fn) is RobustFactors

    def roles(self, trace: Trace, X: str) -> Parts[str]:
        """Only the templates build this likelihood, so its priors need no checks."""
        roles = base.factor_roles(trace, X)
        fn = trace[X]["fn"]
        if np.ndim(fn.offset) == 2:
            roles = roles._replace(offset=None, row_offset=roles.offset)
        noise = fn.noise_scale, fn.row_factor, fn.tails, fn.outlier_rate
        scale, factor, tails, rate = (site_of(trace, x) for x in noise)
        base.require(scale and factor and tails and rate, "a site of the noise is fixed")
        return roles._replace(dispersion=scale, row_factor=factor, tails=tails, outlier_rate=rate)

    def dispersion(self, fn: Distribution) -> Array:
        return fn.noise_scale

    def describe(self, found: Description[Array], fn: Distribution) -> Description[Array]:
        return found._replace(df=1 / fn.tails, outlier_rate=fn.outlier_rate)

    def prepare(self, observed: Observed, complete: bool | None = None) -> DenseCells:
        return from_dense(dense(observed), complete)

    def search(self, rng: np.random.Generator, observed: Observed, outline: Outline) -> Start:
        find = partial(search.robust.find, rng, outline=outline)
        transposed = bool(outline.noise[1:])
        return search.covariates.around(find, dense(observed), observed.covariates, transposed)

    def gaussian_cells(self, observed: Observed, mean: Parameters) -> Matrix:
        return search.robust.cleaned(np.asarray(super().gaussian_cells(observed, mean), float))[0]

    def extend(self, observed: Observed, start: Start) -> Start:
        X = search.covariates.removed(dense(observed), observed.covariates, start)
        return search.robust.extend(X, start)

    def sweep(self, seed: Seed, data: DenseCells, parts: Parts[Array], given: Conditions) -> Sweep:
        seeds = rng.stream(seed)
        counts, priors, _, odds, shard = given
        parts, precisions = robust_noise.step(
            next(seeds), *_residual(data, parts, given), parts, given
        )
        cells = DenseCells(data.values, precisions)
        one = jnp.ones(())
        given = given._replace(dispersion=one)
        parts, counts, _ = weighted_gibbs.step(next(seeds), cells, parts, given)
        if parts.V is None and parts.offset is not None and priors.offset and not odds.ordered:
            columns = jnp.zeros_like(parts.offset)
            rows = jnp.zeros(len(precisions))
            plain = gaussian.Data(
                data.values - base.known(parts), precisions, columns, rows, rows, columns
            )
            scales = gaussian.Scales(one, priors.A.scale, priors.offset.scale, priors.offset.loc)
            rate = split_merge.default_rate(shard.num_rows * len(columns))
            state = gaussian.Factors(parts.Z.astype(float), parts.A, parts.offset), counts
            state = shear.step(next(seeds), plain, state, scales, odds.logits, shard, rate)
            state = gaussian_gibbs.weighted_births_and_deaths(
                next(seeds), plain, state[0], scales, odds, shard
            )
            moved = split_merge.step(next(seeds), plain, (*state, one), scales, odds, shard, rate)
            parts = parts._replace(**moved[0]._asdict())
            counts = moved[1]
        return parts, counts, self.summarise(data, parts, given)

    def summarise(self, data: DenseCells, parts: Parts[Array], given: Conditions) -> Array:
        return robust_noise.log_likelihood(*_residual(data, parts, given), parts, given.shard)


ROBUST = Robust()


def _residual(data: DenseCells, parts: Parts[Array], given: Conditions) -> tuple[Array, Array]:
    """With ones in the observed cells."""
    R = weighted_gibbs.residual(data, parts, given.shard)
    return R, given.shard.real(jnp.ones_like(R) if data.stored is None else data.stored)


class WeightedRows(Rows):
    """Within a sweep the noise is Gaussian, with a precision for each cell."""

    def __init__(self, observed: Observed, given: Parameters) -> None:
        X = np.asarray(observed.X)
        self.given = given
        self.A = given.A.astype(float)
        self.seen = ~np.isnan(X)
        self.R = np.nan_to_num(observed.X) - observed.predictor(given.offset)
        self.scale = np.asarray(given.dispersion, float)
        self.held = np.zeros((len(self.A), len(X)))
        self.strength = ((self.A / self.scale) ** 2).sum(1).max(initial=1)

    def weigh(self, precisions: np.ndarray) -> None:
        self.weights = precisions
        self.pulls = precisions * self.R
        self.curvatures = self.A**2 @ precisions.T

    def slab(self, k: int, power: float) -> Slab:
        curvature = power * self.curvatures[k]
        slope = power * (self.pulls @ self.A[k]) + curvature * self.held[k]
        if self.given.V_prior is None:
            return Slab(slope - curvature / 2)
        loc, scale = self.given.V_prior.astype(float)
        precision = curvature + scale**-2
        mean = (slope + loc / scale**2) / precision
        narrowing = np.log(precision * scale**2) / 2

        def draw(u: Numbers) -> tuple[np.ndarray, np.ndarray]:
            weight = mean + special.ndtri(u) / np.sqrt(precision)
            return weight, (special.ndtri(u) ** 2 - ((weight - loc) / scale) ** 2) / 2 - narrowing

        return Slab((precision * mean**2 - (loc / scale) ** 2) / 2 - narrowing, mean, draw)

    def set(self, k: int, held: np.ndarray) -> None:
        rows = np.flatnonzero(held != self.held[k])
        change = np.outer((held - self.held[k])[rows], self.A[k])
        self.R[rows] -= change
        self.pulls[rows] -= self.weights[rows] * change
        self.held[k] = held


class RobustRows(WeightedRows):
    """Each cell's expected precision stands in for the law."""

    def __init__(self, observed: Observed, given: Parameters) -> None:
        super().__init__(observed, given)
        self.R, self.factor = self.seen * self.R, np.ones((len(self.R), 1))

    def _precisions(self, power: float) -> np.ndarray:
        """Under tempering, what the features have yet to explain must not pass for an error."""
        scale = self.scale / np.sqrt(self.factor * power)
        df = np.asarray(self.given.df)
        ordinary, gross = _terms(self.R, scale, self.given)
        share = special.expit(gross - ordinary)
        squares = robust.squares(self.R / scale, np)
        means = (1 - share) * (df + 1) / (df + squares) + share * 2 / (robust.GROSS**2 + squares)
        return self.seen * means / self.scale**2

    def row_factors(self) -> np.ndarray:
        return self.factor

    def begin(self, u: float, power: float) -> Numbers:
        prior = np.asarray(self.given.row_factor_prior, float)
        correction = np.zeros(())
        if power == 1:
            errors = (self._precisions(power) * self.R**2).sum(1)
            factor, correction = gamma_draw(
                u, prior[0] + self.seen.sum(1) / 2, prior[1] + errors / 2, prior
            )
            self.factor = factor[:, None]
        self.weigh(self._precisions(power) * self.factor)
        return correction

    def evaluate(self) -> tuple[np.ndarray, np.ndarray]:
        terms = ROBUST.log_prob(self.R, *ROBUST.in_rows(np.zeros(()), self.given, self.factor))
        return (self.seen * terms).sum(1), self.held
