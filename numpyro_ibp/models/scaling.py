"""The location and scale of the data, in which the Gaussian templates' priors are stated."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from scipy import sparse

from numpyro_ibp.core.axes import AnyArray, Matrix
from numpyro_ibp.core.checks import check_positive, is_traced
from numpyro_ibp.core.memory import chunks
from numpyro_ibp.core.shard import Gather
from numpyro_ibp.data.cells import check_data
from numpyro_ibp.data.containers import as_data
from numpyro_ibp.data.observed import Observed, Units
from numpyro_ibp.distributions.arguments import as_array
from numpyro_ibp.families.normal import NOISE_FLOOR

Arguments = dict[str, AnyArray | float]  # of a model, in place of what it would read off X
# The matrix that the sampler sees, its units, and the model's arguments for it.
Scaling = Callable[[Observed, Gather], tuple[Matrix, Units, Arguments]]
AT_UNIT_SCALE: Arguments = {"location": 0, "scale": 1.0}
FARTHEST = 1e9  # deviations. A cell beyond is a gross error all the same, and would overflow
_Pair = tuple[AnyArray, AnyArray]


class Moments(NamedTuple):
    """Of each column's observed cells. A column with none has zeros."""

    mean: AnyArray
    std: AnyArray
    cells: AnyArray


def _xp(value: object) -> ModuleType:
    return jnp if is_traced(value) else np


def _root_mean_square(values: AnyArray, weights: AnyArray) -> AnyArray:
    # Dividing by the largest keeps the squares from overflowing or underflowing.
    xp = _xp(values)
    largest = xp.abs(values).max(0)
    squares = (weights * (values / xp.where(largest > 0, largest, 1)) ** 2).sum(0)
    return largest * xp.sqrt(squares / xp.maximum(weights.sum(0), 1))


def pool(parts: Moments) -> Moments:
    """The moments of a whole, from those of its parts along the first axis."""
    xp = _xp(parts)
    seen = parts.cells > 0
    count = parts.cells.sum(0)
    # Working from one observed value makes a constant column exactly constant.
    anchor = xp.where(count > 0, xp.where(seen, parts.mean, -xp.inf).max(0), 0)
    gaps = xp.where(seen, parts.mean - anchor, 0)
    shift = (parts.cells * gaps).sum(0) / xp.maximum(count, 1)
    distances = xp.where(seen, xp.hypot(gaps - shift, parts.std), 0)
    return Moments(anchor + shift, _root_mean_square(distances, parts.cells), count)


def moments(X: Matrix) -> Moments:
    xp = _xp(X)
    blocks = (xp.asarray(X[rows], float) for rows in chunks(*X.shape))
    parts = [pool(Moments(x, np.zeros(()), 1.0 * ~xp.isnan(x))) for x in blocks]
    return pool(Moments(*map(xp.stack, zip(*parts, strict=True))))


def location_and_scale(columns: Moments, by_column: bool = False) -> _Pair:
    """Each column's mean, and the deviation about those means: of all cells, or of each column.

    A column with no value or no deviation takes after the rest. Constant data has a scale of 1.
    """
    xp = _xp(columns)
    seen = columns.cells > 0
    location = xp.where(seen, columns.mean, (columns.mean / xp.maximum(seen.sum(), 1)).sum())
    scale = _root_mean_square(columns.std, columns.cells)
    scale = xp.where(scale > 0, scale, 1)
    return location, xp.where(columns.std > 0, columns.std, scale) if by_column else scale


def sample_of(X: Matrix) -> Matrix:
    """Inference runs a model many times, and some of the rows are enough to set a prior."""
    return X[:: 1 + len(X) // 10_000]


def rounding(X: Matrix, scale: ArrayLike) -> AnyArray:
    """For each column, the least noise that its finest step allows, as a share of the scale.

    With less, the density would give one value on that grid a probability above 1. A column that is
    nearly always one value would do just that, and its few other values would decide the features.
    """
    xp = _xp((X, scale))
    steps = xp.diff(xp.sort(xp.asarray(sample_of(X), float), axis=0), axis=0)
    step = xp.where(steps > 0, steps, xp.inf).min(0, initial=xp.inf)
    return xp.clip(step / scale / (2 * np.pi) ** 0.5, NOISE_FLOOR, 0.1)


def dense(X: Matrix) -> Matrix:
    """The checked data of a template that needs every cell."""
    X = as_data("X", X)
    X = X.toarray() if sparse.issparse(X) else X
    check_data("X", X)
    return X if is_traced(X) else np.asarray(X)


def given_or(
    location: ArrayLike | None, scale: ArrayLike | None, default: Callable[[], _Pair]
) -> _Pair:
    """A template's `location` and `scale`, with what the user left out taken from the data."""
    if location is None or scale is None:
        found = default()
        location = found[0] if location is None else location
        scale = found[1] if scale is None else scale
    check_positive("scale", scale)
    return as_array(location), as_array(scale)


def units(
    location: ArrayLike | None,
    scale: ArrayLike | None,
    X: Matrix,
    by_column: bool = False,
    robust: bool = False,
) -> _Pair:
    if robust:
        return given_or(location, scale, lambda: typical(X, by_column))
    return given_or(location, scale, lambda: location_and_scale(moments(sample_of(X)), by_column))


def standard(
    observed: Observed, gather: Gather, by_column: bool = False
) -> tuple[Matrix, Units, Arguments]:
    columns = pool(Moments(*map(np.stack, zip(*gather(moments(observed.X)), strict=True))))
    units = Units(*location_and_scale(columns, by_column))
    return units.remove(observed.X, jnp.result_type(float)), units, {}


def with_floor(
    observed: Observed, gather: Gather, by_column: bool = False
) -> tuple[Matrix, Units, Arguments]:
    """`standard`, for a template with a noise scale in each column."""
    X, units, _ = standard(observed, gather, by_column)
    floor = np.min(gather(rounding(observed.X, units.scale)), axis=0)
    return X, units, AT_UNIT_SCALE | {"noise_floor": floor}


def unchanged(observed: Observed, gather: Gather) -> tuple[Matrix, Units, Arguments]:
    return observed.X, Units(), {}


SCALINGS: dict[str, Scaling] = {
    "none": unchanged,
    "standard": standard,
}


def typical(X: Matrix, by_column: bool = False) -> _Pair:
    """As `location_and_scale`, but unmoved by gross errors or by a few very noisy columns."""
    xp = _xp(X)
    X = sample_of(X)
    # A last row of zeros gives an empty column something to have quantiles of.
    filled = xp.vstack([X, xp.where(xp.isnan(X).all(0), 0, xp.nan)])
    low, middle, high = xp.nanquantile(filled, np.array([0.1, 0.5, 0.9]), axis=0)
    reach = 10 * xp.maximum(high - low, 0 if by_column else xp.median(high - low))
    columns = moments(xp.where((abs(X - middle) <= reach) | (reach == 0), X, xp.nan))
    if not by_column:
        most = 5 * xp.quantile(columns.std, 0.75)
        columns = columns._replace(
            std=xp.where(most > 0, xp.minimum(columns.std, most), columns.std)
        )
    return location_and_scale(columns, by_column)


def robust(
    observed: Observed, gather: Gather, by_column: bool = False
) -> tuple[Matrix, Units, Arguments]:
    """`with_floor`, in `typical` units."""
    sample = np.concatenate(gather(np.asarray(sample_of(observed.X))))
    units = Units(*typical(sample, by_column))
    X = units.remove(observed.X, jnp.result_type(float), FARTHEST)
    return X, units, AT_UNIT_SCALE | {"noise_floor": rounding(sample, units.scale)}
