"""The search that reads the model: proposals from its scores, judged by its own density.

A round takes the rows' scores at the best fit so far, has `search.scores` propose matrices, and
fits the continuous sites to each. The proposals are whole new matrices, and births, deaths,
merges and splits in the present one.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import betaln
from numpyro.distributions import biject_to, constraints

from numpyro_ibp.plans import ascent
from numpyro_ibp.plans.starts import on_host, repeat
from numpyro_ibp.process import markov
from numpyro_ibp.samplers import paths
from numpyro_ibp.search import scores
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import Program, Trace, Values
from numpyro_ibp.tracing.slots import Slots
from numpyro_ibp.tracing.terms import row_terms

_ROUNDS = 8  # the search ends once a round gains nothing, so this only bounds the time
_TURNS = 4  # between the continuous sites and the rows, for one proposal
_SHARP = 4  # a power of the law of paths, under which a draw is nearly the likeliest one
_ENDS = 0.0, -8.0, 8.0  # unconstrained values, at one of which a site makes its slot negligible


class _Fit(NamedTuple):
    Z: Array
    free: Values
    gains: Array
    merit: Array


class ModelSearch:
    """:param values: of every latent site. Those in `free` are fitted, and start there."""

    def __init__(self, program: Program, slots: Slots, values: Values, free: Values) -> None:
        self.program = program
        self.slots = slots
        self.values = values
        trace = program.trace(values)
        self.supports = {name: sites.entry_support(trace[name]) for name in slots.weights}
        # A weight starts at 1, or in the middle of its support.
        self.fresh = free | {
            name: jnp.full_like(free[name], support is constraints.real)
            for name, support in self.supports.items()
        }
        self.width = sum(slots.widths(free))
        self.ordered = getattr(trace[slots.matrix]["fn"], "is_ordered", False)

    def _trace(self, Z: Array, free: Values) -> Trace:
        return self.program.constrain(self.values | {self.slots.matrix: Z}, free)[0]

    def _terms(self, Z: Array, free: Values) -> Array:
        axes = {k: x for k, x in self.slots.row_axes.items() if k != self.slots.matrix}
        return row_terms(self._trace(Z, free), axes)

    def _seen(self, Z: Array) -> Values:
        """The entries of the slots' sites that the data bears on."""
        used = jnp.broadcast_to(Z.any(0)[:, None], (Z.shape[1], self.width))
        seen = self.slots.with_table(self.fresh, used)
        return {k: seen[k] for k in self.slots.features} | dict.fromkeys(self.supports, Z > 0)

    def _costs(self, Z: Array, gains: Array) -> Array:
        """Occam's factor of each slot's values, at the prior scale that suits them best.

        The density at a peak would not do, since an empty slot has values too.
        """

        def occam(count: Array | int) -> Array:
            return count / 2 * (1 + jnp.log1p(2 * jnp.maximum(gains, 0) / jnp.maximum(count, 1)))

        return Z.any(0) * occam(self.width) + occam(Z.sum(0) * len(self.slots.weights))

    def _overlap(self, held: Array, gains: Array) -> Array:
        """What `_costs` overcharges slots with correlated weights, which pin their values less.

        Without it, mixing two features into correlated ones would cost nothing.
        """
        ratios = 2 * jnp.maximum(gains, 0) / self.width
        scaled = held / (jnp.linalg.norm(held, axis=0) + 1e-20) * jnp.sqrt(ratios)
        precision = jnp.eye(len(gains)) + scaled.T @ scaled
        return self.width / 2 * (jnp.log1p(ratios).sum() - jnp.linalg.slogdet(precision)[1])

    def _revise(self, Z: Array, free: Values) -> tuple[Array, Array]:
        """Give each row its better side of each slot, and empty the slots that do not pay."""

        def visit(Z: Array, k: Array) -> tuple[Array, Array]:
            off, on = lax.map(lambda x: self._terms(Z.at[:, k].set(x), free), jnp.arange(2))
            gain = on - off
            # A weight that is off has not been fitted, and one that is on owes its Occam factor.
            owed = len(self.slots.weights) * jnp.log1p(2 * abs(gain).mean(where=Z[:, k] > 0)) / 2
            net = jnp.where(jnp.isnan(gain), (Z[:, k] - 0.5) * jnp.inf, gain - jnp.nan_to_num(owed))
            new, choice = (_path if self.ordered else _rows)(net, Z[:, k])
            total = jnp.nan_to_num(gain.sum(where=new > 0), posinf=1e20)
            pays = total > self._costs(new[:, None], total)[0] + choice
            return Z.at[:, k].set(new * pays), total * pays

        def skip_empty(Z: Array, k: Array) -> tuple[Array, Array]:
            return lax.cond(Z[:, k].any(), visit, lambda Z, _: (Z, jnp.zeros(())), Z, k)

        return lax.scan(skip_empty, Z, jnp.arange(Z.shape[1]), reverse=True)

    def _fit(self, Z: Array, free: Values) -> _Fit:
        def turn(carry: tuple[_Fit, Array, Array]) -> tuple[_Fit, Array, Array]:
            (Z, free, *_), count, _ = carry
            values = self.values | {self.slots.matrix: Z}
            free, top = ascent.fit(self.program, values, free, self._seen(Z))
            new, gains = self._revise(Z, free)
            return _Fit(new, free, gains, top), count + 1, (new != Z).sum() > 0.005 * Z.sum()

        start = _Fit(Z, free, jnp.zeros(Z.shape[1]), jnp.zeros(())), jnp.array(0), jnp.array(True)
        found = lax.while_loop(lambda carry: (carry[1] < _TURNS) & carry[2], turn, start)[0]
        trace = self._trace(found.Z, found.free)
        judged = {k: trace[k] for k in (*self.slots.row_axes, self.slots.matrix)}
        merit = ascent.log_joint(judged) - self._costs(found.Z, found.gains).sum()
        for name in self.slots.weights[:1]:
            merit += self._overlap(found.Z * trace[name]["value"], found.gains)
        return found._replace(merit=jnp.where(jnp.isfinite(merit + found.merit), merit, -jnp.inf))

    def _start(self, held: Array, best: _Fit) -> tuple[Array, Values]:
        """A proposal's Z and weights, with fresh features and the best fit's other sites."""
        free = best.free | {k: self.fresh[k] for k in (*self.slots.features, *self.supports)}
        for name, support in list(self.supports.items())[:1]:
            weights = biject_to(support).inv(held)
            free[name] = jnp.where((held != 0) & jnp.isfinite(weights), weights, free[name])
        return (held != 0).astype(best.Z.dtype), free

    def _evidence(self, best: _Fit) -> scores.Evidence[Array]:
        slots = self.slots
        spare = best.Z.sum(0).argmin()
        Z = best.Z.at[:, spare].set(1)
        off = best.Z.at[:, spare].set(0)
        free = best.free | {
            k: best.free[k].at[:, spare].set(self.fresh[k][:, 0]) for k in self.supports
        }
        table = slots.table(free)
        without = self._terms(off, free)
        # The widest site goes first: once that is negligible, a scale beside it may stay as it is.
        widths = slots.widths(free)
        sides = jnp.zeros(self.width)
        for site in np.argsort(widths, kind="stable")[::-1]:
            own = np.repeat(np.arange(len(widths)), widths) == site
            tried = jnp.stack([table[spare], *(jnp.where(own, x, table[spare]) for x in _ENDS)])

            def effect(row: Array, table: Array = table) -> Array:
                terms = self._terms(Z, slots.with_table(free, table.at[spare].set(row)))
                return jnp.nan_to_num(abs(terms - without).sum(), nan=jnp.inf)

            chosen = lax.map(effect, tried).argmin()
            table = table.at[spare].set(tried[chosen])
            sides = jnp.where(own, -jnp.sign(jnp.array([0.0, *_ENDS]))[chosen], sides)

        values = sites.latent_values(self._trace(Z, slots.with_table(free, table)))
        features = slots.table(values)

        def terms(row: Array) -> Array:
            trace = self.program.trace(slots.with_table(values, features.at[spare].set(row)))
            return row_terms(trace, slots.row_axes)

        held = off * (values[slots.weights[0]] if slots.weights else 1.0)
        G = _jacobian(terms, features[spare])
        # A simplex has more values than coordinates, and no side.
        sides = sides if sides.shape == G.shape[1:] else jnp.zeros(G.shape[1])
        costs = self._costs(best.Z, best.gains)
        return scores.Evidence(G, held, features - features[spare], sides, best.gains, costs)

    def run(self, key: Array, guesses: Array) -> tuple[Array, Values]:
        """Z and the unconstrained sites. `guesses` are tried too, and the last one only in need."""
        Z = self.values[self.slots.matrix]
        unused = jnp.full((scores.MOST, *Z.shape), jnp.nan)
        evidence = jax.jit(self._evidence)

        @jax.jit
        def best_of(pool: Array, best: _Fit) -> _Fit:
            def attempt(i: Array, top: _Fit) -> _Fit:
                def better() -> _Fit:
                    new = self._fit(*self._start(pool[i], best))
                    return jax.tree.map(partial(jnp.where, new.merit > top.merit), new, top)

                wanted = (i < len(pool) - 1) | ~jnp.isfinite(top.merit)
                return lax.cond(wanted & ~jnp.isnan(pool[i, 0, 0]), better, lambda: top)

            return lax.fori_loop(0, len(pool), attempt, best)

        def propose(rng: np.random.Generator, inputs: tuple) -> np.ndarray:
            count, now = inputs
            return (
                scores.propose(rng, now, bool(self.supports)) if count else np.zeros(unused.shape)
            )

        def round_(carry: tuple[_Fit, Array, Array]) -> tuple[_Fit, Array, Array]:
            best, count, _ = carry
            inputs = count, evidence(best)
            pool = on_host(jax.random.fold_in(key, count), propose, inputs, unused)
            pool = jnp.where(count == 0, unused.at[0].set(Z), pool)
            new = best_of(jnp.concatenate([pool, jnp.where(count == 1, guesses, jnp.nan)]), best)
            return new, count + 1, (count == 0) | (new.merit > best.merit + 1)

        none = _Fit(Z, self.fresh, jnp.zeros(Z.shape[1]), jnp.full((), -jnp.inf, float))
        start = none, jnp.array(0), jnp.array(True)
        best = repeat(lambda carry: (carry[1] <= _ROUNDS) & carry[2], round_, start)[0]
        return best.Z, self._refilled(key, best)

    def _refilled(self, key: Array, best: _Fit) -> Values:
        """With what the data does not see drawn from what it does, as a stand-in for the prior."""

        def refill(x: Array, seen: Array) -> Array:
            drawn = jax.random.choice(key, x.ravel(), x.shape, p=seen.ravel() / seen.sum())
            return jnp.where(seen | ~seen.any(), x, drawn)

        return best.free | {k: refill(best.free[k], x) for k, x in self._seen(best.Z).items()}


