"""The collapsed Gibbs sweep of Griffiths and Ghahramani (2011), in time linear in the rows.

Each row in turn is left out, and redraws the features that other rows hold, then the number that
it holds alone, and then its missing cells. Those cells play no part in the first two steps.
"""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import Arrays, ByCell, ByColumn, BySlot, Seed
from numpyro_ibp.likelihoods import collapsed
from numpyro_ibp.likelihoods.cells import dot
from numpyro_ibp.likelihoods.collapsed import Belief, Prior
from numpyro_ibp.likelihoods.gaussian import Factors, Scales
from numpyro_ibp.process.odds import SlotOdds

_Fit = Callable[[Array, Array], Array]  # a row's log density, from its error and variance
_Row = tuple[Array, BySlot, ByColumn, ByColumn | None]  # its number, and its Z, X and `observed`


def step(
    seed: Seed, X: ByCell, observed: ByCell | None, factors: Factors, scales: Scales, odds: SlotOdds
) -> Factors:
    """One sweep, and then a draw of A and a free offset. The old ones only fill missing cells."""
    Z, A, offset = factors
    seeds = rng.stream(seed)
    rows, slots = Z.shape
    columns = X.shape[1]
    assert odds.shapes is not None
    a, b = odds.shapes
    prior = Prior.of(scales, slots, columns)
    if observed is not None:
        noise = scales.noise * rng.normal(next(seeds), X.shape)
        X = jnp.where(observed > 0, X, dot(Z, A) + offset + noise)
    if scales.offset is None:
        X = X - offset
    else:
        Z = jnp.column_stack([Z, jnp.ones(rows)])
    is_slot = jnp.arange(Z.shape[1]) < slots

    def visit(belief: Belief, row: _Row) -> tuple[Belief, BySlot]:
        n, z, x, seen = row
        own = rng.stream(rng.fold(next(seeds), n))
        belief = collapsed.leave_out(belief, prior, z, x, n)
        counts = belief.counts
        seen = jnp.ones(columns) if seen is None else seen
        shared = is_slot & (counts > 0)
        free = is_slot & (counts == 0)
        logits = jnp.log(counts + a) - jnp.log(rows - 1 - counts + b)
        thresholds = -logits - rng.logistic(next(own), z.shape)
        unseen = jnp.where(counts == 0, 1 / prior.ridge, 0)
        fit = partial(collapsed.row_log_density, cells=seen.sum(), noise=scales.noise)
        z, error = _redraw_shared(belief, unseen, (z, x, seen), shared, thresholds, fit)

        z = jnp.where(free, 0, z)
        variance = dot(z, dot(belief.covariance, z) + unseen)
        variances = variance + jnp.arange(slots + 1) / prior.ridge[0]
        log_prior = _log_count_prior(odds, free.sum())
        count = rng.categorical(next(own), fit(error, variances) + log_prior)
        z = _place(next(own), z, free, count)
        if observed is not None:
            scale = scales.noise * jnp.sqrt(1 + jnp.maximum(variances[count], 0))
            fresh = dot(z, belief.mean) + scale * rng.normal(next(own), x.shape)
            x = jnp.where(seen > 0, x, fresh)
        return collapsed.include(belief, z, x), z

    belief, Z = lax.scan(visit, Belief.of(Z, X), (jnp.arange(rows), Z, X, observed))
    mean, root = collapsed.solve(belief, prior)
    A = mean + scales.noise * dot(root.T, rng.normal(next(seeds), mean.shape))
    return Factors(Z[:, :slots], A[:slots], offset if scales.offset is None else A[slots])


def _redraw_shared(
    belief: Belief, unseen: BySlot, row: Arrays, shared: BySlot, thresholds: BySlot, fit: _Fit
) -> tuple[BySlot, Array]:
    """Scan the shared slots in order. Returns the row and its squared residual.

    Few entries change, so each turn scores all the slots left and jumps to the first that does.
    """
    z, x, seen = row
    index = jnp.arange(len(shared))
    norms = dot(belief.mean**2, seen)
    diagonal = jnp.diag(belief.covariance)

    def jump(carry: tuple[Array, BySlot, Array]) -> tuple[Array, BySlot, Array]:
        first, z, _ = carry
        residual = seen * (x - dot(z, belief.mean))
        overlap = dot(belief.covariance, z)
        error = dot(residual, residual)
        variance = dot(z, overlap + unseen)
        sign = 1 - 2 * z
        flipped = error - 2 * sign * dot(belief.mean, residual) + norms
        gains = fit(flipped, variance + 2 * sign * overlap + diagonal) - fit(error, variance)
        flips = shared & (index >= first) & (gains > sign * thresholds)
        k = jnp.where(flips, index, len(z)).min()
        return k + 1, jnp.where(index == k, 1 - z, z), error

    start = jnp.array(0), z, jnp.zeros((), z.dtype)
    return lax.while_loop(lambda carry: carry[0] <= len(z), jump, start)[1:]


def _log_count_prior(odds: SlotOdds, free: Array) -> Array:
    """Of holding 0, 1, … features alone: Poisson, or binomial if the model is finite."""
    count = jnp.arange(len(odds.birth) + 1.0)
    ways = -lax.lgamma(count + 1) - (0 if odds.pooled else lax.lgamma(abs(free - count) + 1))
    return jnp.where(count <= free, count * odds.birth[0] + ways, -jnp.inf)


def _place(seed: Seed, z: BySlot, free: BySlot, count: Array) -> BySlot:
    """Switch on `count` of the free slots, at random."""
    scores = rng.uniform(seed, z.shape) * free
    return lax.fori_loop(0, count, lambda _, z: z.at[(scores * (1 - z)).argmax()].set(1), z)
