"""`fit(method="nuts")`: NUTS on the template under `IBPReparam`."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.infer.hmc import hmc

from numpyro_ibp.infer.program import Program, Values, is_latent, unconstrain
from numpyro_ibp.infer.reparam import IBPReparam
from numpyro_ibp.infer.reparam_sites import values_for
from numpyro_ibp.runs import approximate
from numpyro_ibp.runs.draws import Chain
from numpyro_ibp.runs.job import Job, Schedule

_TEMPERATURE = 0.1
# With an entry of Z for each dimension, a trajectory seldom turns back before this cuts it off.
_TREE_DEPTH = 5


@lru_cache(maxsize=2)
def _compiled(outline: approximate.Outline, num_warmup: int) -> tuple[Any, Any]:
    plan, sites = outline.plan, list(outline.fixed.shapes())
    matrices = list(filter(None, (plan.roles.Z, plan.roles.Y)))
    config: Any = dict.fromkeys(matrices, IBPReparam(_TEMPERATURE))

    def relaxed(X: Any) -> Program:
        return replace(
            outline.program(X), model=handlers.reparam(outline.fixed.model, config=config)
        )

    def potential(X: Any) -> Any:
        return partial(approximate.energy, relaxed(X), {})

    init, sample = hmc(potential_fn_gen=potential)

    @jax.jit
    def begin(key: Array, values: Values, X: Any) -> Any:
        keys, program = jax.random.split(key, 4), outline.program(X)
        values = approximate.completed(keys[0], plan, program, values)
        trace = program.trace(values)
        for name, key in zip(matrices, keys[2:], strict=False):
            values |= values_for(key, name, trace[name]["fn"], values[name], _TEMPERATURE)
        free = {k: unconstrain(s) for k, s in relaxed(X).trace(values).items() if is_latent(s)}
        # These are flat until they near zero, where the wall is as steep as the temperature says.
        flat = {k: jnp.ones_like(x) for k, x in free.items() if k.endswith(("_entries", "_gates"))}
        rest = {name: x for name, x in free.items() if name not in flat}
        masses = flat | approximate.curvatures(plan, lambda x: potential(X)(free | x), rest)
        return init(
            free,
            num_warmup,
            step_size=_TEMPERATURE / 10,
            inverse_mass_matrix=1 / ravel_pytree(masses)[0],
            adapt_mass_matrix=False,
            max_tree_depth=_TREE_DEPTH,
            model_args=(X,),
            rng_key=keys[1],
        )

    @jax.jit
    def step(state: Any, X: Any) -> tuple[Any, Any]:
        state = sample(state, (X,))
        trace, _ = relaxed(X).constrain({}, state.z)
        values = {name: trace[name]["value"] for name in sites}
        values |= {name: IBPReparam.harden(values[name]) for name in matrices}
        scalars, arrays = approximate.record(plan, outline.program(X), values)
        return state, (scalars | {"accept_prob": state.accept_prob}, arrays)

    return begin, step


def chains(
    job: Job, truncation: int, states: list[Values], rng: np.random.Generator, schedule: Schedule
) -> list[Chain]:
    outline, X = approximate.Outline.of(job, truncation)
    begin, step = _compiled(outline, schedule.num_warmup)

    def iterate(start: Values) -> Iterator[Any]:
        values = approximate.start_values(outline.plan, outline.fixed, start)
        state = begin(approximate.next_key(rng), values, X)
        for iteration in range(schedule.num_warmup + schedule.num_samples):
            state, result = jax.block_until_ready(step(state, X))
            if iteration < schedule.num_warmup:
                schedule.progress(1)
            else:
                yield result

    found = [approximate.collect(iterate(start), schedule) for start in states]
    accepted = min(chain.traces["accept_prob"].mean() for chain in found)
    if accepted < 0.2:
        warnings.warn(
            f"A chain of NUTS accepted {accepted:.0%} of its moves, so the result is little more "
            'than its start. Raise num_warmup, or use method="gibbs".',
            stacklevel=5,
        )
    return found
