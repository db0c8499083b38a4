"""What the distributions over binary matrices share."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample

from numpyro_ibp.checks import check_count
from numpyro_ibp.distributions.arguments import as_array, check_event_shape, check_key


@jax.jit
def _count_ones(value: Array) -> tuple[Array, Array]:
    binary = ((value == 0) | (value == 1)).all((-2, -1))
    return (value != 0).sum(-2, dtype=jnp.int32), binary


class BinaryMatrix(Distribution):
    """A law for int32 matrices of shape (num_rows, truncation) whose rows are exchangeable.

    Its density depends on a matrix only through each slot's count of ones. A subclass supplies
    that density, a draw and the mean of each slot.
    """

    support = constraints.independent(constraints.boolean, 2)

    def __init__(
        self,
        batch_shape: tuple[int, ...],
        num_rows: int,
        truncation: int,
        *,
        validate_args: bool | None = None,
    ) -> None:
        event_shape = check_count("num_rows", num_rows), check_count("truncation", truncation)
        super().__init__(batch_shape, event_shape, validate_args=validate_args)

    @property
    def num_rows(self) -> int:
        """N, the number of rows."""
        return self.event_shape[0]

    @property
    def truncation(self) -> int:
        """K, the number of slots."""
        return self.event_shape[1]

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        return self._draw(check_key(key), (*sample_shape, *self.batch_shape))

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        """The log probability of a bool, integer or float matrix; −∞ unless it is binary."""
        value = as_array(value)
        check_event_shape(self, value, "(num_rows, truncation)")
        counts, binary = _count_ones(value)
        return jnp.where(binary, self.log_prob_of_counts(counts), -jnp.inf)

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(self._slot_means()[..., None, :], self.shape())

    @property
    def variance(self) -> Array:
        mean = self.mean
        return mean * (1 - mean)

    def _draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        raise NotImplementedError

    def log_prob_of_counts(self, counts: Array) -> Array:
        raise NotImplementedError

    def _slot_means(self) -> Array:
        """P(an entry is 1), with a last axis that broadcasts over the slots."""
        raise NotImplementedError
