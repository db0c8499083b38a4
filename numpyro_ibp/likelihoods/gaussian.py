"""The linear-Gaussian likelihood X = Z A + offset + noise, with A ~ Normal(0, feature scale).

Each conditional update comes twice. Complete data needs only the products XAᵀ and ZᵀX. With
missing cells every row has a Gram matrix of its own, so the update walks the slots and keeps the
residual; missing cells are integrated out, never imputed.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from numpyro_ibp import rng
from numpyro_ibp.likelihoods.cells import dot
from numpyro_ibp.shard import Shard


class Data(NamedTuple):
    X: Array  # (rows, columns), less `center`, and zero in missing cells
    observed: Array | None  # (rows, columns) of 0.0 and 1.0; None if no cell is missing
    center: Array  # (columns,)
    row_squares: Array  # (rows,)
    row_cells: Array  # (rows,) observed cells
    column_sums: Array  # (columns,)


class Factors(NamedTuple):
    Z: Array  # (rows, slots) of 0.0 and 1.0
    A: Array  # (slots, columns)
    offset: Array  # (columns,), less the data's `center`


class Scales(NamedTuple):
    noise: Array
    feature: Array
    offset: Array | None  # the offset's prior scale; None if the offset is fixed
    offset_loc: Array  # the offset's prior mean, less the data's `center`


def prepare(X: Array, *, complete: bool, centered: bool) -> Data:
    """Statistics of X, in which NaN is missing. Centring keeps sums of squares from cancelling."""
    observed = ~jnp.isnan(X)
    center = jnp.zeros(X.shape[1], X.dtype)
    if centered:
        center = jnp.where(observed, X, 0).sum(0) / jnp.maximum(observed.sum(0), 1)
    X = jnp.where(observed, X - center, 0)
    mask = observed.astype(X.dtype)
    return Data(X, None if complete else mask, center, (X**2).sum(1), mask.sum(1), X.sum(0))


def log_density(error: Array, cells: Array, noise_scale: Array) -> Array:
    """The log density of `cells` values whose squared residuals sum to `error`."""
    return -cells * jnp.log(math.sqrt(2 * math.pi) * noise_scale) - error / (2 * noise_scale**2)


def log_density_change(error: Array, cells: Array, old: Array, new: Array) -> Array:
    """The change in `log_density` with the noise scale, free of the rounding of its huge terms."""
    step = jnp.log1p((new - old) / old)
    return -cells * step - error / (2 * old**2) * jnp.expm1(-2 * step)


def residual(data: Data, factors: Factors) -> Array:
    R = data.X - dot(factors.Z, factors.A) - factors.offset
    return R if data.observed is None else R * data.observed


# Z given A


def draw_assignments(
    seed: rng.Seed, data: Data, factors: Factors, noise_scale: Array, logits: Array, shard: Shard
) -> tuple[Array, Array]:
    """One Gibbs scan of the slots, all rows at once, given each slot's weight as a logit.

    A slot that would become empty keeps its rows, and a logit of -inf keeps an empty one empty:
    births and deaths are another step. Returns Z and each row's squared residual.
    """
    Z = factors.Z
    # An entry is on if being on lowers half the squared residual by more than its threshold.
    threshold = -(noise_scale**2) * (logits + rng.logistic(shard.own(seed), Z.shape))
    threshold = shard.real(threshold, jnp.inf)
    if data.observed is not None:
        return _scan_missing(data, data.observed, factors, threshold, shard)
    Z, errors = _scan_complete(data, factors, threshold, shard)
    rounding = jnp.finfo(Z.dtype).eps * (data.row_squares.mean() + (factors.offset**2).sum())
    errors = lax.cond(
        rounding < 4e-3 * noise_scale**2,
        lambda: errors,
        lambda: (residual(data, factors._replace(Z=Z)) ** 2).sum(1),
    )
    return Z, shard.real(errors)


def _scan_complete(
    data: Data, factors: Factors, threshold: Array, shard: Shard
) -> tuple[Array, Array]:
    """The scan as the solution of a triangular system.

    With the thresholds drawn, slot k depends on the new slots before it and the old ones after
    it. Substituting all slots at once settles at least one more slot a round, and ends on the very
    matrix that the scan gives. It takes as many rounds as the longest chain of flips in one row,
    which is far fewer than there are slots, and each round is one matrix product.
    """
    old, A, offset = factors
    gram = dot(A, A.T)
    alone = dot(data.X, A.T) - (dot(A, offset) + jnp.diag(gram) / 2)
    margin = alone - dot(old, jnp.tril(gram, -1)) - threshold
    earlier = jnp.triu(gram, 1)

    def substitute(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        rounds, Z, _, _ = carry
        overlap = dot(Z, earlier)
        new = (margin > overlap).astype(Z.dtype)
        new = jnp.where(shard.sum(new.max(0)) > 0, new, old)
        return rounds + 1, new, overlap, shard.sum(abs(new - Z).max()) > 0

    _, Z, overlap, _ = lax.while_loop(
        lambda carry: carry[3] & (carry[0] <= old.shape[1]),
        substitute,
        (jnp.array(0), old, old, jnp.array(True)),
    )
    unexplained = data.row_squares - 2 * dot(data.X, offset) + dot(offset, offset)
    return Z, unexplained - 2 * (Z * (alone - overlap)).sum(1)


def _scan_missing(
    data: Data, observed: Array, factors: Factors, threshold: Array, shard: Shard
) -> tuple[Array, Array]:
    Z, A, _ = factors
    threshold = threshold - (Z - 0.5) * dot(observed, (A**2).T)

    def visit(R: Array, slot: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        old, feature, threshold = slot
        new = (dot(R, feature) > threshold).astype(R.dtype)
        new = jnp.where(shard.sum(new.max()) > 0, new, old)
        return R - observed * jnp.outer(new - old, feature), new

    R, slots = lax.scan(visit, residual(data, factors), (Z.T, A, threshold.T))
    return slots.T, (R**2).sum(1)


# A and the offset given Z


def draw_features(
    seed: rng.Seed, data: Data, factors: Factors, scales: Scales, shard: Shard
) -> Factors:
    """Redraw A, and the offset unless it is fixed."""
    if data.observed is None:
        return _features_complete(seed, data, factors, scales, shard)
    return _features_missing(seed, data, data.observed, factors, scales, shard)


def _inverse_root(precision: Array) -> Array:
    """The inverse of the Cholesky factor, by elimination.

    LAPACK's triangular solve wakes BLAS threads that go on spinning, and on two cores that halves
    the speed of the matrix products that follow.
    """
    size = len(precision)

    def eliminate(k: Array, rows: Array) -> Array:
        pivot = rows[k] * lax.rsqrt(rows[k, k])
        index = jnp.arange(size)[:, None]
        return jnp.where(index == k, pivot, rows - (index > k) * jnp.outer(pivot[:size], pivot))

    return lax.fori_loop(0, size, eliminate, jnp.hstack([precision, jnp.eye(size)]))[:, size:]


def _features_complete(
    seed: rng.Seed, data: Data, factors: Factors, scales: Scales, shard: Shard
) -> Factors:
    """One joint draw, with the offset as a last feature that every row holds."""
    Z, A, offset = factors
    gram, cross, sums = shard.sum((dot(Z.T, Z), dot(Z.T, data.X), data.column_sums))
    prior = jnp.full(len(A), (scales.noise / scales.feature) ** 2)
    pull = -prior[:, None] * A
    if scales.offset is not None:
        counts = jnp.diag(gram)[None]
        gram = jnp.block([[gram, counts.T], [counts, jnp.full((1, 1), shard.num_rows, Z.dtype)]])
        cross, A = jnp.vstack([cross, sums]), jnp.vstack([A, offset])
        prior = jnp.append(prior, (scales.noise / scales.offset) ** 2)
        pull = jnp.vstack([pull, prior[-1] * (scales.offset_loc - offset)])
    # Equal slots can make the precision singular in floating point. A ridge mends that, and the
    # step stays exact: the ridge is the precision of an auxiliary noisy copy of A, drawn here too.
    ridge = 100 * jnp.finfo(A.dtype).eps * jnp.diag(gram)
    inverse = _inverse_root(gram + jnp.diag(prior + ridge))
    noise = scales.noise * rng.normal(seed, (2, *A.shape))
    slope = cross - dot(gram, A) + pull + jnp.sqrt(ridge)[:, None] * noise[0]
    A = A + dot(inverse.T, dot(inverse, slope) + noise[1])
    return Factors(Z, A, offset) if scales.offset is None else Factors(Z, A[:-1], A[-1])


def _features_missing(
    seed: rng.Seed, data: Data, observed: Array, factors: Factors, scales: Scales, shard: Shard
) -> Factors:
    """Each feature in turn, jointly with the offset, which it would otherwise have to drag."""
    Z, A, offset = factors
    prior = (scales.noise / scales.feature) ** 2
    # A fixed offset is one of infinite prior precision, and so of zero variance.
    offset_prior = 0.0 if scales.offset is None else (scales.noise / scales.offset) ** 2
    cells = shard.sum(observed.sum(0))
    variance = 0.0 if scales.offset is None else 1 / (cells + offset_prior)

    def visit(
        carry: tuple[Array, ...], slot: tuple[Array, Array, Array, Array]
    ) -> tuple[tuple[Array, ...], Array]:
        # The last slot's change reaches R only now. Applied at once, XLA fuses its arithmetic
        # into the pass over R, which then runs twenty times slower.
        R, sums, offset, z, step, shift = carry
        R = R - observed * (jnp.outer(z, step) + shift)
        z, feature, held, noise = slot
        offset_slope = sums + offset_prior * (scales.offset_loc - offset)
        share = held * variance
        precision = prior + held * (1 - share)
        slope = shard.sum(dot(z, R)) - prior * feature - share * offset_slope
        step = slope / precision + noise[0] * lax.rsqrt(precision)
        shift = variance * offset_slope - share * step + noise[1] * jnp.sqrt(variance)
        sums = sums - held * step - cells * shift
        return (R, sums, offset + shift, z, step, shift), feature + step

    R, zero = residual(data, factors), jnp.zeros_like(offset)
    noise = scales.noise * rng.normal(seed, (len(A), 2, A.shape[1]))
    start: tuple[Array, ...] = (R, shard.sum(R.sum(0)), offset, Z[:, 0], zero, zero)
    carry, A = lax.scan(visit, start, (Z.T, A, shard.sum(dot(Z.T, observed)), noise))
    return Factors(Z, A, carry[2])


# Features that one row holds


def row_residuals(data: Data, factors: Factors, rows: Array) -> tuple[Array, Array]:
    """The residuals of some rows, and which of their cells are observed."""
    R = data.X[rows] - dot(factors.Z[rows], factors.A) - factors.offset
    observed = jnp.ones_like(R) if data.observed is None else data.observed[rows]
    return R * observed, observed


def singleton_log_ratio(error: Array, cells: Array, others: Array, scales: Scales) -> Array:
    """What a row gains from one more feature of its own, with all its own features integrated out.

    `error` is its squared residual without them, and `others` is how many it already has.
    """
    variance = scales.noise**2 + others * scales.feature**2
    extra = scales.feature**2
    return (
        error * extra / (variance * (variance + extra)) - cells * jnp.log1p(extra / variance)
    ) / 2


def draw_singletons(
    seed: rng.Seed, R: Array, observed: Array, together: Array, scales: Scales
) -> tuple[Array, Array]:
    """Features for the slots that one row holds, and the residuals that they leave.

    `R` has each slot's row's residual without them; `together[j, k]` is 1 if one row holds both.
    The draw corrects a draw from the prior by the gap between it and the data.
    """
    draw, noise = rng.normal(seed, (2, *R.shape))
    draw = scales.feature * draw
    first = together.argmax(1)  # slots of one row must share one draw of its noise
    gap = observed * (R - dot(together, draw) - scales.noise * noise[first])
    variance = scales.noise**2 + together.sum(1, keepdims=True) * scales.feature**2
    features = draw + scales.feature**2 / variance * gap
    return features, R - observed * dot(together, features)
