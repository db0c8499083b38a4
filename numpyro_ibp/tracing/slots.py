"""The continuous sites that belong to the slots of one matrix, as a table with a row a slot."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ibp.tracing.sites import Values
from numpyro_ibp.tracing.terms import RowAxes


class Slots(NamedTuple):
    """The values may be on their supports, or unconstrained."""

    matrix: str
    features: dict[str, int]  # the sites with values for each slot, and their slot axes
    weights: tuple[str, ...]  # those with a value for each entry of the matrix
    row_axes: RowAxes  # of the sites whose densities a row of the matrix touches

    def table(self, values: Values) -> Array:
        rows = (jnp.moveaxis(values[name], axis, 0) for name, axis in self.features.items())
        return jnp.hstack([x.reshape(len(x), -1) for x in rows])

    def widths(self, values: Values) -> list[int]:
        return [values[k].size // values[k].shape[axis] for k, axis in self.features.items()]

    def with_table(self, values: Values, table: Array) -> Values:
        parts = jnp.split(table, np.cumsum(self.widths(values))[:-1], axis=1)
        return values | {
            name: jnp.moveaxis(x.reshape(jnp.moveaxis(values[name], axis, 0).shape), 0, axis)
            for (name, axis), x in zip(self.features.items(), parts, strict=True)
        }
