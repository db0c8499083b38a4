"""The tuned plan, for a model built on one of the factor likelihoods.

The likelihood's family sweeps Z and the other large sites. Every other site is slice-sampled
against the model's own densities, so any prior on them is honoured. For that step the large sites
are reduced to a few sums, with the entries that the data cannot see integrated out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from numpyro_ibp import rng
from numpyro_ibp.infer.families.base import SLOT_AXES, Conditions, Family, Roles, law_of
from numpyro_ibp.infer.matrix_prior import MatrixPrior
from numpyro_ibp.infer.program import (
    Program,
    Trace,
    Values,
    latent_values,
    neutral_value,
    unconstrain,
    unwrap,
)
from numpyro_ibp.infer.starts import on_host
from numpyro_ibp.infer.state import IBPGibbsState
from numpyro_ibp.infer.terms import site_terms
from numpyro_ibp.samplers import shrinkage
from numpyro_ibp.shard import Shard

_SETTLING_SWEEPS = 40

# Runs `function(data, state, shared, shard) -> (state, rest)` on every shard of the rows. The
# function must close over no traced value: JAX cannot index one inside a shard.
Spreader = Callable[[Callable[..., Any], Any, Values, Any], tuple[Values, Any]]


def in_one_piece(function: Callable[..., Any], data: Any, state: Values, shared: Any) -> Any:
    return function(data, state, shared, Shard(len(state["Z"])))


class _Sums(NamedTuple):
    """All that the sliced sites need to know of the large ones."""

    likelihood: Any
    laws: dict[str, tuple[Array, ...]]  # for A and V


def _active(state: Values, counts: Array) -> Values:
    """The entries of A and V that reach the data."""
    features = (counts > 0)[:, None] & (state["Y"].T > 0 if "Y" in state else True)
    return {"A": features} | ({"V": state["Z"] > 0} if "V" in state else {})


def in_slots(start: Values, slots: int) -> Values:
    """A search's result, with empty slots added to make up the number."""
    padded = dict(start)
    for role in SLOT_AXES.keys() & start.keys():
        widths = [(0, 0), (0, 0)]
        widths[SLOT_AXES[role]] = (0, slots - start[role].shape[SLOT_AXES[role]])
        padded[role] = np.pad(start[role], widths, constant_values=role != "Z")
    return padded


