"""Fitting a model's continuous sites to given values of its discrete ones."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from numpyro_ibp.distributions.counted import Counted
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import Program, Trace, Values

_STEPS = 300  # a step can grow by a fifth each time, so this reaches any scale and then settles
_PROGRESS = 0.5  # nats: the cost of being one posterior deviation off in one coordinate
_PATIENCE = 12  # steps without it. Turning slopes would have halved a step about as often


class _Ascent(NamedTuple):
    x: Array
    sign: Array
    best: Array
    top: Array
    rprop: object
    steps: Array
    mark: Array  # the top, when it last made progress
    idle: Array


def log_joint(trace: Trace) -> Array:
    """The log density, with rough sticks in place of `StickBreakingIBP`'s slow integral."""
    total = jnp.zeros(())
    for site in sites.sample_sites(trace).values():
        if sites.is_counted(site):
            total += Counted.start(site["fn"], site["value"]).log_density()
        else:
            total += sites.log_prob(site)
    return total


def ascend(objective: Callable[[Array], Array], x: Array, movable: Array) -> tuple[Array, Array]:
    """The best point met by resilient propagation, whose steps adapt to data of any scale."""
    import optax  # it would double this package's import time

    rprop = optax.rprop(0.05, min_step_size=0.0, max_step_size=jnp.inf)

    def step(now: _Ascent) -> _Ascent:
        value, slope = jax.value_and_grad(objective)(now.x)
        valid = jnp.isfinite(value) & jnp.isfinite(slope).all()
        better = valid & (value > now.top)
        progress = valid & (value > now.mark + _PROGRESS)
        best = jnp.where(better, now.x, now.best)
        top = jnp.where(better, value, now.top)
        # A step out of bounds counts as a turn of every slope, which shortens the next.
        sign = jnp.where(valid, movable * jnp.sign(slope), -now.sign)
        change, state = rprop.update(-sign, now.rprop)
        # While most slopes keep their signs the steps are still growing, and may gain little yet.
        growing = (sign * now.sign).sum() > 0.8 * abs(sign).sum()
        mark = jnp.where(progress, top, now.mark)
        idle = (now.idle + ~growing) * ~progress
        x = jnp.where(valid, now.x + change, best)
        return _Ascent(x, sign, best, top, state, now.steps + 1, mark, idle)

    low = jnp.array(-jnp.inf, x.dtype)
    zero = jnp.array(0)
    start = _Ascent(x, 0 * x, x, low, rprop.init(x), zero, low, zero)
    end = lax.while_loop(lambda now: (now.steps < _STEPS) & (now.idle < _PATIENCE), step, start)
    return end.best, end.top


def fit(program: Program, values: Values, free: Values, seen: Values) -> tuple[Values, Array]:
    """The unconstrained values of highest density near `free`, and that density.

    :param seen: for some sites, the entries that the data bears on. The others, such as an empty
        slot's feature, stay put: at their prior's mode they would drag a learned scale to zero.
    """
    start, unravel = ravel_pytree(free)

    def objective(x: Array) -> Array:
        trace, jacobian = program.constrain(values, unravel(x))
        return log_joint(trace) + jacobian

    movable = {k: jnp.broadcast_to(seen.get(k, True), x.shape) for k, x in free.items()}
    best, top = ascend(objective, start, ravel_pytree(movable)[0].astype(bool))
    return unravel(best), top
