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
from scipy import sparse

from numpyro_ibp.core import rng
from numpyro_ibp.plans import slot_moves
from numpyro_ibp.plans.settling import Point, Settler
from numpyro_ibp.plans.slot_moves import Arrays, Layout
from numpyro_ibp.plans.starts import on_host, repeat
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import Program, Trace, Values
from numpyro_ibp.tracing.structure import Structure

_LENGTH = 8  # iterations of a round's chain: the metric adapts in four, and four are averaged
_RESTARTS = 8  # random ones, from few slots to all, at unit scale and at the data's in turn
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


def _layout(
    structure: Structure, trace: Trace, matrix: str, start: tuple[Values, Values]
) -> Layout:
    discrete, free = start
    names = [*discrete, *free]
    own = [(k, x) for k in names for x in structure.slot_axes.get(k, ()) if x.matrix == matrix]
    weights = next((k for k, x in own if x.by_entry and k in free), None)
    signed = {k for k in free if sites.entry_support(trace[k]) is constraints.real}
    return Layout(matrix, [(k, x.axis) for k, x in own], weights, signed)


def _on_host(point: Point) -> Arrays:
    return {name: np.asarray(x) for name, x in (point.discrete | point.free).items()}


def _fresh(
    generator: np.random.Generator, point: Point, signed: set[str], size: float | None
) -> Arrays:
    """Values for new slots. Those with signs are below this size, or by default the site's own."""
    found = {
        k: generator.permutation(x.ravel()).reshape(x.shape) for k, x in point.discrete.items()
    }
    for name, x in point.free.items():
        scale = (size or np.sqrt(np.mean(x**2))) if name in signed else 1
        found[name] = scale * generator.uniform(-0.5, 0.5, x.shape)
    return found


def _propose(
    layouts: list[Layout],
    generator: np.random.Generator,
    inputs: tuple[_Search, list, Arrays, float],
) -> tuple[Arrays, Arrays]:
    """The values from which the next stage starts, and its loose slots."""
    now, guesses, weights, spread = inputs
    count, second = divmod(int(now.stage), 2)
    turn = count - len(guesses)  # among the random restarts
    carrying_on = count == 0 or (turn > _RESTARTS and count % _REFRESH == 0)
    values = _on_host(now.tried if second else now.first if turn <= _RESTARTS else now.best)
    loose = {name: np.zeros_like(x) for name, x in now.loose.items()}
    if carrying_on:
        return values, loose
    if second:
        for x in layouts:
            if x.weights:
                own = np.asarray(now.loose[x.matrix])
                values = slot_moves.rounded(generator, values, x, own, weights[x.weights])
            if generator.random() < 0.5:  # the prior may want this order, or the model another
                values = slot_moves.commonest_first(values, x)
    elif turn <= _RESTARTS:
        # Under a learned scale, small values would never grow to data of a much larger one.
        fresh = _fresh(generator, now.first, layouts[0].signed, spread if count % 2 else 1)
        for x in layouts:
            slots = np.ceil((turn - generator.random()) / _RESTARTS * len(loose[x.matrix]))
            values, loose[x.matrix] = slot_moves.restart(generator, values, x, fresh, int(slots))
        values |= guesses[count - 1] if turn <= 0 else {}
    else:
        x = layouts[generator.integers(len(layouts))]
        fresh = _fresh(generator, now.best, x.signed, None)
        values, loose[x.matrix] = slot_moves.move(generator, values, x, fresh)
    return values, loose


def _spread(trace: Trace) -> Array:
    """The deviation of the largest observed site, or 0."""
    data = [x["value"] for x in sites.observed_sites(trace).values()]
    largest = max((x for x in data if not sparse.issparse(x)), key=np.size, default=0)
    return jnp.nan_to_num(jnp.nanstd(jnp.asarray(largest, float)))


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
    trace = program.trace(values)
    layouts = [_layout(structure, trace, name, start) for name in matrices]
    # Weights do the work of a relaxation.
    unweighted = [x.matrix for x in layouts if not x.weights]
    settler = Settler(program, structure, values, matrices, unweighted)
    point = settler.start(*start)
    spread = _spread(trace)
    opening = len(guesses) + _RESTARTS

    @jax.jit
    def weights(point: Point) -> Values:
        trace = program.constrain(values | point.discrete, point.free)[0]
        return {x.weights: trace[x.weights]["value"] for x in layouts if x.weights}

    @jax.jit
    def advance(key: Array, now: _Search, proposal: Values, loose: Values) -> _Search:
        count, second = jnp.divmod(now.stage, 2)
        discrete, free = ({name: proposal[name] for name in part} for part in start)
        tried = now.best._replace(discrete=discrete, free=free)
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
        inputs = now, guesses, weights(now.tried), spread
        return advance(own, now, *on_host(own, partial(_propose, layouts), inputs, like))

    loose = {name: jnp.zeros(values[name].shape[1], bool) for name in matrices}
    zero = jnp.zeros((), int)
    now = _Search(point, point, point, loose, zero, point.merit, zero)
    best = repeat(lambda now: (now.stage < 2 * _ROUNDS) & (now.idle < _PATIENCE), stage, now).best
    return best.discrete, best.free
