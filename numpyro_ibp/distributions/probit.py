"""The likelihood of the `binary` template."""

from typing import Any

import jax
from jax import Array
from jax.scipy.special import ndtr

from numpyro_ibp.distributions.arguments import check_key
from numpyro_ibp.distributions.factors import CellsOrMissing, Factors
from numpyro_ibp.likelihoods import probit


class ProbitFactors(Factors):
    """Zeros and ones, with P(1) = Φ((Z ⊗ weights) A + offset). A NaN is a missing cell."""

    support = CellsOrMissing(lambda x: (x == 0) | (x == 1), discrete=True)

    def __init__(self, Z: Any, A: Any, weights: Any, offset: Any) -> None:
        super().__init__(Z, A, weights, offset, None)

    @property
    def mean(self) -> Array:
        return ndtr(self.predictor())

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        return jax.random.bernoulli(check_key(key), self.mean, self.shape(sample_shape)).astype(int)

    def _cells(self, value: Array, predictor: Array) -> Array:
        return probit.log_pmf(value, predictor)
