"""The linear-Gaussian likelihood X = Z A + offset + noise, with A ~ Normal(0, feature scale).

Each conditional update comes twice, since complete data needs little more than the products XAᵀ
and ZᵀX. Missing cells are integrated out, never imputed. `samplers.assignments` updates Z.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import (
    ByCell,
    ByColumn,
    ByEntry,
    ByRow,
    BySlot,
    Features,
    Num,
    Scalar,
    Seed,
)
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.likelihoods.cells import dot

Grams = Float[Array, "*#batch slots slots"]
_GRAM_ENTRIES = 2**22  # held at once when each column has its own: 16 MB in float32


class Data(NamedTuple):
    X: ByCell  # less `center`, and zero in missing cells
    observed: ByCell | None  # 0.0 and 1.0, or precisions for pair moves; None if none is missing
    center: ByColumn
    row_squares: ByRow
    row_cells: ByRow  # how many are observed
    column_sums: ByColumn


class Factors(NamedTuple):
    Z: ByEntry  # 0.0 and 1.0
    A: Features
    offset: ByColumn  # less the data's `center`


class Scales(NamedTuple):
    noise: Scalar
    feature: Scalar
    offset: Scalar | None  # the offset's prior scale; None if the offset is fixed
    offset_loc: ByColumn | Scalar  # the offset's prior mean, less the data's `center`


def prepare(X: ByCell, *, complete: bool, centered: bool) -> Data:
    """Statistics of X, in which NaN is missing. Centring keeps sums of squares from cancelling."""
    observed = ~jnp.isnan(X)
    center = jnp.zeros(X.shape[1], X.dtype)
    if centered:
        center = jnp.where(observed, X, 0).sum(0) / jnp.maximum(observed.sum(0), 1)
    X = jnp.where(observed, X - center, 0)
    mask = observed.astype(X.dtype)
    return Data(X, None if complete else mask, center, (X**2).sum(1), mask.sum(1), X.sum(0))


def log_density(error: Array, cells: Array, noise_scale: Num) -> Array:
    """The log density of `cells` values whose squared residuals sum to `error`."""
    return -cells * jnp.log(math.sqrt(2 * math.pi) * noise_scale) - error / (2 * noise_scale**2)


def log_density_change(error: Array, cells: Array, old: Array, new: Array) -> Array:
    """The change in `log_density` with the noise scale, free of the rounding of its huge terms."""
    step = jnp.log1p((new - old) / old)
    return -cells * step - error / (2 * old**2) * jnp.expm1(-2 * step)


def residual(data: Data, factors: Factors) -> ByCell:
    R = data.X - dot(factors.Z, factors.A) - factors.offset
    return R if data.observed is None else R * data.observed


# A and the offset given Z


def inverse_root(gram: Grams, ridge: BySlot) -> Grams:
    """The inverse of the Cholesky factor of gram + diag(ridge), by elimination.

    A pivot is never less than its ridge, nor is it trusted below its own rounding error.
    LAPACK's triangular solve would wake BLAS threads that go on spinning, and on two cores that
    halves the speed of the matrix products that follow.
    """
    size = len(ridge)
    index = jnp.arange(size)[:, None]
    eye = jnp.eye(size, dtype=gram.dtype)
    floor = jnp.maximum(ridge, 4 * jnp.finfo(gram.dtype).eps * (gram * eye).sum(-1))

    def eliminate(k: Array, rows: Array) -> Array:
        pivot = rows[..., k, :] * lax.rsqrt(jnp.maximum(rows[..., k, k], floor[..., k]))[..., None]
        below = rows - (index > k) * pivot[..., :size, None] * pivot[..., None, :]
        return jnp.where(index == k, pivot[..., None, :], below)

    rows = jnp.concatenate([gram + ridge * eye, jnp.broadcast_to(eye, gram.shape)], -1)
    return lax.fori_loop(0, size, eliminate, rows)[..., size:]


def draw_features(
    seed: Seed, data: Data, factors: Factors, scales: Scales, shard: Shard
) -> Factors:
    """Redraw A. For complete data it is one joint draw, with a free offset as a last feature."""
    if data.observed is not None:
        return _in_turn(seed, data, factors, scales, shard)
    Z, A, offset = factors
    gram, cross, sums = shard.sum((dot(Z.T, Z), dot(Z.T, data.X), data.column_sums))
    prior = jnp.full(len(A), (scales.noise / scales.feature) ** 2)
    pull = -prior[:, None] * A
    if scales.offset is not None:
        counts = jnp.diag(gram)[None]
        gram = jnp.block([[gram, counts.T], [counts, jnp.full((1, 1), shard.num_rows, Z.dtype)]])
        cross = jnp.vstack([cross, sums])
        A = jnp.vstack([A, offset])
        prior = jnp.append(prior, (scales.noise / scales.offset) ** 2)
        pull = jnp.vstack([pull, prior[-1] * (scales.offset_loc - offset)])
    # Equal slots can make the precision singular in floating point. A ridge mends that, and the
    # step stays exact: the ridge is the precision of an auxiliary noisy copy of A, drawn here too.
    ridge = 100 * jnp.finfo(A.dtype).eps * jnp.diag(gram)  # well above a pivot's rounding
    inverse = inverse_root(gram, prior + ridge)
    noise = scales.noise * rng.normal(seed, (2, *A.shape))
    slope = cross - dot(gram, A) + pull + jnp.sqrt(ridge)[:, None] * noise[0]
    A = A + dot(inverse.T, dot(inverse, slope) + noise[1])
    return Factors(Z, A, offset) if scales.offset is None else Factors(Z, A[:-1], A[-1])


def _bits(matrix: Array) -> Array:
    """Each column of zeros and ones, packed into words. A half word is exact in float32."""
    padded = jnp.pad(matrix, ((0, -len(matrix) % 32), (0, 0)))
    halves = dot(2.0 ** np.arange(16, dtype=matrix.dtype), padded.reshape(16, -1))
    low, high = halves.astype(jnp.uint32).reshape(2, -1, matrix.shape[1])
    return (low | high << 16).T


def _in_turn(seed: Seed, data: Data, factors: Factors, scales: Scales, shard: Shard) -> Factors:
    """Each feature in turn, jointly with the offset, which it would otherwise have to drag.

    Every column has a Gram matrix of its own. Z is binary, so its entries are counts of bits.
    """
    Z, A, offset = factors
    observed = jnp.asarray(data.observed)
    i, j = np.triu_indices(len(A))
    place = np.zeros((len(A), len(A)), int)
    place[i, j] = place[j, i] = np.arange(len(i))
    slots = _bits(Z)
    pairs = slots[i] & slots[j]
    prior = (scales.noise / scales.feature) ** 2
    # A fixed offset is one of infinite prior precision, and so of zero variance.
    offset_prior = 0.0 if scales.offset is None else (scales.noise / scales.offset) ** 2

    def redraw(columns: tuple[Array, ...]) -> tuple[Array, Array]:
        seen, cross, sums, A, offset, loc, noise = columns
        counts = lax.map(lambda words: lax.population_count(pairs & words).sum(1), seen)
        counts, cells = shard.sum((counts.T, lax.population_count(seen).sum(1)))
        counts = counts.astype(A.dtype)
        cells = cells.astype(A.dtype)
        A = A.T
        held = counts[np.diag(place)]
        variance = 0.0 if scales.offset is None else 1 / (cells + offset_prior)

        def visit(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            A, offset = carry
            errors = sums - (held * A).sum(0) - cells * offset
            pull = offset_prior * (loc - offset)
            share = held[k] * variance
            slope = cross[:, k] - (counts[jnp.asarray(place)[k]] * A).sum(0) - held[k] * offset
            # Where every observed row holds the slot, only the priors tell it from the offset.
            # Differences of rounded terms would then swamp them, or make the precision negative.
            rest = 1.0 if scales.offset is None else (cells - held[k] + offset_prior) * variance
            slope = jnp.where(held[k] == cells, rest * slope, slope - share * errors)
            precision = prior + held[k] * rest
            offset_slope = errors + pull
            step = (slope - prior * A[k] - share * pull) / precision
            step += noise[:, k, 0] * lax.rsqrt(precision)
            shift = variance * offset_slope - share * step + noise[:, k, 1] * jnp.sqrt(variance)
            return A.at[k].add(step), offset + shift

        A, offset = lax.fori_loop(0, len(A), visit, (A, offset))
        return A.T, offset

    width = len(offset)
    cross, sums = shard.sum((dot(Z.T, data.X).T, data.column_sums))
    noise = scales.noise * rng.normal(seed, (width, len(A), 2))
    columns = _bits(observed), cross, sums, A.T, offset, scales.offset_loc + 0 * offset, noise
    parts = -(-width * len(i) // _GRAM_ENTRIES)
    size = -(-width // parts)

    def split(x: Array) -> Array:
        padded = jnp.pad(x, [(0, parts * size - width)] + [(0, 0)] * (x.ndim - 1), mode="edge")
        return padded.reshape(parts, size, *x.shape[1:])

    A, offset = lax.map(redraw, tuple(map(split, columns)))
    return Factors(Z, A.reshape(-1, Z.shape[1])[:width].T, offset.ravel()[:width])


# Features that one row holds


def row_residuals(data: Data, factors: Factors, rows: BySlot) -> tuple[Features, Features]:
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
    gain = error * extra / (variance * (variance + extra))
    return (gain - cells * jnp.log1p(extra / variance)) / 2


def draw_singletons(
    seed: Seed, R: Features, observed: Features, together: Grams, scales: Scales
) -> tuple[Features, Features]:
    """Features for the slots that one row holds, and the residuals that they leave.

    `R` has each slot's row's residual without them; `together[j, k]` is 1 if one row holds both.
    The draw corrects a draw from the prior by the gap between it and the data.
    """
    draw, noise = rng.normal(seed, (2, *R.shape))
    draw = scales.feature * draw
    first = together.argmax(1)  # slots of one row must share one draw of its noise
    gap = observed * (R - dot(together, draw)) - jnp.sqrt(observed) * scales.noise * noise[first]
    variance = scales.noise**2 + together.sum(1, keepdims=True) * scales.feature**2 * observed
    features = draw + scales.feature**2 / variance * gap
    return features, R - observed * dot(together, features)


def weighted_singleton_log_ratio(
    R: Array, precisions: Array, others: Array, scales: Scales
) -> Array:
    """`singleton_log_ratio` where each cell has its own precision, along the last axis."""
    extra = scales.feature**2
    left = precisions / (1 + others[..., None] * extra * precisions)
    return ((R * left) ** 2 * extra / (1 + extra * left) - jnp.log1p(extra * left)).sum(-1) / 2
