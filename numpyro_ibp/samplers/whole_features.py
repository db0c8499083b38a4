"""Birth, death, split and merge under any model, through its log density alone.

A move joins a small state, in which slot j is empty, to a large one. In a birth, rows take up j.
In a split, rows of a slot k take j instead of k, or as well. Which rows do so is guided by a launch
state (Jain and Neal 2007), fitted to one anchor row. The two slots' values are carried from a
Gaussian approximation of their law in one state to that in the other. Neither the launch state nor
the approximations see those values, so a move and its reverse share them.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import ByEntry, Fn, Seed

_KEEP, _INSTEAD, _AS_WELL = range(3)  # what a row does with slot j
# These shape only the proposal, so any values keep the move exact.
_NEWTON_STEPS = 6
_NUDGE = 0.02  # for differences of gradients, well above their rounding in float32
_SUREST = 12.0  # log odds of a row's choice; a row that the launch misjudges costs no more
# A launch cannot tell twins apart. So of the splits and merges, a quarter give the rows these log
# odds, for two slots with the same rows, and a quarter those, for two with the same values.
_SAME_ROWS = (0.0, 0.0, 4.0)
_SAME_VALUES = (0.0, 0.0, -4.0)


class State(NamedTuple):
    Z: ByEntry
    features: Array  # (slots, values), unconstrained
    weights: tuple  # arrays like Z, unconstrained


class _Gaussian(NamedTuple):
    """Of two slots' values. A column's precision is RᵀR, for R = [[first, cross], [0, second]]."""

    mean: Array
    first: Array
    cross: Array
    second: Array

    def standardise(self, pair: Array) -> Array:
        a, b = pair - self.mean
        return jnp.stack([self.first * a + self.cross * b, self.second * b])

    def solve(self, noise: Array) -> Array:
        b = noise[1] / self.second
        return jnp.stack([(noise[0] - self.cross * b) / self.first, b])


def _laplace(log_density: Fn, start: Array, reach: Array) -> _Gaussian:
    """Newton's method, as if the columns were independent. Any result would keep the move exact."""
    nudges = _NUDGE * jnp.eye(3, 2, -1)[:, :, None]

    def step(_: Array, old: _Gaussian) -> _Gaussian:
        slopes = jnp.nan_to_num(lax.map(jax.grad(log_density), old.mean + nudges))
        bends = (slopes[0] - slopes[1:]) / _NUDGE
        first, alone = (jnp.sqrt(jnp.clip(abs(bends[i, i]), 1e-4, 1e20)) for i in range(2))
        cross = jnp.clip(bends[0, 1] / first, -0.9999 * alone, 0.9999 * alone)
        new = _Gaussian(old.mean, first, cross, jnp.sqrt(alone**2 - cross**2))
        pull = slopes[0, 0] / first
        change = new.solve(jnp.stack([pull, (slopes[0, 1] - cross * pull) / new.second]))
        return new._replace(mean=old.mean + jnp.clip(change, -reach, reach))

    return lax.fori_loop(0, _NEWTON_STEPS, step, _Gaussian(start, *[start[0]] * 3))


def _squared_cosines(rows: Array) -> Array:
    rows = rows / (jnp.linalg.norm(rows, axis=1, keepdims=True) + 1e-20)
    return (rows @ rows.T) ** 2


def _choices(state: State, grow: Array, paired: Array) -> Array:
    """The chance of picking each j and k. Rare features die oftener, and alike ones merge."""
    counts = state.Z.sum(0)
    same = jnp.eye(state.Z.shape[1], dtype=bool)
    used = counts > 0
    alike = jnp.maximum(_squared_cosines(state.features), _squared_cosines(state.Z.T * 1.0))
    shrink = used[:, None] * jnp.where(paired, 0.02 + alike**2, 1 / jnp.maximum(counts, 1))
    odds = jnp.where(grow, ~used[:, None], shrink) * jnp.where(paired, used & ~same, same)
    return odds / jnp.maximum(odds.sum(), 1e-20)


def _pick(seed: Seed, odds: Array) -> Array:
    noise = -jnp.log(-jnp.log(rng.uniform(seed, odds.shape)))
    return (jnp.log(odds) + noise).argmax()


