"""`fit(method="svi")`: train `AutoIBP` from each start, and draw from it."""

import warnings
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.stages import Wrapped
from numpyro.distributions import constraints
from numpyro.optim import Adam

from numpyro_ibp.fitting import approximate
from numpyro_ibp.fitting.approximate import Record, Shared, Task
from numpyro_ibp.infer.binding import MOSTLY
from numpyro_ibp.infer.elbo import IBP_ELBO
from numpyro_ibp.infer.guide import AutoIBP
from numpyro_ibp.infer.guide_layout import label, site_kinds
from numpyro_ibp.infer.guide_start import parameters_at
from numpyro_ibp.results.draws import Chain
from numpyro_ibp.tracing.program import Program, Values
from numpyro_ibp.tracing.sites import entry_support, unconstrain

_BySite = dict[str, Values]
# Adam's steps, in posterior deviations: first enough to leave the start, and at last to settle.
_RATES = 0.1, 0.005
# Of a positive site's log. The templates' widest prior, a gamma of shape 0.15, needs 1 / √0.15.
# Adam discounts the rare large slopes that hold it there, and wider draws would underflow.
_WIDEST = 3.0
_STAGE = 50  # steps between reports of progress


@lru_cache(maxsize=2)
def _compiled(shared: Shared, num_steps: int) -> tuple[Wrapped, Wrapped, Wrapped]:
    plan = shared.plan
    kinds = site_kinds(shared.fixed)
    positive = shared.fixed.read(
        lambda trace: [k for k in kinds if entry_support(trace[k]) is constraints.positive]
    )

    def model(X: Array | None) -> None:
        program = shared.program(X)
        program.model(*program.args, **program.kwargs)

    guide = AutoIBP(model)
    elbo = IBP_ELBO()

    def rate(step: Array) -> Array:
        first, last = _RATES
        return first * (last / first) ** (step / max(num_steps, 1))

    # The first gradients are huge where the noise is faint. Remembering them would stall the rest.
    adam = Adam(rate, b2=0.9)

    @jax.jit
    def begin(key: Array, values: Values, X: Array | None) -> tuple[tuple, _BySite]:
        program = shared.program(X)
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

    def parameters(moves: _BySite, start: _BySite) -> Values:
        # Adam's steps have one size. Measured in each entry's own scale, one size fits all.
        found = {}
        for name, own in start.items():
            for role, x in own.items():
                move = moves[name][role]
                if role == "scale":
                    new = jnp.minimum(x * jnp.exp(move), _WIDEST if name in positive else jnp.inf)
                else:
                    new = x + move * (jnp.minimum(5 * own["scale"], 1) if role == "loc" else 1)
                found[label(name, guide.prefix, role)] = new
        return found

    @jax.jit
    def advance(
        key: Array, state: tuple, start: _BySite, steps: int, X: Array | None
    ) -> tuple[tuple, Array]:
        """With the number of steps whose gradient was not finite."""

        def step(i: Array, carry: tuple[tuple, Array]) -> tuple[tuple, Array]:
            state, failures = carry
            params, back = jax.vjp(lambda moves: parameters(moves, start), adam.get_params(state))
            own = jax.random.fold_in(key, i)
            _, slopes, _, failed = elbo.gradient(Program(model, (X,), {}), guide, own, params)
            return adam.update(back(slopes)[0], state), failures + jnp.stack(
                [*failed.values()]
            ).any()

        return jax.lax.fori_loop(0, steps, step, (state, 0))

    @jax.jit
    def draw(key: Array, state: tuple, start: _BySite, X: Array | None) -> Record:
        values = guide.sample_posterior(key, parameters(adam.get_params(state), start), X)
        return approximate.record(plan, shared.program(X), values)

    return begin, advance, draw


def chains(task: Task) -> list[Chain]:
    shared, X = Shared.of(task.job, task.truncation)
    begin, advance, draw = _compiled(shared, task.num_warmup)

    def run(values: dict[str, np.ndarray]) -> Chain:
        state, start = begin(task.key(), values, X)
        failures = 0
        for done in range(0, task.num_warmup, _STAGE):
            steps = min(_STAGE, task.num_warmup - done)
            state, failed = advance(task.key(), state, start, steps, X)
            failures += int(failed)
            task.progress(steps)
        if failures > MOSTLY * task.num_warmup:
            warnings.warn(
                f"The gradient was not finite in {failures} of {task.num_warmup} steps of SVI, so "
                'some entries were not trained. Use method="gibbs".',
                stacklevel=6,
            )
        draws = (draw(task.key(), state, start, X) for _ in range(task.num_samples))
        return task.collect(draws)

    return list(map(run, task.starts()))
