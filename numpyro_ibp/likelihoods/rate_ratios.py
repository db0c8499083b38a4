"""What covariates multiply the rates of counts by: exp(covariates · effects).

Rows with equal covariates share their ratios. So the zeros of a sparse matrix cost one pass over
the columns for each distinct row of covariates, and none for each row of X.
"""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from numpyro_ibp.core.axes import AnyArray, Operand, Pair
from numpyro_ibp.core.checks import is_traced
from numpyro_ibp.likelihoods.cells import Cells, Factor, Side, dot


class Patterns(NamedTuple):
    """The distinct rows of the covariates."""

    values: Float[Operand, "patterns covariates"]
    of_row: Int[Operand, " rows"]

    @classmethod
    def of(cls, covariates: AnyArray, pooled: bool = True) -> "Patterns":
        """:param pooled: whether equal rows share one, so that the shapes depend on the values."""
        if is_traced(covariates) or not pooled:
            return cls(jnp.asarray(covariates, float), jnp.arange(len(covariates)))
        rounded = np.asarray(covariates, jnp.result_type(float))
        values, of_row = np.unique(rounded, axis=0, return_inverse=True)
        return cls(cast(Operand, values), cast(Operand, of_row.ravel().astype(np.int32)))

    def ratios(self, effects: Operand) -> "Ratios":
        return Ratios(jnp.exp(dot(self.values, effects)), self.of_row)


class Ratios(NamedTuple):
    table: Float[Array, "patterns columns"]
    of_row: Int[Operand, " rows"]

    def places(self, side: Side, by_rows: bool) -> Pair:
        """Each cell's place in the table, on the rows' side or on the columns'."""
        row, column = (side.own, side.other) if by_rows else (side.other, side.own)
        return row(self.of_row), column(jnp.arange(self.table.shape[1]))

    def cells(self, side: Side, by_rows: bool) -> Array:
        return self.table[self.places(side, by_rows)]

    def by_pattern(self, held: Factor) -> Float[Array, "slots patterns"]:
        return jax.ops.segment_sum(held.T, self.of_row, len(self.table)).T

    def observed_sums(self, missing: Cells | None, other: Factor, by_rows: bool) -> Array:
        """For each slot and line, the sum of `other` times the ratios, over the observed cells."""
        if by_rows:
            whole = dot(other, self.table.T)[:, self.of_row]
        else:
            whole = dot(self.by_pattern(other), self.table)
        side = missing and (missing.rows if by_rows else missing.columns)
        if side is None or side.stored is None:
            return whole
        return jnp.maximum(whole - side.project(side.stored * self.cells(side, by_rows), other), 0)

    def observed_rates(self, missing: Cells | None, held: Factor, features: Factor) -> Array:
        """Like the table: the sum of the rates of the observed cells."""
        sums = dot(self.by_pattern(held).T, features)
        if missing and (side := missing.columns).stored is not None:
            sums = sums.at[self.places(side, False)].add(
                -side.stored * side.product(features, held)
            )
        return jnp.maximum(sums, 0) * self.table
