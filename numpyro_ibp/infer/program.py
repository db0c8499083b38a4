"""Running a NumPyro model at given values of its sites, and reading its structure."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import handlers
from numpyro.distributions import (
    Distribution,
    ExpandedDistribution,
    Independent,
    MaskedDistribution,
    biject_to,
)
from numpyro.infer.gibbs import GIBBS_SITES_KWARG
from numpyro.ops.provenance import eval_provenance

from numpyro_ibp.checks import is_traced
from numpyro_ibp.distributions import BinaryMatrix

Site = dict[str, Any]
Trace = dict[str, Site]
Values = dict[str, Any]


@contextmanager
def full_precision() -> Iterator[None]:
    """Keep all the bits in a model's matrix products, unless the user has set their precision.

    By default a recent GPU keeps ten, and where the noise is faint that changes the posterior.
    """
    chosen = getattr(jax.config, "jax_default_matmul_precision", None)
    with jax.default_matmul_precision(chosen or "highest"):
        yield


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
            _check_not_in_row_plate(site)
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

    @property
    def siblings(self) -> Values:
        """The sites of the other blocks, when the model runs as a block of NumPyro's `Gibbs`."""
        return self.kwargs.get(GIBBS_SITES_KWARG, {})

    def sources(self, read: Callable[[Trace], Any]) -> Any:
        """For each array that `read` takes from a trace, the sampled sites that it may depend on.

        Nothing is evaluated. In that trace, whatever depends on a sampled site is traced.
        """
        shapes = self.shapes()

        def run(**tagged: Any) -> Any:
            values = {tag[1:]: value for tag, value in tagged.items()}
            program = self
            if self.siblings:
                others = {GIBBS_SITES_KWARG: {name: values[name] for name in self.siblings}}
                program = replace(self, kwargs={**self.kwargs, **others})
            arrays = read(program.trace(values))
            return jax.tree.map(lambda leaf: leaf if is_traced(leaf) else None, arrays)

        # The tag keeps a site's name apart from the name of `eval_provenance`'s own argument.
        found = eval_provenance(run, **{f"_{k}": v for k, v in (shapes | self.siblings).items()})
        return jax.tree.map(lambda tags: frozenset(tag[1:] for tag in tags), found)


def union(sources: Any) -> frozenset[str]:
    """All the sites in a part of the result of `Program.sources`."""
    return frozenset().union(*jax.tree.leaves(sources))


def inputs(site: Site) -> list[Any]:
    """What a sample site's density depends on, apart from its own latent value."""
    return [site["fn"], site["scale"], site["value"] if site["is_observed"] else None]


def _check_not_in_row_plate(site: Site) -> None:
    fn = unmask(site["fn"])
    for frame in site["cond_indep_stack"]:
        if isinstance(fn, BinaryMatrix) and frame.size == fn.num_rows > 1:
            raise ValueError(
                f"The site {site['name']!r} is inside the plate {frame.name!r}, which has its "
                f"{fn.num_rows} rows, so it has shape {site['fn'].shape()}: one whole matrix for "
                "each row. Move the site outside the plate. For a batch of that many matrices, "
                "use .expand() instead of a plate."
            )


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
    support, free = site["fn"].support, jnp.broadcast_to(free, free_shape(site))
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


def entry_support(site: Site) -> Any:
    """The site's support, less any grouping of independent entries into events."""
    support = site["fn"].support
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support
