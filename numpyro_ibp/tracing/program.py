"""Running a NumPyro model at given values of its sites, and reading its structure."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr
from numpyro import handlers
from numpyro.distributions import (
    biject_to,
)
from numpyro.infer.gibbs import GIBBS_SITES_KWARG
from numpyro.primitives import Messenger
from scipy import sparse

from numpyro_ibp.core.axes import T
from numpyro_ibp.core.checks import is_traced
from numpyro_ibp.core.memory import check_memory
from numpyro_ibp.distributions import BinaryMatrix
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.handlers import ForInference
from numpyro_ibp.tracing.sites import Site, Trace, Values

Model = Callable[..., object]
Args = tuple[Any, ...]  # a model's own, which may be anything
Kwargs = Mapping[str, Any]  # its keyword args


@contextmanager
def full_precision() -> Iterator[None]:
    """Keep all the bits in a model's matrix products, unless the user has set their precision.

    By default a recent GPU keeps ten, and where the noise is faint that changes the posterior.
    """
    chosen = getattr(jax.config, "jax_default_matmul_precision", None)
    with jax.default_matmul_precision(chosen or "highest"):
        yield


class Keyed(Messenger):
    """Gives the same keys at every run, to any `numpyro.param` whose initial value is random."""

    def __enter__(self) -> None:
        self._count = itertools.count()
        super().__enter__()

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "prng_key" and msg["kwargs"]["rng_key"] is None:
            # As the value, or NumPyro's HMC would put in a key of its own.
            msg["value"] = jax.random.key(next(self._count))


def with_params(model: Model, params: Values) -> Model:
    def learned(site: Site) -> object:
        # A model changes its mutable state in place.
        own = params.get(site["name"]) if site["type"] in ("param", "mutable") else None
        return jax.tree.map(lambda x: x, own)

    return handlers.substitute(model, substitute_fn=learned)


@dataclass(frozen=True, eq=False)
class Program:
    """A model with its arguments."""

    model: Model
    args: Args
    kwargs: Kwargs

    def trace(self, values: Values, rest: Callable[[Site], Array] | None = None) -> Trace:
        """The sample and deterministic sites. `rest` gives the latent values not in `values`."""

        def substitute(site: Site) -> Array | None:
            undrawn = site["type"] == "plate" and site["value"] is None
            if undrawn and site["args"][1] not in (None, site["args"][0]):
                raise ValueError(
                    f"The plate {site['name']!r} subsamples, but MCMC needs all the data. Remove "
                    "subsample_size, or use SVI."
                )
            if not sites.is_latent(site) or site["value"] is not None:
                return None
            _check_not_in_row_plate(site)
            if site["name"] in values or rest is None:
                value = values[site["name"]]
                # A scan indexes it by a traced step.
                return jnp.asarray(value) if isinstance(value, np.ndarray) else value
            return rest(site)

        # What follows from the arguments alone stays concrete, and so is computed only once.
        with jax.ensure_compile_time_eval():
            model = handlers.substitute(Keyed(ForInference(self.model)), substitute_fn=substitute)
            trace = handlers.trace(model).get_trace(*self.args, **self.kwargs)
        return {k: site for k, site in trace.items() if site["type"] in ("sample", "deterministic")}

    def constrain(self, values: Values, free: Values) -> tuple[Trace, Array]:
        """The trace with the sites in `free` mapped onto their supports, and the log Jacobian."""
        held = {k: v for k, v in values.items() if k not in free}
        trace = self.trace(held, lambda site: biject_to(site["fn"].support)(free[site["name"]]))
        # Not as each site is met, since that may be inside a scan.
        jacobians = (
            biject_to(site["fn"].support).log_abs_det_jacobian(free[name], site["value"])
            for name, site in trace.items()
            if name in free and sites.is_latent(site)
        )
        return trace, sum(map(jnp.sum, jacobians), jnp.zeros(()))

    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape and type of each latent site, in the model's order."""
        order: list[str] = []

        def run(zero: Array) -> Values:
            values = sites.latent_values(
                self.trace({}, lambda site: sites.neutral_value(site, zero))
            )
            order.extend(values)
            return values

        shapes = jax.eval_shape(run, 0.0)
        return {name: shapes[name] for name in order}

    def has_params(self) -> bool:
        """Whether the model has a `numpyro.param`."""
        with handlers.trace() as seen:
            self.shapes()
        return any(site["type"] == "param" for site in seen.values())

    @property
    def siblings(self) -> Values:
        """The sites of the other blocks, when the model runs as a block of NumPyro's `Gibbs`."""
        return self.kwargs.get(GIBBS_SITES_KWARG, {})

    def sources(self, read: Callable[[Trace], Mapping[str, object]]) -> dict[str, frozenset[str]]:
        """For each pytree that `read` takes from a trace, the sampled sites that it may depend on.

        Nothing is evaluated. In that trace, whatever depends on a sampled site is traced.
        """

        def run(values: Values) -> dict[str, list[Array]]:
            others = {name: values[name] for name in self.siblings}
            kwargs = {**self.kwargs, GIBBS_SITES_KWARG: others} if others else self.kwargs
            found = read(replace(self, kwargs=kwargs).trace(values))
            return {k: list(filter(is_traced, jax.tree.leaves(x))) for k, x in found.items()}

        shapes = self.shapes() | self.siblings
        closed, results = jax.make_jaxpr(run, return_shape=True)(shapes)
        keys = [key for key in sorted(results) for _ in results[key]]

        def needed(key: str) -> frozenset[str]:
            # NumPyro's `eval_provenance` would have each result of a scan depend on all its inputs.
            used = dce_jaxpr(closed.jaxpr, [each == key for each in keys])[1]
            return frozenset(itertools.compress(sorted(shapes), used))

        return {key: needed(key) for key in results}

    def read(self, function: Callable[[Trace], T]) -> T:
        """What the function finds in that trace, of which only the concrete parts are of use."""
        found: list[T] = []

        def keep(trace: Trace) -> Values:
            found.append(function(trace))
            return {}

        self.sources(keep)
        return found[0]


