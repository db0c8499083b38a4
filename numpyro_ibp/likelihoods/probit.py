"""The probit likelihood: a cell is 1 if its predictor plus standard normal noise is positive."""

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import log_ndtr, ndtr, ndtri

from numpyro_ibp import rng
from numpyro_ibp.axes import Numbers, Seed

_FAR = 12.0  # the normal tail beyond this is near the least float32


def log_pmf(x: Numbers, predictor: Array) -> Array:
    return log_ndtr(jnp.where(x > 0, predictor, -predictor))


def draw_latent(seed: Seed, x: Numbers, predictor: Array) -> Array:
    """The predictor plus its noise, given the sign (Albert and Chib 1993)."""
    sign, u = jnp.where(x > 0, 1.0, -1.0), rng.uniform(seed, predictor.shape)
    margin = sign * predictor
    share = jnp.maximum(u * ndtr(margin), jnp.finfo(u.dtype).tiny)
    # Far out, the tail is Rayleigh's to within 1%.
    noise = jnp.where(margin > -_FAR, -ndtri(share), jnp.sqrt(margin**2 - 2 * jnp.log(u)))
    return predictor + sign * noise
