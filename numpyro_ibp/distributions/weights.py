"""Two priors on the weights themselves, as probabilities or as logits."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import digamma, polygamma
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample
from scipy.special import betainc, gammaincc

from numpyro_ibp.core.axes import Pair, Shape
from numpyro_ibp.core.checks import check_count, is_traced
from numpyro_ibp.distributions.arguments import (
    as_array,
    check_event_shape,
    check_key,
    positive_parameters,
)
from numpyro_ibp.distributions.supports import DecreasingLogits, DecreasingWeights, WideLogits
from numpyro_ibp.process.draws import draw_beta_logits, draw_stick_logits
from numpyro_ibp.process.moments import stick_logit_moments, stick_moments
from numpyro_ibp.process.special import log_beta, never_rising

# Warn when more of a weight's law than this rounds to 0 or 1: a run of 1000 draws would meet it.
_MOST_LOST_MASS = 1e-3


def _precision() -> np.finfo:
    return np.finfo(jnp.result_type(float))


class _Weights(Distribution):
    """A law for vectors of `truncation` weights, or of their logits."""

    pytree_aux_fields = ("as_logits",)

    def __init__(
        self, batch_shape: Shape, truncation: int, as_logits: bool, validate_args: bool | None
    ) -> None:
        self.as_logits = bool(as_logits)
        event_shape = (check_count("truncation", truncation),)
        super().__init__(batch_shape, event_shape, validate_args=validate_args)
        if self.as_logits or is_traced(self.get_args()):
            return
        lost = np.max(self._lost_mass(), initial=0.0)
        if lost > _MOST_LOST_MASS:
            warnings.warn(
                f"With these parameters a weight of {type(self).__name__} rounds to 0 or 1 in "
                f"{_precision().dtype} with probability {lost:.2g}, so draws are clamped and NUTS "
                "is biased. Pass as_logits=True, and give the result to "
                "BernoulliProcess(logits=...).",
                # Past the subclass's constructor and NumPyro's metaclass.
                stacklevel=4,
            )

    @property
    def truncation(self) -> int:
        """K, the number of slots."""
        return self.event_shape[0]

    def sample(self, key: Array | None, sample_shape: Shape = ()) -> Array:
        logits = self._draw_logits(check_key(key), (*sample_shape, *self.batch_shape))
        return logits if self.as_logits else self._to_weights(logits)

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        check_event_shape(self, array := as_array(value), "(truncation,)")
        return _log_prob(self, array)

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(self._moments()[0], self.shape())

    @property
    def variance(self) -> Array:
        return jnp.broadcast_to(self._moments()[1], self.shape())

    def _to_weights(self, logits: Array) -> Array:
        # Clamped so that every draw has a finite density.
        return jnp.clip(jax.nn.sigmoid(logits), _precision().tiny, 1 - _precision().epsneg)

    def _draw_logits(self, key: Array, shape: Shape) -> Array:
        raise NotImplementedError

    def _log_density(self, value: Array) -> Array:
        raise NotImplementedError

    def _moments(self) -> Pair:
        raise NotImplementedError

    def _lost_mass(self) -> np.ndarray:
        """The largest probability, over the slots, that a weight rounds to 0 or 1."""
        raise NotImplementedError


@jax.jit
def _log_prob(weights: _Weights, value: Array) -> Array:
    value = jnp.asarray(value, dtype=float)
    return jnp.where(weights.support(value), weights._log_density(value), -jnp.inf)


class StickBreaking(_Weights):
    """The `truncation` largest weights of the one-parameter beta process, in decreasing order.

    πₖ = ν₁ ⋯ νₖ, with independent Beta(α, 1) factors.

    :param alpha: the mean of the sum of all the weights, kept or not; positive.
    :param truncation: K, the number of slots.
    :param as_logits: make the value logit(π). In float32, π itself underflows near slot 87α.

    >>> from numpyro_ibp import StickBreaking
    >>> StickBreaking(1.0, truncation=3).mean.tolist()
    [0.5, 0.25, 0.125]
    """

    arg_constraints = {"alpha": constraints.positive}
    reparametrized_params = ["alpha"]

    def __init__(
        self,
        alpha: ArrayLike,
        *,
        truncation: int,
        as_logits: bool = False,
        validate_args: bool | None = None,
    ) -> None:
        (self.alpha,), batch_shape = positive_parameters(alpha=alpha)
        super().__init__(batch_shape, truncation, as_logits, validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=1)
    def support(self) -> constraints.Constraint:
        return DecreasingLogits() if self.as_logits else DecreasingWeights()

    def _draw_logits(self, key: Array, shape: Shape) -> Array:
        return draw_stick_logits(key, self.alpha, self.truncation, shape)

    def _to_weights(self, logits: Array) -> Array:
        return never_rising(super()._to_weights(logits))

    def _log_density(self, value: Array) -> Array:
        # α^K π_K^α ∏ 1/πₖ, and for logits a Jacobian of ∏ πₖ (1 − πₖ).
        if self.as_logits:
            log_last = jax.nn.log_sigmoid(value[..., -1])
            per_slot = jax.nn.log_sigmoid(-value)
        else:
            log_last = jnp.log(value[..., -1])
            per_slot = -jnp.log(value)
        return self.truncation * jnp.log(self.alpha) + self.alpha * log_last + per_slot.sum(-1)

    def _moments(self) -> Pair:
        moments = stick_logit_moments if self.as_logits else stick_moments
        return moments(self.alpha, self.truncation)

    def _lost_mass(self) -> np.ndarray:
        # −α log πₖ is Gamma(k, 1).
        alpha = np.asarray(self.alpha, np.float64)
        last_is_zero = gammaincc(self.truncation, -alpha * np.log(_precision().tiny))
        return np.maximum(last_is_zero, -np.expm1(-alpha * _precision().epsneg))


class BetaProcess(_Weights):
    """`truncation` independent Beta(αβ / K, β) weights: the finite two-parameter beta process.

    :param alpha: positive. The weights sum to αK / (α + K) on average.
    :param beta: the concentration; positive.
    :param truncation: K, the number of slots.
    :param as_logits: make the value logit(π). In float32, π itself underflows once αβ / K is
        below about 0.08.

    >>> from numpyro_ibp import BetaProcess
    >>> BetaProcess(4.0, truncation=4).mean.tolist()  # αβ / K = β, so each is uniform
    [0.5, 0.5, 0.5, 0.5]
    """

    arg_constraints = {"alpha": constraints.positive, "beta": constraints.positive}
    reparametrized_params = ["alpha", "beta"]

    def __init__(
        self,
        alpha: ArrayLike,
        beta: ArrayLike = 1.0,
        *,
        truncation: int,
        as_logits: bool = False,
        validate_args: bool | None = None,
    ) -> None:
        (self.alpha, self.beta), batch_shape = positive_parameters(alpha=alpha, beta=beta)
        super().__init__(batch_shape, truncation, as_logits, validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=1)
    def support(self) -> constraints.Constraint:
        if self.as_logits:
            return WideLogits()
        return constraints.independent(constraints.unit_interval, 1)

    def _beta_parameters(self) -> Pair:
        """The two parameters of each weight's Beta law, with a last axis for the slots."""
        b = jnp.asarray(self.beta, dtype=float)[..., None]
        return jnp.expand_dims(self.alpha, -1) * b / self.truncation, b

    def _draw_logits(self, key: Array, shape: Shape) -> Array:
        return draw_beta_logits(key, *self._beta_parameters(), (*shape, self.truncation))

    def _log_density(self, value: Array) -> Array:
        a, b = self._beta_parameters()
        if self.as_logits:
            per_slot = a * jax.nn.log_sigmoid(value) + b * jax.nn.log_sigmoid(-value)
        else:
            # A power of 0 must not meet the log of 0, but must keep its gradient elsewhere.
            log_weights = jnp.log(jnp.where((value == 0) & (a == 1), 1.0, value))
            log_rests = jnp.log1p(-jnp.where((value == 1) & (b == 1), 0.0, value))
            per_slot = (a - 1) * log_weights + (b - 1) * log_rests
        return (per_slot - log_beta(a, b)).sum(-1)

    def _moments(self) -> Pair:
        a, b = self._beta_parameters()
        if self.as_logits:
            return digamma(a) - digamma(b), polygamma(1, a) + polygamma(1, b)
        return a / (a + b), a / (a + b) * b / (a + b) / (a + b + 1)

    def _lost_mass(self) -> np.ndarray:
        b = np.asarray(self.beta, np.float64)
        a = np.asarray(self.alpha, np.float64) * b / self.truncation
        return betainc(a, b, float(_precision().tiny)) + betainc(b, a, float(_precision().epsneg))
