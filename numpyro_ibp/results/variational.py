"""`fit(method="svi")`: train `AutoIBP` from each search, and draw from it."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer import SVI
from numpyro.optim import Adam

from numpyro_ibp.infer.elbo import IBP_ELBO
from numpyro_ibp.infer.guide import AutoIBP
from numpyro_ibp.infer.guide_layout import label, site_kinds
from numpyro_ibp.infer.guide_start import starter
from numpyro_ibp.infer.program import Program, Values
from numpyro_ibp.infer.runner import Runner
from numpyro_ibp.results.approximate import Schedule, collect, next_key, record, start_values
from numpyro_ibp.results.draws import Chain
from numpyro_ibp.search import Start

_FIRST_RATE, _LAST_RATE = 0.1, 0.005
_STAGE = 50  # steps between reports of progress
_IN_UNITS_OF_X = ("A", "offset", "noise_scale", "feature_scale")


def _rescaled(values: Values, factor: float) -> Values:
    return values | {name: factor * values[name] for name in _IN_UNITS_OF_X}


def variational_chains(
    runner: Runner, X: np.ndarray, starts: list[Start], rng: np.random.Generator, schedule: Schedule
) -> list[Chain]:
    begin = [start_values(start, runner.truncation) for start in starts]
    # Adam's steps have one size whatever the data's. In units of the noise, one size fits all.
    unit = float(min(values["noise_scale"] for values in begin))
    model = partial(runner.template, **{**runner.program(X).kwargs, "scale": 1 / unit})
    data = jnp.asarray(X / unit)
    program, guide = Program(model, (data,), {}), AutoIBP(model)
    initial = starter(program, site_kinds(program), 0.1)

    def rate(step: Array) -> Array:
        return _FIRST_RATE * (_LAST_RATE / _FIRST_RATE) ** (step / max(schedule.num_warmup, 1))

    svi = SVI(model, guide, Adam(rate), IBP_ELBO())

    @jax.jit
    def advance(state: Any, data: Array, steps: int) -> Any:
        return jax.lax.fori_loop(0, steps, lambda _, state: svi.update(state, data)[0], state)

    @jax.jit
    def draw(key: Array, params: Values, data: Array) -> Any:
        values = guide.sample_posterior(key, params, data)
        return record(runner.program(data * unit), _rescaled(values, unit))

    chains = []
    for values in begin:
        sites = initial(next_key(rng), _rescaled(values, 1 / unit))
        params = {
            label(k, guide.prefix, role): x for k, own in sites.items() for role, x in own.items()
        }
        state = svi.init(next_key(rng), data, init_params=params)
        for done in range(0, schedule.num_warmup, _STAGE):
            steps = min(_STAGE, schedule.num_warmup - done)
            state = jax.block_until_ready(advance(state, data, steps))
            schedule.progress(steps)
        params = svi.get_params(state)
        draws = (draw(next_key(rng), params, data) for _ in range(schedule.num_samples))
        chains.append(collect(draws, schedule))
    return chains
