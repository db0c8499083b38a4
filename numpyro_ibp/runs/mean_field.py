"""`fit(method="svi")`: train `AutoIBP` from each start, and draw from it."""

from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.optim import Adam

from numpyro_ibp.infer.elbo import IBP_ELBO
from numpyro_ibp.infer.guide import AutoIBP
from numpyro_ibp.infer.guide_layout import label, site_kinds
from numpyro_ibp.infer.guide_start import parameters_at
from numpyro_ibp.infer.program import Values, unconstrain
from numpyro_ibp.runs import approximate
from numpyro_ibp.runs.draws import Chain
from numpyro_ibp.runs.job import Job, Schedule

_FIRST_RATE, _LAST_RATE = 0.1, 0.005
_STAGE = 50  # steps between reports of progress


@lru_cache(maxsize=2)
def _compiled(outline: approximate.Outline, num_steps: int) -> tuple[Any, Any, Any]:
    plan, kinds = outline.plan, site_kinds(outline.fixed)

    def model(X: Any) -> None:
        program = outline.program(X)
        program.model(*program.args, **program.kwargs)

    guide, elbo = AutoIBP(model), IBP_ELBO()

    def rate(step: Array) -> Array:
        return _FIRST_RATE * (_LAST_RATE / _FIRST_RATE) ** (step / max(num_steps, 1))

    # The first gradients are huge where the noise is faint. Remembering them would stall the rest.
    adam = Adam(rate, b2=0.9)

    @jax.jit
    def begin(key: Array, values: Values, X: Any) -> tuple[Any, Values]:
        program = outline.program(X)
        values = approximate.completed(key, plan, program, values)
        trace = program.trace(values)
        free = {k: unconstrain(trace[k]) for k, kind in kinds.items() if kind == "continuous"}
        curvatures = approximate.curvatures(
            plan, partial(approximate.energy, program, values), free
        )
        start = parameters_at(trace, kinds, list(kinds), 0.1)
        for name, curvature in curvatures.items():
            start[name]["scale"] = curvature**-0.5
        return adam.init(jax.tree.map(jnp.zeros_like, start)), start

    def parameters(moves: Values, start: Values) -> Values:
        # Adam's steps have one size. Measured in each entry's own spread, one size fits all.
        found = {}
        for name, own in start.items():
            for role, x in own.items():
                move = moves[name][role] * (
                    jnp.minimum(5 * own["scale"], 1) if role == "loc" else 1
                )
                found[label(name, guide.prefix, role)] = (
                    x * jnp.exp(move) if role == "scale" else x + move
                )
        return found

    @jax.jit
    def advance(key: Array, state: Any, start: Values, steps: int, X: Any) -> Any:
        def loss(moves: Values, key: Array) -> Array:
            return elbo.loss(key, parameters(moves, start), model, guide, X)

        def step(i: Array, state: Any) -> Any:
            slopes = jax.grad(loss)(adam.get_params(state), jax.random.fold_in(key, i))
            return adam.update(slopes, state)

        return jax.lax.fori_loop(0, steps, step, state)

    @jax.jit
    def draw(key: Array, state: Any, start: Values, X: Any) -> Any:
        values = guide.sample_posterior(key, parameters(adam.get_params(state), start), X)
        return approximate.record(plan, outline.program(X), values)

    return begin, advance, draw


def chains(
    job: Job, truncation: int, states: list[Values], rng: np.random.Generator, schedule: Schedule
) -> list[Chain]:
    outline, X = approximate.Outline.of(job, truncation)
    begin, advance, draw = _compiled(outline, schedule.num_warmup)
    key = partial(approximate.next_key, rng)

    def run(packed: Values) -> Chain:
        state, start = begin(
            key(), approximate.start_values(outline.plan, outline.fixed, packed), X
        )
        for done in range(0, schedule.num_warmup, _STAGE):
            steps = min(_STAGE, schedule.num_warmup - done)
            state = jax.block_until_ready(advance(key(), state, start, steps, X))
            schedule.progress(steps)
        draws = (draw(key(), state, start, X) for _ in range(schedule.num_samples))
        return approximate.collect(draws, schedule)

    return [run(packed) for packed in states]
