"""What the families with Gaussian noise share: its law, and new rows in closed form."""

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from numpyro.distributions import Distribution
from scipy import sparse, special

from numpyro_ibp.data.observed import Observed
from numpyro_ibp.families import base
from numpyro_ibp.families.base import Data, Family
from numpyro_ibp.families.law import Parameters, Rows, Slab
from numpyro_ibp.likelihoods import gaussian

# The least noise, relative to the data's scale, at which float32 still resolves the residuals.
NOISE_FLOOR = 1e-4
Errors = tuple[Array, Array]  # the squared residuals, and the numbers of cells


def _scale(given: Parameters) -> np.ndarray:
    return np.asarray(given.dispersion)


class NormalNoise(Family[Data, Errors]):
    least_dispersion = NOISE_FLOOR

    def mean(self, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        return predictor

    def variance(self, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        return _scale(given) ** 2

    def log_prob(self, x: np.ndarray, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        return scipy.stats.norm.logpdf(x, predictor, _scale(given))

    def sample(
        self, rng: np.random.Generator, predictor: np.ndarray, given: Parameters
    ) -> np.ndarray:
        return predictor + _scale(given) * rng.standard_normal(predictor.shape)

    def new_rows(self, observed: Observed, given: Parameters) -> Rows:
        return NormalRows(observed, given)

    def dispersion(self, fn: Distribution) -> Array:
        one = base.is_one_number(fn.noise_scale)
        return base.reduced(fn.noise_scale) if one else jnp.asarray(fn.noise_scale, float)

    def log_likelihood(self, summary: Errors, dispersion: Array) -> Array:
        return gaussian.log_density(*summary, dispersion).sum()

    def change(self, summary: Errors, old: Array, new: Array) -> Array:
        return gaussian.log_density_change(*summary, old, new)


class NormalRows(Rows):
    """On each row's sufficient statistics. A sparse X holds only the observed cells."""

    closed = True
    burn = 10  # sweeps are cheap here

    def __init__(self, observed: Observed, given: Parameters) -> None:
        X = observed.X
        if (known := observed.offset) is not None and sparse.issparse(X):
            values = X.data - np.broadcast_to(known, X.shape)[X.tocoo().coords]
            X = sparse.csr_array((values, X.indices, X.indptr), X.shape)
        elif known is not None:
            X = base.dense(observed)
        A = given.A.astype(float)
        precision = np.ones(X.shape[1]) / _scale(given) ** 2
        if sparse.issparse(X):
            seen = sparse.csr_array((np.ones(X.nnz), X.indices, X.indptr), X.shape)
            R = X - seen * given.offset
        else:
            seen = 1.0 * ~np.isnan(X)
            R = np.nan_to_num(X - given.offset)
        weighted = A * precision
        self.held = np.zeros((len(A), X.shape[0]))
        self.slopes = (R @ weighted.T).T
        self.gram = np.zeros((len(A), X.shape[0], len(A)))
        for k, feature in enumerate(A):
            self.gram[k] = seen @ (weighted * feature).T
        self.base = (seen @ np.log(precision / (2 * np.pi)) - (R * R) @ precision) / 2
        self.weighted = given.V_prior is not None
        self.loc, self.scale = np.asarray(given.V_prior if self.weighted else (1, 0), float)
        self.strength = (weighted * A).sum(1).max(initial=0) * (self.loc**2 + self.scale**2)

    def quadratic(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The slope at zero and the curvature of each row's log likelihood, in one weight."""
        curvature = self.gram[k, :, k]
        slope = self.slopes[k] - np.einsum("nj,jn->n", self.gram[k], self.held)
        return slope + curvature * self.held[k], curvature

    def slab(self, k: int, power: float) -> Slab:
        slope, curvature = (power * x for x in self.quadratic(k))
        gain = self.loc * (slope - curvature * self.loc / 2)
        rest = slope - curvature * self.loc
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
        on = self.held.T != 0
        rows = np.arange(self.held.shape[1])[:, None]
        slots = np.argsort(~on, axis=1, kind="stable")[:, : on.sum(1).max()]
        scales = self.scale * on[rows, slots]
        gram = self.gram[slots[:, :, None], rows[:, :, None], slots[:, None]]
        precision = gram * scales[:, :, None] * scales[:, None] + np.eye(slots.shape[1])
        slopes = (self.slopes - overlaps)[slots, rows] * scales
        means = np.linalg.solve(precision, slopes[..., None])[..., 0]
        centre[slots, rows] += means * scales
        return total + ((slopes * means).sum(1) - np.linalg.slogdet(precision)[1]) / 2, centre
