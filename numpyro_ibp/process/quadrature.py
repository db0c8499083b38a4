"""The probability of a matrix under truncated stick-breaking, with the weights integrated out.

The weights have density α^K π_K^α ∏ 1/πₖ on π₁ > … > π_K. So, from the last slot to the first,

    G_{K+1}(x) = x^α,    Gₖ(x) = α ∫₀ˣ π^{mₖ − 1} (1 − π)^{N − mₖ} Gₖ₊₁(π) dπ,    P(Z) = G₁(1).

Each log Gₖ is held on one fixed grid of logits.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ibp.core.axes import BySlot, Counts, Num, Pair, Scalar
from numpyro_ibp.process.special import as_floats, exprel

# Per standard deviation of a weight that N rows have informed, so that a parabola fits each cell.
_NODES_PER_SD = 6


def _logit_grid(num_rows: int, truncation: int) -> np.ndarray:
    """Nodes that are densest near π = ½, where N rows fix a logit most tightly."""
    # Below the grid every integrand is a pure power of π, to within e⁻¹⁸. Above it lies a share of
    # about (α + NK)(1 − π) of the last integral, so that margin is wider, for a large α.
    reach = np.log(num_rows * truncation)
    logits = np.linspace(-reach - 18, reach + 32, 20_001)
    # The order of K weights confines each to about 1/√K, even where the rows say little.
    per_unit = 12 + 2 * np.sqrt(truncation)
    position = per_unit * logits
    position += _NODES_PER_SD * 2 * np.sqrt(num_rows) * np.arctan(np.exp(logits / 2))
    return np.interp(np.arange(position[0], position[-1]), position, logits)


def _log_add(a: Array, b: Array) -> Array:
    """`logaddexp`, with partial derivatives that sum to 1 even when a and b are huge."""
    high, low = jnp.where(a > b, a, b), jnp.where(a > b, b, a)
    return high + jnp.log1p(jnp.exp(low - high))


def _log_cell_integrals(log_values: Array, widths: Array) -> Array:
    """log ∫ over each cell, taking the log integrand for a parabola.

    The linear part is integrated exactly. Counts that are out of order make it so steep that no
    polynomial rule would do on a grid of this size.
    """
    rise = jnp.diff(log_values)
    high = jnp.where(rise > 0, log_values[1:], log_values[:-1])
    drop = jnp.where(rise > 0, rise, -rise)

    at_nodes = jnp.pad(2 * jnp.diff(rise / widths) / (widths[1:] + widths[:-1]), 1)
    curvature = (at_nodes[1:] + at_nodes[:-1]) / 2
    # The mean of u (1 − u) under the density ∝ exp(−drop · u) on [0, 1].
    steep = jnp.maximum(drop, 0.5)  # below this the closed form cancels, and a series takes over
    closed = (1 / jnp.tanh(steep / 2) - 2 / steep) / steep
    bulge = jnp.where(drop < 0.5, 1 / 6 - drop**2 / 360 + drop**4 / 15120, closed)
    return high + jnp.log(widths * exprel(-drop)) - curvature * widths**2 * bulge / 2


def _log_likelihood(count: Scalar, num_rows: int, logits: Array) -> Pair:
    """log π^m (1 − π)^{N − m}, split into its value near the peak and the change from there.

    The first is of order N. Kept apart, it does not cost the second its float32 digits.
    """
    mirrored = count > num_rows - count
    (rarer,) = as_floats(jnp.where(mirrored, num_rows - count, count))
    centre = (rarer + 0.5) / (num_rows + 1)
    distance = jnp.where(mirrored, -logits, logits) - jax.scipy.special.logit(centre)
    at_centre = rarer * jnp.log(centre) + (num_rows - rarer) * jnp.log1p(-centre)
    return at_centre, rarer * distance - num_rows * jnp.log1p(centre * jnp.expm1(distance))


@partial(jax.jit, static_argnames="num_rows")
def stick_breaking_log_prob(counts: Counts, num_rows: int, alpha: Num) -> Array:
    """log P(Z), at a cost of order K (√N + √K)."""
    (alpha,) = as_floats(alpha)
    grid = _logit_grid(num_rows, counts.shape[-1]).astype(alpha.dtype)
    logits, widths = as_floats(grid, np.diff(grid))

    def one_matrix(counts: BySlot, alpha: Array) -> Array:
        def integrate(carry: Pair, count: Array) -> tuple[Pair, Array]:
            log_inner, power = carry
            at_centre, change = _log_likelihood(count, num_rows, logits)
            # dπ / π = (1 − π) d logit.
            log_values = log_inner + (change + jax.nn.log_sigmoid(-logits))
            power = power + count
            below_grid = log_values[:1] - jnp.log(power)
            pieces = jnp.concatenate([below_grid, _log_cell_integrals(log_values, widths)])
            log_outer = jax.lax.associative_scan(_log_add, pieces + jnp.log(alpha))
            # Rescaling keeps the logarithms small however many slots there are.
            scale = jax.lax.stop_gradient(log_outer[-1])
            return (log_outer - scale, power), at_centre + scale

        start = (alpha * jax.nn.log_sigmoid(logits), alpha)
        (log_outer, _), log_scales = jax.lax.scan(integrate, start, counts, reverse=True)
        return log_outer[-1] + log_scales.sum()

    return jnp.vectorize(one_matrix, signature="(k),()->()")(counts, alpha)
