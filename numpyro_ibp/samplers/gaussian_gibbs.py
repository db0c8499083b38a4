"""The tuned Gibbs step for the linear-Gaussian model, given its scales and its slots' odds."""

from functools import partial

import jax.numpy as jnp
from jax import Array

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import ByRow, BySlot, Features, Seed
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.likelihoods import gaussian
from numpyro_ibp.likelihoods.cells import Grid, dot
from numpyro_ibp.likelihoods.gaussian import Data, Factors, Scales
from numpyro_ibp.process.odds import SlotOdds
from numpyro_ibp.samplers import assignments, pairs, singletons, slots


def step(
    seed: Seed,
    data: Data,
    factors: Factors,
    counts: BySlot,
    scales: Scales,
    odds: SlotOdds,
    shard: Shard,
) -> tuple[Factors, BySlot, Array]:
    """Redraw A and the offset, then Z, then the one-row features.

    Returns the factors, the slots' counts and the total squared residual. The features of empty
    slots are stale: they count as integrated out, and the caller redraws them from their prior.
    """
    seeds = rng.stream(seed)
    factors = gaussian.draw_features(next(seeds), data, factors, scales, shard)
    noise = scales.noise
    Z, errors = assignments.step(next(seeds), data, factors, counts, noise, odds.logits, shard)
    return births_and_deaths(next(seeds), data, factors._replace(Z=Z), errors, scales, odds, shard)


def ordered_step(
    seed: Seed, data: Data, factors: Factors, counts: BySlot, scales: Scales, odds: SlotOdds
) -> tuple[Factors, BySlot, Array]:
    """`step` under a Markov prior. A birth takes up the feature that an empty slot has drawn."""
    seeds = rng.stream(seed)
    rows = len(factors.Z)
    factors = gaussian.draw_features(next(seeds), data, factors, scales, Shard(rows))
    side = Grid(data.X, data.observed, 0)
    precisions = jnp.ones(()), jnp.ravel(scales.noise**-2)
    cells = pairs.gaussian_cells(side, gaussian.residual(data, factors), factors.A, precisions)
    opened = slots.open_slots(next(seeds), counts, odds, rows)
    R, Z, counts = pairs.sweep(next(seeds), cells, factors.Z.T > 0, counts, odds, opened)
    return factors._replace(Z=Z.T.astype(R.dtype)), counts, (R**2).sum(1).sum()


def births_and_deaths(
    seed: Seed,
    data: Data,
    factors: Factors,
    errors: ByRow,
    scales: Scales,
    odds: SlotOdds,
    shard: Shard,
) -> tuple[Factors, BySlot, Array]:
    """The last part of `step`. `errors` are the rows' squared residuals."""
    Z, A, _ = factors
    seeds = rng.stream(seed)
    length = len(Z)
    counts, old = singletons.census(Z, shard)
    shared = factors._replace(A=jnp.where(counts[:, None] > 1, A, 0))

    def residuals(rows: BySlot) -> tuple[Features, Features]:
        return singletons.fetch(partial(gaussian.row_residuals, data, shared), rows, length, shard)

    def put(errors: ByRow, rows: BySlot, R: Features) -> ByRow:
        return errors.at[singletons.places(rows, length, shard)].set((R**2).sum(1), mode="drop")

    errors = put(errors, old, residuals(old)[0])
    log_ratio = partial(gaussian.singleton_log_ratio, scales=scales)
    statistics = errors, data.row_cells
    new = singletons.step(next(seeds), old, counts, odds, statistics, log_ratio, shard)

    factors, counts, R = _moved(
        next(seeds), factors, counts, (old, new), residuals(new), scales, shard
    )
    return factors, counts, shard.sum(put(errors, new, R).sum())


def weighted_births_and_deaths(
    seed: Seed, data: Data, factors: Factors, scales: Scales, odds: SlotOdds, shard: Shard
) -> tuple[Factors, BySlot]:
    """The same where `data.observed` holds each cell's precision, and the noise scale is 1."""
    Z, A, offset = factors
    seeds = rng.stream(seed)
    counts, old = singletons.census(Z, shard)
    cells = (
        data.X - dot(Z, jnp.where(counts[:, None] > 1, A, 0)) - offset,
        jnp.asarray(data.observed),
    )
    log_ratio = partial(gaussian.weighted_singleton_log_ratio, scales=scales)
    new = singletons.step(next(seeds), old, counts, odds, cells, log_ratio, shard)
    rows = singletons.fetch(lambda at: (cells[0][at], cells[1][at]), new, len(Z), shard)
    return _moved(next(seeds), factors, counts, (old, new), rows, scales, shard)[:2]


def _moved(
    seed: Seed,
    factors: Factors,
    counts: BySlot,
    holders: tuple[BySlot, BySlot],
    rows: tuple[Features, Features],
    scales: Scales,
    shard: Shard,
) -> tuple[Factors, BySlot, Features]:
    """Give the one-row slots their new holders, and features drawn for those rows."""
    Z, A, offset = factors
    old, new = holders
    held = new != singletons.NO_ROW
    places = jnp.arange(len(A))
    together = (held & (new == new[:, None])).astype(A.dtype)
    features, R = gaussian.draw_singletons(seed, *rows, together, scales)
    for each, value in ((old, 0), (new, 1)):
        Z = Z.at[singletons.places(each, len(Z), shard), places].set(value, mode="drop")
    A = jnp.where(held[:, None], features, A)
    counts = jnp.where(counts > 1, counts, held)
    return Factors(Z, A, offset), counts.astype(A.dtype), R
