"""The probit likelihood: a cell is 1 if its predictor plus standard normal noise is positive."""

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import log_ndtr, ndtr, ndtri

from numpyro_ibp import rng

_FAR = 12.0  # the normal tail beyond this is near the least float32


def log_pmf(x: Array, predictor: Array) -> Array:
    return log_ndtr(jnp.where(x > 0, predictor, -predictor))


def draw_latent(seed: rng.Seed, x: Array, predictor: Array) -> Array:
    """The predictor plus its noise, given the sign (Albert and Chib 1993)."""
    sign, u = jnp.where(x > 0, 1.0, -1.0), rng.uniform(seed, predictor.shape)
    margin = sign * predictor
    share = jnp.maximum(u * ndtr(margin), jnp.finfo(u.dtype).tiny)
    # Far out, the tail is Rayleigh's to within 1%.
    noise = jnp.where(margin > -_FAR, -ndtri(share), jnp.sqrt(margin**2 - 2 * jnp.log(u)))
    return predictor + sign * noise
