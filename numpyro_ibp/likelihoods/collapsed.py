"""The linear-Gaussian likelihood with the features integrated out.

Given the other rows the features are Gaussian, with one covariance over the slots for all columns.
So a row's predictive law costs O(K² + KD), whatever N is (Doshi-Velez and Ghahramani 2009).
Covariances are in units of the noise variance. A `Belief` may have leading batch axes.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import ByCell, ByColumn, ByEntry, BySlot, Features, Numbers, Pair, Seed
from numpyro_ibp.core.checks import is_traced
from numpyro_ibp.likelihoods.cells import dot
from numpyro_ibp.likelihoods.gaussian import Grams, Scales, inverse_root

_Row = Float[Array, "*#batch slots"]
_REFRESH_EVERY = 128  # rows, so that the rounding of rank-one updates cannot build up
_MAX_GAIN = 10.0  # a rank-one update may magnify rounding errors this much: one digit


class Prior(NamedTuple):
    """Of the features. A free offset is a last one, which every row holds."""

    ridge: BySlot  # noise variance over prior variance
    mean: Features

    @classmethod
    def of(cls, scales: Scales, slots: int, columns: int) -> "Prior":
        scale = jnp.full(slots, scales.feature)
        mean = jnp.zeros((slots, columns))
        if scales.offset is not None:
            scale = jnp.append(scale, scales.offset)
            mean = jnp.vstack([mean, scales.offset_loc + jnp.zeros(columns)])
        return cls((scales.noise / scale) ** 2, mean)


class Belief(NamedTuple):
    gram: Grams  # ZᵀZ, which is exact
    cross: Float[Array, "*#batch slots columns"]  # ZᵀX
    covariance: Grams  # zero for empty slots, whose huge variance would swamp the updates
    mean: Float[Array, "*#batch slots columns"]
    stale: Array  # whether the last two must be recomputed from the first two

    @classmethod
    def of(cls, Z: ByEntry, X: ByCell) -> "Belief":
        gram = dot(Z.T, Z)
        cross = dot(Z.T, X)
        return cls(gram, cross, jnp.zeros_like(gram), jnp.zeros_like(cross), jnp.array(True))

    @property
    def counts(self) -> _Row:
        return jnp.diagonal(self.gram, axis1=-2, axis2=-1)


def _outer(a: Array, b: Array) -> Array:
    return a[..., :, None] * b[..., None, :]


def solve(belief: Belief, prior: Prior) -> tuple[Array, Grams]:
    """The features' mean, and a matrix whose Gram matrix is their covariance."""
    root = inverse_root(belief.gram, prior.ridge)
    slope = jnp.where(belief.counts[..., None] > 0, belief.cross - dot(belief.gram, prior.mean), 0)
    return prior.mean + dot(root.mT, dot(root, slope)), root


def leave_out(belief: Belief, prior: Prior, z: _Row, x: ByColumn, row: Array) -> Belief:
    """Forget a row by a rank-one update, or from scratch where that would lose digits."""
    gain = (belief.covariance * z[..., None, :]).sum(-1)
    rest = 1 - (gain * z).sum(-1)
    alone = ((belief.counts == 1) & (z > 0)).any(-1)
    risky = belief.stale | alone | (rest < 1 / _MAX_GAIN) | (row % _REFRESH_EVERY == 0)
    belief = belief._replace(gram=belief.gram - _outer(z, z), cross=belief.cross - _outer(z, x))

    def afresh() -> Pair:
        mean, root = solve(belief, prior)
        root = root * (belief.counts > 0)[..., None, :]
        return dot(root.mT, root), mean

    def update() -> Pair:
        residual = x - (z[..., None] * belief.mean).sum(-2)
        step = gain / rest[..., None]
        return belief.covariance + _outer(step, gain), belief.mean - _outer(step, residual)

    covariance, mean = lax.cond(risky.any(), afresh, update)
    return belief._replace(covariance=covariance, mean=mean)


def include(belief: Belief, z: _Row, x: ByColumn) -> Belief:
    """Learn from a row."""
    gain = (belief.covariance * z[..., None, :]).sum(-1)
    variance = 1 + (gain * z).sum(-1)
    residual = x - (z[..., None] * belief.mean).sum(-2)
    step = gain / variance[..., None]
    return Belief(
        belief.gram + _outer(z, z),
        belief.cross + _outer(z, x),
        belief.covariance - _outer(step, gain),
        belief.mean + _outer(step, residual),
        (variance > _MAX_GAIN) | ((belief.counts == 0) & (z > 0)).any(-1),
    )


def row_log_density(error: Array, variance: Array, cells: Array, noise: Numbers) -> Array:
    """A row's predictive log density, but for a constant. `variance` is what the features add."""
    variance = jnp.maximum(variance, 0)
    return -(cells * jnp.log1p(variance) + error / (noise**2 * (1 + variance))) / 2


# The whole matrix at once, with missing cells


def _regress(Z: ByEntry, X: ByCell, ratio: Numbers) -> tuple[Grams, Features, ByColumn]:
    """Ridge regression by QR, which unlike ZᵀZ copes with equal slots and faint noise."""
    Q, R = jnp.linalg.qr(jnp.vstack([Z, ratio * jnp.eye(Z.shape[1], dtype=Z.dtype)]))
    projection = dot(Q[: len(Z)].T, X)
    left = jnp.pad(X, ((0, Z.shape[1]), (0, 0))) - dot(Q, projection)
    return R, projection, (left**2).sum(0)


def _by_columns(
    function: Callable[[Array, Array, Array], Array], Z: ByEntry, X: ByCell, extra: Array
) -> Array:
    """`function(Z, X, extra)`, each column with the rows that it has. Columns are last axes."""

    def column(parts: Pair) -> Array:
        x, own = (part[..., None] for part in parts)
        return function(Z * ~jnp.isnan(x), jnp.nan_to_num(x), own)[..., 0]

    def apart() -> Array:
        return lax.map(column, (jnp.asarray(X).T, extra.T)).T

    together = partial(function, Z, jnp.nan_to_num(X), extra)
    if is_traced(X):
        return lax.cond(jnp.isnan(X).any(), apart, together)
    return apart() if np.isnan(X).any() else together()


def log_marginal(Z: ByEntry, X: ByCell, noise_scale: Numbers, feature_scale: Numbers) -> Array:
    """log p(X | Z), where NaN is a missing cell."""
    ratio = noise_scale / feature_scale

    def columns(Z: ByEntry, X: Array, cells: Array) -> ByColumn:
        R, _, squares = _regress(Z, X, ratio)
        volume = jnp.log(abs(jnp.diag(R)) / ratio).sum()
        constant = cells * jnp.log(math.sqrt(2 * math.pi) * noise_scale)
        return -constant - volume - squares / (2 * noise_scale**2)

    return _by_columns(columns, Z, X, (~jnp.isnan(X)).sum(0)).sum()


def draw_features(
    seed: Seed, Z: ByEntry, X: ByCell, noise_scale: Numbers, feature_scale: Numbers
) -> Features:
    """A given Z and the observed cells."""

    def columns(Z: ByEntry, X: Array, noise: Features) -> Features:
        R, projection, _ = _regress(Z, X, noise_scale / feature_scale)
        return solve_triangular(R, projection + noise_scale * noise)

    return _by_columns(columns, Z, X, rng.normal(seed, (Z.shape[1], X.shape[1])))
