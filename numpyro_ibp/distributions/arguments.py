"""Argument handling that the distributions share."""

import copy
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution
from numpyro.distributions.util import promote_shapes

from numpyro_ibp.core.axes import Numbers, Operand, Shape
from numpyro_ibp.core.checks import check_broadcast, check_positive, is_traced


def as_array(value: object) -> Operand:
    """Turn a list, or a pandas object, into an array. Concrete values stay concrete under `jit`."""
    if not isinstance(value, jax.Array | np.ndarray | float | int):
        value = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    return cast(Operand, value)


def positive_parameters(**parameters: object) -> tuple[list[Operand], Shape]:
    """Check the parameters, and return them with equally many axes, and their batch shape."""
    arrays = {name: as_array(value) for name, value in parameters.items()}
    for name, value in arrays.items():
        check_positive(name, value)
    batch_shape = check_broadcast(**arrays)
    return list(promote_shapes(*arrays.values())), batch_shape


def check_event_shape(distribution: Distribution, value: Numbers, axes: str) -> None:
    """Require the value to end in the event shape. NumPyro would broadcast it silently."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            "The observed value is a masked array, whose mask JAX would drop. Pass "
            "X.astype(float).filled(np.nan)."
        )
    shape = np.shape(value)
    expected = distribution.event_shape
    if shape[-len(expected) :] != expected:
        raise ValueError(
            f"{type(distribution).__name__} has event shape {axes} = {expected}, but the value "
            f"has shape {shape}. Pass a value whose shape ends in the event shape, or build the "
            "distribution with the value's sizes."
        )


def check_key(key: jax.Array | None) -> jax.Array:
    """Require a random key, which NumPyro passes as None when no seed was given."""
    if key is None:
        raise ValueError("key is None. Pass jax.random.key(0), or seed the model.")
    return key


def with_steps(distribution: Distribution, ranks: dict[str, int]) -> Distribution:
    """The distribution whose fields `scan` has stacked, with its steps as its first batch axes.

    :param ranks: how many axes each field may have beyond the batch. Z has two.
    """
    new = copy.copy(distribution)
    steps = np.shape(new.Z)[: np.ndim(new.Z) - new.rank_of_Z]
    for name, rank in ranks.items():
        if (value := getattr(new, name)) is not None and steps:
            own = np.shape(value)[len(steps) :]
            ones = (1,) * (len(new.batch_shape) + rank - len(own))
            setattr(new, name, jnp.reshape(value, (*steps, *ones, *own)))
    new.rank_of_Z = np.ndim(new.Z)
    Distribution.__init__(new, (*steps, *new.batch_shape), new.event_shape)
    return new