def step(
    seed: Seed, state: State, density: Callable[[State], Array], terms: Callable[[State], Array]
) -> tuple[State, Array]:
    """A proposed state, and whether it is accepted.

    :param density: gives a vector that sums to a state's log density.
    :param terms: gives each row's log likelihood. It only guides the proposal.
    """
    seeds = rng.stream(seed)
    rows, slots = state.Z.shape
    coins = rng.uniform(next(seeds), (3,))
    grow = coins[0] < 0.5
    paired = coins[1] < 0.5
    chances = _choices(state, grow, paired)
    j, k = jnp.divmod(_pick(next(seeds), chances), slots)

    def exchanged(state: State, where: Array) -> State:
        def swap(V: Array) -> Array:
            return jnp.where(where[:, None], V.at[:, j].set(V[:, k]).at[:, k].set(V[:, j]), V)

        return State(swap(state.Z), state.features, tuple(map(swap, state.weights)))

    def with_pair(state: State, pair: Array) -> State:
        return state._replace(features=state.features.at[k].set(pair[1]).at[j].set(pair[0]))

    held = state.Z[:, j] > 0
    present = held * jnp.where(paired & (state.Z[:, k] == 0), _INSTEAD, _AS_WELL)
    small = exchanged(state, present == _INSTEAD)
    small = small._replace(Z=small.Z.at[:, j].set(0))

    def enlarged(options: Array) -> State:
        new = exchanged(small, options == _INSTEAD)
        return new._replace(Z=new.Z.at[:, j].max((options == _AS_WELL).astype(new.Z.dtype)))

    others = ((jnp.arange(slots) != j) & (jnp.arange(slots) != k))[:, None]
    centre = (state.features * others).sum(0) / (others.sum() + 1)
    reach = 1 + 2 * jnp.sqrt(((state.features - centre) ** 2 * others).mean())
    open_rows = ~paired | (small.Z[:, k] > 0)
    is_anchor = jnp.arange(rows) == _pick(next(seeds), 1.0 * jnp.where(grow, open_rows, held))

    def allot(launch: Array) -> tuple[Array, Array]:
        """Each row's option in the large state, and the log probability of them all."""
        each = jnp.arange(3)
        logits = lax.map(lambda x: terms(with_pair(enlarged(x * open_rows), launch)), each).T
        logits = jnp.nan_to_num(logits - logits[:, :1]) - jnp.array([0, 0, 2.0])
        logits = jnp.maximum(logits - logits.max(1, keepdims=True), -_SUREST)
        blind = jnp.where(coins[1] < 0.125, jnp.array(_SAME_ROWS), jnp.array(_SAME_VALUES))
        logits = jnp.where(coins[1] < 0.25, blind, logits)
        allowed = jnp.stack([~is_anchor, open_rows & paired, open_rows], 1)
        logits = jax.nn.log_softmax(jnp.where(allowed, logits, -jnp.inf))
        options = jnp.where(grow, rng.categorical(next(seeds), logits), present)
        return options, jnp.take_along_axis(logits, options[:, None], 1).sum()

    def approximate(carry: tuple[Array, Array], turn: Array) -> tuple[tuple, _Gaussian]:
        """For the launch, the large state and the small one in turn, so that it compiles once."""
        given = enlarged(carry[0] * (turn < 2))
        found = _laplace(
            lambda x: density(with_pair(given, x)).sum(), jnp.stack([centre] * 2), reach
        )
        return lax.cond(turn == 0, allot, lambda _: carry, found.mean), found

    first = is_anchor * jnp.where(paired, _INSTEAD, _AS_WELL), jnp.zeros(())
    (options, log_allotment), laws = lax.scan(approximate, first, jnp.arange(3))
    old, new = (jax.tree.map(lambda x, i=i: x[i], laws) for i in (1 + grow, 2 - grow))
    pair = new.mean + new.solve(old.standardise(state.features[jnp.stack([j, k])]))
    stretch = jnp.log(old.first / new.first) + paired * jnp.log(old.second / new.second)
    proposed = with_pair(enlarged(options * grow), pair)

    anchors = jnp.log(open_rows.sum() / (options != _KEEP).sum())
    ratio = jnp.log(_choices(proposed, ~grow, paired)[j, k] / chances[j, k]) + stretch.sum()
    ratio += jnp.where(grow, 1, -1) * (anchors - log_allotment)
    both = lax.map(density, jax.tree.map(lambda *x: jnp.stack(x), state, proposed))
    return proposed, (chances[j, k] > 0) & (jnp.log(coins[2]) < ratio + (both[1] - both[0]).sum())
