"""A posterior from the draws of a user's own model.

A hand-written model does not say which site holds its features. But if the likelihood's predictor
is (Z ⊗ V) A + offset, then a regression of it on Z ⊗ V is exact, and gives A and the offset. Any
other model is read by `any_model`.
"""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from scipy import sparse

from numpyro_ibp.core.axes import AnyArray, Matrix
from numpyro_ibp.data.labels import Labels
from numpyro_ibp.data.observed import Observed, Units
from numpyro_ibp.families.base import NotTunable
from numpyro_ibp.families.law import Description
from numpyro_ibp.families.stock import UNKNOWN, read_law
from numpyro_ibp.infer.collapsed import with_features
from numpyro_ibp.infer.reparam import hardened
from numpyro_ibp.plans.tunable import tuned_plan
from numpyro_ibp.plans.tuned import TunedPlan
from numpyro_ibp.results import any_model, records
from numpyro_ibp.results import sites as named
from numpyro_ibp.results.alignment import Form, align
from numpyro_ibp.results.draws import MAX_DRAWS, Chain, Draw, describe, describe_prior, scalars
from numpyro_ibp.results.posterior import Posterior
from numpyro_ibp.results.sites import Run
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import (
    Args,
    Densified,
    Kwargs,
    Model,
    Program,
    Trace,
    Values,
    full_precision,
    whole,
    with_params,
)
from numpyro_ibp.tracing.sites import unmask
from numpyro_ibp.tracing.terms import Owners, Probe, observed_values

_Found = dict[str, np.ndarray]


class _Reader(NamedTuple):
    form: Form
    observed: Observed
    pack: Callable[[Values, int], Draw]


class _NoProduct(Exception):
    """The predictor is not (Z ⊗ V) A + offset, or its transpose."""


def _kept(
    X: Matrix,
    exposure: AnyArray | None = None,
    offset: AnyArray | None = None,
    covariates: np.ndarray | None = None,
) -> Observed:
    """The data as a fit keeps it: its own copy, with no exposures that are all 1."""
    X = sparse.csr_array(X, dtype=float, copy=True) if sparse.issparse(X) else np.array(X, float)
    plain = exposure is None or np.all(exposure == 1)
    return Observed(
        X, None if plain else np.ones(X.shape[0]) * np.asarray(exposure), offset, covariates
    )


def _tuned_reader(program: Program, plan: TunedPlan, trace: Trace) -> _Reader:
    description = jax.jit(lambda values: describe(plan, program.trace(values)))

    def pack(values: Values, iteration: int) -> Draw:
        V = values.get(plan.roles.V or "")
        return Draw.pack(values[plan.roles.Z], V, description(values), iteration)

    return _Reader(Form.of(plan), _kept(*plan.known(trace)), pack)


