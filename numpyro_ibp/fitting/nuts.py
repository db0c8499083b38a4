"""`fit(method="nuts")`: NUTS on the template under `IBPReparam`."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.stages import Wrapped
from numpyro import handlers
from numpyro.infer.hmc import HMCState, hmc

from numpyro_ibp.fitting import approximate
from numpyro_ibp.fitting.approximate import Record, Shared, Task
from numpyro_ibp.infer.reparam import TEMPERATURE, SharpGates, rounded
from numpyro_ibp.infer.reparam_sites import TREE_DEPTH, values_for, wall_masses
from numpyro_ibp.results.draws import Chain
from numpyro_ibp.tracing.program import Program, Values
from numpyro_ibp.tracing.sites import is_latent, unconstrain


@lru_cache(maxsize=2)
def _compiled(shared: Shared, num_warmup: int) -> tuple[Wrapped, Wrapped]:
    plan = shared.plan
    sites = list(shared.fixed.shapes())
    matrices = list(filter(None, (plan.roles.Z, plan.roles.Y)))
    config = dict.fromkeys(matrices, SharpGates(TEMPERATURE))

    def relaxed(X: Array | None) -> Program:
        return replace(shared.program(X), model=handlers.reparam(shared.fixed.model, config=config))

    def potential(X: Array | None) -> Callable[[Values], Array]:
        return partial(approximate.energy, relaxed(X), {})

    init, sample = hmc(potential_fn_gen=potential)

    @jax.jit
    def begin(key: Array, values: Values, X: Array | None) -> HMCState:
        keys = jax.random.split(key, 4)
        program = shared.program(X)
        values = approximate.completed(keys[0], plan, program, values)
        trace = program.trace(values)
        for name, key in zip(matrices, keys[2:], strict=False):
            values |= values_for(key, name, trace[name]["fn"], values[name], TEMPERATURE)
        free = {k: unconstrain(s) for k, s in relaxed(X).trace(values).items() if is_latent(s)}
        walled = {k: x for name in matrices for k, x in wall_masses(name, TEMPERATURE).items()}
        flat = {k: jnp.full_like(x, walled[k]) for k, x in free.items() if k in walled}
        rest = {name: x for name, x in free.items() if name not in flat}
        masses = flat | approximate.curvatures(plan, lambda x: potential(X)(free | x), rest)
        return init(
            free,
            num_warmup,
            step_size=0.1,
            inverse_mass_matrix=1 / ravel_pytree(masses)[0],
            adapt_mass_matrix=False,
            max_tree_depth=TREE_DEPTH,
            model_args=(X,),
            rng_key=keys[1],
        )

    @jax.jit
    def step(state: HMCState, X: Array | None) -> tuple[HMCState, Record]:
        state = sample(state, (X,))
        trace, _ = relaxed(X).constrain({}, state.z)
        values = {name: trace[name]["value"] for name in sites}
        values |= {name: rounded(values[name]) for name in matrices}
        scalars, arrays = approximate.record(plan, shared.program(X), values)
        return state, (scalars | {"accept_prob": state.accept_prob}, arrays)

    return begin, step


def chains(task: Task) -> list[Chain]:
    shared, X = Shared.of(task.job, task.truncation)
    begin, step = _compiled(shared, task.num_warmup)

    def iterate(values: dict[str, np.ndarray]) -> Iterator[Record]:
        state = begin(task.key(), values, X)
        for iteration in range(task.num_warmup + task.num_samples):
            state, result = jax.block_until_ready(step(state, X))
            if iteration < task.num_warmup:
                task.progress(1)
            else:
                yield result

    found = [task.collect(iterate(values)) for values in task.starts()]
    accepted = min(chain.traces["accept_prob"].mean() for chain in found)
    if accepted < 0.2:
        warnings.warn(
            f"A chain of NUTS accepted {accepted:.0%} of its moves, so the result is little more "
            'than its start. Raise num_warmup, or use method="gibbs".',
            stacklevel=5,
        )
    return found
