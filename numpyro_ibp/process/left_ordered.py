"""Left-ordered form: one name for all the matrices that differ only in the order of slots."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from numpyro_ibp.core.axes import Matrices, Num
from numpyro_ibp.core.checks import check_binary_matrix, check_process
from numpyro_ibp.process.density import log_feature_weights
from numpyro_ibp.process.moments import feature_rate
from numpyro_ibp.process.special import as_floats


def left_order(Z: ArrayLike) -> Matrices:
    """Sort the slots of `Z` (..., rows, slots) as binary numbers, largest first.

    The first row is the most significant digit. Empty slots are kept, and come last.

    >>> left_order(jnp.array([[0, 0, 1], [0, 1, 1]])).tolist()
    [[1, 0, 0], [1, 1, 0]]
    """
    check_binary_matrix("Z", Z)
    return _left_order(jnp.asarray(Z))


@jax.jit
def _left_order(Z: Matrices) -> Matrices:
    # A radix sort, eight rows to a digit. `lexsort` would compile a comparison for every row.
    digits = jnp.moveaxis(jnp.packbits(Z == 0, axis=-2), -2, 0)

    def sort_by(order: Array, digit: Array) -> tuple[Array, None]:
        moves = jnp.argsort(jnp.take_along_axis(digit, order, axis=-1), axis=-1, stable=True)
        return jnp.take_along_axis(order, moves, axis=-1), None

    unsorted = jnp.broadcast_to(jnp.arange(Z.shape[-1]), digits.shape[1:])
    order, _ = jax.lax.scan(sort_by, unsorted, digits, reverse=True)
    return jnp.take_along_axis(Z, order[..., None, :], axis=-1)


def left_ordered_log_prob(
    Z: ArrayLike, alpha: ArrayLike, beta: ArrayLike = 1.0, *, discount: ArrayLike = 0.0
) -> Array:
    """The log probability that the infinite process has the same left-ordered form as `Z`.

    The order of the slots of `Z` (..., rows, slots) does not matter, nor do its empty slots.

    >>> round(float(left_ordered_log_prob(jnp.array([[1, 0, 1]]), 2.0)), 4)  # Poisson(2) at 2
    -1.3069
    """
    check_binary_matrix("Z", Z)
    check_process(alpha, beta, discount)
    return _class_log_prob(jnp.asarray(Z), *as_floats(alpha, beta, discount))


@jax.jit
def _class_log_prob(Z: Matrices, alpha: Num, beta: Num, discount: Num) -> Array:
    # Each pattern occurs an independent Poisson(w(m)) number of times.
    num_rows = Z.shape[-2]
    slots = jnp.arange(Z.shape[-1])
    ordered = _left_order(Z)
    counts = (ordered != 0).sum(-2)
    # The copies of a pattern are adjacent, and the product of their ranks is the factorial.
    first_copy = (ordered != jnp.roll(ordered, 1, axis=-1)).any(-2)
    ranks = 1 + slots - jax.lax.cummax(jnp.where(first_copy, slots, 0), axis=counts.ndim - 1)
    log_factorials = jnp.where(counts > 0, jnp.log(*as_floats(ranks)), 0.0).sum(-1)
    log_rates = log_feature_weights(counts, num_rows, alpha, beta, discount)
    log_prob = log_rates - log_factorials - feature_rate(num_rows, alpha, beta, discount)
    return jnp.where(((Z == 0) | (Z == 1)).all((-2, -1)), log_prob, -jnp.inf)
