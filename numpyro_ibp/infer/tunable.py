"""Deciding whether a model has the structure that the tuned plan assumes."""

import math
from typing import Any

import numpy as np

from numpyro_ibp.data import check_data
from numpyro_ibp.distributions.arguments import check_event_shape
from numpyro_ibp.infer.families import FAMILIES
from numpyro_ibp.infer.families.base import require
from numpyro_ibp.infer.matrix_prior import counted_sites, is_counted
from numpyro_ibp.infer.program import Program, Trace, inputs, is_latent, union, unwrap
from numpyro_ibp.infer.tuned import TunedPlan

_MAX_SLICED = 512  # each of the other sites' numbers costs about ten runs of the model


def _match(trace: Trace) -> TunedPlan:
    sites = {name: site for name, site in trace.items() if site["type"] == "sample"}
    found = [(k, each) for k, site in sites.items() for each in FAMILIES if each.covers(site["fn"])]
    require(len(found) == 1, "the model does not have exactly one plain factor likelihood")
    ((X, family),) = found
    fn, value = sites[X]["fn"], sites[X]["value"]
    require(sites[X]["is_observed"], f"{X!r} is not observed")
    check_event_shape(fn, value, "(rows, columns)")
    require(np.ndim(value) == 2 and not fn.batch_shape, f"{X!r} is batched")
    check_data(X, value)

    roles = family.roles(trace, X)
    swept = list(roles.swept().values())
    require(len(set(swept)) == len(swept), f"one site has two parts in {X!r}")
    require(is_counted(sites[roles.Z]), f"{roles.Z!r} is not one of the four matrix distributions")
    for name in (X, *swept):
        require(sites[name]["scale"] is None, f"{name!r} is scaled")
    if roles.spread:
        plain = not unwrap(sites[roles.spread]["fn"]).event_shape
        require(plain, f"the entries of {roles.spread!r} are not independent")

    sliced = tuple(k for k, site in sites.items() if is_latent(site) and k not in swept)
    for name in sliced:
        require(not sites[name]["fn"].support.is_discrete, f"{name!r} is discrete")
    size = sum(math.prod(np.shape(sites[name]["value"])) for name in sliced)
    require(size <= _MAX_SLICED, f"the other sites hold more than {_MAX_SLICED} numbers")
    return TunedPlan(family, roles, sliced)


def tuned_plan(program: Program) -> TunedPlan:
    """The plan, or `NotTunable` with the first condition that fails. Nothing is compiled."""
    plans: list[TunedPlan] = []

    def read(trace: Trace) -> tuple[dict[str, Any], Any]:
        plan = _match(trace)
        plans.append(plan)
        X, family = plan.roles.X, plan.family
        sites = {k: inputs(site) for k, site in trace.items() if site["type"] == "sample"}
        spread = None if plan.roles.spread else family.spread(trace[X]["fn"])
        return sites | {X: [spread]}, family.inputs(trace[X], plan.roles)

    sites, fixed = program.sources(read)
    (plan,) = plans
    given = union(fixed) <= set(program.siblings)
    require(given, "the data, the offset or the exposure is computed from latent sites")
    for name, sources in sites.items():
        shared = sorted(union(sources) & set(plan.roles.swept().values()))
        require(not shared, f"{name!r} depends on {shared} outside the product Z A")
    Z = plan.roles.Z
    require(Z in counted_sites(program), f"another block changes the prior of {Z!r}")
    return plan
