"""A binary matrix given its weights."""

# NumPyro declares its class-level tables as plain dicts and lists.
# ruff: noqa: RUF012

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from numpyro_ibp.checks import check_between
from numpyro_ibp.distributions.arguments import as_array
from numpyro_ibp.distributions.binary_matrix import BinaryMatrix
from numpyro_ibp.process.density import (
    bernoulli_log_prob_from_logits,
    bernoulli_log_prob_from_probs,
)
from numpyro_ibp.process.draws import draw_rows


class BernoulliProcess(BinaryMatrix):
    """Independent rows, each of which holds slot k's feature with that slot's weight.

    :param probs: the weights, of shape (..., slots), in [0, 1].
    :param logits: their logits, which may be infinite. Give exactly one of the two.
    :param num_rows: N, the number of rows.
    """

    # The weights are kept as they were given, since converting them loses the extremes.
    arg_constraints = {"_weights": constraints.dependent(is_discrete=False, event_dim=1)}
    pytree_aux_fields = ("_as_logits",)

    def __init__(
        self,
        probs: ArrayLike | None = None,
        *,
        logits: ArrayLike | None = None,
        num_rows: int,
        validate_args: bool | None = None,
    ) -> None:
        if (probs is None) == (logits is None):
            raise ValueError("BernoulliProcess needs exactly one of probs and logits.")
        self._as_logits = probs is None
        self._weights = as_array(logits if self._as_logits else probs)
        name, low, high = ("logits", -np.inf, np.inf) if self._as_logits else ("probs", 0, 1)
        shape = jnp.shape(self._weights)
        if not shape or shape[-1] == 0:
            raise ValueError(
                f"{name} must have shape (..., slots), with one weight for each of at least one "
                f"slot, but has shape {shape}."
            )
        check_between(name, self._weights, low, high)
        super().__init__(shape[:-1], num_rows, shape[-1], validate_args=validate_args)

    @property
    def probs(self) -> Array:
        """The weights, of shape (..., slots)."""
        weights = jnp.asarray(self._weights, dtype=float)
        return jax.nn.sigmoid(weights) if self._as_logits else weights

    @property
    def logits(self) -> Array:
        """The logits of the weights, of shape (..., slots)."""
        weights = jnp.asarray(self._weights, dtype=float)
        return weights if self._as_logits else jnp.log(weights) - jnp.log1p(-weights)

    @property
    def variance(self) -> Array:
        if not self._as_logits:
            return super().variance
        # 1 − sigmoid(x) is 0 in float32 from x = 17.
        return self.mean * jax.nn.sigmoid(-self.logits)[..., None, :]

    def _draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        return draw_rows(key, self.logits, self.num_rows, shape)

    def log_prob_of_counts(self, counts: Array) -> Array:
        if self._as_logits:
            return bernoulli_log_prob_from_logits(counts, self.num_rows, self._weights)
        return bernoulli_log_prob_from_probs(counts, self.num_rows, self._weights)

    def _slot_means(self) -> Array:
        return self.probs
