"""The initial parameters of `AutoIBP`, centred on the result of the warm-up search."""

import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ibp.checks import is_traced
from numpyro_ibp.distributions.supports import StickLogitsTransform
from numpyro_ibp.infer.program import Program, Site, Values, entry_support, log_prob, unconstrain
from numpyro_ibp.infer.reparam_sites import weights_near
from numpyro_ibp.infer.starts import checked_values
from numpyro_ibp.infer.warm_start import matrix_sites, warm_start

_LEAST_LEVELS = 16


def _num_levels(site: Site) -> int:
    """How many values the guide allows. An unbounded count is cut off far above its prior."""
    support, fn = entry_support(site), site["fn"]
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
    """Log odds that keep nearly all the rows at a known value, and else favour nothing."""
    value = site["value"]
    confidence = known * (math.log(max(np.shape(value), default=1)) + 5)
    if kind != "levels":
        return confidence * (2.0 * value - 1)
    return confidence * jax.nn.one_hot(value - entry_support(site).lower_bound, _num_levels(site))


def starter(
    program: Program, kinds: Mapping[str, str], scale: float
) -> Callable[[Array, Values], dict[str, Values]]:
    """A function from a key and any given values to each site's parameters, compiled once."""

    @jax.jit
    def search(key: Array, given: Values) -> tuple[Values, Values, Array]:
        values = warm_start(key, program, given)
        trace = program.trace(values)
        free = {k: unconstrain(trace[k]) for k, kind in kinds.items() if kind == "continuous"}
        for name in (k for k, kind in kinds.items() if kind == "sticks"):
            free[name] = StickLogitsTransform().inv(weights_near(values[name]))
        observed = (site for site in trace.values() if site.get("is_observed"))
        return values, free, sum(map(log_prob, observed), jnp.zeros(()))

    def start(key: Array, given: Values) -> dict[str, Values]:
        values, free, likelihood = search(key, checked_values(program, given))
        if not is_traced(likelihood) and not np.isfinite(likelihood):
            raise ValueError(
                f"AutoIBP found no start: the log likelihood is {likelihood} at the best one. "
                "Check the data for NaN (use GaussianFactors, or replace and mask them) and for "
                "values outside the likelihood's support, or pass init_values."
            )
        trace = program.trace(values)
        searched = matrix_sites(trace)
        parameters: dict[str, Values] = {name: {} for name in kinds}
        for name, kind in kinds.items():
            if name in free:
                loc = jnp.asarray(free[name], float)
                parameters[name] |= {"loc": loc, "scale": jnp.full_like(loc, scale)}
            if kind != "continuous":
                # An empty matrix is a trap: no feature is learned until some row holds it.
                known = name in given or (name in searched and values[name].any())
                parameters[name]["odds"] = jnp.arcsinh(_odds(trace[name], kind, known))
        return parameters

    return start
