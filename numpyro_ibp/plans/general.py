"""The plans for any model: Gibbs on each discrete site, a move on whole features, and then HMC."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.infer import HMC

from numpyro_ibp.core import rng
from numpyro_ibp.distributions.counted import Counted
from numpyro_ibp.plans import shapes
from numpyro_ibp.plans.continuous import Continuous, ContinuousState
from numpyro_ibp.plans.settling import candidates
from numpyro_ibp.plans.state import IBPGibbsState
from numpyro_ibp.plans.warm_start import describe, warm_start
from numpyro_ibp.samplers import discrete, whole_features
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import Program, Trace, Values
from numpyro_ibp.tracing.slots import Slots
from numpyro_ibp.tracing.structure import DiscreteSite, Structure, holders
from numpyro_ibp.tracing.terms import all_terms, row_terms

_MOVING = 0.125  # of the iterations try a move on whole features, which costs about a sweep or two


class Auxiliary(NamedTuple):
    sticks: dict[str, Array | None]
    continuous: ContinuousState | None


class GeneralPlan:
    def __init__(
        self, structure: Structure, kernel: HMC, why_not_tuned: str, sliced: tuple[str, ...] = ()
    ) -> None:
        self._structure = structure
        self._shapes = sliced
        names = tuple(name for name in structure.continuous if name not in sliced)
        self._continuous = Continuous(kernel, names) if names else None
        main = [s for s in structure.discrete if s.name in structure.matrices] or structure.discrete
        self.name = "entry-by-entry" if any(s.row_axes is None for s in main) else "row-parallel"
        reasons = [site.reason for site in structure.discrete]
        self.reason = "; ".join([*reasons, f"the tuned plan is out because {why_not_tuned}"])
        self.search = describe(structure)

    def init(
        self, key: Array, num_warmup: int, program: Program, given: Values, search: bool
    ) -> IBPGibbsState:
        key, start_key, hmc_key = jax.random.split(key, 3)
        trace = program.trace(warm_start(start_key, program, self._structure, given, search))
        priors = {
            site.name: Counted.start(trace[site.name]["fn"], trace[site.name]["value"])
            for site in self._structure.discrete
            if site.counted
        }
        continuous = None
        if self._continuous:
            held = holders(self._structure, trace)
            continuous = self._continuous.init(hmc_key, num_warmup, program, trace, priors, held)
        state = state_at(key, trace, self._structure.matrices, priors, continuous, {})
        # The kernel refuses a start whose density is not finite; so too for the gradient.
        slopes = jax.tree.leaves(continuous and continuous.hmc.z_grad)
        return state._replace(log_density=state.log_density + sum(0 * g.sum() for g in slopes))

    def step(self, state: IBPGibbsState, program: Program) -> IBPGibbsState:
        key, hmc_key = jax.random.split(state.rng_key)
        values = state.z
        sticks = dict(state.auxiliary.sticks)
        flips = {}
        for site in self._structure.discrete:
            key, seed = rng.split(key)
            seeds = rng.stream(seed)
            trace = program.trace(values)
            prior = self._priors(trace, sticks).get(site.name)
            new = sweep(next(seeds), program, trace, site, prior)
            flips[site.name] = new != values[site.name]
            values = values | {site.name: new}
            if prior is not None and prior.sticks is not None:
                prior = prior._replace(counts=new.sum(0)).redraw_last_stick(next(seeds))
                values, sticks[site.name] = self._reorder(next(seeds), program, values, site, prior)

        for slots in self._structure.slots:
            key, seed = rng.split(key)
            move = partial(self._move_features, rng.fold(seed, 0), program, slots, sticks)
            values = lax.cond(rng.uniform(seed) < _MOVING, move, dict, values)

        if self._shapes:
            key, seed = rng.split(key)
            values = shapes.step(seed, program, values, self._shapes)

        trace = program.trace(values)
        continuous = state.auxiliary.continuous
        priors = self._priors(trace, sticks)
        if self._continuous:
            held = holders(self._structure, trace)
            continuous, trace = self._continuous.step(
                hmc_key, continuous, program, trace, priors, held
            )
            priors = {name: prior.move_to(trace[name]["fn"]) for name, prior in priors.items()}
        return state_at(key, trace, self._structure.matrices, priors, continuous, flips)

    def _move_features(
        self,
        seed: Array,
        program: Program,
        slots: Slots,
        sticks: dict[str, Array | None],
        values: Values,
    ) -> Values:
        trace = program.trace(values)
        free = {name: sites.unconstrain(trace[name]) for name in (*slots.features, *slots.weights)}

        def run(state: whole_features.State) -> tuple[Trace, Array]:
            own = slots.with_table(free, state.features)
            own |= dict(zip(slots.weights, state.weights, strict=True))
            return program.constrain(values | {slots.matrix: state.Z}, own)

        def density(state: whole_features.State) -> Array:
            trace, jacobian = run(state)
            priors = self._priors(trace, sticks)
            rest = [name for name in sites.sample_sites(trace) if name not in priors]
            more = [jacobian, *(prior.log_density() for prior in priors.values())]
            return jnp.append(all_terms(trace, rest), jnp.stack(more))

        weights = tuple(free[name] for name in slots.weights)
        state = whole_features.State(values[slots.matrix], slots.table(free), weights)
        new, accept = whole_features.step(
            seed, state, density, lambda state: row_terms(run(state)[0], slots.row_axes)
        )
        return jax.tree.map(partial(jnp.where, accept), sites.latent_values(run(new)[0]), values)

    @staticmethod
    def _priors(trace: Trace, sticks: dict[str, Array | None]) -> dict[str, Counted]:
        return {k: Counted.at(trace[k]["fn"], trace[k]["value"], v) for k, v in sticks.items()}

    def _reorder(
        self, seed: Array, program: Program, values: Values, site: DiscreteSite, prior: Counted
    ) -> tuple[Values, Array]:
        """Let sticks pass each other, and carry every slot's values along.

        The Metropolis test covers a model that is not symmetric in its slots. There, moving only
        a few sticks is more often accepted.
        """
        seeds = rng.stream(seed)
        draws = rng.uniform(next(seeds), (3 + len(prior.counts),))
        share = jnp.where(draws[0] < 0.5, 1, len(prior.counts) ** -draws[1])
        moved, order = prior.redraw_sticks(next(seeds), draws[3:] < share)
        new = values | {site.name: values[site.name][:, order]}
        for name, axes in self._structure.slot_axes.items():
            for axis in (each.axis for each in axes if each.matrix == site.name):
                new[name] = jnp.take(new[name], order, axis)
        before = program.trace(values)
        after = program.trace(new)
        rest = [name for name in sites.sample_sites(before) if name != site.name]
        accept = jnp.log(draws[2]) < (all_terms(after, rest) - all_terms(before, rest)).sum()
        return jax.tree.map(
            lambda a, b: jnp.where(accept, a, b), (new, moved.sticks), (values, prior.sticks)
        )


def state_at(
    key: Array,
    trace: Trace,
    matrices: tuple[str, ...],
    priors: dict[str, Counted],
    continuous: ContinuousState | None,
    flips: Values,
) -> IBPGibbsState:
    sampled = sites.sample_sites(trace)
    densities = jnp.stack(
        [priors[k].log_density() if k in priors else sites.log_prob(s) for k, s in sampled.items()]
    )
    observed = np.array([site["is_observed"] for site in sampled.values()])
    size = sum(trace[name]["value"].size for name in matrices)
    return IBPGibbsState(
        z=sites.latent_values(trace),
        rng_key=key,
        auxiliary=Auxiliary({name: prior.sticks for name, prior in priors.items()}, continuous),
        num_features=jnp.asarray(sum(trace[k]["value"].any(-2).sum() for k in matrices), int),
        log_density=densities.sum(),
        log_likelihood=densities[observed].sum(),
        flip_rate=jnp.asarray(sum(flips[k].sum() / size for k in matrices if k in flips), float),
        tail_mass=jnp.stack([jnp.zeros(()), *(p.tail_mass() for p in priors.values())]).max(),
        diverging=continuous.hmc.diverging if continuous else jnp.array(False),
        accept_prob=continuous.hmc.accept_prob if continuous else jnp.ones(()),
    )


def sweep(
    seed: Array, program: Program, trace: Trace, site: DiscreteSite, prior: Counted | None
) -> Array:
    """Update every entry of one discrete site."""
    values = sites.latent_values(trace)
    seeds = rng.stream(seed)
    old = site.matrix(values[site.name])
    proposals = site.matrix(candidates(seeds, trace[site.name]))
    update = discrete.by_entries if site.row_axes is None else discrete.by_rows
    odds = None if prior is None else prior.odds(next(seeds))
    terms = partial(site.terms_at, program, values)
    if odds is not None and odds.ordered:
        return discrete.by_paths(next(seeds), old, terms, odds)
    new = update(next(seeds), old, proposals, terms, odds)
    return site.value(new, values[site.name])
