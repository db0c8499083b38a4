"""Running a template's chains for `fit`, with the data as an argument of one compiled loop."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_ibp.infer.program import Program, Values
from numpyro_ibp.infer.state import IBPGibbsState
from numpyro_ibp.infer.tunable import NotTunable, tuned_plan
from numpyro_ibp.infer.tuned import TunedPlan
from numpyro_ibp.likelihoods import gaussian
from numpyro_ibp.likelihoods.gaussian import Data

MAX_STEPS = 32  # a call runs up to this many iterations; the number is not compiled in

prepare = jax.jit(partial(gaussian.prepare, centered=True), static_argnames="complete")


@dataclass(frozen=True)
class Runner:
    """A template on data of unit scale. Equal runners share their compiled code."""

    template: Callable[..., None]
    prior: Any
    truncation: int

    def program(self, X: Any) -> Program:
        options = {"prior": self.prior, "truncation": self.truncation, "location": 0, "scale": 1.0}
        return Program(self.template, (X,), options)

    def plan(self, X: Any) -> TunedPlan:
        try:
            return tuned_plan(self.program(X))
        except NotTunable as reason:
            raise ValueError(f"fit cannot run this prior: {reason}.") from None

    @partial(jax.jit, static_argnums=(0, 1))
    def start(self, plan: TunedPlan, key: Array, data: Data, values: Values) -> IBPGibbsState:
        return plan.state(
            jax.random.wrap_key_data(key, impl="threefry2x32"), self.program(data.X), values
        )

    @partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
    def advance(
        self, plan: TunedPlan, state: IBPGibbsState, data: Data, steps: np.int32
    ) -> tuple[IBPGibbsState, dict[str, Array]]:
        """Run `steps` iterations, and record the scalars of each."""
        program = self.program(data.X)

        def scalars(state: IBPGibbsState) -> dict[str, Array]:
            fields = {k: getattr(state, k) for k in ("num_features", "log_density", "tail_mass")}
            return {name: x for name, x in state.z.items() if not x.ndim} | fields

        def iterate(i: Array, carry: tuple[IBPGibbsState, Values]) -> tuple[IBPGibbsState, Values]:
            state = plan.step(carry[0], program, data)
            return state, {k: carry[1][k].at[i].set(x) for k, x in scalars(state).items()}

        traces = {k: jnp.zeros(MAX_STEPS, x.dtype) for k, x in scalars(state).items()}
        return lax.fori_loop(0, steps, iterate, (state, traces))
