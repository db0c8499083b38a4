"""Redrawing the paths of two slots together, under a Markov prior (Valera and others 2015).

Where one feature could stand in for another over a stretch of rows, neither path can change alone.
A row's weights are held, and those of the slots that it lacks are drawn from their prior.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import Arrays, BySlot, Pair, Seed, T
from numpyro_ibp.likelihoods import weighted
from numpyro_ibp.likelihoods.cells import Side, masked
from numpyro_ibp.process.odds import SlotOdds
from numpyro_ibp.samplers import paths, slots
from numpyro_ibp.samplers.shear import likeness

ON = (np.arange(4) >> np.array([[1], [0]])) & 1  # whether each of the two is, in each state


class Cells(NamedTuple, Generic[T]):
    """A likelihood, through some state such as the residuals. Changes are (2, rows) of weights."""

    state: T
    # (state, pair, changes) -> each row's gain from the second change, the first, and both
    gains: Callable[[T, Array, Array], Arrays]
    moved: Callable[[T, Array, Array], T]


def gaussian_cells(side: Side, R: Array, features: Array, precisions: Pair) -> Cells[Array]:
    """As `weighted.scan` takes them."""

    def gains(R: Array, pair: Array, changes: Array) -> Arrays:
        slopes, overlaps = weighted.moments(side, R, features[pair], precisions[1])
        first, second = changes * (slopes - overlaps[::2] * changes / 2)
        both = first + second - overlaps[1] * changes[0] * changes[1]
        return tuple(precisions[0] * x for x in (second, first, both))

    def moved(R: Array, pair: Array, changes: Array) -> Array:
        return R - masked(side, side.thin_product(changes, features[pair]))

    return Cells(R, gains, moved)


def propose(seed: Seed, odds: SlotOdds, pair: Array, gains: Array) -> Array:
    """Each row's state, given the log likelihood of each of the four."""
    assert odds.stays is not None and odds.starts is not None
    first, second = (paths.moves_of(odds.logits[k], odds.stays[k]) for k in pair)
    return paths.draw(seed, gains, jnp.kron(first, second), odds.starts)


def log_births(odds: SlotOdds, counts: BySlot, pair: Array, new: Array) -> Array:
    """The log ratio of the prior to what `propose` takes it for, at the pair's new counts."""
    born = jnp.sign(new) - jnp.sign(counts[pair])
    free = (counts == 0).sum()
    placements = lax.lgamma(1.0 + free - born.sum()) - lax.lgamma(1.0 + free)
    chance = jnp.log(slots.open_chance(odds, len(jnp.asarray(odds.starts))))
    return (born * (odds.birth[pair] - odds.logits[pair] - chance)).sum() + (
        odds.pooled * placements
    )


def matching(seed: Seed, opened: BySlot) -> tuple[Array, Array, Array]:
    """The open slots in random pairs: the pairs, which of their slots are open, and how many."""
    order = jnp.argsort(rng.uniform(seed, opened.shape) - opened)
    places = np.arange(len(order) + len(order) % 2).reshape(-1, 2)
    return order[places % len(order)], opened.sum() > places, (opened.sum() + 1) // 2


def _visit(
    seed: Seed,
    cells: Cells[T],
    odds: SlotOdds,
    pair: Array,
    old: Array,
    weights: Array,
    live: Array,
) -> Array:
    """New paths for the slots that are `live`. Any other stays off."""
    gains = cells.gains(cells.state, pair, jnp.where(old, -weights, weights))
    flips = (2 * old[0] + old[1]) ^ jnp.arange(4)[:, None]
    by_state = jnp.select([flips == i + 1 for i in range(3)], list(gains), 0)
    allowed = (live[:, None] >= ON).all(0)[:, None]
    states = propose(seed, odds, pair, jnp.where(allowed, by_state, -jnp.inf))
    return jnp.stack([states > 1, states % 2 > 0])


def sweep(
    seed: Seed, cells: Cells[T], Z: Array, counts: BySlot, odds: SlotOdds, opened: BySlot
) -> tuple[T, Array, BySlot]:
    """Without weights: every open slot once, with births and deaths. Z is slots by rows."""
    seeds = rng.stream(seed)
    pairs, live, turns = matching(next(seeds), opened)

    def visit(i: Array, carry: tuple[T, Array, BySlot]) -> tuple[T, Array, BySlot]:
        state, Z, counts = carry
        pair = pairs[i]
        old = Z[pair] & live[i, :, None]
        now = cells._replace(state=state)
        new = _visit(rng.fold(next(seeds), i), now, odds, pair, old, jnp.ones(()), live[i])
        change = new.sum(1) - old.sum(1)
        log_ratio = log_births(odds, counts, pair, counts[pair] + change)
        accept = jnp.log(rng.uniform(rng.fold(next(seeds), i))) < log_ratio
        flips = accept & (new != old)
        Z = Z.at[pair[0]].set(Z[pair[0]] ^ flips[0])
        Z = Z.at[pair[1]].set(Z[pair[1]] ^ flips[1])
        state = cells.moved(state, pair, flips * (1.0 - 2 * old))
        return state, Z, counts.at[pair].add(accept * change)

    return lax.fori_loop(0, turns, visit, (cells.state, Z, counts))


def trade(
    seed: Seed,
    cells: Cells[T],
    Z: Array,
    held: Array,
    features: Array,
    odds: SlotOdds,
    fresh: Callable[[Seed], Array],
) -> tuple[T, Array, Array]:
    """A few pairs of alike features, which stay in use. Returns the state, Z and Z ⊗ V.

    :param fresh: gives weights from their prior, for two slots.
    """
    seeds = rng.stream(seed)
    counts = Z.sum(1)
    chances = likeness(counts, features)

    def visit(i: Array, carry: tuple[T, Array, Array]) -> tuple[T, Array, Array]:
        state, Z, held = carry
        races = chances / -jnp.log(rng.uniform(rng.fold(next(seeds), i), chances.shape))
        pair = jnp.stack(jnp.divmod(races.argmax(), len(Z)))
        old = Z[pair]
        weights = jnp.where(old, held[pair], fresh(rng.fold(next(seeds), i)))
        now = cells._replace(state=state)
        new = _visit(rng.fold(next(seeds), i), now, odds, pair, old, weights, jnp.ones(2, bool))
        new = jnp.where(new.any(1).all(), new, old)
        state = cells.moved(state, pair, new * weights - held[pair])
        return state, Z.at[pair].set(new), held.at[pair].set(new * weights)

    # One pair for every four features adds about a third to the cost of a sweep.
    return lax.fori_loop(0, ((counts > 0).sum() + 2) // 4, visit, (cells.state, Z, held))
