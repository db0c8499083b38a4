"""What `fit` needs besides a template: how to read its data, and how to read its draws."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from numpyro_ibp.memory import aligned
from numpyro_ibp.models import scaling

RECIPES: dict[str, "Recipe"] = {}

# Returns every process's value, in a list.
Gather = Callable[[Any], list[Any]]


class Form(NamedTuple):
    """How a draw stands for the data."""

    observation: str  # a key of `results.observations.OBSERVATIONS`
    weights: str | None = None  # the law of V: "normal" or "gamma"
    complement: bool = False  # whether an offset makes a feature and its complement fit alike
    transposed: bool = False  # whether the rows of Z are the columns of X
    ratings: bool = False  # whether an absent cell is missing, and items hold features too


class Units(NamedTuple):
    """X is `location + scale ·` what the sampler sees. Each is a number, or one for each column."""

    location: Any = 0.0
    scale: Any = 1.0

    def remove(self, X: Any, dtype: Any = float) -> Any:
        if sparse.issparse(X):
            values = (X.data - self.location) / self.scale
            return sparse.csr_array((values, X.indices, X.indptr), X.shape)
        result, rows = aligned(X.shape, dtype), max(2**20 // X.shape[1], 1)
        for first in range(0, len(X), rows):
            part = slice(first, first + rows)
            result[part] = (np.asarray(X[part], float) - self.location) / self.scale
        return result


class Recipe:
    """Defining a subclass makes its template available to `fit`, under the function's name."""

    template: ClassVar[Callable[..., None]]
    form: ClassVar[Form]
    options: ClassVar[tuple[str, ...]] = ()  # the template's arguments that `fit` passes on
    keeps_sparse: ClassVar[bool] = False
    length: ClassVar[float] = 1.0  # its share of a sampler's default number of iterations

    def __init_subclass__(cls) -> None:
        RECIPES[cls.template.__name__] = cls()

    def read(self, name: str, X: Any) -> Any:
        """The checked matrix in one form, whatever form it came in."""
        return X.toarray() if sparse.issparse(X) else X

    def standardise(
        self, X: Any, options: dict[str, Any], gather: Gather
    ) -> tuple[Any, Units, dict]:
        """The data at unit scale, its units, and the template's arguments for that data."""
        parts = gather(scaling.moments(X))
        columns = scaling.pool(scaling.Moments(*map(np.stack, zip(*parts, strict=True))))
        units = Units(*scaling.location_and_scale(columns, by_column=self.form.transposed))
        arguments = options | {"location": 0, "scale": 1.0}
        if self.form.weights:
            floor = np.min(gather(scaling.rounding(X, units.scale)), axis=0)
            arguments["noise_floor"] = floor
        return units.remove(X, jnp.result_type(float)), units, arguments
