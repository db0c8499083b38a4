"""Deciding whether a model has the structure that the tuned plan assumes."""

import numpy as np

from numpyro_ibp.data.cells import check_data
from numpyro_ibp.distributions.arguments import check_event_shape
from numpyro_ibp.families.base import Family, require
from numpyro_ibp.families.stock import family_of
from numpyro_ibp.plans.tuned import TunedPlan
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import Program, Trace, counted_sites

_MAX_SLICED = 512  # each of the other sites' numbers costs about ten runs of the model


def _match(trace: Trace, wanted: Family | None) -> TunedPlan:
    trace = sites.sample_sites(trace)
    families = {name: wanted or family_of(site["fn"]) for name, site in trace.items()}
    found = [
        (k, family) for k, family in families.items() if family and family.covers(trace[k]["fn"])
    ]
    which = "likelihood of the template's family" if wanted else "plain factor likelihood"
    require(len(found) == 1, f"the model does not have exactly one {which}")
    ((X, family),) = found
    fn = trace[X]["fn"]
    value = trace[X]["value"]
    family = family.of(fn)
    require(trace[X]["is_observed"], f"{X!r} is not observed")
    check_event_shape(fn, value, "(rows, columns)")
    require(np.ndim(value) == 2 and not fn.batch_shape, f"{X!r} is batched")
    check_data(X, value)

    roles = family.roles(trace, X)
    swept = [name for _, name in roles.items()]
    require(len(set(swept)) == len(swept), f"one site has two parts in {X!r}")
    counted = sites.is_counted(trace[roles.Z])
    require(counted, f"{roles.Z!r} is not a plain BinaryMatrix with slot_odds and next_row")
    for name in (X, *swept):
        require(trace[name]["scale"] is None, f"{name!r} is scaled")
    if roles.dispersion:
        plain = not sites.unwrap(trace[roles.dispersion]["fn"]).event_shape
        require(plain, f"the entries of {roles.dispersion!r} are not independent")

    sliced = tuple(name for name in sites.latent_values(trace) if name not in swept)
    for name in sliced:
        require(not trace[name]["fn"].support.is_discrete, f"{name!r} is discrete")
    size = sum(np.size(trace[name]["value"]) for name in sliced)
    require(size <= _MAX_SLICED, f"the other sites hold more than {_MAX_SLICED} numbers")
    noise_by_row = np.ndim(family.dispersion(fn)) == 2
    transposed = not roles.Y and (bool(roles.row_offset) or noise_by_row)
    return TunedPlan(family, X, roles, sliced, transposed, trace[roles.Z]["fn"].is_ordered)


def tuned_plan(program: Program, family: Family | None = None) -> TunedPlan:
    """The plan, or `NotTunable` with the first condition that fails. Nothing is compiled."""
    plan = program.read(lambda trace: _match(trace, family))

    def read(trace: Trace) -> dict[str, object]:
        found = {name: sites.inputs(site) for name, site in sites.sample_sites(trace).items()}
        dispersion = None if plan.roles.dispersion else plan.dispersion(trace)
        return found | {plan.X: [dispersion], "": [plan.observed(trace)]}

    found = program.sources(read)
    given = found.pop("") <= set(program.siblings)
    require(given, "the data, the offset or the exposure is computed from latent sites")
    for name, sources in found.items():
        shared = sorted(sources & set(plan.roles))
        require(not shared, f"{name!r} depends on {shared} outside the product Z A")
    Z = plan.roles.Z
    require(Z in counted_sites(program), f"another block changes the prior of {Z!r}")
    return plan
