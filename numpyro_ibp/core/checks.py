"""Argument checks that fire before anything is compiled.

They use NumPy on concrete values, whatever `validate_args` says, and pass over tracers.
"""

import importlib
import operator
from types import ModuleType
from typing import SupportsIndex, cast

import jax
import numpy as np
from numpy.typing import ArrayLike

from numpyro_ibp.core.axes import Shape


def is_traced(*values: object) -> bool:
    """Whether any of the values is hidden by `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def _numbers(name: str, value: object) -> np.ndarray:
    array = np.asarray(value)
    if not np.can_cast(array.dtype, np.float64, casting="same_kind"):
        raise TypeError(f"{name} must be a real number or an array of them, but got {value!r}.")
    return array.astype(np.float64)


def _require(name: str, requirement: str, values: np.ndarray, holds: np.ndarray) -> None:
    if not np.all(holds):
        offender = np.broadcast_to(values, np.shape(holds))[~holds][0]
        raise ValueError(f"{name} must be {requirement}, but got {offender:g}.")


def check_lengths(name: str, value: object, rows: int, more: str) -> tuple[int, ...]:
    """Require the lengths of runs that cover the rows. `more` ends the message."""
    lengths = np.asarray(value)
    whole = lengths.ndim == 1 and lengths.dtype.kind in "iuf" and not (lengths % 1).any()
    if not whole or (lengths < 1).any() or lengths.sum() != rows:
        raise ValueError(
            f"{name} must be positive whole lengths that add up to the {rows} rows, but got "
            f"{value!r:.60}. {more}"
        )
    return tuple(lengths.astype(int).tolist())


def check_positive(name: str, value: object) -> None:
    """Require every entry to be positive and finite."""
    if not is_traced(value):
        values = _numbers(name, value)
        _require(name, "positive and finite", values, (values > 0) & np.isfinite(values))


def check_between(name: str, value: object, low: float, high: float) -> None:
    """Require every entry to lie in the closed interval, which NaN never does."""
    if not is_traced(value):
        values = _numbers(name, value)
        _require(name, f"in [{low:g}, {high:g}]", values, (values >= low) & (values <= high))


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """Require an integer that can set an array's shape, and return it as an `int`."""
    if is_traced(value):
        raise TypeError(
            f"{name} sets an array's shape, so it cannot be traced. "
            "Pass a Python int, or mark the argument as static in jax.jit."
        )
    try:
        count = operator.index(cast(SupportsIndex, None if isinstance(value, bool) else value))
    except TypeError:
        raise TypeError(f"{name} must be an integer, but got {value!r}.") from None
    if count < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but got {count}.")
    return count


def check_broadcast(**parameters: ArrayLike) -> Shape:
    """Require the parameters to broadcast together, and return their common shape."""
    shapes = {name: np.shape(value) for name, value in parameters.items()}
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        message = f"The parameters must broadcast together, but their shapes are {shapes}."
        raise ValueError(message) from None


def check_process(alpha: ArrayLike, beta: ArrayLike, discount: ArrayLike) -> None:
    """Require α > 0, 0 ≤ discount < 1 and β > −discount, in shapes that broadcast."""
    check_broadcast(alpha=alpha, beta=beta, discount=discount)
    check_positive("alpha", alpha)
    # A traced discount may be anything below 1, which still bounds β.
    lowest = np.asarray(-1.0)
    requirement = "finite and greater than -discount"
    if not is_traced(discount):
        discounts = _numbers("discount", discount)
        _require("discount", "in [0, 1)", discounts, (discounts >= 0) & (discounts < 1))
        lowest = -discounts
        if not discounts.any():
            requirement = "positive and finite"
    if not is_traced(beta):
        betas = _numbers("beta", beta)
        _require("beta", requirement, betas, (betas > lowest) & np.isfinite(betas))


def check_binary_matrix(name: str, value: ArrayLike) -> None:
    """Require zeros and ones, in a shape (..., rows, slots) with at least one row."""
    shape = np.shape(value)
    if len(shape) < 2 or shape[-2] == 0:
        raise ValueError(
            f"{name} must have shape (..., rows, slots) with at least one row, but got {shape}."
        )
    if not is_traced(value):
        values = np.asarray(value)
        _require(name, "all zeros and ones", values, (values == 0) | (values == 1))


def optional(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as cause:
        raise ModuleNotFoundError(
            f'This needs {module}. In a clone of numpyro_ibp, run: pip install ".[{extra}]"'
        ) from cause


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, but got {value!r}.")
    return bool(value)
