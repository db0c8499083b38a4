"""Random weights and random matrices. `shape` is the sample shape plus the batch shape."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ibp.core.axes import Matrices, Num, Pair, Shape, Size, Weights
from numpyro_ibp.process.moments import feature_rate, num_features_log_probs
from numpyro_ibp.process.special import as_floats, logit_from_log, never_rising


@partial(jax.jit, static_argnames="shape")
def draw_beta_logits(key: Array, a: Num, b: Num, shape: Shape) -> Array:
    """Logits of Beta(a, b) draws. They and their gradients hold for tiny a and b."""
    gamma_key, boost_key = jax.random.split(key)
    # One call for both, since each call of the gamma sampler takes seconds to compile.
    both = jnp.stack([jnp.broadcast_to(value, shape) for value in as_floats(a, b)])
    # Gamma(a) = Gamma(a + 1) · U^(1/a). `loggamma` does this too, but its gradient goes
    # through the draw itself, which underflows.
    log_gammas = jnp.log(jax.random.gamma(gamma_key, both + 1))
    log_gammas -= jax.random.exponential(boost_key, both.shape) / both
    return log_gammas[0] - log_gammas[1]


@partial(jax.jit, static_argnames=("truncation", "shape"))
def draw_stick_logits(key: Array, alpha: Num, truncation: int, shape: Shape) -> Weights:
    """Logits of the first `truncation` stick-breaking weights."""
    waits = jax.random.exponential(key, (*shape, truncation))
    # A wait is 0 once in 2²³, which would make a logit infinite.
    gaps = jnp.maximum(waits, jnp.finfo(waits.dtype).eps / 2) / jnp.asarray(alpha)[..., None]
    return never_rising(logit_from_log(-jnp.cumsum(gaps, axis=-1)))


@partial(jax.jit, static_argnames=("num_rows", "shape"))
def draw_rows(key: Array, logits: Weights, num_rows: int, shape: Shape) -> Matrices:
    """Independent rows, given the logit of each slot's weight."""
    logits = jnp.asarray(logits, dtype=float)[..., None, :]
    # One float32 uniform would give every weight, however small, a chance of 2⁻²³, and so put
    # stray ones in a large matrix. The rarer outcome is drawn, from two uniforms.
    rare = jax.random.bernoulli(
        key, jax.nn.sigmoid(-jnp.abs(logits)), (*shape, num_rows, logits.shape[-1]), mode="high"
    )
    return (rare ^ (logits > 0)).astype(jnp.int32)


def _draw_first_rows(key: Array, num_rows: int, beta: Num, discount: Num, shape: Shape) -> Array:
    """The first row to hold each feature, counted from 1, by bisection on its exact CDF."""
    target = jax.random.uniform(key, shape) * feature_rate(num_rows, 1.0, beta, discount)

    def halve(_: Size, bounds: Pair) -> Pair:
        low, high = bounds
        middle = low + (high - low) // 2
        reached = (feature_rate(middle, 1.0, beta, discount) > target) | (low == high)
        return jnp.where(reached, low, middle + 1), jnp.where(reached, middle, high)

    bounds = jnp.ones(shape, jnp.int32), jnp.full(shape, num_rows, jnp.int32)
    return jax.lax.fori_loop(0, num_rows.bit_length(), halve, bounds)[0]


def draw_occupied(
    keys: Array, num_rows: int, truncation: int, alpha: Num, beta: Num, discount: Num, shape: Shape
) -> Pair:
    """Which slots hold a feature, and the first row of each, from three keys."""
    count_key, slot_key, first_key = keys
    rate = feature_rate(num_rows, alpha, beta, discount)
    log_probs = num_features_log_probs(rate, truncation)
    num_features = jax.random.categorical(count_key, log_probs, shape=shape)
    slots = jnp.broadcast_to(jnp.arange(truncation), (*shape, truncation))
    ranks = jax.random.permutation(slot_key, slots, axis=-1, independent=True)
    beta, discount = (value[..., None] for value in as_floats(beta, discount))
    first = _draw_first_rows(first_key, num_rows, beta, discount, slots.shape)
    return ranks < num_features[..., None], first


@partial(jax.jit, static_argnames=("num_rows", "truncation", "shape"))
def draw_ibp(
    key: Array, num_rows: int, truncation: int, alpha: Num, beta: Num, discount: Num, shape: Shape
) -> Matrices:
    """The IBP given at most `truncation` features, in random slots, with no loop over rows.

    Given their number the features are independent. Each has a first row n, and the later rows
    hold it with a weight that is Beta(1 − σ, β + σ + n − 1).
    """
    keys = jax.random.split(key, 5)
    weight_key, row_key = keys[3:]
    occupied, first = draw_occupied(keys[:3], num_rows, truncation, alpha, beta, discount, shape)
    beta, discount = (value[..., None] for value in as_floats(beta, discount))
    logits = draw_beta_logits(weight_key, 1 - discount, beta + discount + (first - 1), first.shape)
    later = draw_rows(row_key, logits, num_rows, shape)
    rows = jnp.arange(1, num_rows + 1)[:, None]
    first = first[..., None, :]
    return jnp.where(rows > first, later, rows == first) * occupied[..., None, :]
