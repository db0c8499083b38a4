"""The tuned Gibbs sweep for X = (Z ⊗ V)(A ⊗ Yᵀ) + offset + row offset + Gaussian noise.

Each entry of Z is drawn with its weight integrated out, and likewise each entry of Y. The feature
of an empty slot is a draw from its prior, and a birth is a row's taking it up with a weight to fit.
V, Y and the offsets may be absent, and covariates may add their effects. A cell's stored mark may
be any precision, and then multiplies the noise's.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import Operand, Pair, Seed, Shape
from numpyro_ibp.core.parts import Parts
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.likelihoods import weighted
from numpyro_ibp.likelihoods.cells import Cells, Side, masked
from numpyro_ibp.likelihoods.conjugate import Normal
from numpyro_ibp.likelihoods.correlated import Correlated
from numpyro_ibp.samplers import pairs, rescale, slots


def _factors(parts: Parts[Array]) -> tuple[Array, Array]:
    features = parts.A if parts.Y is None else parts.A * parts.Y.T
    return (parts.Z if parts.V is None else parts.Z * parts.V).T, features


def _transposed(parts: Parts[Array]) -> bool:
    """Whether the rows of Z are the columns of X, as in factor analysis."""
    return parts.offset is None and parts.row_offset is not None


def residual(cells: Cells, parts: Parts[Array], shard: Shard) -> Array:
    """Laid out for the columns."""
    side = cells.columns
    held, features = _factors(parts)
    R = side.values - side.adopt(cells.rows.held_product(held, features))
    if parts.offset is not None:
        R -= side.own(parts.offset)
    if parts.row_offset is not None:
        R -= side.other(parts.row_offset.ravel())
    if parts.effects is not None and parts.covariates is not None:
        pair = parts.effects, parts.covariates.T
        R -= side.product(*pair[:: -1 if _transposed(parts) else 1])
    return shard.real(masked(side, R))


def errors(cells: Cells, R: Array, shape: Shape, shard: Shard) -> tuple[Array, Array]:
    """Squared residuals and numbers of cells, summed to the noise's shape. R is by rows."""
    by_rows = shape[1:] == (1,)
    side = cells.rows if by_rows else cells.columns
    R = R if by_rows else side.adopt(R)
    seen = shard.real(jnp.ones_like(R)) if side.stored is None else side.stored
    sums = side.total(R**2), side.total(seen)
    return shard.sum(tuple(x.reshape(shape) if shape else x.sum() for x in sums))


def known_slots(
    seed: Seed,
    side: Side,
    R: Array,
    old: Array,
    prior: Normal,
    lines: Operand,
    precisions: tuple[Array, Array],
    total: Callable[[tuple[Array, Array]], tuple[Array, Array]],
) -> tuple[Array, Array]:
    """Redraw slots whose values on the other side are known: covariates, or 1 for an offset."""

    def draw(_: None, k: Array, slope: Array, curvature: Array) -> tuple[None, tuple[Array, None]]:
        return None, (prior.slab(rng.fold(seed, k), slope, curvature)[1], None)

    lines = jnp.atleast_2d(lines)
    own = old.reshape(len(lines), -1)
    R, _, (new, _) = weighted.scan(side, R, own, lines, precisions, draw, total=total)
    return R, new.reshape(old.shape)


