"""The supports of the weights, and the bijections through which NUTS and the guides see them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform, biject_to

from numpyro_ibp.process.special import logit_from_log, never_rising


class _NoParameters:
    """The pytree and equality rules of a constraint or transform that holds nothing."""

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (), ((), {})

    def eq(self, other: object, static: bool = False) -> bool:
        return type(other) is type(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def _decreasing(x: Array) -> Array:
    # Ties are allowed: in float32, neighbours among hundreds of sticks can round together.
    return (x[..., 1:] <= x[..., :-1]).all(-1)


class DecreasingLogits(_NoParameters, constraints.Constraint):
    """Finite vectors that never rise."""

    event_dim = 1

    def __call__(self, x: Array) -> Array:
        return _decreasing(x) & jnp.isfinite(x).all(-1)

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.broadcast_to(-jnp.arange(prototype.shape[-1], dtype=float), prototype.shape)


class DecreasingWeights(_NoParameters, constraints.Constraint):
    """Vectors in (0, 1] that never rise."""

    event_dim = 1

    def __call__(self, x: Array) -> Array:
        return _decreasing(x) & ((x > 0) & (x <= 1)).all(-1)

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.broadcast_to(1 / (2 + jnp.arange(prototype.shape[-1])), prototype.shape)


class WideLogits(_NoParameters, constraints.Constraint):
    """Finite vectors, whose entries may spread over thousands."""

    event_dim = 1

    def __call__(self, x: Array) -> Array:
        return jnp.isfinite(x).all(-1)

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.zeros(prototype.shape)


def _log_weights(log_gaps: Array) -> Array:
    return -jnp.cumsum(jnp.exp(log_gaps), axis=-1)


def _log_gaps(log_weights: Array, resolution: Array | float) -> Array:
    gaps = -jnp.diff(log_weights, axis=-1, prepend=0.0)
    # A tie hides a gap smaller than the rounding, and must not map to −∞.
    precision = jnp.finfo(gaps.dtype)
    hidden = jnp.maximum(precision.eps / 4 * resolution, precision.tiny)
    return jnp.log(jnp.where(gaps > 0, gaps, hidden))


class StickLogitsTransform(_NoParameters, Transform):
    """From the logs of the gaps log πₖ₋₁ − log πₖ to the logits of π.

    Under the prior these coordinates are independent, with a spread near 1 whatever α is.
    """

    domain = constraints.real_vector
    codomain = DecreasingLogits()

    def __call__(self, x: Array) -> Array:
        return never_rising(logit_from_log(_log_weights(x)))

    def _inverse(self, y: Array) -> Array:
        log_weights = jax.nn.log_sigmoid(y)
        return _log_gaps(log_weights, -log_weights)

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: Any = None) -> Array:
        return (x - jax.nn.log_sigmoid(-y)).sum(-1)


class StickWeightsTransform(_NoParameters, Transform):
    """From the logs of the same gaps, shifted by a constant, to π itself."""

    domain = constraints.real_vector
    codomain = DecreasingWeights()

    @staticmethod
    def _shift(x: Array) -> float:
        # NumPyro starts from x in (−2, 2). Unshifted, that underflows from about 50 slots.
        return math.log(max(1.0, x.shape[-1] / 16))

    def __call__(self, x: Array) -> Array:
        return never_rising(jnp.exp(_log_weights(x - self._shift(x))))

    def _inverse(self, y: Array) -> Array:
        return _log_gaps(jnp.log(y), 1.0) + self._shift(y)

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: Any = None) -> Array:
        log_gaps = x - self._shift(x)
        return (log_gaps + _log_weights(log_gaps)).sum(-1)


class SinhTransform(_NoParameters, Transform):
    """logit = sinh(x).

    The logit of a Beta(0.001, 1) weight has a tail of scale 1000 on one side and a wall of
    scale 1 on the other. No one step size suits both; in x, both scales are near 1.
    """

    domain = constraints.real_vector
    codomain = WideLogits()

    def __call__(self, x: Array) -> Array:
        return jnp.sinh(x)

    def _inverse(self, y: Array) -> Array:
        return jnp.arcsinh(y)

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: Any = None) -> Array:
        return (jnp.logaddexp(x, -x) - math.log(2)).sum(-1)


biject_to.register(DecreasingLogits, lambda _: StickLogitsTransform())
biject_to.register(DecreasingWeights, lambda _: StickWeightsTransform())
biject_to.register(WideLogits, lambda _: SinhTransform())
