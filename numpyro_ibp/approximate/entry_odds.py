"""The prior log odds of each entry of Z, given all the others."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from numpyro_ibp.process.density import log_singleton_weight


def _per_entry(*parameters: ArrayLike) -> list[Array]:
    return [jnp.asarray(parameter, float)[..., None, None] for parameter in parameters]


def ibp(Z: Array, alpha: ArrayLike, beta: ArrayLike, discount: ArrayLike) -> Array:
    """w(m + 1) / w(m) where m other rows hold the feature, and else w(1) over the free slots."""
    num_rows, counts = Z.shape[-2], Z.sum(-2, keepdims=True)
    alpha, beta, discount = _per_entry(alpha, beta, discount)
    others = counts - Z
    shared = (jnp.maximum(others, 1) - discount) / (num_rows - 1 - others + beta + discount)
    free = (counts == 0).sum(-1, keepdims=True) + (counts > 0)
    alone = log_singleton_weight(num_rows, alpha, beta, discount) - jnp.log(free)
    return jnp.where(others > 0, jnp.log(shared), alone)


def finite(Z: Array, alpha: ArrayLike, beta: ArrayLike) -> Array:
    num_rows, truncation = Z.shape[-2:]
    alpha, beta = _per_entry(alpha, beta)
    others = Z.sum(-2, keepdims=True) - Z
    return jnp.log((others + alpha * beta / truncation) / (num_rows - 1 - others + beta))
