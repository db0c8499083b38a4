"""Long data in blocks of rows, so that temporary arrays stay small and in the cache."""

from collections.abc import Callable
from typing import TypeVarTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_ibp.core.axes import Size, T

Ts = TypeVarTuple("Ts")
MOST_ROWS = 2**17  # that are handled at once: half a megabyte for each column or slot


def each_block(length: int, visit: Callable[[Array, Array, int, T], T], carry: T) -> T:
    """`carry = visit(number, first row, size, carry)` in turn. The last block may overlap."""
    count = -(-2 * length // MOST_ROWS)
    size = -(-length // count)
    return lax.fori_loop(
        0, count, lambda i, x: visit(i, jnp.minimum(i * size, length - size), size, x), carry
    )


def take(arrays: T, first: Size, size: int) -> T:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, size), arrays)


def put(arrays: T, first: Size, parts: T) -> T:
    return jax.tree.map(lambda x, y: lax.dynamic_update_slice_in_dim(x, y, first, 0), arrays, parts)


def row_by_row(function: Callable[[*Ts], T], *arrays: *Ts) -> T:
    """`function(*arrays)`, where each row of a result needs only that row of the arrays."""
    if (length := len(jax.tree.leaves(arrays)[0])) <= MOST_ROWS:
        return function(*arrays)

    def visit(_: Array, first: Array, size: int, results: T) -> T:
        return put(results, first, function(*take(arrays, first, size)))

    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arrays))
    return each_block(length, visit, empty)
