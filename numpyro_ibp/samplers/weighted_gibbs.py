"""The tuned Gibbs sweep for X = (Z ⊗ V)(A ⊗ Yᵀ) + offset + row offset + Gaussian noise.

Each entry of Z is drawn with its weight integrated out, and likewise each entry of Y. The feature
of an empty slot is a draw from its prior, and a birth is a row's taking it up with a weight to fit.
V, Y and the offsets may be absent. A cell's stored mark may be any precision, and then multiplies
the noise's.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import Seed, Shape
from numpyro_ibp.core.parts import Parts
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.likelihoods import weighted
from numpyro_ibp.likelihoods.cells import Cells, Side, masked
from numpyro_ibp.likelihoods.conjugate import Normal
from numpyro_ibp.samplers import rescale, slots

_Drawn = tuple[Array, Array | None]  # a slot's values, and where they are on


def _factors(parts: Parts[Array]) -> tuple[Array, Array]:
    features = parts.A if parts.Y is None else parts.A * parts.Y.T
    return (parts.Z if parts.V is None else parts.Z * parts.V).T, features


def residual(cells: Cells, parts: Parts[Array], shard: Shard) -> Array:
    """Laid out for the columns."""
    side, (held, features) = cells.columns, _factors(parts)
    R = side.values - side.product(features, held)
    if parts.offset is not None:
        R -= side.own(parts.offset)
    if parts.row_offset is not None:
        R -= side.other(parts.row_offset.ravel())
    return shard.real(masked(side, R))


def errors(cells: Cells, R: Array, shape: Shape, shard: Shard) -> tuple[Array, Array]:
    """Squared residuals and numbers of cells, summed to the noise's shape. R is by rows."""
    by_rows = shape[1:] == (1,)
    side = cells.rows if by_rows else cells.columns
    R = R if by_rows else side.adopt(R)
    seen = shard.real(jnp.ones_like(R)) if side.stored is None else side.stored
    sums = side.total(R**2), side.total(seen)
    return shard.sum(tuple(x.reshape(shape) if shape else x.sum() for x in sums))


def _offset(
    seed: Seed,
    side: Side,
    R: Array,
    old: Array,
    prior: Normal,
    lines: Array,
    precisions: tuple[Array, Array],
    total: Callable[[tuple[Array, Array]], tuple[Array, Array]],
) -> tuple[Array, Array]:
    """An offset is a slot in which the other side's values are all 1."""

    def draw(_: None, k: Array, slope: Array, curvature: Array) -> tuple[None, tuple[Array, None]]:
        noise = rng.normal(seed, slope.shape)
        return None, (weighted.slab(slope, curvature, prior, noise)[1], None)

    own = old.ravel()[None]
    R, _, (new, _) = weighted.scan(side, R, own, lines[None], precisions, draw, total=total)
    return R, new.reshape(old.shape)


def step(
    seed: Seed, cells: Cells, parts: Parts[Array], given: slots.Conditions[Normal]
) -> tuple[Parts[Array], Array, tuple[Array, Array]]:
    """Returns the parts, the slots' counts and `errors`. V is stale where Z is 0."""
    counts, priors, noise_scale, odds, shard = given
    (held, features), seeds, weights_prior = _factors(parts), rng.stream(seed), priors.V
    precision, one = jnp.ravel(noise_scale**-2), jnp.ones(())
    by_row, by_column = (precision, one) if noise_scale.shape[1:] == (1,) else (one, precision)

    def draw_feature(_: None, k: Array, slope: Array, curvature: Array) -> tuple[None, _Drawn]:
        noise = rng.normal(rng.fold(next(seeds), k), slope.shape)
        gain, value = weighted.slab(slope, curvature, priors.A, noise)
        if priors.Y is None:
            return None, (value, None)
        on = gain + priors.Y[k] + rng.logistic(rng.fold(next(seeds), k), slope.shape) > 0
        return None, (on * value, on)

    side, precisions, R = cells.columns, (by_column, by_row), residual(cells, parts, shard)
    R, _, (features, Y) = weighted.scan(
        side, R, features, held, precisions, draw_feature, total=shard.sum
    )
    offset, row_offset, old = parts.offset, parts.row_offset, parts.Z.T > 0
    if offset is not None and (prior := priors.offset):
        ones = shard.real(jnp.ones(held.shape[1]))
        R, offset = _offset(next(seeds), side, R, offset, prior, ones, precisions, shard.sum)

    def draw_weights(
        counts: Array, k: Array, slope: Array, curvature: Array
    ) -> tuple[Array, _Drawn]:
        noise = rng.normal(shard.own(rng.fold(next(seeds), k)), slope.shape)
        gain, value = slope - curvature / 2, jnp.ones(())
        if weights_prior:
            gain, value = weighted.slab(slope, curvature, weights_prior, noise)
        on, counts = slots.redraw(rng.fold(next(seeds), k), odds, counts, k, old[k], gain, shard)
        return counts, (on * value, on)

    side, precisions = cells.rows, (by_row, by_column)
    R, counts, (held, Z) = weighted.scan(
        side, side.adopt(R), held, features, precisions, draw_weights, counts
    )
    if row_offset is not None and (prior := priors.row_offset):
        ones = jnp.ones(features.shape[1])
        R, row_offset = _offset(
            next(seeds), side, R, row_offset, prior, ones, precisions, lambda x: x
        )

    assert Z is not None
    parts = parts._replace(Z=Z.T, A=features, offset=offset, row_offset=row_offset)
    parts = parts._replace(Y=None if Y is None else Y.T)
    if weights_prior:
        loc, scale = weights_prior
        squares, sums = shard.sum(((held**2).sum(1), held.sum(1)))
        factor = rescale.step(
            next(seeds),
            (counts - (features.shape[1] if Y is None else Y.sum(1))).astype(held.dtype),
            {
                2: squares / (2 * scale**2),
                1: -loc * sums / scale**2,
                -2: ((features / priors.A.scale) ** 2).sum(1) / 2,
            },
        )[:, None]
        parts = parts._replace(V=(held * factor).T, A=features / factor)
    return parts, counts, errors(cells, R, noise_scale.shape, shard)
