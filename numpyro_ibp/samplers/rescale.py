"""Trading a feature's size against its weights', which leaves their product as it is.

Updates of one given the other cross this ridge in steps as small as the noise.
"""

import jax.numpy as jnp
from jax import Array

from numpyro_ibp.core import shrinkage
from numpyro_ibp.core.axes import BySlot, Seed


def step(seed: Seed, surplus: BySlot, costs: dict[int, BySlot]) -> BySlot:
    """For each slot, a factor c for its weights, by which its feature is to be divided.

    The density of log c is c^surplus · exp(−Σ costs[p] · cᵖ).
    """

    def log_density(t: Array) -> Array:
        return surplus * t - sum(cost * jnp.expm1(power * t) for power, cost in costs.items())

    return shrinkage.factors(seed, log_density, surplus.shape)
