"""Deciding whether a model has the structure that the tuned plan assumes."""

import math
from typing import Any

import numpy as np
from numpyro.distributions import Normal

from numpyro_ibp.checks import is_traced
from numpyro_ibp.data import check_data
from numpyro_ibp.distributions.arguments import check_event_shape
from numpyro_ibp.distributions.factors import GaussianFactors
from numpyro_ibp.infer.matrix_prior import counted_sites, is_counted
from numpyro_ibp.infer.program import Program, Trace, inputs, is_latent, union, unwrap
from numpyro_ibp.infer.tuned import TunedPlan

_MAX_SLICED = 512  # each of the other sites' numbers costs about ten runs of the model


class NotTunable(Exception):
    """The model is outside the tuned plan, for the reason given."""


def _require(condition: Any, reason: str) -> None:
    if not condition:
        raise NotTunable(reason)


def _is_one_number(value: Any) -> bool:
    return np.size(value) == 1 or (not is_traced(value) and np.ptp(np.asarray(value)) == 0)


def _site_of(trace: Trace, value: Any) -> str | None:
    return next(
        (k for k, site in trace.items() if is_latent(site) and site["value"] is value), None
    )


def _roles(trace: Trace) -> TunedPlan:
    sites = {name: site for name, site in trace.items() if site["type"] == "sample"}
    found = [k for k, site in sites.items() if type(site["fn"]) is GaussianFactors]
    _require(len(found) == 1, "the model does not have exactly one plain GaussianFactors site")
    X, fn = found[0], sites[found[0]]["fn"]
    _require(sites[X]["is_observed"], f"{X!r} is not observed")
    check_event_shape(fn, sites[X]["value"], "(rows, columns)")
    _require(np.ndim(sites[X]["value"]) == 2 and not fn.batch_shape, f"{X!r} is batched")
    check_data(X, sites[X]["value"])
    _require(fn.weights is None, f"{X!r} has weights")
    _require(_is_one_number(fn.noise_scale), f"{X!r} has more than one noise scale")

    Z, A, offset = (_site_of(trace, value) for value in (fn.Z, fn.A, fn.offset))
    if Z is None or A is None:
        raise NotTunable(f"the Z and A of {X!r} are not both latent sites, passed on unchanged")
    _require(is_counted(sites[Z]), f"{Z!r} is not one of the four matrix distributions")
    for name in filter(None, (A, offset)):
        prior = unwrap(sites[name]["fn"])
        normal = type(prior) is Normal and _is_one_number(prior.scale)
        _require(normal, f"{name!r} is not Normal with one scale for all its entries")
    loc = unwrap(sites[A]["fn"]).loc
    _require(not is_traced(loc) and not np.any(np.asarray(loc)), f"{A!r} does not have mean zero")
    _require(not offset or np.shape(fn.offset) == fn.event_shape[1:], "the offset is not a vector")
    for name in filter(None, (X, Z, A, offset)):
        _require(sites[name]["scale"] is None, f"{name!r} is scaled")

    sliced = tuple(k for k, site in sites.items() if is_latent(site) and k not in (Z, A, offset))
    for name in sliced:
        _require(not sites[name]["fn"].support.is_discrete, f"{name!r} is discrete")
    size = sum(math.prod(np.shape(sites[name]["value"])) for name in sliced)
    _require(size <= _MAX_SLICED, f"the other sites hold more than {_MAX_SLICED} numbers")
    return TunedPlan(X, Z, A, offset, sliced)


def tuned_plan(program: Program) -> TunedPlan:
    """The plan, or `NotTunable` with the first condition that fails. Nothing is compiled."""
    plans: list[TunedPlan] = []

    def read(trace: Trace) -> tuple[dict[str, Any], list[Any]]:
        plan = _roles(trace)
        plans.append(plan)
        fn = trace[plan.X]["fn"]
        sites = {k: inputs(site) for k, site in trace.items() if site["type"] == "sample"}
        fixed = [trace[plan.X]["value"], None if plan.offset else fn.offset]
        return sites | {plan.X: [fn.noise_scale]}, fixed

    sites, fixed = program.sources(read)
    (plan,) = plans
    siblings = set(program.siblings)
    _require(union(fixed) <= siblings, "the data or the offset is computed from latent sites")
    for name, sources in sites.items():
        shared = sorted(union(sources) & {plan.Z, plan.A, plan.offset})
        _require(not shared, f"{name!r} depends on {shared} outside the product Z A")
    _require(plan.Z in counted_sites(program), f"another block changes the prior of {plan.Z!r}")
    return plan
