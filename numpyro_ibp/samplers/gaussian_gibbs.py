"""The tuned Gibbs step for the linear-Gaussian model, given its scales and its slots' odds."""

from functools import partial

import jax.numpy as jnp
from jax import Array

from numpyro_ibp.likelihoods import gaussian
from numpyro_ibp.likelihoods.gaussian import Data, Factors, Scales
from numpyro_ibp.samplers import assignments, singletons
from numpyro_ibp.samplers.slots import SlotOdds
from numpyro_ibp.shard import Shard

NUM_SEEDS = 4


def step(
    seeds: Array,
    data: Data,
    factors: Factors,
    counts: Array,
    scales: Scales,
    odds: SlotOdds,
    shard: Shard,
) -> tuple[Factors, Array, Array]:
    """Redraw A and the offset, then Z, then the one-row features.

    Returns the factors, the slots' counts and the total squared residual. The features of empty
    slots are stale: they count as integrated out, and the caller redraws them from their prior.
    """
    factors = gaussian.draw_features(seeds[0], data, factors, scales, shard)
    Z, errors = assignments.step(seeds[1], data, factors, counts, scales.noise, odds.logits, shard)
    return births_and_deaths(seeds[2:], data, factors._replace(Z=Z), errors, scales, odds, shard)


def births_and_deaths(
    seeds: Array,
    data: Data,
    factors: Factors,
    errors: Array,
    scales: Scales,
    odds: SlotOdds,
    shard: Shard,
) -> tuple[Factors, Array, Array]:
    """The last part of `step`, from two seeds. `errors` are the rows' squared residuals."""
    Z, A, offset = factors
    length, (counts, old) = len(Z), singletons.census(Z, shard)
    shared = factors._replace(A=jnp.where(counts[:, None] > 1, A, 0))

    def residuals(rows: Array) -> tuple[Array, Array]:
        return singletons.fetch(partial(gaussian.row_residuals, data, shared), rows, length, shard)

    def put(errors: Array, rows: Array, R: Array) -> Array:
        return errors.at[singletons.places(rows, length, shard)].set((R**2).sum(1), mode="drop")

    errors = put(errors, old, residuals(old)[0])
    log_ratio = partial(gaussian.singleton_log_ratio, scales=scales)
    new = singletons.step(seeds[0], old, counts, odds, (errors, data.row_cells), log_ratio, shard)

    held, slots = new != singletons.NO_ROW, jnp.arange(len(A))
    together = (held & (new == new[:, None])).astype(A.dtype)
    features, R = gaussian.draw_singletons(seeds[1], *residuals(new), together, scales)
    for rows, value in ((old, 0), (new, 1)):
        Z = Z.at[singletons.places(rows, length, shard), slots].set(value, mode="drop")
    A, counts = jnp.where(held[:, None], features, A), jnp.where(counts > 1, counts, held)
    return Factors(Z, A, offset), counts.astype(A.dtype), shard.sum(put(errors, new, R).sum())
