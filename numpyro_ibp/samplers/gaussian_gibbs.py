"""The tuned Gibbs step for the linear-Gaussian model, given its scales and its slots' odds."""

import jax.numpy as jnp
from jax import Array

from numpyro_ibp.likelihoods import gaussian
from numpyro_ibp.likelihoods.gaussian import Data, Factors, Scales
from numpyro_ibp.samplers import singletons
from numpyro_ibp.samplers.singletons import NO_ROW
from numpyro_ibp.samplers.slots import SlotOdds

NUM_SEEDS = 4


def step(
    seeds: Array, data: Data, factors: Factors, counts: Array, scales: Scales, odds: SlotOdds
) -> tuple[Factors, Array, Array]:
    """Redraw A and the offset, then Z, then the one-row features.

    Returns the factors, the slots' counts and the total squared residual. The features of empty
    slots are stale: they count as integrated out, and the caller redraws them from their prior.
    """
    factors = gaussian.draw_features(seeds[0], data, factors, scales)
    logits = jnp.where(counts > 0, odds.logits, -jnp.inf)
    Z, errors = gaussian.draw_assignments(seeds[1], data, factors, scales.noise, logits)
    return _births_and_deaths(seeds[2:], data, factors._replace(Z=Z), errors, scales, odds)


def _births_and_deaths(
    seeds: Array, data: Data, factors: Factors, errors: Array, scales: Scales, odds: SlotOdds
) -> tuple[Factors, Array, Array]:
    Z, A, offset = factors
    num_rows = len(Z)
    counts = Z.sum(0)
    shared = factors._replace(A=jnp.where(counts[:, None] > 1, A, 0))

    def put(errors: Array, rows: Array, R: Array) -> Array:
        return errors.at[jnp.where(rows == NO_ROW, num_rows, rows)].set((R**2).sum(1), mode="drop")

    old = singletons.sole_rows(Z, counts)
    errors = put(errors, old, gaussian.row_residuals(data, shared, old)[0])

    def log_ratio(rows: Array, others: Array) -> Array:
        return gaussian.singleton_log_ratio(errors[rows], data.row_cells[rows], others, scales)

    new = singletons.step(seeds[0], old, counts, odds, log_ratio, num_rows)

    held = new != NO_ROW
    together = (held & (new == new[:, None])).astype(A.dtype)
    R, observed = gaussian.row_residuals(data, shared, new)
    features, R = gaussian.draw_singletons(seeds[1], R, observed, together, scales)
    Z = jnp.where(counts > 1, Z, jnp.arange(num_rows)[:, None] == new)
    A = jnp.where(held[:, None], features, A)
    return Factors(Z, A, offset), jnp.where(counts > 1, counts, held), put(errors, new, R).sum()
