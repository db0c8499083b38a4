"""`IBPNUTS`: NUTS on the relaxation, from the search's start and with a falling temperature."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.infer import HMC, NUTS

from numpyro_ibp.infer.guide_start import starter
from numpyro_ibp.infer.kernel import IBPGibbs
from numpyro_ibp.infer.reparam import TEMPERATURE, SharpGates, rounded
from numpyro_ibp.infer.reparam_sites import TREE_DEPTH, is_relaxable, values_for, wall_masses
from numpyro_ibp.plans import general
from numpyro_ibp.plans.continuous import Continuous, ContinuousState
from numpyro_ibp.plans.state import IBPGibbsState
from numpyro_ibp.plans.warm_start import describe, warm_start
from numpyro_ibp.samplers import metric
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import Model, Program, Trace, Values
from numpyro_ibp.tracing.structure import analyse, holders
from numpyro_ibp.tracing.terms import all_terms

_SETTINGS = "_ibp_relaxed"  # the model keyword through which the temperatures travel


def _relaxed(model: Model, *args: Any, **kwargs: Any) -> None:
    config = {name: SharpGates(x) for name, x in kwargs.pop(_SETTINGS).items()}
    handlers.reparam(model, config=config)(*args, **kwargs)


def _redraw_slots(key: Array, relaxed: Program, values: Values, name: str, weights: bool) -> Values:
    """Propose each slot afresh from its prior, and accept by the likelihood's ratio.

    NUTS seldom opens or shuts a gate, so these are the births and deaths. The slots' `weights` are
    among what is redrawn only if they are independent.
    """
    roles = ("gates", *["weights"] * weights, "entries")
    own = [f"{name}_{role}" for role in roles if f"{name}_{role}" in values]
    key, *keys = jax.random.split(key, 1 + len(own))
    fresh: Values = {}
    for site, each in zip(own, keys, strict=True):
        fresh[site] = relaxed.trace(values | fresh)[site]["fn"].sample(each)
    bars = jnp.log(jax.random.uniform(key, fresh[own[-1]].shape[-1:]))

    def terms(values: Values) -> Array:
        trace = relaxed.trace(values)
        return all_terms(trace, [k for k in sites.sample_sites(trace) if k not in own])

    def visit(k: Array, old: tuple[Values, Array]) -> tuple[Values, Array]:
        new = old[0] | {site: old[0][site].at[..., k].set(x[..., k]) for site, x in fresh.items()}
        proposed = terms(new)
        accept = bars[k] < (proposed - old[1]).sum()
        return jax.tree.map(partial(jnp.where, accept), (new, proposed), old)

    return jax.lax.fori_loop(0, len(bars), visit, (values, terms(values)))[0]


class _Auxiliary(NamedTuple):
    relaxed: Values
    continuous: ContinuousState
    holders: Values  # they shape the metric, so they are fixed when it is
    annealing: Array  # iterations


class _Plan:
    name = "relaxed"
    reason = "every binary site is a sigmoid of continuous ones"

    def __init__(self, program: Program, kernel: HMC, temperature: float) -> None:
        self._structure = analyse(program)
        self._temperature = temperature
        self._names = [site.name for site in self._structure.discrete]

        def suits(site: sites.Site) -> bool:
            return is_relaxable(fn := sites.unwrap(site["fn"])) and not (
                fn.event_shape and site["fn"].shape() != fn.event_shape
            )

        others = program.read(lambda trace: [k for k in self._names if not suits(trace[k])])
        if others or not self._names:
            raise ValueError(
                "IBPNUTS needs discrete sites that are all Bernoulli, or exchangeable matrix "
                f"priors not batched or masked, but {others or 'the model has none, so they'} are "
                "not. Use IBPGibbs, or plain NUTS if every site is continuous."
            )
        laws = program.read(lambda trace: {k: trace[k]["fn"] for k in self._structure.matrices})
        self._independent = {
            name: any(getattr(fn, x, False) for x in ("is_infinite", "has_beta_weights"))
            for name, fn in laws.items()
        }
        self.search = f"the tuned plan's if that applies, or else {describe(self._structure)}"
        kernel = kernel.wrap_model(lambda model: partial(_relaxed, model))
        self._continuous = Continuous(kernel, tuple(self._at(program, temperature).shapes()))
        self._search = starter(program, (), self._structure)

    def _at(self, program: Program, temperature: Array | float) -> Program:
        kwargs = {**program.kwargs, _SETTINGS: dict.fromkeys(self._names, temperature)}
        return replace(program, model=partial(_relaxed, program.model), kwargs=kwargs)

    def _holders(self, relaxed: Values, trace: Trace) -> Values:
        none = {name: jnp.zeros((1,) * np.ndim(x)) for name, x in relaxed.items()}
        return none | holders(self._structure, trace)

    def init(
        self, key: Array, num_warmup: int, program: Program, given: Values, search: bool
    ) -> IBPGibbsState:
        key, start_key, hmc_key, *keys = jax.random.split(key, 3 + len(self._names))
        if search and not given:
            values = self._search(start_key, given)
        else:
            values = warm_start(start_key, program, self._structure, given, search)
        trace = program.trace(values)
        annealing = num_warmup // 2
        temperature = self._temperature * (2.0 if annealing else 1)
        for name, own in zip(self._names, keys, strict=True):
            values |= values_for(own, name, trace[name]["fn"], values[name], temperature)
        relaxed = self._at(program, temperature)
        start = relaxed.trace(values)
        holders = self._holders(sites.latent_values(start), trace)
        state = self._continuous.init(hmc_key, num_warmup, relaxed, start, {}, holders)
        auxiliary = _Auxiliary(sites.latent_values(start), state, holders, jnp.array(annealing))
        return self._state(key, trace, auxiliary, {})

    def step(self, state: IBPGibbsState, program: Program) -> IBPGibbsState:
        key, hmc_key = jax.random.split(state.rng_key)
        values, inner, holders, annealing = state.auxiliary
        left = jnp.maximum(annealing - inner.hmc.i, 0) / jnp.maximum(annealing, 1)
        temperature = self._temperature * 2.0**left
        masses = {k: x for name in self._names for k, x in wall_masses(name, temperature).items()}
        walled = {
            name: metric.Precision(jnp.full_like(x.base, masses[name]), x.rate)
            for name, x in inner.precisions.items()
            if name in masses
        }
        inner = inner._replace(precisions=inner.precisions | walled)
        relaxed = self._at(program, temperature)
        for name, weights in self._independent.items():
            key, own = jax.random.split(key)
            values = _redraw_slots(own, relaxed, values, name, weights)
        inner, trace = self._continuous.step(
            hmc_key, inner, relaxed, relaxed.trace(values), {}, holders
        )
        values = sites.latent_values(trace)
        hard = {k: rounded(trace[k]["value"]).astype(state.z[k].dtype) for k in self._names}
        trace = program.trace(values | hard)
        adapting = partial(jnp.where, inner.hmc.i < inner.adapt_until)
        holders = jax.tree.map(adapting, self._holders(values, trace), holders)
        flips = {name: x != state.z[name] for name, x in hard.items()}
        return self._state(key, trace, _Auxiliary(values, inner, holders, annealing), flips)

    def _state(
        self, key: Array, trace: Trace, auxiliary: _Auxiliary, flips: Values
    ) -> IBPGibbsState:
        matrices = self._structure.matrices
        state = general.state_at(key, trace, matrices, {}, auxiliary.continuous, flips)
        tails = [trace[k]["fn"].tail_mass() for k in matrices if sites.is_counted(trace[k])]
        return state._replace(
            auxiliary=auxiliary, tail_mass=jnp.stack([state.tail_mass, *tails]).max()
        )


class IBPNUTS(IBPGibbs):
    """NUTS on the relaxation of `IBPReparam`, for `numpyro.infer.MCMC`. It is approximate.

    It starts from the search, and halves the temperature to its final value by mid warm-up. Its
    draws are of the model's own sites, with Z rounded.

    :param model: a NumPyro model whose discrete sites are all binary, or a `NUTS` or `HMC` kernel
        on one.
    :param temperature: the final one. A lower one has less bias, and Z mixes more slowly.
    :param search: start from the result of a search for the features.

    >>> from numpyro_ibp import models
    >>> IBPNUTS(models.gaussian).explain(np.eye(3), truncation=2).name
    'relaxed'
    """

    def __init__(
        self, model: Model | HMC, *, temperature: float = TEMPERATURE, search: bool = True
    ) -> None:
        if callable(model):
            model = NUTS(model, step_size=0.1, adapt_mass_matrix=False, max_tree_depth=TREE_DEPTH)
        super().__init__(model, search=search)
        self._temperature = SharpGates(temperature).temperature

    def _choose(self, program: Program) -> _Plan:  # type: ignore[override]
        return _Plan(program, self._inner, self._temperature)