def _solve(design: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Least squares for each column of the targets, on its cells that are not NaN."""
    if (seen := ~np.isnan(targets)).all():
        return np.linalg.lstsq(design, targets)[0]
    columns = zip(targets.T, seen.T, strict=True)
    return np.column_stack([np.linalg.lstsq(design[rows], x[rows])[0] for x, rows in columns])


def _regress(held: np.ndarray, predictor: np.ndarray, transposed: bool) -> _Found | None:
    """A and an offset for each column of X, if they give the predictor."""
    found = {"offset": np.zeros(predictor.shape[1])}
    size = 1e-4 * (np.nanstd(predictor) + 1e-2 * np.nanmax(abs(predictor))) + 1e-30
    if transposed:
        found["row_offset"] = predictor.mean(1)
        predictor = predictor - found["row_offset"][:, None]
    # No offset comes first, since with one a feature's side has no meaning.
    for design in (held, np.column_stack([held, np.ones(len(held))]))[: 2 - transposed]:
        solution = _solve(design, predictor)
        # Features that leave the predictor alone act elsewhere, as on a covariance.
        idle = held.std(0).any() and (held @ solution[: held.shape[1]]).std(0).max() < size
        if np.nanstd(design @ solution - predictor) < size and not idle:
            offset = {"offset": solution[-1]} if design is not held else {}
            return found | {"A": solution[: held.shape[1]]} | offset
    return None


def _spread(cells: np.ndarray) -> np.ndarray:
    return np.fmax.reduce(cells) - np.fmin.reduce(cells)


def _regression_reader(run: Run, trace: Trace) -> _Reader:
    program = run.program
    Z = run.matrix
    last = run.draws[-1]
    matrices = [k for k in run.outputs if np.ndim(trace[k]["value"]) == 2 or k in run.records]
    if len(matrices) != 1:
        raise _NoProduct
    (X,) = matrices
    long = run.records.get(X)
    # A column with no more records than features would fit any predictor.
    if long and (
        long.coupled
        or not (long.distinct and long.row.size > long.shape[1] * (last[Z].shape[1] + 1))
    ):
        raise _NoProduct

    def as_matrix(values: np.ndarray) -> np.ndarray:
        return long.matrix(values) if long else values

    def reader(V: str | None, transposed: bool) -> _Reader | None:
        @jax.jit
        def read(values: Values) -> Values:
            trace = program.trace(values)
            found = read_law(unmask(trace[X]["fn"]))[1]
            shape = np.shape(trace[X]["value"])
            cells = {name: jnp.broadcast_to(x, shape) for name, x in found.items()}
            weights = {"V": trace[V]["value"]} if V else {}
            return describe_prior(unmask(trace[Z]["fn"]), values[Z]) | weights | cells

        def unpack(values: Values) -> _Found | None:
            found = {name: np.asarray(x, float) for name, x in read(values).items()}
            predictor = as_matrix(found.pop("predictor"))
            held = np.asarray(values[Z]) * found.get("V", 1.0)
            factors = _regress(held, predictor.T if transposed else predictor, transposed)
            return factors and found | factors

        site = trace[X]
        fn = unmask(trace[X]["fn"])
        shape = (long.shape[0], 0) if long else np.shape(site["value"])
        if shape[transposed] != len(last[Z]) or not (first := unpack(last)):
            return None
        law = read_law(fn)[0]
        others = first.keys() & {"dispersion", "df"}
        # They must be alike in all rows.
        known = not any(np.nanmax(_spread(as_matrix(first[name]))) for name in others)
        complement = bool(first["offset"].any() and not V and not law.counts)

        def pack(values: Values, iteration: int) -> Draw:
            if not (found := unpack(values)):
                raise _NoProduct
            for name in others:
                line = np.fmax.reduce(as_matrix(found[name]))
                line = np.nan_to_num(line, nan=np.nanmax(line))
                found[name] = (line[:, None] if transposed else line) if np.ptp(line) else line[0]
            weights = found.pop("V", None)
            on = np.asarray(values[Z]) > 0
            found["A"] = np.maximum(found["A"], 0) if law.counts else found["A"]
            found["A_prior"] = any_model.empirical_prior(found["A"][on.any(0)], law.counts)
            if weights is not None:
                found["V_prior"] = any_model.empirical_prior(weights[on], law.counts)
            return Draw.pack(on, weights, Description(**found), iteration)

        stored = sparse.issparse(site["value"])
        cells = site["value"] if stored else as_matrix(np.asarray(observed_values(site)))
        form = Form(law if known else UNKNOWN, complement, transposed)
        return _Reader(form, _kept(cells, getattr(fn, "exposure", None)), pack)

    alike = [
        k for k, s in trace.items() if k not in (Z, X) and np.shape(s["value"]) == last[Z].shape
    ]
    for V, transposed in itertools.product((None, *alike), (False, True)):
        # A mean that is not implemented is no product either.
        with contextlib.suppress(NotImplementedError):
            if found := reader(V, transposed):
                return found
    raise _NoProduct


def read_run(program: Program, draws: list[Values], Z: str | None = None) -> Run:
    """As seen from the matrix Z: by default, the first that feeds the data."""
    trace = program.trace(draws[-1])
    probe = Probe(program)
    matrices = sites.matrix_sites(trace)
    data = named.observed(trace)
    flat = [name for name in matrices if draws[-1][name].ndim == 2]
    if not flat:
        raise ValueError(
            "Fit needs a model with a latent binary matrix, such as an IBP site that is not "
            "batched. This one has none, so use its draws as they are."
        )
    Z = Z or next((x for x in flat if any(x in probe.parents[k] for k in data)), flat[0])
    shapes = {k: np.shape(trace[k]["value"]) for k in data if Z in probe.parents[k]}
    rows = len(draws[-1][Z])
    axes, others = named.slot_sites(probe, matrices, Z)
    outputs = {name: shape.index(rows) for name, shape in shapes.items() if rows in shape}
    long = {}
    plain = all(len(x) > 1 and x.count(rows) == 1 for x in shapes.values())
    if not plain and isinstance(found := probe.row_axes(Z), dict):
        for name, shape in shapes.items():
            if isinstance(axis := found[name], Owners):
                long[name] = records.read(probe, name, shape, axis, axes)
            outputs[name] = 0 if isinstance(axis, Owners) else min(axis, len(shape) - 1)
    elif not plain:
        lists = (k for k, x in shapes.items() if len(x) == 1 and k not in outputs)
        long = {k: x for k in lists if (x := records.pairs(probe, program, Z, k, shapes[k][0]))}
        outputs |= dict.fromkeys(long, 0)
    # Beside a matrix, a label for each row is predicted but is no part of X.
    outputs = {k: x for k, x in outputs.items() if len(shapes[k]) > 1 or k in long} or outputs
    V = next((name for name, axis in axes.items() if axis.by_entry), None)
    used = [np.count_nonzero(x[Z], axis=0) > 0 for x in draws]
    return Run(program, draws, Z, axes, outputs, V, used, others, long)


def packed(run: Run, iterations: list[int]) -> tuple[_Reader, list[Draw]]:
    """By the first reader that suits every draw."""

    def read(reader: _Reader) -> tuple[_Reader, list[Draw]]:
        return reader, list(map(reader.pack, run.draws, iterations))

    trace = run.program.trace(run.draws[-1])
    with contextlib.suppress(NotTunable):
        return read(_tuned_reader(run.program, tuned_plan(run.program), trace))
    with contextlib.suppress(_NoProduct):
        return read(_regression_reader(run, trace))
    return read(_Reader(*any_model.reader(run)))


@full_precision()
def from_draws(
    model: Model, draws: Values, args: Args, kwargs: Kwargs, params: Values | None = None
) -> Posterior:
    """`draws` has the axes (chain, draw, ...), and `params` the values of `numpyro.param`s."""
    model = model.fn if isinstance(model, Densified) else model
    if any(f"{name}_entries" in draws for name in draws):
        draws = hardened(draws)
        while isinstance(model, handlers.reparam):
            model = model.fn
    program = whole(with_params(model, params) if params else model, args, kwargs)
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
    kept = list(range(length - 1, -1, -math.ceil(length / MAX_DRAWS))[::-1])
    points = itertools.product(range(num_chains), kept)
    run = read_run(
        program, [{name: x[c, i].copy() for name, x in draws.items()} for c, i in points]
    )
    record = jax.jit(lambda x: jax.lax.map(lambda z: scalars(program.trace(z), run.matrix), x))
    traces = [
        jax.device_get(record({k: x[c] for k, x in draws.items()})) for c in range(num_chains)
    ]

    def chains_of(run: Run) -> tuple[_Reader, list[Chain]]:
        reader, own = packed(run, kept * num_chains)
        parts = (own[first : first + len(kept)] for first in range(0, len(own), len(kept)))
        return reader, list(map(Chain, parts, traces))

    (form, observed, _), chains = chains_of(run)
    rows, slots = shapes[run.matrix].shape
    alignment = align(chains, form)
    posterior = Posterior(
        form, observed, Units(), Labels(), chains, alignment, slots, rows, run=run
    )

    members = {run.matrix: alignment.members}
    for name, axes in run.others.items():
        if axes[0].matrix == name and shapes[name].ndim == 2:
            reader, own = chains_of(read_run(program, run.draws, name))
            members[name] = align(own, reader.form._replace(complement=False)).members
    values, where = named.aligned(run, members, posterior.agreeing_draws, form.complement)
    # A known law predicts X from the draws, and never makes a sparse X dense.
    lawful = set() if form.law is UNKNOWN else run.outputs.keys() - run.records
    predictions = named.predictions(
        run, [k for k in program.read(named.observed) if k not in lawful]
    )
    return posterior._replace(sites=named.Sites(values, where, predictions, list(run.outputs)))
