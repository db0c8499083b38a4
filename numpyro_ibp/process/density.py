"""Log densities of binary matrices, from their counts of ones per slot.

The parameters broadcast against the leading axes of the counts, and are not checked.

A *kernel* is a log density up to a term free of the parameters. That term is of order NK and
would drown the rest in float32; a kernel is of order K log N. Below, (x)ₙ = Γ(x + n) / Γ(x),
σ is the discount and m is a slot's count.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import gammaln

from numpyro_ibp.core.axes import Counts, Num, Size, Weights
from numpyro_ibp.process.moments import feature_rate
from numpyro_ibp.process.special import as_floats, log_rising_ratio


def _per_slot(*parameters: Num) -> list[Array]:
    return [parameter[..., None] for parameter in as_floats(*parameters)]


def _later_ones_and_zeros(counts: Counts, num_rows: Size) -> list[Counts]:
    """m − 1 (0 in an empty slot) and N − m, subtracted while they are still exact integers."""
    return as_floats(jnp.maximum(counts - 1, 0), num_rows - counts)


def _log_rising_ratios(*triples: tuple[Num, Num, Num]) -> Array:
    """`log_rising_ratio` of each triple, stacked into one call so that it compiles once."""
    flat = jnp.broadcast_arrays(*as_floats(*(value for triple in triples for value in triple)))
    return log_rising_ratio(*(jnp.stack(flat[i::3]) for i in range(3)))


def _log_arrangements(counts: Counts, num_rows: Size) -> Array:
    """log of N − 1 choose m − 1, summed over the features: what the kernels leave out."""
    later_ones, zeros = _later_ones_and_zeros(counts, num_rows)
    return log_rising_ratio(1.0, zeros, later_ones).sum(-1)


def _log_weights_kernel(counts: Counts, num_rows: Size, *process: Num) -> Array:
    """Σ log w(m) over the features, plus `_log_arrangements`.

    w(m) = α (1 − σ)ₘ₋₁ (β + σ)_{N−m} / (1 + β)_{N−1}.
    """
    alpha, beta, discount = _per_slot(*process)
    later_ones, zeros = _later_ones_and_zeros(counts, num_rows)
    ratios = _log_rising_ratios(
        (1 - discount, discount, later_ones),
        (zeros + 1, beta, later_ones),
        (beta + discount, 1 - discount, zeros),
    )
    return jnp.where(counts > 0, jnp.log(alpha) - ratios.sum(0), 0.0).sum(-1)


@jax.jit
def log_singleton_weight(num_rows: Size, alpha: Num, beta: Num, discount: Num) -> Array:
    """log w(1): the log rate of the features that one given row holds alone."""
    alpha, beta, discount = as_floats(alpha, beta, discount)
    return jnp.log(alpha) - log_rising_ratio(beta + discount, 1 - discount, num_rows - 1)


@jax.jit
def log_feature_weights(
    counts: Counts, num_rows: Size, alpha: Num, beta: Num, discount: Num
) -> Array:
    """Σ log w(m) over the features, where w(m) is the Poisson rate of one pattern of m ones."""
    kernel = _log_weights_kernel(counts, num_rows, alpha, beta, discount)
    return kernel - _log_arrangements(counts, num_rows)


def log_normaliser(num_rows: Size, slots: int, alpha: Num, beta: Num, discount: Num) -> Array:
    """log Σ λᵏ / k! up to K. That is PoissonCDF(K; λ) / exp(−λ), which would underflow."""
    k = np.arange(slots + 1)
    log_rate = jnp.log(feature_rate(num_rows, alpha, beta, discount))
    return jax.nn.logsumexp(k * log_rate[..., None] - gammaln(k + 1), axis=-1)


def log_placements(counts: Counts) -> Array:
    """log K! / (K − K₊)!, tabulated in float64."""
    table = np.concatenate([[0.0], np.log(np.arange(counts.shape[-1], 0, -1)).cumsum()])
    return jnp.asarray(table)[(counts > 0).sum(-1)]


@jax.jit
def ibp_log_kernel(counts: Counts, num_rows: Size, alpha: Num, beta: Num, discount: Num) -> Array:
    """The kernel of `ibp_log_prob`."""
    normaliser = log_normaliser(num_rows, counts.shape[-1], alpha, beta, discount)
    return _log_weights_kernel(counts, num_rows, alpha, beta, discount) - normaliser


@jax.jit
def ibp_log_prob(counts: Counts, num_rows: Size, alpha: Num, beta: Num, discount: Num) -> Array:
    """log P(Z) under the IBP, given at most K features, placed in the K slots at random."""
    kernel = ibp_log_kernel(counts, num_rows, alpha, beta, discount)
    return kernel - log_placements(counts) - _log_arrangements(counts, num_rows)


@jax.jit
def finite_log_kernel(counts: Counts, num_rows: Size, alpha: Num, beta: Num) -> Array:
    """The kernel of `finite_log_prob`.

    With a = αβ / K, a slot's pattern has probability (a)ₘ (β)_{N−m} / (a + β)_N.
    """
    alpha, beta = _per_slot(alpha, beta)
    a = alpha * beta / counts.shape[-1]
    later_ones, zeros = _later_ones_and_zeros(counts, num_rows)
    ratios = _log_rising_ratios(
        (1.0, a, later_ones), (zeros + 1, a + beta, later_ones), (beta, a, zeros)
    )
    first_one = jnp.where(counts > 0, -jnp.log1p((beta + zeros) / a), 0.0)
    return (first_one + ratios[0] - ratios[1] - ratios[2]).sum(-1)


@jax.jit
def finite_log_prob(counts: Counts, num_rows: Size, alpha: Num, beta: Num) -> Array:
    """log P(Z) with K independent Beta(αβ / K, β) weights integrated out."""
    return finite_log_kernel(counts, num_rows, alpha, beta) - _log_arrangements(counts, num_rows)


@jax.jit
def bernoulli_log_prob_from_logits(counts: Counts, num_rows: Size, logits: Weights) -> Array:
    """log P(Z) given each slot's weight as a logit, which may be infinite."""
    ones, zeros, logits = as_floats(counts, num_rows - counts, logits)
    # An outcome that never occurs must add neither 0 · ∞ nor a NaN gradient.
    log_one = jax.nn.log_sigmoid(jnp.where(ones > 0, logits, 0.0))
    log_zero = jax.nn.log_sigmoid(jnp.where(zeros > 0, -logits, 0.0))
    return (ones * log_one + zeros * log_zero).sum(-1)


@jax.jit
def bernoulli_log_prob_from_probs(counts: Counts, num_rows: Size, probs: Weights) -> Array:
    """log P(Z) given each slot's weight, which may be 0 or 1."""
    ones, zeros, probs = as_floats(counts, num_rows - counts, probs)
    log_one = jnp.log(jnp.where(ones > 0, probs, 1.0))
    log_zero = jnp.log1p(-jnp.where(zeros > 0, probs, 0.0))
    return (ones * log_one + zeros * log_zero).sum(-1)
