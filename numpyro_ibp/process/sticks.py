"""The weights of `StickBreakingIBP`, held as auxiliary state: logs of the decreasing sticks.

Their joint density, α^K · min(π)^α / ∏ π, is symmetric. So the sticks may pass each other,
and sorting the slots afterwards does the work of swap moves.
"""

import jax.numpy as jnp
from jax import Array

from numpyro_ibp.core import shrinkage
from numpyro_ibp.core.axes import BySlot, Num, Seed


def _log_complement(sticks: Array) -> Array:
    return jnp.where(sticks > -1, jnp.log(-jnp.expm1(sticks)), jnp.log1p(-jnp.exp(sticks)))


def logits(sticks: BySlot) -> Array:
    return sticks - _log_complement(sticks)


def init(counts: BySlot, num_rows: int, alpha: Num) -> Array:
    """Decreasing sticks near the slots' shares of the rows.

    Those of empty slots fall off as the prior's do. If all were alike, the first sweep would fill
    a fixed share of the slots, and so call for ever more of them.
    """
    counts = jnp.sort(counts, descending=True)
    gaps = jnp.minimum(1 / alpha, jnp.where(counts > 0, 0.01, 1))
    return jnp.log((counts + 0.5) / (num_rows + 1)) - jnp.cumsum(gaps)


def _log_ratio(new: Array, old: Array, counts: Array, num_rows: int) -> Array:
    off = _log_complement(new) - _log_complement(old)
    return counts * (new - old) + (num_rows - counts) * off


def redraw_larger(seed: Seed, sticks: BySlot, counts: Array, num_rows: int) -> Array:
    """Given the smallest stick, the others are independent and lie above it, in any order."""
    low = jnp.full_like(sticks, sticks[-1])
    high = jnp.zeros_like(sticks)
    new = shrinkage.step(seed, lambda y: _log_ratio(y, sticks, counts, num_rows), sticks, low, high)
    return new.at[-1].set(sticks[-1])


def redraw_smallest(seed: Seed, sticks: BySlot, counts: BySlot, num_rows: int, alpha: Num) -> Array:
    """Move the last stick through u = (smallest / next smallest)^α, which is uniform a priori."""
    top = sticks[:-1].min(initial=0.0)
    u = shrinkage.step(
        seed,
        lambda u: _log_ratio(top + jnp.log(u) / alpha, sticks[-1], counts[-1], num_rows),
        jnp.exp(alpha * (sticks[-1] - top)),
        jnp.zeros(()),
        jnp.ones(()),
    )
    smallest = top + jnp.log(u) / alpha
    return sticks.at[-1].set(jnp.where(jnp.isfinite(smallest), smallest, sticks[-1]))


def _head(sticks: BySlot, counts: Array) -> tuple[Array, Array]:
    """Which slots come no later than the last one in use, and that one's stick."""
    index = jnp.arange(len(sticks))
    head = index <= jnp.where(counts > 0, index, -1).max()
    return head, jnp.where(head, sticks, 0).min()


def stretch(sticks: BySlot, counts: Array, alpha: Num, new_alpha: Num) -> Array:
    """Carry the trailing empty slots' sticks to a new α, so that they do not hold α back."""
    head, last = _head(sticks, counts)
    return jnp.where(head, sticks, last + (sticks - last) * (alpha / new_alpha))


def log_kernel(sticks: BySlot, counts: BySlot, num_rows: int, alpha: Num, new_alpha: Num) -> Array:
    """The log density of `new_alpha` along the path of `stretch`, up to a constant."""
    head, last = _head(sticks, counts)
    empty = num_rows * _log_complement(stretch(sticks, counts, alpha, new_alpha))
    return jnp.where(head, jnp.log(new_alpha), empty).sum() + new_alpha * last


def log_density(sticks: BySlot, counts: BySlot, num_rows: int, alpha: Num) -> Array:
    """The joint log density of Z and the log sticks."""
    slots = jnp.log(alpha) + counts * sticks + (num_rows - counts) * _log_complement(sticks)
    return slots.sum() + alpha * sticks[-1]
