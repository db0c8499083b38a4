"""How many features there are, and the moments of the stick-breaking weights."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from scipy.special import bernoulli

from numpyro_ibp.core.axes import Num, Size, Weights
from numpyro_ibp.core.checks import check_count, check_process
from numpyro_ibp.process.special import SHIFT, as_floats, exprel, logit_from_log, logrel, polynomial


def _ratio_series(num_terms: int) -> list[list[float]]:
    """Coefficients c[i][j] in the expansion, with y = x + (σ − 1) / 2,

        log[Γ(x + σ) / Γ(x)] / σ = log y + Σᵢⱼ c[i][j] σ²ʲ / y²ⁱ⁺².

    It is the difference of two Stirling series, whose terms hold Bernoulli polynomials. Centred
    on y, the odd powers cancel and σ divides out, so nothing is singular at σ = 0.
    """
    at_half = [(2.0 ** (1 - n) - 1) * float(b) for n, b in enumerate(bernoulli(2 * num_terms))]
    return [
        [
            -math.comb(k, 2 * j + 1) * at_half[k - 2 * j - 1] / (4**j * k * (k - 1))
            for j in range((k + 1) // 2)
        ]
        for k in range(3, 2 * num_terms + 2, 2)
    ]


_RATIO_SERIES = _ratio_series(5)  # y exceeds SHIFT, so the first term left out is of order 8⁻¹²


def _share(part: Array, rest: Array) -> Array:
    """part / (part + rest), in the form whose gradient does not cancel."""
    return jnp.where(part > rest, 1 - rest / (part + rest), part / (part + rest))


@jax.jit
def feature_rate(num_rows: Num, alpha: Num, beta: Num, discount: Num) -> Array:
    """λ, the Poisson mean of the number of features. Unchecked; `num_rows` ≥ 1 may be traced.

    The sum over rows telescopes. With c = β + σ and G = Σ log(1 + σ / (β + j)) / σ over
    j = 1, …, N − 1, it is α (1 + c (exp(σG) − 1) / σ).
    """
    num_rows, alpha, beta, discount = as_floats(num_rows, alpha, beta, discount)
    beta, discount = jnp.broadcast_arrays(beta, discount)
    c = beta + discount

    # c multiplies each term of G at once: for huge β the product is flat while its factors are not.
    j = jnp.arange(1, SHIFT + 1)
    terms = _share(c[..., None], j - discount[..., None])
    terms *= logrel(discount[..., None] / (beta[..., None] + j))
    head = jnp.where(j < num_rows[..., None], terms, 0.0).sum(-1)

    remaining = jnp.maximum(num_rows - 1 - SHIFT, 0)
    gap = SHIFT + (1 - discount) / 2
    y = c + gap
    coefficients: list[ArrayLike] = [0.0, *(polynomial(row, discount**2) for row in _RATIO_SERIES)]
    series = polynomial(coefficients, (1 / (y + remaining)) ** 2)
    series -= polynomial(coefficients, (1 / y) ** 2)
    tail = remaining * _share(c, gap) * logrel(remaining / y) + c * series

    c_times_g = head + jnp.where(remaining > 0, tail, 0.0)
    return alpha * (1 + c_times_g * exprel(discount / c * c_times_g))


def expected_num_features(
    alpha: ArrayLike, beta: ArrayLike = 1.0, *, discount: ArrayLike = 0.0, num_rows: int
) -> Array:
    """The mean number of features that `num_rows` rows of the infinite process hold.

    The number is Poisson, so this is its variance too. The cost does not grow with `num_rows`.

    >>> round(float(expected_num_features(10.0, num_rows=100)), 2)
    51.87
    """
    check_process(alpha, beta, discount)
    num_rows = check_count("num_rows", num_rows)
    return feature_rate(*as_floats(float(num_rows), alpha, beta, discount))


def num_features_log_probs(rate: Array, truncation: int) -> Array:
    """log P(K₊ = k | K₊ ≤ K) for k = 0, …, K along a new last axis, where K₊ ~ Poisson(rate)."""
    steps = jnp.log(rate[..., None] / jnp.arange(1, truncation + 1))
    # Summing outward from the mode keeps the likely values exact, however large the rate is.
    rising = steps > 0
    below = jax.lax.cumsum(jnp.where(rising, steps, 0.0), axis=rate.ndim, reverse=True)
    above = jnp.cumsum(jnp.where(rising, 0.0, steps), axis=-1)
    zero = jnp.zeros_like(steps[..., :1])
    logs = jnp.concatenate([zero, above], -1) - jnp.concatenate([below, zero], -1)
    return jax.nn.log_softmax(logs)


@partial(jax.jit, static_argnames="truncation")
def ibp_entry_mean(num_rows: Size, truncation: int, alpha: Num, beta: Num, discount: Num) -> Array:
    """P(an entry is 1), given at most `truncation` features in random slots."""
    rate = feature_rate(num_rows, alpha, beta, discount)
    probs = jnp.exp(num_features_log_probs(rate, truncation))
    occupied = (probs * jnp.arange(truncation + 1)).sum(-1) / truncation
    # A row holds α of the λ features on average, whatever their number turns out to be.
    return occupied * alpha / rate


@partial(jax.jit, static_argnames="truncation")
def stick_moments(alpha: Num, truncation: int) -> tuple[Weights, Weights]:
    """The mean and variance of each stick-breaking weight."""
    alpha = jnp.asarray(alpha, dtype=float)[..., None]
    k = jnp.arange(1, truncation + 1)
    mean = jnp.exp(-k * jnp.log1p(1 / alpha))
    second_moment = jnp.exp(-k * jnp.log1p(2 / alpha))
    return mean, -second_moment * jnp.expm1(-k * jnp.log1p(1 / (alpha * (alpha + 2))))


@partial(jax.jit, static_argnames="truncation")
def stick_logit_moments(alpha: Num, truncation: int) -> tuple[Weights, Weights]:
    """The mean and variance of each stick-breaking weight's logit.

    They have no closed form. −α log πₖ is Gamma(k, 1), and the trapezoid rule in its logarithm
    converges geometrically.
    """
    k = np.arange(1, truncation + 1)[:, None]
    nodes = np.arange(-40.0, 9.0, 0.25) / np.sqrt(k)  # the mass beyond is of order e⁻⁴⁰
    mass = jax.nn.softmax(k * (nodes - np.expm1(nodes)))
    logits = logit_from_log(-k * np.exp(nodes) / jnp.asarray(alpha, dtype=float)[..., None, None])
    mean = (mass * logits).sum(-1)
    return mean, (mass * (logits - mean[..., None]) ** 2).sum(-1)
