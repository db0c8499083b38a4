"""Several chains of one template, whose states can be saved and whose truncation can grow."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_ibp.core import compilation
from numpyro_ibp.core.memory import at_once
from numpyro_ibp.core.parts import BY_ROW
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.families.law import Description
from numpyro_ibp.fitting.job import Job
from numpyro_ibp.fitting.placement import Placement, Sharded, alike
from numpyro_ibp.plans.state import IBPGibbsState
from numpyro_ibp.plans.tuned import TunedPlan
from numpyro_ibp.results.draws import Chain, Draw, describe
from numpyro_ibp.results.run import State
from numpyro_ibp.tracing.program import Model, Program, Values

# Turns the tuned plan into that of another exact sampler.
Variant = Callable[[TunedPlan], TunedPlan]

_MAX_STEPS = 32  # in one compiled call, so that the progress bar moves and an interrupt is heard
_FIELDS = ("num_features", "log_density", "log_likelihood", "tail_mass")


@dataclass(frozen=True)
class _Loop:
    """The compiled part. The data is an argument, so equal loops share their code."""

    model: Model
    settings: tuple[tuple[str, object], ...]  # the model's arguments that are not arrays
    by_row: tuple[tuple[str, tuple[int, ...]], ...]  # X and its companions, with their shapes
    plan: TunedPlan
    placement: Placement

    def _program(self, values: Values, arrays: Values) -> Program:
        """The model on stand-ins for the data, which are never computed: the sweep has its own."""
        one = 1 + 0 * values[self.plan.roles.A][0, 0]
        data = {name: jnp.broadcast_to(one, shape) for name, shape in self.by_row}
        return Program(self.model, (data.pop("X"),), {**dict(self.settings), **arrays, **data})

    @partial(jax.jit, static_argnums=0)
    def start(self, key: Array, values: Values, arrays: Values) -> IBPGibbsState:
        key = jax.random.wrap_key_data(key, impl="threefry2x32")
        return self.plan.state(key, self._program(values, arrays), values)

    def advance(
        self, state: IBPGibbsState, data: object, arrays: Values, steps: np.int32
    ) -> tuple[IBPGibbsState, Values, Description[Array]]:
        """Run `steps` iterations. Returns the scalars of each, and a description of the last."""
        program = self._program(state.z, arrays)

        def scalars(state: IBPGibbsState) -> Values:
            fields = {name: getattr(state, name) for name in _FIELDS}
            return {name: x for name, x in state.z.items() if not x.ndim} | fields

        def iterate(i: Array, carry: tuple[IBPGibbsState, Values]) -> tuple[IBPGibbsState, Values]:
            state = self.plan.step(carry[0], program, data, self.placement.on_shards)
            return state, {k: carry[1][k].at[i].set(x) for k, x in scalars(state).items()}

        traces = {k: jnp.zeros(_MAX_STEPS, x.dtype) for k, x in scalars(state).items()}
        state, traces = lax.fori_loop(0, steps, iterate, (state, traces))
        return state, traces, describe(self.plan, program.trace(state.z))


@cache
def _jitted(**options: object) -> jax.stages.Wrapped:
    return jax.jit(_Loop.advance, static_argnums=0, donate_argnums=1, compiler_options=options)


def start_values(plan: TunedPlan, program: Program, state: State) -> dict[str, np.ndarray]:
    """The sites that a state has, in the model's own shapes and types."""
    found = state.sites | plan.named(state.unpack(program.kwargs["truncation"]))
    # A site of the prior's whose shape follows the truncation starts afresh.
    return {
        name: np.asarray(found[name], np.int8 if name == plan.roles.Z else x.dtype).reshape(x.shape)
        for name, x in program.shapes().items()
        if name in found and np.size(found[name]) == x.size
    }


