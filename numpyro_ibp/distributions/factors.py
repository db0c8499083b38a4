"""Factor likelihoods. `IBPGibbs` recognises them, and runs their tuned updates."""

# NumPyro declares its class-level tables as plain dicts and lists.
# ruff: noqa: RUF012

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample

from numpyro_ibp.checks import check_positive
from numpyro_ibp.distributions.arguments import as_array, check_event_shape, check_key
from numpyro_ibp.likelihoods import gaussian


class _RealOrMissing(constraints.ParameterFreeConstraint):
    """A matrix of finite numbers, in which NaN marks a missing cell."""

    event_dim = 2

    def __call__(self, x: Any) -> Any:
        xp = np if isinstance(x, np.ndarray) else jnp
        return ~xp.isinf(x).any((-2, -1))

    def feasible_like(self, prototype: Any) -> Array:
        return jnp.zeros_like(prototype)


def _product_shape(Z: Any, A: Any, **cellwise: Any) -> tuple[int, ...]:
    """The shape of Z @ A, broadcast with the arguments that apply cell by cell."""
    left, right = np.shape(Z), np.shape(A)
    if len(left) < 2 or len(right) < 2 or left[-1] != right[-2]:
        raise ValueError(
            "Z must have shape (..., rows, slots) and A shape (..., slots, columns), with the "
            f"same number of slots, but got {left} and {right}."
        )
    shape = (*np.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])
    for name, value in cellwise.items():
        shape = _broadcast_matrix(name, value, shape, "(rows, columns)")
    return shape


def _broadcast_matrix(name: str, value: Any, shape: tuple[int, ...], axes: str) -> tuple[int, ...]:
    try:
        wide = np.broadcast_shapes(np.shape(value), shape)
    except ValueError:
        wide = ()
    if wide[-2:] != shape[-2:]:
        raise ValueError(
            f"{name} must broadcast to {axes} = {shape}, but has shape {np.shape(value)}."
        )
    return wide


class GaussianFactors(Distribution):
    """X = (Z ⊗ weights) A + offset + Gaussian noise, as one event of shape (rows, columns).

    A NaN in the observed value is a missing cell, and adds nothing to the density.

    :param Z: (rows, slots): which rows hold which features.
    :param A: (slots, columns): the features.
    :param noise_scale: the noise's standard deviation; broadcasts to (rows, columns).
    :param weights: how much of each feature a row holds; broadcasts to (rows, slots).
    :param offset: added to every row; broadcasts to (rows, columns).
    """

    arg_constraints = {"noise_scale": constraints.positive}
    pytree_data_fields = ("Z", "A", "noise_scale", "weights", "offset")
    support = _RealOrMissing()

    def __init__(
        self,
        Z: ArrayLike,
        A: ArrayLike,
        noise_scale: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        offset: ArrayLike = 0.0,
        validate_args: bool | None = None,
    ) -> None:
        self.Z, self.A, self.noise_scale, self.offset = map(as_array, (Z, A, noise_scale, offset))
        self.weights = None if weights is None else as_array(weights)
        check_positive("noise_scale", self.noise_scale)
        shape = _product_shape(self.Z, self.A, noise_scale=self.noise_scale, offset=self.offset)
        batch_shape = shape[:-2]
        if self.weights is not None:
            wide = _broadcast_matrix("weights", self.weights, np.shape(self.Z), "(rows, slots)")
            batch_shape = np.broadcast_shapes(batch_shape, wide[:-2])
        super().__init__(batch_shape, shape[-2:], validate_args=validate_args)

    @property
    def mean(self) -> Array:
        held = jnp.asarray(self.Z, float) * (1.0 if self.weights is None else self.weights)
        product = jnp.matmul(held, self.A, precision=jax.lax.Precision.HIGHEST)
        return jnp.broadcast_to(product + self.offset, self.shape())

    @property
    def variance(self) -> Array:
        return jnp.broadcast_to(jnp.square(self.noise_scale), self.shape())

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        noise = jax.random.normal(check_key(key), self.shape(sample_shape))
        return self.mean + self.noise_scale * noise

    def cell_log_prob(self, value: ArrayLike) -> Array:
        """The log density of each cell; zero where it is missing."""
        value = as_array(value)
        check_event_shape(self, value, "(rows, columns)")
        observed = ~jnp.isnan(value)
        # NaN must go before any arithmetic, or it would reach the gradient.
        residual = jnp.where(observed, jnp.where(observed, value, 0) - self.mean, 0)
        return gaussian.log_density(residual**2, observed.astype(float), self.noise_scale)

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        return self.cell_log_prob(value).sum((-2, -1))
