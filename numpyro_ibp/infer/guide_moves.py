"""Births, merges and deaths while `AutoIBP` trains, judged by the bound (Hughes and Sudderth 2013).

A move is tried on a copy of the guide, which is then refitted. So is a copy with no move, on the
same random numbers. Only the optimiser can change SVI's parameters, so a move that wins becomes a
target for the discrete sites' odds: they are pulled there, and meanwhile the other sites train as
if they had arrived.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.optim import Adam

from numpyro_ibp.infer.guide_families import log_odds, sure
from numpyro_ibp.tracing.program import Values

# Moves are tried at these steps. The gaps grow, so that their share of the time does not.
_WHEN = 100 * 5 ** np.arange(8)
# A refit's rate falls so that it can reverse a sure entry. The odds wait for the continuous sites
# in its first eighth, and its last quarter is judged.
_RATES = np.geomspace(0.3, 0.02, 80)
_ARRIVED = 0.05  # a probability this near its target is left to the bound's own gradient

# (key, parameters, each matrix's priority among its slots) -> the loss and its gradient
Gradient = Callable[[Array, Values, Values], tuple[Array, Values]]


class Matrix(NamedTuple):
    """A site whose slots can be moved, by the names of the guide's parameters."""

    name: str
    odds: str
    slots: tuple[tuple[str, str, int], ...]  # the location, scale and slot axis of each other site


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Training:
    """What SVI carries between steps for `IBP_ELBO`, as a mutable site of the guide."""

    step: Array
    failures: Array  # the share of recent steps whose gradient was not finite
    moving: Array
    targets: Values  # for the odds, while `moving`
    matrices: tuple[Matrix, ...] = field(metadata={"static": True})
    normals: tuple[tuple[str, str], ...] = field(metadata={"static": True})  # locations and scales

    shape = ()  # NumPyro's `scan` asks for that of every site's value

    def tried(self, key: Array, gradient: Gradient, params: Values) -> "Training":
        """With the target of any moves that raise the bound, if it is time to try some."""
        names = [*self.targets, *(name for pair in self.normals for name in pair)]
        if not self.matrices or not params.keys() >= set(names):
            return self
        own = {name: x for name, x in self.ahead(params).items() if name in names}

        def search() -> Training:
            best, moved = _search(key, gradient, self, own)
            targets = {name: jnp.where(moved, best[name], x) for name, x in self.targets.items()}
            return replace(self, moving=self.moving | moved, targets=targets)

        return lax.cond((self.step == _WHEN).any(), search, lambda: self)

    def ahead(self, params: Values) -> Values:
        """The parameters as they will be once the odds have arrived."""
        return params | {
            name: jnp.where(self.moving, x, params[name])
            for name, x in self.targets.items()
            if name in params
        }

    def pulled(self, params: Values, slopes: Values) -> tuple["Training", Values]:
        """After a step, and the gradient with a pull towards the targets for the odds."""
        slopes = dict(slopes)
        far = jnp.array(False)
        for name in (name for name in self.targets if name in params):
            most = sure(params[name].shape)
            now, target = (log_odds(x[name]).clip(-most, most) for x in (params, self.targets))
            # Adam would slow down under a pull that weakened on the way.
            slopes[name] = jnp.where(self.moving, most * (now - target).clip(-1, 1), slopes[name])
            far |= (abs(jax.nn.sigmoid(now) - jax.nn.sigmoid(target)) > _ARRIVED).any()
        return replace(self, step=self.step + 1, moving=self.moving & far), slopes


def _probs(params: Values, matrix: Matrix) -> Array:
    return jax.nn.sigmoid(log_odds(params[matrix.odds]))


def _used(params: Values, matrix: Matrix) -> Array:
    return _probs(params, matrix).sum(0) > 0.5


def _with_slot(params: Values, matrix: Matrix, k: Array, odds: Array) -> Values:
    return params | {matrix.odds: params[matrix.odds].at[:, k].set(odds)}


def _emptied(params: Values, matrix: Matrix, k: Array) -> Values:
    return _with_slot(params, matrix, k, -jnp.arcsinh(sure(params[matrix.odds].shape)))


def _birth(matrix: Matrix, key: Array, params: Values, fitted: Values) -> tuple[Values, Array]:
    """A random half of the rows take up a spare slot, whose values are as sure as any slot's."""
    k = _probs(fitted, matrix).sum(0).argmin()
    sides = jax.random.rademacher(key, params[matrix.odds].shape[:1], params[matrix.odds].dtype)
    params = _with_slot(params, matrix, k, sides)
    for _, scale, axis in matrix.slots:
        scales = jnp.moveaxis(params[scale], axis, 0).at[k].min(fitted[scale].min(axis))
        params[scale] = jnp.moveaxis(scales, 0, axis)
    return params, k


def _merge(matrix: Matrix, key: Array, params: Values, fitted: Values) -> tuple[Values, Array]:
    """Of the two slots whose rows, or whose values, are most alike."""
    probs = _probs(fitted, matrix)
    tables = [probs.T, *(jnp.moveaxis(fitted[loc], axis, 0) for loc, _, axis in matrix.slots)]
    tables = [x.reshape(len(x), -1) for x in tables if x.size > len(x)]
    alike = jnp.nanmax(jnp.stack([jnp.corrcoef(x) for x in tables]), 0)
    counts = probs.sum(0) * _used(fitted, matrix)
    rank = jnp.argsort(jnp.argsort(counts))
    pairs = (rank[:, None] > rank) & (counts > 0)  # the smaller joins the larger
    j, k = jnp.divmod(jnp.where(pairs, jnp.nan_to_num(alike), -2).argmax(), len(counts))
    odds = params[matrix.odds]
    return _emptied(
        _with_slot(params, matrix, j, jnp.maximum(odds[:, j], odds[:, k])), matrix, k
    ), j


