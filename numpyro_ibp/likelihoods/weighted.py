"""The Gaussian likelihood when both factors are continuous: X = H A + offsets + noise.

Given the other factor, one slot's values on a side are independent, and each has a quadratic log
likelihood. `scan` supplies its slope and curvature, slot after slot.
"""

import math
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Shaped

from numpyro_ibp.core.axes import Arrays, Pair, T, U
from numpyro_ibp.likelihoods.cells import Grid, Lines, Side, dot, masked

# (carry, slot, slope at zero, curvature) -> (carry, (the slot's new values, anything else))
Draw = Callable[[T, Array, Array, Array], tuple[T, tuple[Array, U]]]

_BLOCK = 8  # dense slots to a pass over the residual; under a mask, each pair costs a product


def moments(side: Side, R: Array, other: Array, precision: Array) -> Pair:
    """Each line's slopes, and its overlaps Σ precision · otherᵢ · otherⱼ for i ≤ j, row by row.

    Without a mask, one line's overlaps stand for all.
    """
    if isinstance(side, Lines) and precision.size == len(other) == 1:
        cells = side.other(other[0])  # a gather is the main cost, and so is made once
        slope, curvature = precision * side.totals(R * cells, side.stored * cells**2)
        return slope[None], curvature[None]
    i, j = np.triu_indices(len(other))
    weighted = other * precision
    if side.stored is None:
        return side.project(R, weighted), dot(weighted, other.T)[i, j, None]
    return side.project(R, weighted), side.project(side.stored, weighted[i] * other[j])


def scan(
    side: Side,
    R: Array,
    own: Float[Array, "slots own"],
    other: Float[Array, "slots other"],
    precisions: Pair,
    draw: Draw[T, U],
    carry: T | None = None,
    total: Callable[[Pair], Pair] = lambda parts: parts,
    wanted: Shaped[Array, " slots"] | None = None,
    others: U | None = None,
) -> tuple[Array, T, tuple[Array, U]]:
    """Redraw each slot of `own` in turn. Returns the residual, the carry and the draws.

    A cell's precision is the product of `precisions`, which run along the own and the other axis.
    `total` adds sums over the other axis across shards. The residual is read and written once for
    a block of slots; within a block, the slots' overlaps keep the slopes up to date.

    Only the `wanted` slots are visited, and a few more to fill the last block. `others` has the
    second part of the draws for every slot, as it is before its visit.
    """
    size = math.gcd(len(own), _BLOCK) if isinstance(side, Grid) else 1
    wanted = jnp.ones(len(own), bool) if wanted is None else wanted
    order = jnp.argsort(~wanted, stable=True).reshape(-1, size)
    starts = np.flatnonzero(np.equal(*np.triu_indices(size)))  # of each slot's overlaps

    def visit_block(b: Array, state: tuple[Array, T, tuple]) -> tuple[Array, T, tuple]:
        R, carry, drawn = state
        slots = order[b]
        old = own[slots]
        lines = other[slots]
        slopes, overlaps = total(moments(side, R, lines, precisions[1]))

        curvatures = overlaps[starts]

        def visit(state: tuple[Arrays, T], j: Array) -> tuple[tuple[Arrays, T], U]:
            (slopes, new, steps), carry = state
            moments = (precisions[0] * x[j] for x in (slopes, curvatures))
            carry, (values, rest) = draw(carry, slots[j], *moments)
            # Read back from `new`, the values are drawn once, and not in each loop that uses them.
            new = new.at[j].set(values)
            steps = steps.at[j].set(new[j] - old[j])
            # Before its own overlaps lie other slots', which touch only slopes that are done with.
            row = lax.dynamic_slice_in_dim(overlaps, jnp.asarray(starts)[j] - j, size)
            return ((slopes - row * steps[j], new, steps), carry), rest

        first: Arrays = slopes + curvatures * old, old, jnp.zeros_like(old)
        ((_, new, steps), carry), rest = lax.scan(visit, (first, carry), jnp.arange(size))
        drawn = jax.tree.map(lambda x, y: x.at[slots].set(y), drawn, (new, rest))
        if isinstance(side, Grid) and size > 1:
            return R - masked(side, side.thin_product(steps, lines)), carry, drawn
        # XLA unrolls a scan of one slot, so its values must be read back again.
        return R - masked(side, side.product(drawn[0][slots] - old, lines)), carry, drawn

    start = R, cast(T, carry), (own, others)
    return lax.fori_loop(0, (wanted.sum() + size - 1) // size, visit_block, start)
