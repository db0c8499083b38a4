"""The initial parameters of `AutoIBP`, centred on the result of the warm-up search."""

import contextlib
import math
from collections.abc import Callable, Collection, Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_ibp.core.checks import is_traced
from numpyro_ibp.distributions.supports import StickLogitsTransform
from numpyro_ibp.families.base import NotTunable
from numpyro_ibp.infer import binding
from numpyro_ibp.infer.guide_families import sure
from numpyro_ibp.infer.reparam_sites import weights_near
from numpyro_ibp.plans.starts import checked_values, compiled
from numpyro_ibp.plans.tunable import tuned_plan
from numpyro_ibp.plans.warm_start import warm_start
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import Program, Site, Trace, Values
from numpyro_ibp.tracing.structure import Structure, analyse

_LEAST_LEVELS = 16  # for a count whose prior has no moments to go by


def _num_levels(site: Site) -> int:
    """How many values the guide allows. An unbounded count is cut off far above its prior."""
    support = sites.entry_support(site)
    fn = site["fn"]
    if hasattr(support, "upper_bound"):
        top = support.upper_bound
    else:
        try:
            reach = jnp.nan_to_num(fn.mean + 8 * jnp.sqrt(fn.variance), posinf=0.0)
        except NotImplementedError:
            reach = jnp.zeros(())
        top = jnp.maximum(jnp.maximum(reach, 2 * site["value"]), _LEAST_LEVELS - 1)
    span = jnp.max(top - support.lower_bound)
    if is_traced(span):
        raise ValueError(
            f"AutoIBP must see the range of the site {site['name']!r}. Call SVI's init outside jit."
        )
    return max(math.ceil(span) + 1, 2)


def _odds(site: Site, kind: str, known: bool) -> Array:
    """Log odds that keep nearly all the rows at a known value, and else say little."""
    value = site["value"]
    confidence = known * sure(np.shape(value))
    if kind != "levels":
        return confidence * (2.0 * value - 1)
    low = sites.entry_support(site).lower_bound
    count = _num_levels(site)
    fn = sites.unwrap(site["fn"])
    if known or fn.event_shape:
        return confidence * jax.nn.one_hot(value - low, count)
    # Even odds on far-fetched counts would give first gradients so large that Adam stalls.
    levels = low + jnp.arange(count).reshape(-1, *[1] * value.ndim) + 0 * value
    inside = fn.support(levels)
    prior = jnp.where(inside, fn.log_prob(jnp.where(inside, levels, value)), -jnp.inf)
    return jnp.moveaxis(jnp.maximum(prior - prior.max(0), -30), 0, -1)


def starter(
    program: Program, given: Collection[str], structure: Structure | None = None
) -> Callable[[Array, Values], Values]:
    """The search for a value of every site, as a function of a key and of those that are given."""
    with contextlib.suppress(NotTunable):
        if (plan := tuned_plan(program)).roles.Z not in given:
            return lambda key, given: plan.init(key, 0, program, given, search=True).z
    found = structure or analyse(program)
    return lambda key, given: warm_start(key, program, found, given)


def parameters_at(
    trace: Trace, kinds: Mapping[str, str], known: Collection[str], scale: float
) -> dict[str, Values]:
    """Each site's parameters, about its value. Discrete sites are sure of theirs if `known`."""
    parameters: dict[str, Values] = {name: {} for name in kinds}
    for name, kind in kinds.items():
        site = trace[name]
        if kind != "continuous":
            parameters[name]["odds"] = jnp.arcsinh(_odds(site, kind, name in known))
        if kind == "sticks":
            loc = StickLogitsTransform().inv(weights_near(site["value"]))
        elif kind == "continuous":
            loc = jnp.asarray(sites.unconstrain(site), float)
        else:
            continue
        parameters[name] |= {"loc": loc, "scale": jnp.full_like(loc, scale)}
    return parameters


def initial_parameters(
    key: Array,
    program: Program,
    kinds: Mapping[str, str],
    given: Mapping[str, ArrayLike],
    scale: float,
) -> dict[str, Values]:
    start = starter(program, given)

    @partial(compiled, program)
    def search(key: Array, given: Values) -> tuple[Values, Array]:
        values = start(key, given)

        def likelihood(continuous: Values) -> Array:
            observed = sites.observed_sites(program.trace(values | continuous)).values()
            return sum(map(sites.log_prob, observed), jnp.zeros(()))

        continuous = {k: x for k, x in values.items() if kinds[k] == "continuous"}
        level, slopes = jax.value_and_grad(likelihood)(continuous)
        return values, level + sum(0 * x.sum() for x in slopes.values())

    values, likelihood = search(key, checked_values(program, given))
    if not is_traced(likelihood) and not np.isfinite(likelihood):
        raise ValueError(
            f"AutoIBP found no start: at the best one, the log likelihood or its gradient is "
            f"{likelihood}. Check the data for NaN (use GaussianFactors, or replace and mask them) "
            "and for values outside the likelihood's support, keep rates above 0, or pass "
            "init_values."
        )
    trace = program.trace(values)
    binding.warn_if_full(trace, given)
    binding.warn_if_empty(values, [k for k in sites.matrix_sites(trace) if k not in given])
    # An empty matrix is a trap: no feature is learned until some row holds it.
    found = [k for k in sites.matrix_sites(trace) if is_traced(values[k]) or values[k].any()]
    parameters = parameters_at(trace, kinds, [*given, *found], scale)
    # A guess is half trusted. Held firmly, its spare features would grow to cover its wrong rows.
    for name in given.keys() & found:
        Z = values[name]
        most = abs(parameters[name]["odds"])
        odds = jnp.arcsinh(jax.scipy.special.logit((Z + Z.mean(-2, keepdims=True)) / 2))
        parameters[name]["odds"] = jnp.clip(odds, -most, most)
    return parameters
