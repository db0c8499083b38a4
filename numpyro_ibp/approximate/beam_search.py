"""Beam search for the most probable left-ordered class of Z, after Rai and Daumé (2011).

The search decides the rows in order, entry by entry, and keeps the best few partial matrices. The
heuristic for the entries to come is that they stay as in the best matrix known. So each score is
the posterior of a whole matrix, and a pass never ends lower than it began. A beam that is wide
enough to drop nothing finds the maximum from any start.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_ibp.core.axes import Arrays, ByCell, ByEntry, Pair
from numpyro_ibp.likelihoods import collapsed
from numpyro_ibp.likelihoods.cells import dot
from numpyro_ibp.likelihoods.collapsed import Belief, Prior
from numpyro_ibp.likelihoods.gaussian import Scales
from numpyro_ibp.process.odds import SlotOdds


@partial(jax.jit, static_argnames="width")
def step(
    X: ByCell, observed: ByCell, Z: ByEntry, scales: Scales, odds: SlotOdds, width: int
) -> tuple[ByEntry, Array]:
    """One pass. Returns the best matrix, and by how much its log posterior exceeds that of Z.

    A missing cell of X must hold a guess. The other rows see it, and its own row does not.
    """
    rows, slots = Z.shape
    beams = jnp.arange(width)
    assert odds.shapes is not None
    a, b = odds.shapes
    prior = Prior.of(scales, slots, X.shape[1])
    if scales.offset is not None:
        Z = jnp.column_stack([Z, jnp.ones(rows)])
    index = jnp.arange(Z.shape[1])

    def visit(carry: tuple[Belief, Array], row: Arrays) -> tuple[tuple[Belief, Array], Pair]:
        belief, scores = carry
        n, z, x, seen = row
        z = jnp.broadcast_to(z, (width, len(z)))
        belief = collapsed.leave_out(belief, prior, z, x, n)
        counts = belief.counts
        unseen = jnp.where(belief.counts == 0, 1 / prior.ridge, 0)
        logits = jnp.log(counts + a) - jnp.log(rows - 1 - counts + b)

        def fit(z: Array, residual: Array, variance: Array, parent: Array) -> Array:
            error = (residual**2).sum(1)
            variance = variance + (z * unseen[parent]).sum(1)
            return collapsed.row_log_density(error, variance, seen.sum(), scales.noise)

        def decide(k: Array, carry: Arrays) -> Arrays:
            scores, parent, z, residual, variance = carry
            others = counts[parent]
            sign = 1 - 2 * z[:, k]
            overlap = belief.covariance[parent, k]
            flipped = (
                jnp.where(index == k, 1 - z, z),
                residual - sign[:, None] * seen * belief.mean[parent, k],
                variance + 2 * sign * (overlap * z).sum(1) + overlap[:, k],
            )
            # A class's probability is divided by the factorial of each number of equal slots.
            twins = (belief.gram[parent, k] == others) & (others == others[:, k, None])
            twins &= (index != k) & (index < slots)
            on, off = (jnp.log1p((twins & (z == value)).sum(1)) for value in (1, 0))
            birth = odds.birth[0] + jnp.where(odds.pooled, 0, off)
            odds_on = jnp.where(others[:, k] == 0, birth, logits[parent, k] + off) - on
            gain = sign * odds_on + fit(*flipped, parent) - fit(z, residual, variance, parent)
            # Empty slots are all alike, so only the first may be opened.
            empty = (others == 0) & (z == 0)
            gain = jnp.where(empty[:, k] & (empty & (index < k)).any(1), -jnp.inf, gain)
            scores, best = lax.top_k(jnp.concatenate([scores, scores + gain]), width)
            kept = (jnp.concatenate(x)[best] for x in zip(carry[2:], flipped, strict=True))
            return scores, parent[best % width], *kept

        residual = seen * (x - dot(z[0], belief.mean))
        variance = dot(dot(belief.covariance, z[0]), z[0])
        start = scores, beams, z, residual, variance
        scores, parent, z, _, _ = lax.fori_loop(0, slots, decide, start)
        belief = collapsed.include(jax.tree.map(lambda x: x[parent], belief), z, x)
        return (belief, scores), (parent, z > 0)

    belief = jax.tree.map(lambda x: jnp.broadcast_to(x, (width, *x.shape)), Belief.of(Z, X))
    start = belief, jnp.where(beams == 0, 0.0, -jnp.inf).astype(X.dtype)
    (_, scores), history = lax.scan(visit, start, (jnp.arange(rows), Z, X, observed))
    _, best = lax.scan(lambda i, row: (row[0][i], row[1][i]), beams[0], history, reverse=True)
    return best[:, :slots].astype(Z.dtype), scores[0]
