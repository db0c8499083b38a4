"""What the chains of `fit`'s other methods share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from scipy import sparse

from numpyro_ibp.core import rng
from numpyro_ibp.families.law import Description
from numpyro_ibp.fitting.ensemble import start_values
from numpyro_ibp.fitting.job import Job
from numpyro_ibp.plans.tuned import TunedPlan
from numpyro_ibp.results.draws import Chain, Draw, describe, scalars
from numpyro_ibp.results.run import State
from numpyro_ibp.tracing.program import Program, Values
from numpyro_ibp.tracing.sites import log_prob, sample_sites

# A draw's scalars under the template; and its Z, V and description.
Record = tuple[Values, tuple[Array, Array | None, Description[Array]]]

_AXES = {
    "V": 1,
    "A": 0,
    "effects": 0,
    "between": 0,
}  # along which the entries of these parts share cells
_ONE_COLOUR = "offset", "row_offset", "dispersion", "row_factor"


class Task(NamedTuple):
    """What a method is asked for: a chain from each start."""

    job: Job
    truncation: int
    states: list[State]
    generator: np.random.Generator
    num_warmup: int
    num_samples: int
    thin: int  # every so many draws are kept, counting back from the last
    progress: Callable[[int], object]  # is told how many iterations have just ended

    def key(self) -> Array:
        return jax.random.key(self.generator.integers(2**31))

    def starts(self) -> list[dict[str, np.ndarray]]:
        plan = self.job.plan(self.truncation)
        program = self.job.program(self.truncation)
        found = [start_values(plan, program, state) for state in self.states]
        return [x | {plan.roles.Z: x[plan.roles.Z].astype(jnp.result_type(int))} for x in found]

    def collect(self, records: Iterable[Record]) -> Chain:
        draws = []
        rows = []
        for index, (numbers, parts) in enumerate(records):
            rows.append(jax.device_get(numbers))
            if (self.num_samples - index - 1) % self.thin == 0:
                draws.append(Draw.pack(*parts, index))
            self.progress(1)
        return Chain(draws, {name: np.array([row[name] for row in rows]) for name in rows[0]})


@dataclass(frozen=True)
class Shared:
    """A job as compiled code sees it. Dense data stays an argument, so fits can share code."""

    identity: object
    plan: TunedPlan
    fixed: Program = field(compare=False)

    @classmethod
    def of(cls, job: Job, truncation: int) -> tuple[Self, Array | None]:
        """With the data to pass to its `program`."""
        program = job.program(truncation)
        plan = job.plan(truncation)
        if sparse.issparse(job.X) or any(map(np.ndim, job.arguments.values())):
            return cls(object(), plan, program), None
        X = jnp.asarray(job.X, float)
        identity = program.model, tuple(sorted(program.kwargs.items())), X.shape, X.dtype
        return cls(identity, plan, replace(program, args=(np.broadcast_to(0.0, X.shape),))), X

    def program(self, X: Array | None) -> Program:
        return self.fixed if X is None else replace(self.fixed, args=(X,))


def completed(key: Array, plan: TunedPlan, program: Program, values: Values) -> Values:
    """Every site, with the entries that the data cannot see drawn from their priors."""
    values = plan.state(key, program, values).z
    seed = rng.split(key)[1]
    counts = values[plan.roles.Z].sum(0)
    return values | plan.fill(seed, program.trace(values), counts)[0]


def energy(program: Program, values: Values, free: Values) -> Array:
    trace, jacobian = program.constrain(values, free)
    return -jacobian - sum(map(log_prob, sample_sites(trace).values()))


def curvatures(plan: TunedPlan, potential: Callable[[Values], Array], free: Values) -> Values:
    """The diagonal of the Hessian, and at least 1. A short warm-up could not learn it.

    Within a slot of a large site, an offset or a covariate's effects, no two entries share a cell.
    So one product with the Hessian gives all their curvatures.
    """
    roles = {name: role for role, name in plan.roles.items()}
    colours = {}
    count = 0
    for name, x in free.items():
        role = roles.get(name)
        if role in _AXES:
            own: np.ndarray | int = np.indices(x.shape)[_AXES[role]]
        else:
            own = 0 if role in _ONE_COLOUR else np.arange(x.size).reshape(x.shape)
        colours[name] = jnp.asarray(count + own + np.zeros(x.shape), float)
        count += np.max(own) + 1
    point, unravel = ravel_pytree(free)
    colour = ravel_pytree(colours)[0]
    slope = jax.grad(lambda x: potential(unravel(x)))

    def add(i: Array, total: Array) -> Array:
        return jnp.where(colour == i, jax.jvp(slope, (point,), (1.0 * (colour == i),))[1], total)

    found = jax.lax.fori_loop(0, count, add, jnp.zeros_like(point))
    return unravel(jnp.maximum(abs(jnp.nan_to_num(found, posinf=0, neginf=0)), 1))


def record(plan: TunedPlan, program: Program, values: Values) -> Record:
    trace = program.trace(values)
    Z = plan.roles.Z
    V = plan.roles.V or ""
    return scalars(trace, Z), (values[Z], values.get(V), describe(plan, trace))
