"""Running a NumPyro model at given values of its sites, and reading its structure."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import handlers
from numpyro.distributions import Distribution, ExpandedDistribution, Independent, biject_to

Site = dict[str, Any]
Trace = dict[str, Site]
Values = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Program:
    """A model with its arguments."""

    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def trace(self, values: Mapping[str, Any], rest: Callable[[Site], Any] | None = None) -> Trace:
        """The sample and deterministic sites. `rest` gives the latent values not in `values`."""

        def substitute(site: Site) -> Any:
            undrawn = site["type"] == "plate" and site["value"] is None
            if undrawn and site["args"][1] not in (None, site["args"][0]):
                raise ValueError(
                    f"The plate {site['name']!r} subsamples, but MCMC needs all the data. Remove "
                    "subsample_size, or use SVI."
                )
            if not is_latent(site) or site["value"] is not None:
                return None
            if site["name"] in values or rest is None:
                return values[site["name"]]
            return rest(site)

        # What follows from the arguments alone stays concrete, and so is computed only once.
        with jax.ensure_compile_time_eval():
            model = handlers.substitute(self.model, substitute_fn=substitute)
            trace = handlers.trace(model).get_trace(*self.args, **self.kwargs)
        return {k: site for k, site in trace.items() if site["type"] in ("sample", "deterministic")}

    def constrain(self, values: Mapping[str, Any], free: Mapping[str, Any]) -> tuple[Trace, Array]:
        """The trace with the sites in `free` mapped onto their supports, and the log Jacobian."""
        jacobians = []

        def rest(site: Site) -> Array:
            transform, x = biject_to(site["fn"].support), free[site["name"]]
            value = transform(x)
            jacobians.append(jnp.sum(transform.log_abs_det_jacobian(x, value)))
            return value

        trace = self.trace({k: v for k, v in values.items() if k not in free}, rest)
        return trace, sum(jacobians, jnp.zeros(()))

    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape and type of each latent site, in the model's order."""
        order: list[str] = []

        def run(zero: Array) -> Values:
            values = latent_values(self.trace({}, lambda site: neutral_value(site, zero)))
            order.extend(values)
            return values

        shapes = jax.eval_shape(run, 0.0)
        return {name: shapes[name] for name in order}


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def latent_values(trace: Trace) -> Values:
    return {name: site["value"] for name, site in trace.items() if is_latent(site)}


def neutral_value(site: Site, zero: Array) -> Array:
    """A value in the site's support that needs no random draw: the image of zero.

    Passing a traced `zero` keeps the value traced, so that nothing is evaluated or compiled.
    """
    fn = site["fn"]
    shape = fn.shape(site["kwargs"].get("sample_shape", ()))
    if fn.support.is_discrete:
        return jnp.asarray(fn.support.feasible_like(jnp.broadcast_to(zero, shape)) + zero, int)
    transform = biject_to(fn.support)
    return transform(jnp.broadcast_to(zero, transform.inverse_shape(shape)))


def unconstrain(site: Site) -> Array:
    return biject_to(site["fn"].support).inv(site["value"])


def log_prob(site: Site) -> Array:
    """The site's whole contribution to the model's log density."""
    terms = site["fn"].log_prob(site["value"])
    return jnp.sum(terms if site["scale"] is None else site["scale"] * terms)


def unwrap(fn: Distribution) -> Distribution:
    """The distribution beneath any plates, `expand` and `to_event`."""
    while isinstance(fn, Independent | ExpandedDistribution):
        fn = fn.base_dist
    return fn