_TURN = threading.RLock()


@contextmanager
def in_turn() -> Iterator[None]:
    """NumPyro has one stack of handlers for all threads, so whole runs wait for each other."""
    with _TURN:
        yield


class WholePlates(Messenger):
    """Run a model on all its rows, whatever its plates' `subsample_size`."""

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "plate":
            size = msg["args"][0]
            msg["args"], msg["value"] = (size, None), jnp.arange(size)


class Densified(Messenger):
    """Observe dense copies of sparse matrices."""

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "sample" and sparse.issparse(X := msg["value"]):
            check_memory("A dense X", 8 * math.prod(X.shape), "Use Fit.from_mcmc(...).to_arviz().")
            msg["value"] = sites.unmask(msg["fn"]).densified(X)


def whole(model: Model, args: Args, kwargs: Kwargs) -> Program:
    return Program(WholePlates(model), args, kwargs)


def check_model(model: Model) -> Model:
    if not callable(model):
        raise TypeError(f"model must be a NumPyro model function, but got {model!r}.")
    return model


def _check_not_in_row_plate(site: Site) -> None:
    fn = sites.unmask(site["fn"])
    for frame in site["cond_indep_stack"]:
        if isinstance(fn, BinaryMatrix) and frame.size == fn.num_rows > 1:
            raise ValueError(
                f"The site {site['name']!r} is inside the plate {frame.name!r}, which has its "
                f"{fn.num_rows} rows, so it has shape {site['fn'].shape()}: one whole matrix for "
                "each row. Move the site outside the plate. For a batch of that many matrices, "
                "use .expand() instead of a plate."
            )


def counted_sites(program: Program) -> list[str]:
    """The sites that may go through `Counted`.

    Another block of a `Gibbs` kernel would update α with the sticks integrated out, and leave
    the ones held here stale. Such a site must be sampled from its own `log_prob`.
    """
    found = program.sources(
        lambda trace: {
            k: [s["fn"]] * s["fn"].holds_sticks for k, s in trace.items() if sites.is_counted(s)
        }
    )
    return [name for name, sources in found.items() if not sources & set(program.siblings)]
