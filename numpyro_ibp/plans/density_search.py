"""The search that needs only the model's density: iterated local search.

Each round takes a restart or a move from `slot_moves`, has `settling` run a short chain from it,
and keeps the end if its bound on the evidence is the best so far.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from numpyro_ibp.core import rng
from numpyro_ibp.plans import slot_moves
from numpyro_ibp.plans.settling import Point, Settler
from numpyro_ibp.plans.slot_moves import Arrays, Layout
from numpyro_ibp.plans.starts import on_host, repeat
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import Program, Trace, Values
from numpyro_ibp.tracing.structure import Structure

_LENGTH = 8  # iterations of a round's chain: the metric adapts in four, and four are averaged
_RESTARTS = 4  # random ones, with up to a quarter, a half, three quarters and all of the slots
_REFRESH = 5  # one round in so many carries on the best chain, lest one lucky estimate stand
_PATIENCE = 35  # rounds with no progress: four tries of each of the seven moves, and the refreshes
_ROUNDS = 5 * _PATIENCE  # only bounds the time
_PROGRESS = 10.0  # nats; about the noise of the estimate, with a thousand continuous values


class _Search(NamedTuple):
    first: Point  # the start, once fitted. Restarts take its other sites
    best: Point
    tried: Point
    loose: Values
    stage: Array  # two to a round: the fit of a move, and then the chain from its rounding
    mark: Array  # the bound, when it last made progress
    idle: Array


def _layout(structure: Structure, trace: Trace, matrix: str, point: Point) -> Layout:
    names = [*point.discrete, *point.free]
    own = [(k, x) for k in names for x in structure.slot_axes.get(k, ()) if x.matrix == matrix]
    weights = next((k for k, x in own if x.by_entry and k in point.free), None)
    signed = {k for k in point.free if sites.entry_support(trace[k]) is constraints.real}
    return Layout(matrix, [(k, x.axis) for k, x in own], weights, signed)


def _propose(
    layouts: list[Layout], generator: np.random.Generator, inputs: tuple[_Search, list, Arrays]
) -> tuple[Arrays, Arrays]:
    """The values from which the next stage starts, and its loose slots."""
    now, guesses, weights = inputs
    count, second = divmod(int(now.stage), 2)
    first, best, tried = (x.discrete | x.free for x in now[:3])
    loose = {name: np.zeros_like(x) for name, x in now.loose.items()}
    if second:
        for x in layouts:
            if x.weights:
                tried = slot_moves.rounded(
                    generator, tried, x, now.loose[x.matrix], weights[x.weights]
                )
            if count and generator.random() < 0.5:  # a prior may care for the order, or the model
                tried = slot_moves.commonest_first(tried, x)
        return tried, loose

    fresh = {k: generator.uniform(-0.5, 0.5, x.shape) for k, x in now.best.free.items()}
    fresh |= {k: generator.permuted(x) for k, x in now.best.discrete.items()}
    if count == 0:
        return first, loose
    if count <= len(guesses) + _RESTARTS:
        for x in layouts:
            share = (count - len(guesses) - generator.random()) / _RESTARTS
            slots = int(np.ceil(share * len(loose[x.matrix])))
            first, loose[x.matrix] = slot_moves.restart(generator, first, x, fresh, slots)
        return first | (guesses[count - 1] if count <= len(guesses) else {}), loose
    if count % _REFRESH:
        x = layouts[generator.integers(len(layouts))]
        best, loose[x.matrix] = slot_moves.move(generator, best, x, fresh)
    return best, loose


def run(
    key: Array,
    program: Program,
    structure: Structure,
    values: Values,
    start: tuple[Values, Values],
    guesses: list[Values],
) -> tuple[Values, Values]:
    """The discrete sites, and the continuous ones unconstrained, from a `start` of that form.

    :param values: of every latent site. Those that `start` lacks stay as they are.
    :param guesses: values of the matrices, to try as restarts.
    """
    matrices = [name for name in guesses[0] if values[name].ndim == 2]
    settler = Settler(program, structure, values, matrices)
    point = settler.start(*start)
    trace = program.trace(values)
    layouts = [_layout(structure, trace, name, point) for name in matrices]
    weighted = [x for x in layouts if x.weights]
    # Weights do the work of a relaxation.
    settler.relaxable = [k for k in settler.relaxable if k not in [x.matrix for x in weighted]]
    opening = len(guesses) + _RESTARTS

    @jax.jit
    def weights(point: Point) -> Values:
        trace = program.constrain(values | point.discrete, point.free)[0]
        return {x.weights: trace[x.weights]["value"] for x in weighted}

    @jax.jit
    def advance(key: Array, now: _Search, proposal: Values, loose: Values) -> _Search:
        count, second = jnp.divmod(now.stage, 2)
        own = ({name: proposal[name] for name in part} for part in now.best[:2])
        tried = Point(*own, now.best.precisions, now.best.merit)
        tried = settler.run(rng.seed_of(key), tried, loose, second * _LENGTH)
        # Both under one metric, whose errors then cancel.
        new, old = (
            x.merit - settler.occam(x.discrete, tried.precisions) for x in (tried, now.best)
        )
        refresh = (count > opening) & (count % _REFRESH == 0) & jnp.isfinite(new)
        keep = (second > 0) & ((new > old) | refresh | (count == 0))
        best = jax.tree.map(partial(jnp.where, keep), tried, now.best)
        first = jax.tree.map(partial(jnp.where, now.stage == 0), tried, now.first)
        progress = keep & (new > now.mark + _PROGRESS)
        idle = jnp.where(progress | (count <= opening), 0, now.idle + second)
        mark = jnp.where(progress, new, now.mark)
        return _Search(first, best, tried, loose, now.stage + 1, mark, idle)

    def stage(now: _Search) -> _Search:
        own = jax.random.fold_in(key, now.stage)
        like = now.best.discrete | now.best.free, now.loose
        inputs = now, guesses, weights(now.tried)
        return advance(own, now, *on_host(own, partial(_propose, layouts), inputs, like))

    loose = {name: jnp.zeros(values[name].shape[1], bool) for name in matrices}
    zero = jnp.zeros((), int)
    now = _Search(point, point, point, loose, zero, point.merit, zero)
    best = repeat(lambda now: (now.stage < 2 * _ROUNDS) & (now.idle < _PATIENCE), stage, now).best
    return best.discrete, best.free
