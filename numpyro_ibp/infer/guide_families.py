"""The laws that `AutoIBP` gives to discrete sites. Every entry is independent."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import sum_rightmost

from numpyro_ibp.distributions.arguments import check_key


def log_odds(odds: Array) -> Array:
    """Of the parameter. An entry must be `sure`, yet able to change sides in hundreds of steps."""
    return jnp.sinh(jnp.clip(odds, -10, 10))


def sure(shape: tuple[int, ...]) -> float:
    """Log odds at which under one draw in a hundred has a wrong entry along the longest axis."""
    return math.log(max(shape, default=1)) + 5


@jax.custom_jvp
def _untrainable(logits: Array) -> Array:
    return logits


@_untrainable.defjvp
def _refuse(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    raise ValueError(
        "This loss cannot train AutoIBP's discrete sites: Trace_ELBO and its relatives give them "
        "no gradient, and TraceGraph_ELBO one whose noise grows with the rows. Use "
        "SVI(model, guide, optimizer, IBP_ELBO()), or IBPReparam with a stock autoguide."
    )


class Entries(Distribution):
    """Independent entries. `log_prob` has a value but no gradient, to stop the wrong losses."""

    pytree_data_fields = ("logits",)

    def __init__(self, logits: Array, shape: tuple[int, ...], event_dim: int) -> None:
        self.logits = logits
        split = len(shape) - event_dim
        super().__init__(shape[:split], shape[split:])

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.integer_greater_than(-(2**31)), self.event_dim)

    def log_prob(self, value: Array) -> Array:
        return sum_rightmost(self._log_probs(_untrainable(self.logits), value), self.event_dim)

    def entry_log_probs(self, value: Array) -> Array:
        return self._log_probs(self.logits, value)

    def _log_probs(self, logits: Array, value: Array) -> Array:
        raise NotImplementedError

    def alternative(self, key: Array, value: Array) -> tuple[Array, int]:
        """Another value for each entry, drawn uniformly, and how many there were to draw from."""
        raise NotImplementedError

    def quantile(self, level: float) -> Array:
        raise NotImplementedError


class Bits(Entries):
    """Zeros and ones. For `StickBreakingIBP`, `sticks` is a Normal over its free coordinates."""

    pytree_data_fields = ("sticks",)

    def __init__(self, logits: Array, event_dim: int, sticks: Distribution | None = None) -> None:
        self.sticks = sticks
        super().__init__(logits, logits.shape, event_dim)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        probs = jax.nn.sigmoid(self.logits)
        return jax.random.bernoulli(check_key(key), probs, self.shape(sample_shape)).astype("int32")

    def _log_probs(self, logits: Array, value: Array) -> Array:
        return jax.nn.log_sigmoid(jnp.where(value > 0, logits, -logits))

    def alternative(self, key: Array, value: Array) -> tuple[Array, int]:
        return 1 - value, 1

    def quantile(self, level: float) -> Array:
        return (jax.nn.sigmoid(-self.logits) < level).astype(jnp.int32)


class Levels(Entries):
    """The integers from `low` upward, one for each place on the last axis of `logits`."""

    pytree_data_fields = ("low",)

    def __init__(self, logits: Array, event_dim: int, low: Array | int) -> None:
        self.low = jnp.asarray(low, jnp.int32)
        super().__init__(logits, logits.shape[:-1], event_dim)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        shape = self.shape(sample_shape)
        return self.low + jax.random.categorical(check_key(key), self.logits, shape=shape)

    def _log_probs(self, logits: Array, value: Array) -> Array:
        chosen = (value - self.low)[..., None] == jnp.arange(logits.shape[-1])
        return jnp.where(chosen, jax.nn.log_softmax(logits), 0).sum(-1)

    def alternative(self, key: Array, value: Array) -> tuple[Array, int]:
        levels = self.logits.shape[-1]
        step = jax.random.randint(key, value.shape, 1, levels, value.dtype)
        return self.low + (value - self.low + step) % levels, levels - 1

    def quantile(self, level: float) -> Array:
        below = jax.nn.softmax(self.logits).cumsum(-1)[..., :-1] < level
        return self.low + below.sum(-1, dtype=jnp.int32)
