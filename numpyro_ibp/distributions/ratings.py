"""The likelihood of the `ratings` template."""

import math

import numpy as np
from jax import Array
from scipy import sparse

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.data.containers import as_data
from numpyro_ibp.distributions.factors import SparseFactors
from numpyro_ibp.likelihoods.cells import dot, from_sparse, masked

_DENSE_ABOVE = 0.1  # of the cells; matrix products are then faster than gathers and their gradients


class RatingFactors(SparseFactors):
    """X = (Z ⊗ weights)(A ⊗ Yᵀ) + row_offset + offset + noise.

    A cell is missing if it is NaN, or absent from a sparse matrix.
    """

    pytree_data_fields = ("row_offset",)
    _absent = np.nan

    def __init__(
        self, Z: Array, A: Array, noise: Array, V: Array, Y: Array, offset: Array, row_offset: Array
    ) -> None:
        self.row_offset = row_offset
        super().__init__(Z, A, noise, V, Y, offset)

    def predictor(self) -> Array:
        biases = self.row_offset[..., None] + self.offset
        return dot(self._held(), self._features()) + biases + self._known()

    def terms_along(self, value: Matrix, axis: int) -> Array:
        # Summed by person, the terms would hide that each item's row of Y has terms of its own.
        if not (axis and sparse.issparse(value)):
            return self.cell_log_prob(value)
        return self._sparse_lines(as_data("value", value, self._absent), 1)[None]

    def _sparse_rows(self, value: Matrix) -> Array:
        return self._sparse_lines(value, 0)

    def _sparse_lines(self, value: Matrix, axis: int) -> Array:
        if value.nnz > _DENSE_ABOVE * math.prod(value.shape):
            return self.cell_log_prob(self.densified(value)).sum(1 - axis)
        cells = from_sparse(value)
        order = slice(None, None, -1 if axis else 1)
        side = cells.columns if axis else cells.rows
        own, other = (self.row_offset, self.offset)[order]
        predictor = side.product(*(self._held().T, self._features())[order])
        predictor += side.own(own) + side.other(other)
        if self.covariates is not None and self.effects is not None:
            predictor += side.product(*(self.covariates.T, self.effects)[order])
        return side.total(masked(side, self._cells(side.values, predictor)))
