"""A posterior from the draws of a user's own model.

A hand-written model does not say which site holds its features. But if the likelihood's predictor
is (Z ⊗ V) A + offset, then a regression of it on Z ⊗ V is exact, and gives A and the offset.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from scipy import sparse

from numpyro_ibp.core.axes import AnyArray, Matrix
from numpyro_ibp.data.observed import Observed, Units
from numpyro_ibp.data.tables import Labels
from numpyro_ibp.families.base import NotTunable
from numpyro_ibp.families.law import Description
from numpyro_ibp.families.stock import UNKNOWN, read_law
from numpyro_ibp.infer.collapsed import with_features
from numpyro_ibp.infer.reparam import hardened
from numpyro_ibp.plans.tunable import tuned_plan
from numpyro_ibp.plans.tuned import TunedPlan
from numpyro_ibp.results.alignment import Form, align
from numpyro_ibp.results.draws import MAX_DRAWS, Chain, Draw, describe, describe_prior, scalars
from numpyro_ibp.results.posterior import Posterior
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import (
    Args,
    Kwargs,
    Model,
    Program,
    Trace,
    Values,
    full_precision,
    whole,
)
from numpyro_ibp.tracing.sites import unmask
from numpyro_ibp.tracing.terms import observed_cells, parents

_Found = dict[str, np.ndarray]


class _Reader(NamedTuple):
    form: Form
    Z: str
    X: str
    observed: Observed
    pack: Callable[[Values, int], Draw]


def _kept(X: Matrix, exposure: AnyArray | None = None, offset: AnyArray | None = None) -> Observed:
    """The data as a fit keeps it: its own copy, with no exposures that are all 1."""
    X = sparse.csr_array(X, dtype=float, copy=True) if sparse.issparse(X) else np.array(X, float)
    plain = exposure is None or np.all(exposure == 1)
    return Observed(X, None if plain else np.ones(X.shape[0]) * np.asarray(exposure), offset)


def _tuned_reader(program: Program, plan: TunedPlan, trace: Trace) -> _Reader:
    description = jax.jit(lambda values: describe(plan, program.trace(values)))

    def pack(values: Values, iteration: int) -> Draw:
        V = values.get(plan.roles.V or "")
        return Draw.pack(values[plan.roles.Z], V, description(values), iteration)

    return _Reader(Form.of(plan), plan.roles.Z, plan.X, _kept(*plan.known(trace)), pack)


def _regress(held: np.ndarray, predictor: np.ndarray, transposed: bool) -> _Found | None:
    """A and an offset for each column of X, if they give the predictor."""
    found = {"offset": np.zeros(predictor.shape[1])}
    size = 1e-4 * (predictor.std() + 1e-2 * abs(predictor).max()) + 1e-30
    if transposed:
        found["row_offset"] = predictor.mean(1)
        predictor = predictor - found["row_offset"][:, None]
    # No offset comes first, since with one a feature's side has no meaning.
    for design in (held, np.column_stack([held, np.ones(len(held))]))[: 2 - transposed]:
        solution = np.linalg.lstsq(design, predictor)[0]
        if (design @ solution - predictor).std() < size:
            offset = {"offset": solution[-1]} if design is not held else {}
            return found | {"A": solution[: held.shape[1]]} | offset
    return None


def _empirical_prior(values: np.ndarray, gamma: bool) -> np.ndarray:
    values = values if values.size > 1 else np.array([0.5, 1.5])
    if gamma:
        return np.array([values.mean(), 1]) * values.mean() / (values.var() + 1e-12)
    # A mean within the noise of zero is taken as zero, which frees the features' signs.
    loc = values.mean() * (abs(values.mean()) > values.std())
    return np.array([loc, np.sqrt(((values - loc) ** 2).mean()) + 1e-6])


def _regression_reader(program: Program, trace: Trace, last: Values) -> _Reader:
    names, sources = sites.matrix_sites(trace), parents(program)
    observed = [k for k, s in sites.observed_sites(trace).items() if np.ndim(s["value"]) == 2]
    pairs = [(Z, X) for Z in names for X in observed if Z in sources[X] and last[Z].ndim == 2]

    def reader(Z: str, X: str, V: str | None, transposed: bool) -> _Reader | None:
        @jax.jit
        def read(values: Values) -> Values:
            trace = program.trace(values)
            found, shape = read_law(unmask(trace[X]["fn"]))[1], np.shape(trace[X]["value"])
            cells = {name: jnp.broadcast_to(x, shape) for name, x in found.items()}
            weights = {"V": trace[V]["value"]} if V else {}
            return describe_prior(unmask(trace[Z]["fn"]), values[Z]) | weights | cells

        def unpack(values: Values) -> _Found | None:
            found = {name: np.asarray(x, float) for name, x in read(values).items()}
            predictor, held = found.pop("predictor"), np.asarray(values[Z]) * found.get("V", 1.0)
            factors = _regress(held, predictor.T if transposed else predictor, transposed)
            return factors and found | factors

        site, fn = trace[X], unmask(trace[X]["fn"])
        if np.shape(site["value"])[transposed] != len(last[Z]) or not (first := unpack(last)):
            return None
        law, others = read_law(fn)[0], first.keys() & {"dispersion", "df"}
        known = not any(np.ptp(first[name], axis=0).any() for name in others)  # alike in all rows
        complement = bool(first["offset"].any() and not V and not law.counts)

        def pack(values: Values, iteration: int) -> Draw:
            if not (found := unpack(values)):
                raise _not_a_factor_model()
            for name in others:
                line = found[name][0]
                found[name] = (line[:, None] if transposed else line) if np.ptp(line) else line[0]
            weights, on = found.pop("V", None), np.asarray(values[Z]) > 0
            found["A"] = np.maximum(found["A"], 0) if law.counts else found["A"]
            found["A_prior"] = _empirical_prior(found["A"][on.any(0)], law.counts)
            if weights is not None:
                found["V_prior"] = _empirical_prior(weights[on], law.counts)
            return Draw.pack(on, weights, Description(**found), iteration)

        cells = site["value"] if sparse.issparse(site["value"]) else observed_cells(site, 0)
        form = Form(law if known else UNKNOWN, complement, transposed)
        return _Reader(form, Z, X, _kept(cells, getattr(fn, "exposure", None)), pack)

    for Z, X in pairs:
        alike = [
            k for k, s in trace.items() if k not in (Z, X) and np.shape(s["value"]) == last[Z].shape
        ]
        for V in (None, *alike):
            for transposed in (False, True):
                if found := reader(Z, X, V, transposed):
                    return found
    raise _not_a_factor_model()


def _not_a_factor_model() -> ValueError:
    return ValueError(
        "Fit needs an observed matrix whose mean, rate or logits are (Z ⊗ V) A + offset, or its "
        "transpose, for one binary site Z and at most one site V of Z's shape. This model has "
        "none. Use its draws as they are, with left_order for Z."
    )


def _own_means(program: Program, X: str, draws: list[Values]) -> np.ndarray | None:
    """Each cell's mean under the site's own law, if that has one. Its `loc` need not be it."""

    @jax.jit
    def mean(values: Values) -> Array:
        site = program.trace(values)[X]
        return jnp.broadcast_to(unmask(site["fn"]).mean, np.shape(site["value"]))

    try:
        means = sum(np.asarray(mean(values), float) for values in draws) / np.float64(len(draws))
    except NotImplementedError:
        return None
    return np.asarray(means) if np.isfinite(means).all() else None


@full_precision()
def from_draws(model: Model, draws: Values, args: Args, kwargs: Kwargs) -> Posterior:
    """`draws` has the axes (chain, draw, ...)."""
    if any(f"{name}_entries" in draws for name in draws):
        draws = hardened(draws)
        while isinstance(model, handlers.reparam):
            model = model.fn
    program = whole(model, args, kwargs)
    try:
        shapes = program.shapes()
    except TypeError as cause:
        raise TypeError(f"The model did not run ({cause}). Pass it the run's arguments.") from cause
    for name, like in shapes.items():
        if name not in draws or np.shape(draws[name])[2:] != like.shape:
            raise ValueError(
                f"With these arguments the model has a site {name!r} of shape {like.shape}, of "
                "which the run has no draws. Pass the arguments of the run."
            )
    program, draws = with_features(program, jax.device_get({name: draws[name] for name in shapes}))
    num_chains, length = next(iter(draws.values())).shape[:2]
    last = {k: x[0, -1] for k, x in draws.items()}
    trace = program.trace(last)
    try:
        reader = _tuned_reader(program, tuned_plan(program), trace)
    except NotTunable:
        reader = _regression_reader(program, trace, last)

    record = jax.jit(lambda x: jax.lax.map(lambda z: scalars(program.trace(z), reader.Z), x))
    chains, kept = [], range(length - 1, -1, -math.ceil(length / MAX_DRAWS))[::-1]
    points = [
        [{name: x[c, i] for name, x in draws.items()} for i in kept] for c in range(num_chains)
    ]
    for c, own in enumerate(points):
        traces = jax.device_get(record({name: x[c] for name, x in draws.items()}))
        chains.append(Chain(list(map(reader.pack, own, kept)), traces))

    form, (rows, slots), every = reader.form, last[reader.Z].shape, list(itertools.chain(*points))
    means = _own_means(program, reader.X, every) if form.law is UNKNOWN else None
    alignment = align(chains, form)
    return Posterior(
        form, reader.observed, Units(), Labels(), chains, alignment, slots, rows, means
    )