def step(
    seed: Seed, cells: Cells, parts: Parts[Array], given: slots.Conditions[Normal]
) -> tuple[Parts[Array], Array, tuple[Array, Array]]:
    """Returns the parts, the slots' counts and `errors`. What the data cannot see is stale."""
    counts, priors, noise_scale, odds, shard = given
    held, features = _factors(parts)
    seeds = rng.stream(seed)
    weights_prior = priors.V
    opened = slots.open_slots(next(seeds), counts, odds, shard.num_rows)
    precision = jnp.ravel(noise_scale**-2)
    one = jnp.ones(())
    by_row, by_column = (precision, one) if noise_scale.shape[1:] == (1,) else (one, precision)

    joint = None
    if isinstance(priors.A, Correlated):
        joint = priors.A.regressions(next(seeds), features, counts > 0)

    def draw_feature(
        every: Array | None, k: Array, slope: Array, curvature: Array
    ) -> tuple[Array | None, tuple[Array, tuple[Array, Array | None]]]:
        """`every` has all slots' present values, if each depends on the others."""
        own, other = (rng.fold(next(seeds), k) for _ in range(2))
        if joint is None or every is None:
            prior = priors.A.given(other, slope, curvature)
        else:
            prior = joint.given(k, every)
        gain, value = prior.slab(own, slope, curvature)
        size = jnp.broadcast_to(prior.scale, value.shape)
        if priors.Y is None:
            return None if every is None else every.at[k].set(value), (value, (size, None))
        on = gain + priors.Y[k] + rng.logistic(rng.fold(next(seeds), k), slope.shape) > 0
        return None, (on * value, (size, on))

    side = cells.columns
    precisions = (by_column, by_row)
    R = residual(cells, parts, shard)
    before = jnp.ones(features.shape), None if parts.Y is None else parts.Y.T > 0
    every = None if joint is None else features
    R, _, (features, (sizes, Y)) = weighted.scan(
        side, R, features, held, precisions, draw_feature, every, shard.sum, opened, before
    )
    if joint is not None:
        features = joint.complete(next(seeds), features)
    offset = parts.offset
    row_offset = parts.row_offset
    old = parts.Z.T > 0
    if offset is not None and (prior := priors.offset):
        ones = shard.real(jnp.ones(held.shape[1]))
        R, offset = known_slots(next(seeds), side, R, offset, prior, ones, precisions, shard.sum)

    def draw_effects(side: Side, R: Array, precisions: Pair) -> tuple[Array, Array | None]:
        if parts.effects is None or parts.covariates is None or priors.effects is None:
            return R, None
        lines = shard.real(parts.covariates).T
        rest = priors.effects, lines, precisions, shard.sum
        return known_slots(next(seeds), side, R, parts.effects, *rest)

    if not _transposed(parts):
        R, effects = draw_effects(side, R, precisions)

    def draw_weights(counts: Array, k: Array, slope: Array, curvature: Array) -> tuple[Array, Pair]:
        own = shard.own(rng.fold(next(seeds), k))
        gain = slope - curvature / 2
        value = jnp.ones(())
        if weights_prior:
            gain, value = weights_prior.slab(own, slope, curvature)
        on, counts = slots.redraw(
            rng.fold(next(seeds), k), odds, counts, k, old[k], gain, shard, opened
        )
        return counts, (on * value, on)

    side = cells.rows
    precisions = (by_row, by_column)
    R, counts, (held, Z) = weighted.scan(
        side,
        side.adopt(R),
        held,
        features,
        precisions,
        draw_weights,
        counts,
        wanted=opened,
        others=old,
    )
    if odds.ordered:

        def fresh(seed: Seed) -> Array:
            return weights_prior.draw(seed, (2, held.shape[1])) if weights_prior else jnp.ones(())

        rows = pairs.gaussian_cells(side, R, features, precisions)
        R, Z, held = pairs.trade(next(seeds), rows, Z, held, features, odds, fresh)
        counts = Z.sum(1, dtype=counts.dtype)
    if row_offset is not None and (prior := priors.row_offset):
        ones = jnp.ones(features.shape[1])
        R, row_offset = known_slots(
            next(seeds), side, R, row_offset, prior, ones, precisions, lambda x: x
        )
    if _transposed(parts):
        R, effects = draw_effects(side, R, precisions)

    parts = parts._replace(Z=Z.T, A=features, offset=offset, row_offset=row_offset)
    parts = parts._replace(Y=None if Y is None else Y.T, effects=effects)
    if weights_prior:
        loc, scale = weights_prior
        squares, sums = shard.sum(((held**2).sum(1), held.sum(1)))
        costs = {2: squares / (2 * scale**2), 1: -loc * sums / scale**2}
        if joint is None:
            surplus = counts - (features.shape[1] if Y is None else Y.sum(1))
            costs[-2] = ((features / sizes) ** 2).sum(1) / 2
        else:
            power, cost = joint.rescaling()
            surplus = counts + power
            costs[2] += cost
        factor = rescale.step(next(seeds), surplus.astype(held.dtype), costs)
        factor = jnp.where(counts > 0, factor, 1)[:, None]
        parts = parts._replace(V=(held * factor).T, A=features / factor)
    return parts, counts, errors(cells, R, noise_scale.shape, shard)
