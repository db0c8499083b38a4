"""Zeros and ones: a cell is 1 if its hidden value is positive."""

import math

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import erfc, ndtr
from jax.typing import ArrayLike
from numpyro.distributions import Distribution
from scipy import special

from numpyro_ibp import search
from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.core.elementary import normal_quantile
from numpyro_ibp.data.cells import check_binary
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.families.base import dense
from numpyro_ibp.families.latent_gaussian import LatentGaussian
from numpyro_ibp.families.law import Law, Parameters, Rows
from numpyro_ibp.likelihoods import intervals
from numpyro_ibp.search.start import Outline, Start


class Bernoulli(Law):
    """With the logistic link."""

    linear = False
    link = special.expit
    log_link = special.log_expit

    def read(self, name: str, X: Matrix) -> Matrix:
        check_binary(name, X)
        return Law.read(self, name, X)

    def mean(self, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        return self.link(np.asarray(predictor, float))

    def variance(self, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        return self.mean(predictor, given) * self.mean(-predictor, given)

    def log_prob(self, x: np.ndarray, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        return self.log_link((2 * x - 1) * predictor)

    def deviance(self, x: np.ndarray, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        return -2 * self.log_prob(x, predictor, given)

    def sample(
        self, rng: np.random.Generator, predictor: np.ndarray, given: Parameters
    ) -> np.ndarray:
        return 1.0 * (rng.random(predictor.shape) < self.mean(predictor, given))


class _Sign(dist.BernoulliProbs):
    """Its density keeps the tails, where a probability would round to 0 or 1."""

    def __init__(self, predictor: Array) -> None:
        self.predictor = predictor
        super().__init__(ndtr(predictor))

    def log_prob(self, value: Array) -> Array:
        return jnp.asarray(intervals.log_cdf(jnp.where(value > 0, 1, -1) * self.predictor))


class Probit(Bernoulli, LatentGaussian):
    link = special.ndtr
    log_link = special.log_ndtr

    def cell(self, predictor: Array, scale: ArrayLike) -> Distribution:
        return _Sign(predictor)

    def latent(self, uniform: Array, x: Array, predictor: Array, scale: ArrayLike) -> Array:
        """By inverting the truncated normal's law (Albert and Chib 1993)."""
        sign = jnp.where(x > 0, 1.0, -1.0)
        margin = sign * predictor
        share = jnp.maximum(uniform * erfc(-margin / math.sqrt(2)) / 2, 1e-37)
        # Far out, the tail is Rayleigh's to within 1%.
        far = jnp.sqrt(margin**2 - 2 * jnp.log(uniform))
        return predictor + sign * jnp.where(margin > -intervals.FAR, -normal_quantile(share), far)

    def new_rows(self, observed: Observed, given: Parameters) -> Rows:
        return _Rows(observed, given, self)

    def search(self, rng: np.random.Generator, observed: Observed, outline: Outline) -> Start:
        return search.binary.find(rng, dense(observed), outline.slots, observed.covariates)

    def residuals(self, rng: np.random.Generator, observed: Observed, start: Start) -> Matrix:
        start = start._replace(offset=start.offset + start.known(observed.covariates))
        return super().residuals(rng, observed, start)

    def extend(self, observed: Observed, start: Start) -> Start:
        return search.binary.extend(dense(observed), start, observed.covariates)


PROBIT = Probit()


class _Rows(Rows):
    def along(self, feature: np.ndarray, predictor: np.ndarray) -> np.ndarray:
        signs = (2 * self.X - 1) * self.seen
        margin = signs * predictor
        logs = special.log_ndtr(margin)
        hazard = signs * np.exp(-(margin**2) / 2 - logs) / math.sqrt(2 * math.pi)
        curvature = (hazard * (hazard + predictor)) @ feature**2
        return np.array([np.vecdot(self.seen, logs), hazard @ feature, curvature])
