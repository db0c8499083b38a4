"""The factor likelihoods of the templates under `noise="robust"`."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from numpyro_ibp.distributions.arguments import as_array, check_key
from numpyro_ibp.distributions.factors import Factors
from numpyro_ibp.distributions.poisson import PoissonFactors
from numpyro_ibp.likelihoods import poisson, robust


class RobustFactors(Factors):
    """X = (Z ⊗ V) A + offset + noise_scale / √row_factor · the noise of `likelihoods.robust`.

    `noise_scale` runs along one axis, and `row_factor` along the other.
    """

    pytree_data_fields = ("noise_scale", "row_factor", "tails", "outlier_rate")

    def __init__(
        self,
        Z: Array,
        A: Array,
        V: Array | None,
        offset: Array,
        noise_scale: Array,
        row_factor: Array,
        tails: Array,
        outlier_rate: Array,
    ) -> None:
        self.noise_scale = noise_scale
        self.row_factor = row_factor
        self.tails = tails
        self.outlier_rate = outlier_rate
        super().__init__(Z, A, V, offset, None, noise_scale=noise_scale, row_factor=row_factor)

    def _scale(self) -> Array:
        return self.noise_scale / jnp.sqrt(self.row_factor)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        keys = jax.random.split(check_key(key), 3)
        shape = self.shape(sample_shape)
        noise = jnp.where(
            jax.random.bernoulli(keys[0], self.outlier_rate, shape),
            robust.GROSS * jax.random.cauchy(keys[1], shape),
            jax.random.t(keys[2], 1 / self.tails, shape),
        )
        return self.predictor() + self._scale() * noise

    def _cells(self, value: Array, predictor: Array) -> Array:
        noise = (value - predictor) / self._scale()
        return -jnp.log(self._scale()) + robust.log_density(noise, self.tails, self.outlier_rate)


class VariedCounts(Factors):
    """Counts of mean μ = row_factor · exposure · exp(known effects) · ((Z ⊗ V) A + background).

    They are negative binomial with variance μ + variation · μ², as if each cell's rate were
    multiplied by a gamma variable of mean 1.
    """

    pytree_data_fields = ("exposure", "row_factor", "variation")
    support = PoissonFactors.support

    def __init__(
        self,
        Z: Array,
        A: Array,
        V: Array,
        background: Array,
        exposure: ArrayLike,
        row_factor: Array,
        variation: Array,
    ) -> None:
        self.exposure = as_array(exposure)
        self.row_factor = row_factor
        self.variation = variation
        super().__init__(Z, A, V, background, None, row_factor=row_factor)

    def predictor(self) -> Array:
        depth = self.row_factor * jnp.atleast_1d(self.exposure)[..., None]
        return depth * jnp.exp(self._known()) * self._linear()

    @property
    def mean(self) -> Array:
        return self.predictor()

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        gamma_key, key = jax.random.split(check_key(key))
        factors = jax.random.gamma(gamma_key, 1 / self.variation, self.shape(sample_shape))
        return jax.random.poisson(key, self.mean * self.variation * factors)

    def _cells(self, value: Array, predictor: Array) -> Array:
        return poisson.varied_log_pmf(value, predictor, self.variation)