def _death(matrix: Matrix, key: Array, params: Values, fitted: Values) -> tuple[Values, Array]:
    """Of the slot that says least about which rows hold it."""
    probs = _probs(fitted, matrix)

    def entropy(p: Array) -> Array:
        return jax.scipy.special.entr(p) + jax.scipy.special.entr(1 - p)

    information = entropy(probs.mean(0)) - entropy(probs).mean(0)
    k = jnp.where(_used(fitted, matrix), information, jnp.inf).argmin()
    return _emptied(params, matrix, k), k


def _refit(
    key: Array, gradient: Gradient, state: Training, start: Values, first: Values, units: Values
) -> tuple[Values, Array]:
    """By Adam, with each site's steps in its `units`. Returns the losses that are judged too."""
    adam = Adam(lambda i: jnp.asarray(_RATES, float)[i], b2=0.9)
    scales = {scale for _, scale in state.normals}

    def at(steps: Values) -> Values:
        return {
            name: x * jnp.exp(steps[name]) if name in scales else x + units[name] * steps[name]
            for name, x in start.items()
        }

    def step(carry: tuple, i: Array) -> tuple[tuple, Array]:
        params, back = jax.vjp(at, adam.get_params(carry))
        loss, slopes = gradient(jax.random.fold_in(key, i), params, first)
        (slopes,) = back({name: slopes[name] for name in start})
        slopes |= {name: slopes[name] * (i >= len(_RATES) // 8) for name in state.targets}
        return adam.update(slopes, carry), loss

    zeros = jax.tree.map(jnp.zeros_like, start)
    end, losses = lax.scan(step, adam.init(zeros), jnp.arange(len(_RATES)))
    return at(adam.get_params(end)), losses[-len(_RATES) // 4 :]


def _search(
    key: Array, gradient: Gradient, state: Training, params: Values
) -> tuple[Values, Array]:
    """Take the best move for as long as one gains. Returns the result, and whether any did."""
    kinds = (_birth, 1), (_merge, -1), (_death, -1)  # with the change in the number of features
    tries = [(i, *kind) for i in range(len(state.matrices)) for kind in kinds]

    def count(params: Values) -> Array:
        return jnp.stack([_used(params, x).sum() for x in state.matrices])

    def proposal(which: int, key: Array, start: Values, fitted: Values) -> tuple[Values, Values]:
        """With the slots in the order in which they get gradients: the moved one, then the used."""
        first = {x.name: 1 * _used(start, x) for x in state.matrices}
        if which < 0:
            return start, first
        i, move, _ = tries[which]
        matrix = state.matrices[i]
        start, k = move(matrix, key, start, fitted)
        return start, first | {matrix.name: first[matrix.name].at[k].set(2)}

    def round_(carry: tuple[Values, Array, Array]) -> tuple[Values, Array, Array]:
        start, done, _ = carry
        move_key, fit_key = jax.random.split(jax.random.fold_in(key, done))
        bounds = {name: jnp.arcsinh(sure(x.shape)) for name, x in state.targets.items()}
        start = start | {name: start[name].clip(-x, x) for name, x in bounds.items()}
        # Adam's steps have one size. Measured in posterior deviations, one size suits all sites.
        units = dict.fromkeys(state.targets, jnp.asarray(2.0))
        for loc, scale in state.normals:
            units[loc] = jnp.minimum(5 * start[scale], jnp.maximum(start[scale], 1))
        branches = [partial(proposal, which) for which in range(-1, len(tries))]

        def attempt(control: Values, i: Array) -> tuple[Values, tuple[Values, Array]]:
            moved, first = lax.switch(i, branches, move_key, start, control)
            end, losses = _refit(fit_key, gradient, state, moved, first, units)
            return jax.tree.map(partial(jnp.where, i == 0), end, control), (end, losses)

        ends, losses = lax.scan(attempt, start, jnp.arange(len(branches)))[1]
        gains = losses[0] - losses[1:]
        margins = gains.mean(1) - 3 * gains.std(1) / math.sqrt(gains.shape[1])
        counts = jax.vmap(count)(ends)
        # A refit may undo its move, and then differs from the control by chance alone.
        lasted = [
            sign * (counts[n, i] - counts[0, i]) > 0 for n, (i, _, sign) in enumerate(tries, 1)
        ]
        margins = jnp.where(jnp.stack(lasted) & jnp.isfinite(margins), margins, 0)
        gained = margins.max() > 0
        best = {k: jnp.where(gained, x[1 + margins.argmax()], start[k]) for k, x in ends.items()}
        return best, done + gained, gained

    slots = sum(params[x.odds].shape[1] for x in state.matrices)
    begin = params, jnp.zeros((), int), jnp.array(True)
    best, done, _ = lax.while_loop(lambda carry: carry[2] & (carry[1] < slots), round_, begin)
    return best, done > 0
