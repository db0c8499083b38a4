"""A posterior from the draws of a user's own model.

A hand-written model does not say which site holds its features. But if the likelihood's predictor
is (Z ⊗ V) A + offset, then a regression of it on Z ⊗ V is exact, and gives A and the offset.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from scipy import sparse

from numpyro_ibp.distributions import GaussianFactors, PoissonFactors
from numpyro_ibp.distributions.factors import Factors
from numpyro_ibp.distributions.probit import ProbitFactors
from numpyro_ibp.infer.collapsed import with_features
from numpyro_ibp.infer.families import NotTunable
from numpyro_ibp.infer.guide_layout import whole
from numpyro_ibp.infer.program import Program, Trace, Values, full_precision, unmask
from numpyro_ibp.infer.reparam import IBPReparam
from numpyro_ibp.infer.terms import parents
from numpyro_ibp.infer.tunable import tuned_plan
from numpyro_ibp.infer.tuned import TunedPlan
from numpyro_ibp.infer.warm_start import matrix_sites, observed_cells
from numpyro_ibp.models.recipe import Form, Units
from numpyro_ibp.results.alignment import align
from numpyro_ibp.results.posterior import Posterior
from numpyro_ibp.runs.draws import Chain, Draw, describe, describe_prior, scalars

_MAX_DRAWS = 100  # kept for each chain
# The observation, and which attributes are its predictor and its other parameters.
_LAWS: dict[type, tuple[str, dict[str, str]]] = {
    dist.Normal: ("normal", {"predictor": "loc", "spread": "scale"}),
    dist.StudentT: ("student_t", {"predictor": "loc", "spread": "scale", "df": "df"}),
    dist.Poisson: ("poisson", {"predictor": "rate"}),
    dist.BernoulliLogits: ("logistic", {"predictor": "logits"}),
    GaussianFactors: ("normal", {"spread": "noise_scale"}),
    PoissonFactors: ("poisson", {"spread": "overdispersion"}),
    ProbitFactors: ("probit", {}),
}


class _Reader(NamedTuple):
    form: Form
    Z: str
    X: str
    pack: Callable[[Values, int], Draw]


def _law(fn: Any) -> tuple[str, dict[str, str]]:
    found = (each for kind, each in _LAWS.items() if isinstance(fn, kind))
    return next(found, ("unknown", {"predictor": "loc" if hasattr(fn, "loc") else "mean"}))


def _tuned_reader(program: Program, plan: TunedPlan, trace: Trace) -> _Reader:
    roles = plan.roles
    observation = _law(trace[roles.X]["fn"])[0]
    form = Form(
        observation,
        weights=roles.V and ("gamma" if observation == "poisson" else "normal"),
        complement=bool(roles.offset and not roles.V and observation != "poisson"),
        transposed=not roles.Y
        and (bool(roles.row_offset) or np.ndim(plan.family.spread(trace[roles.X]["fn"])) == 2),
        ratings=bool(roles.Y),
    )
    description = jax.jit(lambda values: describe(plan, program.trace(values)))

    def pack(values: Values, iteration: int) -> Draw:
        found = description(values) | {"iteration": iteration}
        return Draw.pack(values[roles.Z], values.get(roles.V or ""), found)

    return _Reader(form, roles.Z, roles.X, pack)


def _regress(held: np.ndarray, predictor: np.ndarray, transposed: bool) -> Values | None:
    """A and an offset for each column of X, if they give the predictor."""
    found: Values = {"offset": np.zeros(predictor.shape[1])}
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
    names, sources = matrix_sites(trace), parents(program)
    observed = [k for k, s in trace.items() if s.get("is_observed") and np.ndim(s["value"]) == 2]
    pairs = [(Z, X) for Z in names for X in observed if Z in sources[X] and last[Z].ndim == 2]

    def reader(Z: str, X: str, V: str | None, transposed: bool) -> _Reader | None:
        observation, fields = _law(unmask(trace[X]["fn"]))

        @jax.jit
        def read(values: Values) -> Values:
            trace = program.trace(values)
            fn, shape = unmask(trace[X]["fn"]), np.shape(trace[X]["value"])
            found = {k: getattr(fn, name) for k, name in fields.items()}
            if isinstance(fn, Factors):
                exposure = jnp.reshape(getattr(fn, "exposure", 1.0), (-1, 1))
                found["predictor"] = fn.predictor() / exposure
            cells = {k: jnp.broadcast_to(x, shape) for k, x in found.items() if x is not None}
            weights = {"V": trace[V]["value"]} if V else {}
            return describe_prior(unmask(trace[Z]["fn"]), values[Z]) | weights | cells

        def unpack(values: Values) -> Values | None:
            found = {name: np.asarray(x, float) for name, x in read(values).items()}
            predictor, held = found.pop("predictor"), values[Z] * found.get("V", 1.0)
            factors = _regress(held, predictor.T if transposed else predictor, transposed)
            return factors and found | factors

        rows = np.shape(trace[X]["value"])[transposed]
        if rows != len(last[Z]) or not (first := unpack(last)):
            return None
        by_row = any(np.ptp(first[k], axis=0).any() for k in ("spread", "df") if k in first)
        counts = observation == "poisson"
        form = Form(
            "unknown" if by_row else observation,
            weights=V and ("gamma" if counts else "normal"),
            complement=bool(first["offset"].any() and not V and not counts),
            transposed=transposed,
        )

        def pack(values: Values, iteration: int) -> Draw:
            if not (found := unpack(values)):
                raise _not_a_factor_model()
            for name in found.keys() & {"spread", "df"}:
                line = found[name][0]
                found[name] = (line[:, None] if transposed else line) if np.ptp(line) else line[0]
            weights, on = found.pop("V", None), values[Z] > 0
            found["A"] = np.maximum(found["A"], 0) if counts else found["A"]
            found["A_prior"] = _empirical_prior(found["A"][on.any(0)], counts)
            if weights is not None:
                found["V_prior"] = _empirical_prior(weights[on], counts)
            return Draw.pack(values[Z], weights, found | {"iteration": iteration})

        return _Reader(form, Z, X, pack)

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


@full_precision()
def from_draws(model: Any, draws: Mapping[str, Any], args: tuple, kwargs: dict) -> Posterior:
    """`draws` has the axes (chain, draw, ...)."""
    if any(f"{name}_entries" in draws for name in draws):
        draws = IBPReparam.harden(draws)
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
    program, draws = with_features(program, {name: np.asarray(draws[name]) for name in shapes})
    num_chains, length = next(iter(draws.values())).shape[:2]
    last = {k: x[0, -1] for k, x in draws.items()}
    trace = program.trace(last)
    try:
        plan = tuned_plan(program)
        reader = _tuned_reader(program, plan, trace)
    except NotTunable:
        plan, reader = None, _regression_reader(program, trace, last)

    record = jax.jit(lambda x: jax.lax.map(lambda z: scalars(program.trace(z), reader.Z), x))
    chains, kept = [], range(length - 1, -1, -math.ceil(length / _MAX_DRAWS))[::-1]
    for c in range(num_chains):
        own = {name: x[c] for name, x in draws.items()}
        packed = [reader.pack({name: x[i] for name, x in own.items()}, i) for i in kept]
        chains.append(Chain(packed, jax.device_get(record(own))))

    site, form = trace[reader.X], reader.form
    if sparse.issparse(site["value"]):
        X = sparse.csr_array(site["value"], dtype=float, copy=True)
    else:
        X = np.array(observed_cells(site, 0))
        X = X.T if plan and form.transposed else X
    exposure: Any = np.asarray(getattr(unmask(site["fn"]), "exposure", 1.0), float)
    exposure = None if (exposure == 1).all() else exposure * np.ones(X.shape[0])
    rows, slots = last[reader.Z].shape
    return Posterior(form, X, exposure, Units(), None, chains, align(chains, form), slots, rows)