def _rows(gains: Array, old: Array) -> tuple[Array, Array]:
    """The likeliest holders of a slot, under the share that it had, and their cost in prior."""
    new = (gains > jnp.log((len(old) - old.sum() + 1) / old.sum())).astype(old.dtype)
    return new, -betaln(new.sum() + 0.5, len(new) - new.sum() + 1.0)


def _path(gains: Array, old: Array) -> tuple[Array, Array]:
    """The same for rows in order."""

    def counts(path: Array) -> Array:
        return markov.transitions(path[:, None], [len(path)])[0] + jnp.array(0.5)

    moves = counts(old) / counts(old).sum(1, keepdims=True)
    states = _SHARP * jnp.stack([-gains, gains]).clip(max=0)
    new = paths.draw(jnp.zeros(2, "uint32"), states, moves**_SHARP, jnp.arange(len(old)) == 0)
    return new.astype(old.dtype), -betaln(*counts(new).T).sum()


def _jacobian(function: Callable[[Array], Array], x: Array) -> Array:
    """In as many passes as it has rows or columns, whichever is fewer."""
    y, back = jax.vjp(function, x)
    wide = len(y) <= len(x)
    size, apply = (
        (len(y), back) if wide else (len(x), jax.linear_transpose(lambda y: back(y)[0], y))
    )
    rows = lax.map(lambda i: apply(jax.nn.one_hot(i, size))[0], jnp.arange(size))
    return rows if wide else rows.T
