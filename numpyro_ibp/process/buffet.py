"""The buffet process, one row at a time."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from numpyro_ibp.core.axes import Counts, Matrices, Num, Pair, Shape, Size, Weights
from numpyro_ibp.core.checks import check_binary_matrix, check_broadcast, check_count, check_process
from numpyro_ibp.process.density import log_singleton_weight
from numpyro_ibp.process.special import as_floats
from numpyro_ibp.process.truncation import choose_truncation


class NextRow(NamedTuple):
    """The law of one more row. All its parts are independent."""

    probs: Weights  # the chance that it holds each slot's feature; 0 for an empty slot
    new_feature_rate: Array  # the Poisson mean of how many features it is the first to hold


class BuffetDraw(NamedTuple):
    """One run of the buffet process."""

    Z: Matrices  # with the features in their order of appearance
    num_features: Array  # how many appeared; any beyond the last slot are missing from `Z`


@jax.jit
def next_row_at(
    counts: Counts, num_rows: Size, alpha: Num, beta: Array, discount: Array
) -> NextRow:
    # With no rows yet β may be 0, and every count is.
    total = jnp.where(num_rows > 0, num_rows + beta, 1.0)
    probs = jnp.where(counts > 0, (counts - discount[..., None]) / total[..., None], 0.0)
    return NextRow(probs, jnp.exp(log_singleton_weight(num_rows + 1, alpha, beta, discount)))


def predict_next_row(
    Z: ArrayLike, alpha: ArrayLike, beta: ArrayLike = 1.0, *, discount: ArrayLike = 0.0
) -> NextRow:
    """The infinite process's law for one more row, given the rows of `Z` (..., rows, slots).

    >>> next_row = predict_next_row(jnp.array([[1, 1, 0], [1, 0, 0], [1, 0, 0]]), 2.0)
    >>> next_row.probs.tolist(), round(float(next_row.new_feature_rate), 4)
    ([0.75, 0.25, 0.0], 0.5)
    """
    check_binary_matrix("Z", Z)
    check_process(alpha, beta, discount)
    Z = jnp.asarray(Z)
    parameters = jnp.broadcast_arrays(*as_floats(alpha, beta, discount))
    probs, rate = next_row_at((Z != 0).sum(-2), Z.shape[-2], *parameters)
    return NextRow(probs, jnp.broadcast_to(rate, probs.shape[:-1]))


def sample_buffet(
    key: Array,
    alpha: ArrayLike,
    beta: ArrayLike = 1.0,
    *,
    discount: ArrayLike = 0.0,
    num_rows: int,
    truncation: int | None = None,
) -> BuffetDraw:
    """Run the infinite process row by row, and keep the first `truncation` features.

    Unlike `IBP.sample`, this does not condition on the features fitting: compare `num_features`
    with the number of slots. `truncation=None` makes an overflow rarer than one in a million.

    >>> Z, num_features = sample_buffet(jax.random.key(0), 2.0, num_rows=10)
    >>> bool(num_features == Z.any(0).sum())
    True
    """
    check_process(alpha, beta, discount)
    shape = check_broadcast(alpha=alpha, beta=beta, discount=discount)
    num_rows = check_count("num_rows", num_rows)
    if truncation is None:
        truncation = choose_truncation(alpha, beta, discount=discount, num_rows=num_rows)
    truncation = check_count("truncation", truncation)
    return _run(key, num_rows, truncation, shape, *as_floats(alpha, beta, discount))


@partial(jax.jit, static_argnames=("num_rows", "truncation", "shape"))
def _run(key: Array, num_rows: int, truncation: int, shape: Shape, *process: Array) -> BuffetDraw:
    slots = jnp.arange(truncation)

    def add_row(state: Pair, earlier_rows: Array) -> tuple[Pair, Counts]:
        counts, before = state
        old_key, new_key = jax.random.split(jax.random.fold_in(key, earlier_rows))
        probs, rate = next_row_at(counts, earlier_rows, *process)
        after = before + jax.random.poisson(new_key, rate, shape, dtype=jnp.int32)
        new = (slots >= before[..., None]) & (slots < after[..., None])
        row = (jax.random.bernoulli(old_key, probs, mode="high") | new).astype(jnp.int32)
        return (counts + row, after), row

    start = jnp.zeros((*shape, truncation), jnp.int32), jnp.zeros(shape, jnp.int32)
    (_, num_features), rows = jax.lax.scan(add_row, start, jnp.arange(num_rows))
    return BuffetDraw(jnp.moveaxis(rows, 0, -2), num_features)
