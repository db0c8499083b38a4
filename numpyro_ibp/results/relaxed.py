"""`fit(method="nuts")`: NUTS on the template under `IBPReparam`, from each search."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.infer.hmc import hmc

from numpyro_ibp.infer.program import Program, Values, is_latent, log_prob, unconstrain
from numpyro_ibp.infer.reparam import IBPReparam
from numpyro_ibp.infer.reparam_sites import values_for
from numpyro_ibp.infer.runner import Runner
from numpyro_ibp.infer.warm_start import warm_start
from numpyro_ibp.results.approximate import Schedule, collect, next_key, record, start_values
from numpyro_ibp.results.draws import Chain
from numpyro_ibp.search import Start

_TEMPERATURE = 0.1
# With an entry of Z for each dimension, a trajectory seldom turns back before this cuts it off.
_TREE_DEPTH = 6


def _masses(potential: Callable[[Values], Array], free: Values, values: Values) -> Values:
    """The curvature along each coordinate at the start. A short warm-up could not learn it."""
    Z, precision = values["Z"], values["noise_scale"] ** -2
    known = {
        "A": Z.sum(0)[:, None] * precision + values["feature_scale"] ** -2,
        "offset": len(Z) * precision,
        # These are flat until they near zero, where the wall is as steep as the temperature says.
        "Z_entries": 1.0,
        "Z_gates": 1.0,
    }
    rest, unravel = ravel_pytree({k: x for k, x in free.items() if k not in known})
    slope = jax.grad(lambda x: potential(free | unravel(x)))

    def curvature(direction: Array) -> Array:
        return jax.jvp(slope, (rest,), (direction,))[1] @ direction

    found = jnp.maximum(abs(jax.lax.map(curvature, jnp.eye(len(rest)))), 1)
    return {k: jnp.broadcast_to((known | unravel(found))[k], x.shape) for k, x in free.items()}


def relaxed_chains(
    runner: Runner, X: np.ndarray, starts: list[Start], rng: np.random.Generator, schedule: Schedule
) -> list[Chain]:
    def relaxed(X: Array) -> Program:
        program = runner.program(X)
        config: Any = {"Z": IBPReparam(_TEMPERATURE)}
        return replace(program, model=handlers.reparam(program.model, config=config))

    def potential(X: Array) -> Callable[[Values], Array]:
        def energy(free: Values) -> Array:
            trace, jacobian = relaxed(X).constrain({}, free)
            return -jacobian - sum(log_prob(s) for s in trace.values() if s["type"] == "sample")

        return energy

    init, sample = hmc(potential_fn_gen=potential)
    sites = list(runner.program(X).shapes())

    @jax.jit
    def begin(key: Array, X: Array, given: Values) -> Any:
        keys = jax.random.split(key, 4)
        values = warm_start(keys[0], runner.program(X), given)
        Z, fn = values["Z"], runner.program(X).trace(values)["Z"]["fn"]
        idle = values["feature_scale"] * jax.random.normal(keys[1], values["A"].shape)
        values["A"] = jnp.where(Z.any(0)[:, None], values["A"], idle)
        trace = relaxed(X).trace(values | values_for(keys[2], "Z", fn, Z, _TEMPERATURE))
        free = {name: unconstrain(site) for name, site in trace.items() if is_latent(site)}
        return init(
            free,
            schedule.num_warmup,
            step_size=_TEMPERATURE / 10,
            inverse_mass_matrix=1 / ravel_pytree(_masses(potential(X), free, values))[0],
            adapt_mass_matrix=False,
            max_tree_depth=_TREE_DEPTH,
            model_args=(X,),
            rng_key=keys[3],
        )

    @jax.jit
    def step(state: Any, X: Array) -> tuple[Any, Any]:
        state = sample(state, (X,))
        trace, _ = relaxed(X).constrain({}, state.z)
        values = {name: trace[name]["value"] for name in sites}
        scalars, arrays = record(runner.program(X), values | {"Z": IBPReparam.harden(values["Z"])})
        return state, (scalars | {"accept_prob": state.accept_prob}, arrays)

    def iterate(start: Start, X: Array) -> Iterator[Any]:
        state = begin(next_key(rng), X, start_values(start, runner.truncation))
        for iteration in range(schedule.num_warmup + schedule.num_samples):
            state, result = jax.block_until_ready(step(state, X))
            if iteration < schedule.num_warmup:
                schedule.progress(1)
            else:
                yield result

    data = jnp.asarray(X)
    chains = [collect(iterate(start, data), schedule) for start in starts]
    accepted = min(chain.traces["accept_prob"].mean() for chain in chains)
    if accepted < 0.2:
        warnings.warn(
            f"A chain of NUTS accepted {accepted:.0%} of its moves, so the result is little more "
            'than its start. Raise num_warmup, or use method="gibbs".',
            stacklevel=3,
        )
    return chains
