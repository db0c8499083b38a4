"""Noise with heavy tails and gross errors, in units of its own scale.

A cell's noise is Student-t or, if the cell is a gross error, a wide Cauchy. Both are Gaussians of
random precision (West 1984), so given each cell's precision the Gaussian updates apply.
"""

import math
from types import ModuleType

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import AnyArray, ByCell, Numbers, Seed

# The Cauchy's scale. It is flat over all that Student-t noise can reach, so a gross error says
# nothing of the cell's mean, as if the cell were missing.
GROSS = 30.0
_FARTHEST = 1e15  # its square is within float32


def _log_constant(tails: Numbers, xp: ModuleType) -> Numbers:
    """Of Student's t with ν = 1 / tails. Two log gammas would cancel to five digits in float32."""
    df = 1 / tails
    # Stirling's series at ν + 8, and four steps of the gamma function's recurrence.
    series = -1 / (4 * (df + 8)) + 1 / (24 * (df + 8) ** 3) - 1 / (20 * (df + 8) ** 5)
    steps = xp.log1p(8 * tails) / 2 - sum(xp.log1p(1 / (df + j)) for j in (0, 2, 4, 6))
    return series + steps - math.log(2 * math.pi) / 2


def squares(noise: AnyArray, xp: ModuleType = jnp) -> AnyArray:
    return xp.minimum(abs(noise), _FARTHEST) ** 2


def log_terms(
    noise: AnyArray, tails: Numbers, rate: Numbers, xp: ModuleType = jnp
) -> tuple[AnyArray, AnyArray]:
    """The log density of the noise, jointly with its being ordinary, and with its being gross."""
    q = squares(noise, xp)
    ordinary = (
        xp.log1p(-rate) + _log_constant(tails, xp) - (1 / tails + 1) / 2 * xp.log1p(q * tails)
    )
    return ordinary, xp.log(rate / (math.pi * GROSS)) - xp.log1p(q / GROSS**2)


def log_density(noise: AnyArray, tails: Numbers, rate: Numbers, xp: ModuleType = jnp) -> AnyArray:
    return xp.logaddexp(*log_terms(noise, tails, rate, xp))


def draw_precisions(
    seed: Seed, noise: ByCell, tails: Array, rate: Array
) -> tuple[ByCell, Bool[Array, "rows columns"]]:
    """Each cell's precision given its noise, and whether it is a gross error."""
    seeds = rng.stream(seed)
    ordinary, gross = log_terms(noise, tails, rate)
    is_gross = gross - ordinary + rng.logistic(next(seeds), noise.shape) > 0
    shape = jnp.where(is_gross, 1.0, (1 / tails + 1) / 2)
    rates = (jnp.where(is_gross, GROSS**2, 1 / tails) + squares(noise)) / 2
    return jnp.exp(rng.log_gamma(next(seeds), shape)) / rates, is_gross
