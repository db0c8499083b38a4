"""The location and scale of the data, in which the Gaussian templates' priors are stated."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from numpyro_ibp.checks import check_positive, is_traced
from numpyro_ibp.data import check_data
from numpyro_ibp.distributions.arguments import as_array

# The least noise, relative to the data's scale, at which float32 still resolves the residuals.
NOISE_FLOOR = 1e-4
_CHUNK = 2**20  # cells


class Moments(NamedTuple):
    """Of each column's observed cells. A column with none has zeros."""

    mean: Any
    spread: Any
    count: Any


def _xp(value: Any) -> Any:
    return jnp if is_traced(value) else np


def _root_mean_square(values: Any, weights: Any) -> Any:
    # Dividing by the largest keeps the squares from overflowing or underflowing.
    xp = _xp(values)
    largest = abs(values).max(0)
    squares = (weights * (values / xp.where(largest > 0, largest, 1)) ** 2).sum(0)
    return largest * xp.sqrt(squares / xp.maximum(weights.sum(0), 1))


def pool(parts: Moments) -> Moments:
    """The moments of a whole, from those of its parts along the first axis."""
    xp, seen, count = _xp(parts), parts.count > 0, parts.count.sum(0)
    # Working from one observed value makes a constant column exactly constant.
    anchor = xp.where(count > 0, xp.where(seen, parts.mean, -xp.inf).max(0), 0)
    gaps = xp.where(seen, parts.mean - anchor, 0)
    shift = (parts.count * gaps).sum(0) / xp.maximum(count, 1)
    distances = xp.where(seen, xp.hypot(gaps - shift, parts.spread), 0)
    return Moments(anchor + shift, _root_mean_square(distances, parts.count), count)


def moments(X: Any) -> Moments:
    xp, rows = _xp(X), max(_CHUNK // X.shape[1], 1)
    chunks = (xp.asarray(X[i : i + rows], float) for i in range(0, len(X), rows))
    parts = [pool(Moments(chunk, 0, 1.0 * ~xp.isnan(chunk))) for chunk in chunks]
    return pool(Moments(*map(xp.stack, zip(*parts, strict=True))))


def location_and_scale(columns: Moments, by_column: bool = False) -> tuple[Any, Any]:
    """Each column's mean, and the spread about those means: of all cells, or of each column.

    A column with no value or no spread takes after the rest. Constant data has a scale of 1.
    """
    xp, seen = _xp(columns), columns.count > 0
    location = xp.where(seen, columns.mean, (columns.mean / xp.maximum(seen.sum(), 1)).sum())
    scale = _root_mean_square(columns.spread, columns.count)
    scale = xp.where(scale > 0, scale, 1)
    return location, xp.where(columns.spread > 0, columns.spread, scale) if by_column else scale


def sample_of(X: Any) -> Any:
    """Inference runs a model many times, and some of the rows are enough to set a prior."""
    return X[:: 1 + len(X) // 10_000]


def rounding(X: Any, scale: Any) -> Any:
    """For each column, the least noise that its finest step allows, as a share of the scale.

    With less, the density would give one value on that grid a probability above 1. A column that is
    nearly always one value would do just that, and its few other values would decide the features.
    """
    xp = _xp((X, scale))
    steps = xp.diff(xp.sort(xp.asarray(sample_of(X), float), axis=0), axis=0)
    step = xp.where(steps > 0, steps, xp.inf).min(0, initial=xp.inf)
    return xp.clip(step / scale / (2 * np.pi) ** 0.5, NOISE_FLOOR, 0.1)


def dense(X: Any) -> Any:
    """The checked data of a template that needs every cell."""
    X = X.toarray() if sparse.issparse(X) else as_array(X)
    check_data("X", X)
    return X if is_traced(X) else np.asarray(X)


def given_or(location: Any, scale: Any, default: Callable[[], tuple[Any, Any]]) -> tuple[Any, Any]:
    """A template's `location` and `scale`, with what the user left out taken from the data."""
    if location is None or scale is None:
        found = default()
        location = found[0] if location is None else location
        scale = found[1] if scale is None else scale
    check_positive("scale", scale)
    return as_array(location), as_array(scale)


def units(location: Any, scale: Any, X: Any, by_column: bool = False) -> tuple[Any, Any]:
    return given_or(location, scale, lambda: location_and_scale(moments(sample_of(X)), by_column))