@dataclass(frozen=True)
class TunedPlan:
    name: ClassVar[str] = "tuned"

    family: Family
    roles: Roles
    sliced: tuple[str, ...]

    @property
    def reason(self) -> str:
        X, A = self.roles.X, self.roles.A
        return f"{X!r} is a factor likelihood, and its features {A!r} have a conjugate prior"

    def inputs(self, program: Program) -> Values:
        """The data and its fixed companions, as concrete as the model's arguments are."""
        found: list[Values] = []
        program.sources(lambda trace: found.append(self._inputs(trace)))
        return found[0]

    def _inputs(self, trace: Trace) -> Values:
        return self.family.inputs(trace[self.roles.X], self.roles)

    def state(self, key: Array, program: Program, values: Values) -> IBPGibbsState:
        """A state at the given values, with neutral ones for the other sites."""
        zero = 0.0 * values[self.roles.A][0, 0]
        trace = program.trace(values, lambda site: neutral_value(site, zero))
        prior = MatrixPrior.start(trace[self.roles.Z]["fn"], values[self.roles.Z].sum(0))
        return _state(latent_values(trace), key, prior, zero, zero, zero)

    def init(
        self, key: Array, num_warmup: int, program: Program, given: Values, search: bool
    ) -> IBPGibbsState:
        key, search_key = jax.random.split(key)
        trace = program.trace(given, lambda site: neutral_value(site, jnp.zeros(())))
        values, swept = latent_values(trace), self.roles.swept()
        if not search or self.roles.Z in given:
            return self.state(key, program, values)

        def find(generator: np.random.Generator, inputs: Values) -> Values:
            slots = values[self.roles.Z].shape[1]
            return in_slots(self.family.search(generator, inputs, slots), slots)

        like = {role: values[name] for role, name in swept.items() if role != "spread"}
        found = on_host(search_key, find, self._inputs(trace), like)
        state = self.state(key, program, values | {swept[k]: x for k, x in found.items()} | given)
        return self._settle(state, program, given)

    def _settle(self, state: IBPGibbsState, program: Program, given: Values) -> IBPGibbsState:
        """Fit the small sites to the search. A first sweep at the wrong noise would undo it."""
        trace, counts = program.trace(state.z), state.z[self.roles.Z].sum(0)
        parts, shard = self._parts(state.z), Shard(len(state.z[self.roles.Z]))
        data = self.family.prepare(self._inputs(trace))
        summary = self.family.summarise(data, parts, self._spread(trace), shard)
        sums = _Sums(summary, self._sums(parts, counts, self._priors(trace), shard))
        key, seed = rng.split(state.rng_key)
        seeds = rng.stream(seed)
        free, spread = tuple(k for k in self.sliced if k not in given), self.roles.spread

        def sweep(carry: tuple[Values, Any], i: Array) -> tuple[tuple[Values, Any], None]:
            values, trace = dict(carry[0]), program.trace(carry[0])
            if spread and spread not in given:
                values[spread] = shrinkage.positive(
                    rng.fold(next(seeds), i),
                    self._priors(trace)["spread"],
                    lambda new: self.family.change(summary, carry[0][spread], new),
                    values[spread],
                )
            prior = MatrixPrior(trace[self.roles.Z]["fn"], counts, carry[1])
            trace, prior = self._slice(
                rng.fold(next(seeds), i), program, program.trace(values), prior, sums, free
            )
            return (latent_values(trace), prior.sticks), None

        (z, sticks), _ = lax.scan(sweep, (state.z, state.auxiliary), jnp.arange(_SETTLING_SWEEPS))
        z = z | self.fill(next(seeds), program.trace(z), counts)[0] | given
        return state._replace(z=z, auxiliary=sticks, rng_key=key)

    def step(
        self,
        state: IBPGibbsState,
        program: Program,
        data: Any = None,
        spreader: Spreader = in_one_piece,
    ) -> IBPGibbsState:
        """One iteration.

        A caller that passes the prepared `data` owns the state. The entries that the data cannot
        see are then left stale, and out of the log density, and no flip rate is computed.
        """
        key, seed = rng.split(state.rng_key)
        seeds = rng.stream(seed)
        trace, Z, whole = program.trace(state.z), self.roles.Z, data is None
        data = self.family.prepare(self._inputs(trace)) if whole else data
        prior = MatrixPrior(trace[Z]["fn"], state.z[Z].sum(0).astype(int), state.auxiliary)
        fixed = self._priors(trace), self._spread(trace), prior.odds(next(seeds))

        def sweep(data: Any, parts: Values, shared: Any, shard: Shard) -> tuple[Values, Any]:
            seed, counts, priors, spread, odds = shared
            given = Conditions(priors, spread, odds, shard)
            parts, counts, summary = self.family.sweep(seed, data, parts, counts, given)
            return parts, (counts, _Sums(summary, self._sums(parts, counts, priors, shard)))

        shared = next(seeds), prior.counts, *fixed
        parts, (counts, sums) = spreader(sweep, data, self._parts(state.z), shared)
        flip_rate = (parts["Z"] != state.z[Z]).mean(dtype=float) if whole else jnp.zeros(())
        prior = prior._replace(counts=counts.astype(int))
        if prior.sticks is not None:
            prior, order = prior.redraw_last_stick(next(seeds)).reorder_sticks(next(seeds))
            parts |= {k: parts[k].take(order, axis) for k, axis in SLOT_AXES.items() if k in parts}

        swept = self.roles.swept().items()
        values = state.z | {name: parts[role].astype(state.z[name].dtype) for role, name in swept}
        trace, prior = self._slice(
            next(seeds), program, program.trace(values), prior, sums, self.sliced
        )
        values, laws = latent_values(trace), sums.laws
        if whole:
            filled, laws = self.fill(next(seeds), trace, prior.counts)
            values |= filled

        priors = self._priors(trace)
        likelihood = self.family.log_likelihood(sums.likelihood, self._spread(trace))
        log_density = (
            likelihood
            + prior.log_density()
            + sum(priors[role].log_density(*each) for role, each in laws.items())
            + sum(terms.sum() for terms in self._other_terms(trace))
        )
        return _state(values, key, prior, log_density, likelihood, flip_rate)

    def _parts(self, values: Values) -> Values:
        return {role: values[name].astype(float) for role, name in self.roles.swept().items()}

    def _spread(self, trace: Trace) -> Any:
        return self.family.spread(trace[self.roles.X]["fn"])

    def _priors(self, trace: Trace) -> Values:
        special = {"Y": lambda site: site["fn"].logits, "spread": lambda site: unwrap(site["fn"])}
        swept = self.roles.swept().items()
        return {role: special.get(role, law_of)(trace[k]) for role, k in swept if role != "Z"}

    @staticmethod
    def _sums(parts: Values, counts: Array, priors: Values, shard: Shard) -> Values:
        sums = {k: priors[k].sums(parts[k], on) for k, on in _active(parts, counts).items()}
        return sums | ({"V": shard.sum(sums["V"])} if "V" in sums else {})

    def fill(self, seed: Array, trace: Trace, counts: Array) -> tuple[Values, Values]:
        """A and V with their unseen entries drawn from the prior, and the sums of all entries."""
        parts, priors = self._parts(latent_values(trace)), self._priors(trace)
        values, sums = {}, {}
        for i, (role, active) in enumerate(_active(parts, counts).items()):
            draw = priors[role].draw(rng.fold(seed, i), parts[role].shape)
            values[getattr(self.roles, role)] = filled = jnp.where(active, parts[role], draw)
            sums[role] = priors[role].sums(filled, True)
        return values, sums

    def _other_terms(self, trace: Trace) -> list[Array]:
        summed = (self.roles.X, self.roles.Z, self.roles.A, self.roles.V)
        sites = (site for name, site in trace.items() if name not in summed)
        return [site_terms(site) for site in sites if site["type"] == "sample"]

    def _slice(
        self,
        seed: Array,
        program: Program,
        trace: Trace,
        prior: MatrixPrior,
        sums: _Sums,
        names: tuple[str, ...],
    ) -> tuple[Trace, MatrixPrior]:
        """Redraw the named sites. The density is taken relative to its present value."""
        if not names:
            return trace, prior
        values, spread = latent_values(trace), self._spread(trace)
        priors, terms = self._priors(trace), self._other_terms(trace)
        start, unravel = ravel_pytree({name: unconstrain(trace[name]) for name in names})

        def log_density(x: Array) -> Array:
            trace, total = program.constrain(values, unravel(x))
            total += prior.log_kernel(trace[self.roles.Z]["fn"])
            total += self.family.change(sums.likelihood, spread, self._spread(trace)).sum()
            for role, each in sums.laws.items():
                total += law_of(trace[getattr(self.roles, role)]).change(priors[role], *each)
            pairs = zip(self._other_terms(trace), terms, strict=True)
            # A start outside a site's support must not bar the way in.
            return total + sum((a - jnp.where(jnp.isfinite(b), b, 0)).sum() for a, b in pairs)

        trace, _ = program.constrain(values, unravel(shrinkage.sweep(seed, log_density, start)))
        return trace, prior.move_to(trace[self.roles.Z]["fn"])


def _state(values: Values, key: Array, prior: MatrixPrior, *fields: Array) -> IBPGibbsState:
    used, no_hmc = (prior.counts > 0).sum(), (jnp.array(False), jnp.ones(()))
    density, likelihood, flips, tail = (jnp.asarray(x, float) for x in (*fields, prior.tail_mass()))
    return IBPGibbsState(values, key, prior.sticks, used, density, likelihood, flips, tail, *no_hmc)
