"""The supports of the weights, and the bijections through which NUTS and the guides see them."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import ParameterFreeTransform, biject_to

from numpyro_ibp.core.axes import Numbers, Weights
from numpyro_ibp.process.special import logit_from_log, never_rising


class _Vectors(constraints.ParameterFreeConstraint):
    event_dim = 1

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def _decreasing(x: Weights) -> Array:
    # Ties are allowed: in float32, neighbours among hundreds of sticks can round together.
    return (x[..., 1:] <= x[..., :-1]).all(-1)


class DecreasingLogits(_Vectors):
    """Finite vectors that never rise."""

    def __call__(self, x: Weights) -> Array:
        return _decreasing(x) & jnp.isfinite(x).all(-1)

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.broadcast_to(-jnp.arange(prototype.shape[-1], dtype=float), prototype.shape)


class DecreasingWeights(_Vectors):
    """Vectors in (0, 1] that never rise."""

    def __call__(self, x: Weights) -> Array:
        return _decreasing(x) & ((x > 0) & (x <= 1)).all(-1)

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.broadcast_to(1 / (2 + jnp.arange(prototype.shape[-1])), prototype.shape)


class WideLogits(_Vectors):
    """Finite vectors, whose entries may differ by thousands."""

    def __call__(self, x: Weights) -> Array:
        return jnp.isfinite(x).all(-1)

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.zeros(prototype.shape)


def _log_weights(log_gaps: Array) -> Array:
    return -jnp.cumsum(jnp.exp(log_gaps), axis=-1)


def _log_gaps(log_weights: Array, resolution: Numbers) -> Array:
    gaps = -jnp.diff(log_weights, axis=-1, prepend=0.0)
    # A tie hides a gap smaller than the rounding, and must not map to −∞.
    precision = jnp.finfo(gaps.dtype)
    hidden = jnp.maximum(precision.eps / 4 * resolution, precision.tiny)
    return jnp.log(jnp.where(gaps > 0, gaps, hidden))


class StickLogitsTransform(ParameterFreeTransform):
    """From the logs of the gaps log πₖ₋₁ − log πₖ to the logits of π.

    Under the prior these coordinates are independent, with a scale near 1 whatever α is.
    """

    domain = constraints.real_vector
    codomain = DecreasingLogits()

    def __call__(self, x: Weights) -> Array:
        return never_rising(logit_from_log(_log_weights(x)))

    def _inverse(self, y: Array) -> Array:
        log_weights = jax.nn.log_sigmoid(y)
        return _log_gaps(log_weights, -log_weights)

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: object = None) -> Array:
        return (x - jax.nn.log_sigmoid(-y)).sum(-1)


class StickWeightsTransform(ParameterFreeTransform):
    """From the logs of the same gaps, shifted by a constant, to π itself."""

    domain = constraints.real_vector
    codomain = DecreasingWeights()

    @staticmethod
    def _shift(x: Array) -> float:
        # NumPyro starts from x in (−2, 2). Unshifted, that underflows from about 50 slots.
        return math.log(max(1.0, x.shape[-1] / 16))

    def __call__(self, x: Weights) -> Array:
        return never_rising(jnp.exp(_log_weights(x - self._shift(x))))

    def _inverse(self, y: Array) -> Array:
        return _log_gaps(jnp.log(y), 1.0) + self._shift(y)

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: object = None) -> Array:
        log_gaps = x - self._shift(x)
        return (log_gaps + _log_weights(log_gaps)).sum(-1)


class SinhTransform(ParameterFreeTransform):
    """logit = sinh(x).

    The logit of a Beta(0.001, 1) weight has a tail of scale 1000 on one side and a wall of
    scale 1 on the other. No one step size suits both; in x, both scales are near 1.
    """

    domain = constraints.real_vector
    codomain = WideLogits()

    def __call__(self, x: Weights) -> Array:
        return jnp.sinh(x)

    def _inverse(self, y: Array) -> Array:
        return jnp.arcsinh(y)

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: object = None) -> Array:
        return (jnp.logaddexp(x, -x) - math.log(2)).sum(-1)


biject_to.register(DecreasingLogits, lambda _: StickLogitsTransform())
biject_to.register(DecreasingWeights, lambda _: StickWeightsTransform())
biject_to.register(WideLogits, lambda _: SinhTransform())
