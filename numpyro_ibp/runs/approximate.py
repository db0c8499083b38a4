"""What the chains of `fit`'s other methods share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from scipy import sparse

from numpyro_ibp import rng
from numpyro_ibp.infer.families.base import SLOT_AXES
from numpyro_ibp.infer.program import Program, Values, log_prob
from numpyro_ibp.infer.tuned import TunedPlan
from numpyro_ibp.runs.draws import Chain, Draw, describe, scalars
from numpyro_ibp.runs.ensemble import unpack
from numpyro_ibp.runs.job import Job, Schedule


@dataclass(frozen=True)
class Outline:
    """A job as compiled code sees it. Dense data stays an argument, so fits can share code."""

    identity: Any
    plan: TunedPlan
    fixed: Program = field(compare=False)

    @classmethod
    def of(cls, job: Job, truncation: int) -> tuple["Outline", Any]:
        """The outline, and the data to pass to its `program`."""
        program, plan = job.program(truncation), job.plan(truncation)
        if sparse.issparse(job.X) or any(map(np.ndim, job.arguments.values())):
            return cls(object(), plan, program), None
        X = jnp.asarray(job.X, float)
        identity = job.model, tuple(sorted(program.kwargs.items())), X.shape, X.dtype
        return cls(identity, plan, replace(program, args=(np.broadcast_to(0.0, X.shape),))), X

    def program(self, X: Any) -> Program:
        return self.fixed if X is None else replace(self.fixed, args=(X,))


def next_key(generator: np.random.Generator) -> Array:
    return jax.random.key(generator.integers(2**31))


def start_values(plan: TunedPlan, program: Program, state: Values) -> Values:
    """The sites that a packed state has, by name and in the model's own shapes and types."""
    shapes, names = program.shapes(), plan.roles.swept()
    values = unpack(state, program.kwargs["truncation"])
    named = {names.get(key, key): value for key, value in values.items()}
    return {
        name: np.asarray(named[name], like.dtype).reshape(like.shape)
        for name, like in shapes.items()
        if name in named and np.size(named[name]) == like.size
    }


def completed(key: Array, plan: TunedPlan, program: Program, values: Values) -> Values:
    """Every site, with the entries that the data cannot see drawn from their priors."""
    values = plan.state(key, program, values).z
    seed, counts = rng.split(key)[1], values[plan.roles.Z].sum(0)
    return values | plan.fill(seed, program.trace(values), counts)[0]


def energy(program: Program, values: Values, free: Values) -> Array:
    trace, jacobian = program.constrain(values, free)
    return -jacobian - sum(log_prob(site) for site in trace.values() if site["type"] == "sample")


def curvatures(plan: TunedPlan, potential: Callable[[Values], Array], free: Values) -> Values:
    """The diagonal of the Hessian, and at least 1. A short warm-up could not learn it.

    Within a slot of a large site, or within an offset, no two entries share a cell. So one
    product with the Hessian gives all their curvatures.
    """
    roles, colours, count = {name: role for role, name in plan.roles.swept().items()}, {}, 0
    for name, x in free.items():
        if name not in roles:
            own: Any = np.arange(x.size).reshape(x.shape)
        else:
            own = np.indices(x.shape)[SLOT_AXES[roles[name]]] if roles[name] in SLOT_AXES else 0
        colours[name], count = (
            jnp.asarray(count + own + np.zeros(x.shape), float),
            count + np.max(own) + 1,
        )
    (point, unravel), colour = ravel_pytree(free), ravel_pytree(colours)[0]
    slope = jax.grad(lambda x: potential(unravel(x)))

    def add(i: Array, total: Array) -> Array:
        return jnp.where(colour == i, jax.jvp(slope, (point,), (1.0 * (colour == i),))[1], total)

    found = jax.lax.fori_loop(0, count, add, jnp.zeros_like(point))
    return unravel(jnp.maximum(abs(jnp.nan_to_num(found)), 1))


def record(plan: TunedPlan, program: Program, values: Values) -> tuple[Values, tuple[Any, ...]]:
    """A draw's scalars under the template, and what `Draw.pack` takes."""
    trace, roles = program.trace(values), plan.roles
    return scalars(trace, roles.Z), (
        values[roles.Z],
        values.get(roles.V or ""),
        describe(plan, trace),
    )


def collect(records: Iterable[Any], schedule: Schedule) -> Chain:
    """A chain from the results of `record`."""
    draws, rows = [], []
    for index, (numbers, (Z, V, description)) in enumerate(records):
        rows.append(jax.device_get(numbers))
        if schedule.keeps(index + 1):
            draws.append(Draw.pack(Z, V, description | {"iteration": index}))
        schedule.progress(1)
    return Chain(draws, {name: np.array([row[name] for row in rows]) for name in rows[0]})
