"""Continuous variables whose signs have exactly the law of a binary matrix.

Given a weight θ, an entry is 1 when a logistic variable centred on logit θ is positive. The IBP
has no weights for its empty slots, so it needs more. Its density is proportional to
(K − K₊)! ∏ w(m), and (K − K₊)! = ∫ t^(K − K₊) e^(−t) dt. So given a *vacancy* t the slots are
independent: each is empty at odds t : λ, which a *gate* decides. Behind an open gate is a weight
from the beta process, and entries of which at least one is 1.

Weights are logits and the vacancy is a logarithm. Parameters have the batch's whole shape.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import log_sigmoid, logsumexp, softplus
from scipy.special import gammaln

from numpyro_ibp.core.axes import Matrices, Pair, Shape, Weights
from numpyro_ibp.process.draws import draw_beta_logits
from numpyro_ibp.process.moments import feature_rate, num_features_log_probs
from numpyro_ibp.process.special import log_beta, log_rising_ratio, logit_from_log

_FLOOR = -40.0  # below this logit, 1 − (1 − θ)^N is Nθ to within rounding


def split_weights(weights: Array, num_rows: int) -> Pair:
    """Each weight as a bounded centre for the entries, plus a shift that is added afterwards.

    Entries that the data hold in place are best sampled about their weight. But the weight of an
    empty slot ranges over thousands, and could not drag all its entries along.
    """
    bound = np.log(num_rows) + 1  # beyond this, most likely no row differs from the rest
    shift = softplus(weights - bound) - softplus(-weights - bound)
    # This is `weights - shift`, in a form that does not cancel.
    near = jnp.clip(weights, -bound - 20, bound + 20)  # past that it is flat to within e⁻²⁰
    return near - softplus(near - bound) + softplus(-near - bound), shift


def vacancy_log_prob(vacancy: Array, rate: Array, *, truncation: int) -> Array:
    """t has density (t + λ)^K e^(−t) / (K! Σ λᵏ / k!)."""
    k = np.arange(truncation + 1)
    total = logsumexp(k * jnp.log(rate)[..., None] - gammaln(k + 1), -1) + gammaln(truncation + 1)
    return truncation * jnp.logaddexp(vacancy, jnp.log(rate)) - jnp.exp(vacancy) + vacancy - total


def draw_vacancy(key: Array, shape: Shape, rate: Array, *, truncation: int) -> Array:
    count_key, gamma_key = jax.random.split(key)
    used = jax.random.categorical(count_key, num_features_log_probs(rate, truncation), shape=shape)
    return jax.random.loggamma(gamma_key, truncation - used + 1.0)


def _log_held(weights: Array, num_rows: int) -> Array:
    """log(1 − (1 − θ)^N), the log probability that some row holds the feature."""
    floored = jnp.maximum(weights, _FLOOR)
    return jnp.log(-jnp.expm1(-num_rows * softplus(floored))) + (weights - floored)


def weights_log_prob(weights: Weights, beta: Array, discount: Array, *, num_rows: int) -> Array:
    """The beta process's intensity, thinned to the features that some row holds, and normalised."""
    total = log_beta(1 - discount, beta + discount)
    total += jnp.log(feature_rate(num_rows, 1.0, beta, discount))
    intensity = (beta + discount)[..., None] * log_sigmoid(-weights)
    intensity -= discount[..., None] * log_sigmoid(weights)
    return (intensity + _log_held(weights, num_rows) - total[..., None]).sum(-1)


def draw_weights(key: Array, shape: Shape, beta: Array, discount: Array, *, num_rows: int) -> Array:
    """Pick each feature's first row, and then its weight given that row."""
    row_key, weight_key = jax.random.split(key)
    rest = (beta + discount)[..., None]
    discount = discount[..., None]
    log_rates = -log_rising_ratio(rest, 1 - discount, np.arange(num_rows))
    earlier = jax.random.categorical(row_key, log_rates[..., None, :], shape=shape)
    return draw_beta_logits(weight_key, 1 - discount, rest + earlier, shape)


def lift(entries: Matrices) -> Matrices:
    """Shift each slot's entries so that the largest is positive. This is one to one."""
    top = entries.max(-2, keepdims=True)
    return entries - top + softplus(top)


def lower(lifted: Matrices) -> Matrices:
    """The inverse of `lift`."""
    top = jnp.maximum(lifted.max(-2, keepdims=True), jnp.finfo(lifted.dtype).tiny)
    return lifted + jnp.log(-jnp.expm1(-top))


def entries_log_prob(entries: Matrices, weights: Weights) -> Array:
    """Once lifted, the entries are logistic about their weight, given that one is positive."""
    noise = lift(entries) - weights[..., None, :]
    logistic = (noise - 2 * softplus(noise)).sum(-2)
    jacobian = log_sigmoid(entries.max(-2))
    return (logistic + jacobian - _log_held(weights, entries.shape[-2])).sum(-1)


def draw_entries(key: Array, shape: Shape, weights: Weights) -> Matrices:
    # An entry is positive when its exponential wait is below −log(1 − θ). The gaps above the
    # shortest wait are independent of it, so only the shortest needs drawing again.
    wait_key, least_key = jax.random.split(key)
    num_rows = shape[-2]
    weights = weights[..., None, :]
    waits = jax.random.exponential(wait_key, shape)
    gaps = waits - waits.min(-2, keepdims=True)
    eps = jnp.finfo(waits.dtype).eps
    u = jax.random.uniform(least_key, (*shape[:-2], 1, shape[-1]), minval=eps, maxval=1 - eps)
    # Below this floor the other entries are all but surely negative, and the wait would underflow.
    floored = jnp.maximum(weights, _FLOOR)
    least = -jnp.log1p(-u * jnp.exp(_log_held(floored, num_rows))) / num_rows
    return lower(jnp.where(gaps > 0, weights, floored) + logit_from_log(-least - gaps))
