"""Questions about the sites of a trace."""

from typing import Any, TypedDict

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import (
    Distribution,
    ExpandedDistribution,
    Independent,
    MaskedDistribution,
    biject_to,
    constraints,
)
from numpyro.primitives import CondIndepStackFrame

from numpyro_ibp.distributions import BinaryMatrix


class Site(TypedDict):
    """What we read of a message of NumPyro's."""

    type: str
    name: str
    fn: Distribution
    value: Array
    is_observed: bool
    scale: Array | float | None
    cond_indep_stack: list[CondIndepStackFrame]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    infer: dict[str, object]
    stop: bool


Trace = dict[str, Site]
Values = dict[str, Array]


def sample_sites(trace: Trace) -> Trace:
    return {name: site for name, site in trace.items() if site["type"] == "sample"}


def observed_sites(trace: Trace) -> Trace:
    return {name: site for name, site in sample_sites(trace).items() if site["is_observed"]}


def inputs(site: Site) -> list[object]:
    """What a sample site's density depends on, apart from its own latent value."""
    return [site["fn"], site["scale"], site["value"] if site["is_observed"] else None]


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def latent_values(trace: Trace) -> Values:
    return {name: site["value"] for name, site in trace.items() if is_latent(site)}


def free_shape(site: Site) -> tuple[int, ...]:
    """The shape of the site's value, before it is mapped onto a continuous support."""
    fn = site["fn"]
    shape = fn.shape(site["kwargs"].get("sample_shape", ()))
    return shape if fn.support.is_discrete else biject_to(fn.support).inverse_shape(shape)


def neutral_value(site: Site, free: Array) -> Array:
    """A value that needs no random draw: `free` mapped onto the site's support.

    For a discrete site it counts up from the least value. If `free` is traced the result is too,
    and nothing is evaluated or compiled.
    """
    # Inside a scan, `free` may have an axis more, for the steps.
    support = site["fn"].support
    shape = np.broadcast_shapes(np.shape(free), free_shape(site))
    free = jnp.broadcast_to(free, shape)
    if support.is_discrete:
        return jnp.asarray(support.feasible_like(free) + free, int)
    return biject_to(support)(free)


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


def unmask(fn: Distribution) -> Distribution:
    """The distribution beneath masks too."""
    fn = unwrap(fn)
    return unmask(fn.base_dist) if isinstance(fn, MaskedDistribution) else fn


def entry_support(site: Site) -> constraints.Constraint:
    """The site's support, less any grouping of independent entries into events."""
    support = site["fn"].support
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support


def is_counted(site: Site) -> bool:
    """Whether `Counted` covers a site. A mask or a scale changes the density."""
    plain = is_latent(site) and np.ndim(site["value"]) == 2 and site["scale"] is None
    return plain and isinstance(site["fn"], BinaryMatrix) and site["fn"].has_odds()


def matrix_sites(trace: Trace) -> list[str]:
    """The latent sites of a matrix distribution or, if there are none, any binary matrices."""
    sites = {name: site for name, site in trace.items() if is_latent(site)}
    return [k for k, site in sites.items() if isinstance(unmask(site["fn"]), BinaryMatrix)] or [
        name
        for name, site in sites.items()
        if np.ndim(site["value"]) == 2 and entry_support(site) is constraints.boolean
    ]
