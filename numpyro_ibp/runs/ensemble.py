"""Several chains of one template, whose states can be saved and whose truncation can grow."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from numpyro_ibp.infer.families.base import SLOT_AXES
from numpyro_ibp.infer.program import Values
from numpyro_ibp.infer.state import IBPGibbsState
from numpyro_ibp.infer.tuned import TunedPlan, in_slots
from numpyro_ibp.memory import at_once
from numpyro_ibp.models.recipe import RECIPES
from numpyro_ibp.runs.draws import Chain, Draw
from numpyro_ibp.runs.job import Job
from numpyro_ibp.runs.placement import BY_ROW, Sharded
from numpyro_ibp.runs.runner import MAX_STEPS, Runner

# Turns the tuned plan into that of another exact sampler.
Variant = Callable[[TunedPlan], TunedPlan]


def pack(key: Any, values: Values, slots: int, sticks: Any = None) -> Values:
    """A chain's state on the host: `values` are by role, and by name for the other sites."""
    values = {name: np.array(value) for name, value in values.items()}
    held = values.pop("Z").astype(bool)
    if "V" in values:
        values["V"] = values["V"][held]
    return {
        "key": np.array(key),
        "slots": slots,
        "bits": np.packbits(held, axis=1),
        "values": values,
        "sticks": None if sticks is None else np.array(sticks),
    }


def unpack(state: Values, truncation: int) -> Values:
    """The values of a packed state, with empty slots added to make up the truncation."""
    values = state["values"] | {"Z": np.unpackbits(state["bits"], axis=1, count=state["slots"])}
    if "V" in values:
        V = np.ones(values["Z"].shape, values["V"].dtype)
        V[values["Z"] > 0] = values["V"]
        values["V"] = V
    return in_slots(values, truncation)


class Ensemble:
    def __init__(self, job: Job, states: list[Values], truncation: int, variant: Variant) -> None:
        self._job, self._variant, self._place = job, variant, job.placement
        plan = variant(job.plan(truncation))
        self._data = self._place.put_data(plan.family, plan.inputs(job.program(truncation)))
        # The prepared data has the exposures, which are the one argument that follows the rows.
        arguments = {k: x for k, x in job.arguments.items() if k != "exposure"}
        self._arrays = {k: self._place.put(x) for k, x in arguments.items() if np.ndim(x)}
        self._settings = {k: x for k, x in arguments.items() if not np.ndim(x)}
        self.restart(states, truncation)

    def restart(self, states: list[Values], truncation: int) -> None:
        job, self.truncation = self._job, truncation
        plan = self._variant(job.plan(truncation))
        settings = self._settings | {"prior": job.prior, "truncation": truncation}
        shape = (self._place.num_rows, job.X.shape[1])
        template = RECIPES[job.model].template
        self._runner = Runner(template, tuple(sorted(settings.items())), shape, plan, self._place)
        self._shapes = job.program(truncation).shapes()
        self._states = [self._start(state) for state in states]
        self._advance: Any = None  # compiled at the first run

    def _start(self, packed: Values) -> IBPGibbsState:
        names, values = self._runner.plan.roles.swept(), {}
        for key, value in unpack(packed, self.truncation).items():
            name = names.get(key, key)
            # A site of the prior's whose shape follows the truncation starts afresh.
            if name in self._shapes and np.size(value) == self._shapes[name].size:
                like = self._shapes[name]
                value = np.asarray(value, np.int8 if key == "Z" else like.dtype).reshape(like.shape)
                values[name] = self._place.put(value, by_row=key in BY_ROW)
        state = self._runner.start(self._place.put(packed["key"]), values, self._arrays)
        if packed["sticks"] is None or packed["slots"] != self.truncation:
            return state
        return state._replace(auxiliary=jax.device_put(self._place.put(packed["sticks"])))

    def _rows(self, state: IBPGibbsState, role: str) -> Any:
        name = getattr(self._runner.plan.roles, role)
        return name and self._place.get_rows(state.z[name])

    def states(self) -> list[Values]:
        roles = {name: role for role, name in self._runner.plan.roles.swept().items()}

        def packed(state: IBPGibbsState) -> Values:
            values = {roles.get(name, name): value for name, value in state.z.items()}
            values |= {role: self._rows(state, role) for role in BY_ROW if role in values}
            key = jax.random.key_data(state.rng_key)
            return pack(key, values, values["A"].shape[SLOT_AXES["A"]], state.auxiliary)

        return [packed(state) for state in self._states]

    def lowered(self) -> jax.stages.Lowered:
        return self._runner.lower(self._states[0], self._data, self._arrays)

    def run(
        self, iterations: int, keep: dict[int, int], progress: Callable[[int, int], None]
    ) -> list[Chain]:
        """Advance every chain. `keep` maps the iterations to keep, from 1, to their numbers.

        `progress` is told how many iterations have just ended, and the number of features.
        """
        stops = sorted({*keep, *range(MAX_STEPS, iterations, MAX_STEPS), iterations})
        # Compiling here, not in the threads, does it once and under the caller's JAX settings.
        self._advance = self._advance or self.lowered().compile()
        advance, x64, stopped = self._advance, jax.config.read("jax_enable_x64"), False

        def run_chain(index: int) -> Chain:
            draws, parts = [], []
            with jax.enable_x64(x64):
                for begin, end in zip([0, *stops], stops, strict=False):
                    if stopped:
                        break
                    state, traces, description = advance(
                        self._states[index], self._data, self._arrays, np.int32(end - begin)
                    )
                    self._states[index] = state
                    parts.append({k: np.array(x)[: end - begin] for k, x in traces.items()})
                    if end in keep:
                        rows = self._rows(state, "Z"), self._rows(state, "V")
                        draws.append(Draw.pack(*rows, description | {"iteration": keep[end]}))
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
