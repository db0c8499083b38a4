"""A binary matrix given its weights."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from numpyro_ibp.core.axes import BySlot
from numpyro_ibp.core.checks import check_between
from numpyro_ibp.distributions.arguments import as_array
from numpyro_ibp.distributions.binary_matrix import BinaryMatrix
from numpyro_ibp.process import density
from numpyro_ibp.process.buffet import NextRow
from numpyro_ibp.process.draws import draw_rows
from numpyro_ibp.process.odds import SlotOdds


class BernoulliProcess(BinaryMatrix):
    """Independent rows, each of which holds slot k's feature with that slot's weight.

    :param probs: the weights, of shape (..., slots), in [0, 1].
    :param logits: their logits, which may be infinite. Give exactly one of the two.
    :param num_rows: N, the number of rows.

    >>> BernoulliProcess([1.0, 0.0], num_rows=2).sample(jax.random.key(0)).tolist()
    [[1, 0], [1, 0]]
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
            return density.bernoulli_log_prob_from_logits(counts, self.num_rows, self._weights)
        return density.bernoulli_log_prob_from_probs(counts, self.num_rows, self._weights)

    def _slot_means(self) -> Array:
        return self.probs

    def slot_odds(self, key: Array, counts: BySlot) -> SlotOdds:
        return SlotOdds(self.logits, self.logits)

    def next_row(self, counts: BySlot) -> NextRow:
        return NextRow(self.probs, (self.probs * (counts == 0)).sum())

    def log_kernel(self, counts: BySlot, old: BinaryMatrix) -> Array:
        new, before = (
            density.bernoulli_log_prob_from_logits(counts[:, None], self.num_rows, x[:, None])
            for x in (self.logits, old.logits)
        )
        return (new - before).sum()

    def entry_odds(self, Z: Array) -> Array:
        return self.weights_law()[..., None, :]

    def weights_law(self) -> Array:
        return finite_logits(self._weights, self._as_logits)


def finite_logits(weights: ArrayLike, as_logits: bool) -> Array:
    """Logits with finite values and gradients, from logits or from probabilities."""
    weights = jnp.asarray(weights, float)
    if as_logits:
        return jnp.clip(weights, -1e30, 1e30)
    limits = jnp.finfo(weights.dtype)
    probs = jnp.clip(weights, limits.tiny**0.5, 1 - limits.epsneg)
    return jnp.log(probs) - jnp.log1p(-probs)