class Ensemble:
    def __init__(
        self,
        job: Job,
        states: list[State],
        truncation: int,
        variant: Variant,
        own: Sequence[Observed] = (),
    ) -> None:
        """:param own: other data of the job's shape for each chain, if they do not share its X."""
        self._job = job
        self._variant = variant
        self._place = job.placement
        plan = variant(job.plan(truncation))
        if own:
            self._data = jax.device_put(alike([plan.prepare(x) for x in own]))
        else:
            observed = job.program(truncation).read(plan.observed)
            self._data = [self._place.put_data(plan, observed)] * len(states)
        arrays = {k: x for k, x in job.arguments.items() if np.ndim(x) and k not in job.by_row}
        self._arrays = {name: self._place.put(np.asarray(x)) for name, x in arrays.items()}
        self.restarts = 0
        self.restart(states, truncation)

    def restart(self, states: list[State], truncation: int) -> None:
        job = self._job
        place = self._place
        self.restarts = self.restarts + 1
        plan = self._variant(job.plan(truncation))
        program = job.program(truncation)
        settings = tuple(sorted((k, x) for k, x in program.kwargs.items() if not np.ndim(x)))
        data = {"X": job.X, **job.by_row}
        shapes = tuple((name, (place.num_rows, *x.shape[1:])) for name, x in data.items())
        self._loop = _Loop(program.model, settings, shapes, plan, place)
        self._by_row = {getattr(plan.roles, part) for part in BY_ROW}

        def start(saved: State) -> IBPGibbsState:
            found = start_values(plan, program, saved).items()
            values = {name: place.put(x, by_row=name in self._by_row) for name, x in found}
            state = self._loop.start(place.put(saved.key), values, self._arrays)
            if saved.sticks is None or saved.slots != truncation:
                return state
            return state._replace(auxiliary=jax.device_put(place.put(saved.sticks)))

        self._states = list(map(start, states))
        self._advance: list[jax.stages.Compiled] = []  # until the first run

    def _on_host(self, state: IBPGibbsState, name: str) -> np.ndarray:
        x = state.z[name]
        return self._place.get_rows(x) if name in self._by_row else np.array(x)

    def states(self) -> list[State]:
        def packed(state: IBPGibbsState) -> State:
            parts = plan.roles.map(lambda _, name: self._on_host(state, name))
            sites = {name: self._on_host(state, name) for name in plan.sliced}
            key, sticks = jax.tree.map(
                np.array, (jax.random.key_data(state.rng_key), state.auxiliary)
            )
            return State.pack(key, parts, sites)._replace(sticks=sticks)

        plan = self._loop.plan
        return list(map(packed, self._states))

    def lowered(self, index: int = 0) -> jax.stages.Lowered:
        shape = self._loop.by_row[0][1]
        family = self._loop.plan.family
        placed = self._data[index], self._states[0]
        advance = _jitted(**compilation.options(shape, family.light, self._job.cells, placed))
        return advance.lower(
            self._loop, self._states[0], self._data[index], self._arrays, np.int32(0)
        )

    def run(
        self, iterations: int, keep: dict[int, int], progress: Callable[[int, int], None]
    ) -> list[Chain]:
        """Advance every chain. `keep` maps the iterations to keep, from 1, to their numbers.

        `progress` is told how many iterations have just ended, and the number of features.
        """
        stops = sorted({*keep, *range(_MAX_STEPS, iterations, _MAX_STEPS), iterations})
        # Compiling here, not in the threads, does it once and under the caller's JAX settings.
        if not self._advance:
            kinds = [str(jax.tree.map(np.shape, data)) for data in self._data]
            compiled = {kind: self.lowered(kinds.index(kind)).compile() for kind in set(kinds)}
            self._advance = [compiled[kind] for kind in kinds]
        advance = self._advance
        x64 = jax.config.read("jax_enable_x64")
        stopped = False
        roles = self._loop.plan.roles

        def run_chain(index: int) -> Chain:
            draws = []
            parts = []
            with jax.enable_x64(x64):
                for begin, end in zip([0, *stops], stops, strict=False):
                    if stopped:
                        break
                    state, traces, description = advance[index](
                        self._states[index], self._data[index], self._arrays, np.int32(end - begin)
                    )
                    self._states[index] = state
                    parts.append({k: np.array(x)[: end - begin] for k, x in traces.items()})
                    if end in keep:
                        Z = self._on_host(state, roles.Z)
                        V = self._on_host(state, roles.V) if roles.V else None
                        if roles.row_factor:  # this process's own, without the padding
                            own = self._on_host(state, roles.row_factor)
                            description = description._replace(row_factor=own)
                        draws.append(Draw.pack(Z, V, description, keep[end]))
                    progress(end - begin, parts[-1]["num_features"][-1])
            return Chain(draws, {k: np.concatenate([p[k] for p in parts]) for k in parts[0]})

        if isinstance(self._place, Sharded):
            # Every device must meet the exchanges in one order.
            return [run_chain(index) for index in range(len(self._states))]
        # XLA leaves cores idle on a small problem, and releases Python's lock while it runs.
        with ThreadPoolExecutor(at_once(len(self._states), self._job.X.size)) as pool:
            try:
                return list(pool.map(run_chain, range(len(self._states))))
            finally:
                stopped = True  # so that an interrupt does not wait for the chains
