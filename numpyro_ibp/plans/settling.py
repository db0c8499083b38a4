"""A short, inexact run of a chain from a proposal, which ends with an estimate of its evidence.

The estimate is the mean-field bound: the mean log density, plus the entropy of the discrete sites'
conditional laws, plus that of a diagonal Gaussian for the slots' continuous values.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from numpyro.distributions import constraints

from numpyro_ibp.core import rng
from numpyro_ibp.plans import ascent
from numpyro_ibp.samplers import discrete, metric
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import Program, Site, Values
from numpyro_ibp.tracing.structure import DiscreteSite, Structure, holders

# In posterior deviations. Together a quarter period, in which a Gaussian forgets its start.
_LEAPFROGS = 5
_STEP = 0.3
# Entry by entry, a scan ends once it has evaluated so many cells of data: about 10 ms of work. On
# large data the relaxed fits then do most of the search, since they move all entries at once.
_CELLS = 2**20
_AGE = 10  # as `metric.adapt` counts it, so that the metric remembers about four iterations


class Point(NamedTuple):
    discrete: Values
    free: Values  # the continuous sites, unconstrained
    precisions: dict[str, metric.Precision]
    merit: Array  # the bound, before `Settler.occam`


def candidates(seeds: Iterator[Array], site: Site) -> Array:
    """Another value for each entry of a discrete site."""
    support = sites.entry_support(site)
    if support is constraints.boolean:
        return 1 - site["value"]
    high = getattr(support, "upper_bound", None)
    return discrete.propose_integers(next(seeds), site["value"], support.lower_bound, high)


class Settler:
    """:param values: of every latent site. Those that a `Point` lacks stay as they are.

    :param matrices: the sites that are proposed, and held while the others are fitted to them.
    :param relaxed: those whose loose slots are fitted too, as fractions.
    """

    def __init__(
        self,
        program: Program,
        structure: Structure,
        values: Values,
        matrices: list[str],
        relaxed: list[str],
    ) -> None:
        self.program = program
        self.structure = structure
        self.values = values
        self.matrices = matrices
        data = sites.observed_sites(program.trace(values)).values()
        self.cells = 1 + sum(max(np.size(x["value"]), math.prod(x["fn"].batch_shape)) for x in data)
        self.relaxable = [name for name in relaxed if self._takes_fractions(name)]

    def _takes_fractions(self, name: str) -> bool:
        """Not if the model uses it as an index, say."""
        try:
            jax.eval_shape(
                lambda Z: self._density({name: Z}, {}, {name: 1.0 * Z}), self.values[name]
            )
        except (TypeError, ValueError, IndexError):
            return False
        return True

    def _density(self, held: Values, free: Values, relaxed: Values) -> Array:
        trace, jacobian = self.program.constrain(self.values | held | relaxed, free)
        for name in relaxed:  # a prior takes only zeros and ones
            trace[name]["value"] = held[name]
        return ascent.log_joint(trace) + jacobian

    def _holders(self, held: Values) -> Values:
        return holders(self.structure, self.program.trace(self.values | held))

    def start(self, held: Values, free: Values) -> Point:
        counts = self._holders(held)
        precisions = {name: metric.init(x.shape, counts[name]) for name, x in free.items()}
        return Point(held, free, precisions, jnp.full((), -jnp.inf, float))

    def occam(self, held: Values, precisions: dict[str, metric.Precision]) -> Array:
        """The entropy that the slots' values lose to the rows that hold them."""
        counts = self._holders(held)
        losses = (jnp.log(x.at(counts[name]) / x.base).sum() / 2 for name, x in precisions.items())
        return sum(losses, jnp.zeros(()))

    def _fit(self, point: Point, loose: Values) -> Point:
        """Ascend in the continuous sites, and in the entries of the `loose` slots, relaxed."""
        held = point.discrete
        logits = {name: 2.0 * held[name] - 1 for name in self.relaxable}
        start, unravel = ravel_pytree((point.free, logits))
        if not start.size:
            return point

        def objective(x: Array) -> Array:
            free, logits = unravel(x)
            relaxed = {
                k: jnp.where(loose[k], jax.nn.sigmoid(x), held[k]) for k, x in logits.items()
            }
            return self._density(held, free, relaxed)

        counts = self._holders(held | {k: held[k] | loose[k] for k in logits})
        # What the data does not bear on stays put: at its mode it would drag a learned scale to 0.
        seen = {k: (counts[k] > 0) | (not self.structure.slot_axes[k]) for k in point.free}
        movable = jax.tree.map(
            lambda x, where: jnp.broadcast_to(where, x.shape),
            (point.free, logits),
            (seen, {name: loose[name] for name in logits}),
        )
        free, logits = unravel(ascent.ascend(objective, start, ravel_pytree(movable)[0] > 0)[0])
        rounded = {name: (x > 0).astype(held[name].dtype) for name, x in logits.items()}
        return point._replace(discrete=held | rounded, free=free)

    def _sweep(self, seed: Array, site: DiscreteSite, values: Values) -> tuple[Array, Array]:
        """A Gibbs scan that trusts the rows to be apart, and the log probability of its choices."""
        seeds = rng.stream(seed)
        old = site.matrix(values[site.name])
        other = site.matrix(candidates(seeds, self.program.trace(values)[site.name]))
        rows, slots = old.shape
        noise = rng.logistic(next(seeds), old.shape)
        terms = partial(site.terms_at, self.program, values)
        turns = rows if site.row_axes is None else 1
        # Entry by entry an empty slot costs too much to visit, and births are proposed anyway.
        visited = old.any(0) if site.counted and turns > 1 else jnp.ones(slots, bool)
        order = jnp.argsort(~visited)
        count = jnp.maximum(visited.sum(), 1)
        length = turns * visited.sum()
        first = jnp.zeros((), int)
        if turns > 1:
            first = (rng.uniform(next(seeds)) * length).astype(int)
            length = jnp.minimum(length, max(_CELLS // self.cells, slots))

        def visit(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            Z, current, log_q = carry
            turn, place = jnp.divmod(first + i, count)
            k = order[place]
            active = jnp.arange(rows) % turns == turn % turns
            proposed = terms(Z.at[:, k].set(jnp.where(active, other[:, k], Z[:, k])))
            gain = (proposed - current).sum() if site.row_axes is None else proposed - current
            if site.counted:
                others = Z[:, k].sum() - Z[:, k]
                gain += (1 - 2 * Z[:, k]) * jnp.log((others + 1 / rows) / (rows - others))
            gain = jnp.nan_to_num(gain, nan=0.0)
            moved = active & (gain + noise[:, k] > 0)
            log_q += jax.nn.log_sigmoid(jnp.where(moved, gain, -gain)).sum(where=active)
            current = jnp.where(moved.any() if site.row_axes is None else moved, proposed, current)
            return Z.at[:, k].set(jnp.where(moved, other[:, k], Z[:, k])), current, log_q

        new, _, log_q = lax.fori_loop(0, length, visit, (old, terms(old), jnp.zeros(())))
        return site.value(new, values[site.name]), log_q

    def _move(self, seed: Array, point: Point) -> Point:
        """Hamiltonian dynamics with no Metropolis test. The merit is the density at its start."""
        if not point.free:
            return point._replace(merit=self._density(point.discrete, {}, {}))
        counts = self._holders(point.discrete)
        start, unravel = ravel_pytree(point.free)
        masses = {name: x.at(counts[name]) for name, x in point.precisions.items()}
        size = _STEP * ravel_pytree(masses)[0] ** -0.5
        slope_at = jax.value_and_grad(lambda x: self._density(point.discrete, unravel(x), {}))

        def leap(carry: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], tuple]:
            x, momentum = carry
            value, slope = slope_at(x)
            momentum += jnp.where(i == 0, 0.5, 1) * size * slope
            return (x + size * momentum, momentum), (x, value, slope)

        first = start, rng.normal(seed, start.shape)
        path, values, slopes = lax.scan(leap, first, jnp.arange(_LEAPFROGS + 1))[1]
        # From the mode the density falls by half the dimension. Much more is a divergence.
        sound = values[-1] > values[0] - len(start) - 10
        # A change of slope gives the curvature, whether or not the chain is in equilibrium.
        bends = unravel(
            jnp.nan_to_num((slopes[1] - slopes[0]) / _STEP, nan=jnp.inf).clip(-1e15, 1e15)
        )
        precisions = {
            name: metric.adapt(x, counts[name], bends[name], jnp.array(_AGE))
            for name, x in point.precisions.items()
        }
        free = unravel(jnp.where(sound, path[-1], start))
        return Point(point.discrete, free, precisions, values[0])

    def run(self, seed: Array, point: Point, loose: Values, length: Array) -> Point:
        """Fit the other sites to the matrices, and then sample all for `length` iterations."""

        def iterate(i: Array, carry: tuple[Point, Array]) -> tuple[Point, Array]:
            point, total = carry
            seeds = rng.stream(rng.fold(seed, i))
            values = sites.latent_values(
                self.program.constrain(self.values | point.discrete, point.free)[0]
            )
            log_q = jnp.zeros(())
            for site in self.structure.discrete:
                if site.name in point.discrete:
                    values[site.name], more = lax.cond(
                        (i > 0) | (site.name not in self.matrices),
                        partial(self._sweep, next(seeds), site),
                        lambda values, name=site.name: (values[name], jnp.zeros(())),
                        values,
                    )
                    log_q += more
            point = point._replace(discrete={name: values[name] for name in point.discrete})
            point = lax.cond(
                i > 0, partial(self._move, next(seeds)), lambda x: self._fit(x, loose), point
            )
            return point, total + jnp.where(i > length // 2, point.merit - log_q, 0)

        point, total = lax.fori_loop(0, length + 1, iterate, (point, jnp.zeros(())))
        merit = total / (length - length // 2)
        return point._replace(merit=jnp.where(jnp.isfinite(merit), merit, -jnp.inf))
