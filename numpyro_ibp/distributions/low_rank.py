"""The density of a model's `LowRankMultivariateNormal`, with its digits kept.

A feature of one row can take over that row's noise, whose variance then comes near zero. There
Woodbury's identity subtracts two huge numbers, and a chain sticks at a lucky rounding error.
"""

import math

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import LowRankMultivariateNormal
from numpyro.distributions.util import validate_sample


class StableLowRank(LowRankMultivariateNormal):
    """The Mahalanobis distance is the residual of a ridge regression on the loadings."""

    @validate_sample
    def log_prob(self, value: Array) -> Array:
        scale = jnp.sqrt(self.cov_diag)
        loadings = self.cov_factor / scale[..., None]
        *batch, size, rank = loadings.shape
        ridge = jnp.broadcast_to(jnp.eye(rank), (*batch, rank, rank))
        Q, R = jnp.linalg.qr(jnp.concatenate([loadings, ridge], -2))
        x = (value - self.loc) / scale
        along = jnp.einsum("...d,...dk->...k", x, Q[..., :size, :])
        fitted = jnp.einsum("...k,...dk->...d", along, Q)
        distance = ((x - fitted[..., :size]) ** 2).sum(-1) + (fitted[..., size:] ** 2).sum(-1)
        volume = jnp.log(abs(jnp.diagonal(R, 0, -2, -1))).sum(-1) + jnp.log(scale).sum(-1)
        return -(distance + size * math.log(2 * math.pi)) / 2 - volume
