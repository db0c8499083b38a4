"""The compiled loop of `fit`'s exact samplers. The data is an argument, so fits can share it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_ibp.infer.program import Program, Values
from numpyro_ibp.infer.state import IBPGibbsState
from numpyro_ibp.infer.tuned import TunedPlan
from numpyro_ibp.runs import compilation
from numpyro_ibp.runs.draws import describe
from numpyro_ibp.runs.placement import Placement

MAX_STEPS = 32  # a call runs up to this many iterations; the number is not compiled in
_FIELDS = ("num_features", "log_density", "log_likelihood", "tail_mass")


@dataclass(frozen=True)
class Runner:
    """Equal runners share their compiled code."""

    template: Callable[..., None]
    settings: tuple[tuple[str, Any], ...]  # the template's arguments that are not arrays
    shape: tuple[int, int]
    plan: TunedPlan
    placement: Placement

    def program(self, zero: Array, arrays: Values) -> Program:
        """The template on a stand-in for X, which is never computed: the sweep has its own data."""
        X = jnp.broadcast_to(zero, self.shape)
        return Program(self.template, (X,), dict(self.settings) | arrays)

    def _program(self, values: Values, arrays: Values) -> Program:
        return self.program(0 * values[self.plan.roles.A][0, 0], arrays)

    @partial(jax.jit, static_argnums=0)
    def start(self, key: Array, values: Values, arrays: Values) -> IBPGibbsState:
        key = jax.random.wrap_key_data(key, impl="threefry2x32")
        return self.plan.state(key, self._program(values, arrays), values)

    def lower(self, state: IBPGibbsState, data: Any, arrays: Values) -> jax.stages.Lowered:
        """`advance`, for any number of steps."""
        return _jitted(**compilation.options(self.shape)).lower(
            self, state, data, arrays, np.int32(0)
        )

    def advance(
        self, state: IBPGibbsState, data: Any, arrays: Values, steps: np.int32
    ) -> tuple[IBPGibbsState, Values, Values]:
        """Run `steps` iterations. Returns the scalars of each, and a description of the last."""
        program = self._program(state.z, arrays)

        def scalars(state: IBPGibbsState) -> Values:
            fields = {name: getattr(state, name) for name in _FIELDS}
            return {name: x for name, x in state.z.items() if not x.ndim} | fields

        def iterate(i: Array, carry: tuple[IBPGibbsState, Values]) -> tuple[IBPGibbsState, Values]:
            state = self.plan.step(carry[0], program, data, self.placement.spread)
            return state, {k: carry[1][k].at[i].set(x) for k, x in scalars(state).items()}

        traces = {k: jnp.zeros(MAX_STEPS, x.dtype) for k, x in scalars(state).items()}
        state, traces = lax.fori_loop(0, steps, iterate, (state, traces))
        return state, traces, describe(self.plan, program.trace(state.z))


@cache
def _jitted(**options: Any) -> Any:
    return jax.jit(Runner.advance, static_argnums=0, donate_argnums=1, compiler_options=options)
