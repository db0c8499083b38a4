"""NumPyro's own laws of a cell, for the results of a model that has no family."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import scipy
from jax import Array
from numpyro.distributions import Distribution

from numpyro_ibp.distributions.factors import Factors
from numpyro_ibp.families import FAMILIES, GAUSSIAN, POISSON
from numpyro_ibp.families.base import Family
from numpyro_ibp.families.law import Law, Parameters
from numpyro_ibp.families.mixed import MIXED
from numpyro_ibp.families.network import NETWORK
from numpyro_ibp.families.parts import PARTS
from numpyro_ibp.families.probit import Bernoulli
from numpyro_ibp.families.robust import ROBUST
from numpyro_ibp.families.varied_counts import VARIED


class StudentT(Law):
    def mean(self, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        return predictor

    def variance(self, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        df = np.asarray(given.df)
        scale = np.asarray(given.dispersion)
        return np.where(df > 2, scale**2 * df / np.maximum(df - 2, 1e-30), np.inf)

    def log_prob(self, x: np.ndarray, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        return scipy.stats.t.logpdf(x, given.df, predictor, given.dispersion)

    def sample(
        self, rng: np.random.Generator, predictor: np.ndarray, given: Parameters
    ) -> np.ndarray:
        df = np.asarray(given.df)
        scale = np.asarray(given.dispersion)
        return predictor + rng.standard_t(df, predictor.shape) * scale


_ALL = *FAMILIES.values(), PARTS, ROBUST, VARIED, MIXED, NETWORK
STUDENT_T = StudentT()
LOGISTIC = Bernoulli()
UNKNOWN = Law()
# Exact types, since a subclass may have another law. Each has its attributes, by their meaning.
_STOCK = {
    dist.Normal: (GAUSSIAN, {"predictor": "loc", "dispersion": "scale"}),
    dist.StudentT: (STUDENT_T, {"predictor": "loc", "dispersion": "scale", "df": "df"}),
    dist.Poisson: (POISSON, {"predictor": "rate"}),
    dist.BernoulliLogits: (LOGISTIC, {"predictor": "logits"}),
}


def family_of(fn: Distribution) -> Family | None:
    own = [fn.family] if isinstance(getattr(fn, "family", None), Family) else _ALL
    return next((family.of(fn) for family in own if family.covers(fn)), None)


def read_law(fn: Distribution) -> tuple[Law, dict[str, Array]]:
    """A site's law, and those of its predictor, dispersion and df that it has."""
    family = family_of(fn)
    if isinstance(fn, Factors):
        found = {"predictor": fn.predictor() / jnp.reshape(getattr(fn, "exposure", 1.0), (-1, 1))}
        dispersion = family.dispersion(fn) if family else None
        return family or UNKNOWN, found | ({} if dispersion is None else {"dispersion": dispersion})
    unknown = UNKNOWN, {"predictor": "loc" if hasattr(fn, "loc") else "mean"}
    law, names = _STOCK.get(type(fn), unknown)
    return law, {meaning: getattr(fn, name) for meaning, name in names.items()}
