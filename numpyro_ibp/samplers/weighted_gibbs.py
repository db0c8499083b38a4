"""The tuned Gibbs sweep for X = (Z ⊗ V)(A ⊗ Yᵀ) + offset + row offset + Gaussian noise.

Each entry of Z is drawn with its weight integrated out, and likewise each entry of Y. The feature
of an empty slot is a draw from its prior, and a birth is a row's taking it up with a weight to fit.
`state` and `priors` are keyed by role; Y and the offsets may be absent.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from numpyro_ibp import rng
from numpyro_ibp.likelihoods import weighted
from numpyro_ibp.likelihoods.cells import Cells, Side, masked
from numpyro_ibp.likelihoods.conjugate import Normal
from numpyro_ibp.samplers import rescale, slots
from numpyro_ibp.shard import Shard

State = dict[str, Array]


def _factors(state: State) -> tuple[Array, Array]:
    features = state["A"] * state["Y"].T if "Y" in state else state["A"]
    return (state["Z"] * state["V"]).T, features


def residual(cells: Cells, state: State, shard: Shard) -> Array:
    """Laid out for the columns."""
    side, (held, features) = cells.columns, _factors(state)
    R = side.values - side.product(features, held)
    if "offset" in state:
        R -= side.own(state["offset"])
    if "row_offset" in state:
        R -= side.other(state["row_offset"].ravel())
    return shard.real(masked(side, R))


def errors(cells: Cells, R: Array, shape: tuple[int, ...], shard: Shard) -> tuple[Array, Array]:
    """Squared residuals and numbers of cells, summed to the noise's shape. R is by rows."""
    by_rows = shape[1:] == (1,)
    side = cells.rows if by_rows else cells.columns
    R = R if by_rows else side.adopt(R)
    seen = shard.real(jnp.ones_like(R)) if side.stored is None else side.stored
    parts = side.total(R**2), side.total(seen)
    return shard.sum(tuple(x.reshape(shape) if shape else x.sum() for x in parts))


def _offset(
    seed: rng.Seed,
    side: Side,
    R: Array,
    old: Array,
    prior: Normal,
    lines: Array,
    precisions: tuple[Array, Array],
    total: Callable[[Any], Any],
) -> tuple[Array, Array]:
    """An offset is a slot in which the other side's values are all 1."""

    def draw(_: None, k: Array, slope: Array, curvature: Array) -> tuple[None, tuple[Array, None]]:
        noise = rng.normal(seed, slope.shape)
        return None, (weighted.slab(slope, curvature, prior, noise)[1], None)

    own = old.ravel()[None]
    R, _, (new, _) = weighted.scan(side, R, own, lines[None], precisions, draw, total=total)
    return R, new.reshape(old.shape)


def step(
    seed: rng.Seed,
    cells: Cells,
    state: State,
    counts: Array,
    priors: Mapping[str, Any],
    noise_scale: Array,
    odds: slots.SlotOdds,
    shard: Shard,
) -> tuple[State, Array, tuple[Array, Array]]:
    """Returns the state, the slots' counts and `errors`. V is stale where Z is 0."""
    state, (held, features), seeds = dict(state), _factors(state), rng.stream(seed)
    precision, one = jnp.ravel(noise_scale**-2), jnp.ones(())
    by_row, by_column = (precision, one) if noise_scale.shape[1:] == (1,) else (one, precision)

    def draw_feature(_: None, k: Array, slope: Array, curvature: Array) -> tuple[None, Any]:
        noise = rng.normal(rng.fold(next(seeds), k), slope.shape)
        gain, value = weighted.slab(slope, curvature, priors["A"], noise)
        if "Y" not in state:
            return None, (value, None)
        on = gain + priors["Y"][k] + rng.logistic(rng.fold(next(seeds), k), slope.shape) > 0
        return None, (on * value, on)

    side, precisions = cells.columns, (by_column, by_row)
    R, _, (features, Y) = weighted.scan(
        side,
        residual(cells, state, shard),
        features,
        held,
        precisions,
        draw_feature,
        total=shard.sum,
    )
    if "offset" in state:
        ones = shard.real(jnp.ones(held.shape[1]))
        R, state["offset"] = _offset(
            next(seeds), side, R, state["offset"], priors["offset"], ones, precisions, shard.sum
        )

    old = state["Z"].T > 0

    def draw_weights(counts: Array, k: Array, slope: Array, curvature: Array) -> tuple[Array, Any]:
        noise = rng.normal(shard.own(rng.fold(next(seeds), k)), slope.shape)
        gain, value = weighted.slab(slope, curvature, priors["V"], noise)
        on, counts = slots.redraw(rng.fold(next(seeds), k), odds, counts, k, old[k], gain, shard)
        return counts, (on * value, on)

    side, precisions = cells.rows, (by_row, by_column)
    R, counts, (held, Z) = weighted.scan(
        side, side.adopt(R), held, features, precisions, draw_weights, counts
    )
    if "row_offset" in state:
        ones, prior = jnp.ones(features.shape[1]), priors["row_offset"]
        R, state["row_offset"] = _offset(
            next(seeds), side, R, state["row_offset"], prior, ones, precisions, lambda parts: parts
        )

    loc, scale = priors["V"]
    squares, sums = shard.sum(((held**2).sum(1), held.sum(1)))
    factor = rescale.step(
        next(seeds),
        (counts - (features.shape[1] if Y is None else Y.sum(1))).astype(held.dtype),
        {
            2: squares / (2 * scale**2),
            1: -loc * sums / scale**2,
            -2: ((features / priors["A"].scale) ** 2).sum(1) / 2,
        },
    )[:, None]
    state |= {"Z": Z.T, "V": (held * factor).T, "A": features / factor}
    if Y is not None:
        state["Y"] = Y.T
    return state, counts, errors(cells, R, noise_scale.shape, shard)
