"""The likelihood of the `ratings` template."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.distributions.factors import GaussianFactors
from numpyro_ibp.likelihoods.cells import dot, from_sparse, masked

_MAX_DENSE = 2**24  # cells; the terms then take 64 MB


class RatingFactors(GaussianFactors):
    """X = (Z ⊗ weights)(A ⊗ Yᵀ) + row_offset + offset + noise.

    A cell is missing if it is NaN, or absent from a sparse matrix.
    """

    pytree_data_fields = ("Y", "row_offset")
    _absent = np.nan

    def __init__(
        self, Z: Array, A: Array, noise: Array, V: Array, Y: Array, offset: Array, row_offset: Array
    ) -> None:
        self.Y, self.row_offset = Y, row_offset
        super().__init__(Z, A, noise, weights=V, offset=offset)

    def _features(self) -> Array:
        return self.A * jnp.swapaxes(self.Y, -2, -1)

    def predictor(self) -> Array:
        biases = self.row_offset[..., None] + self.offset
        return dot(self._held(), self._features()) + biases + self._known()

    def cell_log_prob(self, value: Matrix) -> Array:
        # Summed by person, the terms would hide that each item's row of Y has terms of its own.
        if sparse.issparse(value) and math.prod(value.shape) <= _MAX_DENSE:
            value = self.densified(value)
        return super().cell_log_prob(value)

    def _sparse_rows(self, value: Matrix) -> Array:
        side = from_sparse(value).rows
        predictor = side.product(self._held().T, self._features())
        predictor += side.own(self.row_offset) + side.other(self.offset)
        if self.covariates is not None and self.effects is not None:
            predictor += side.product(self.covariates.T, self.effects)
        return side.total(masked(side, self._cells(side.values, predictor)))
