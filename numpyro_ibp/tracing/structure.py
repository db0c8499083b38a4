"""Reading a model that the tuned plan does not cover: its sites' roles, rows and slots."""

from typing import NamedTuple

import numpy as np
from numpyro.distributions import constraints

from numpyro_ibp.tracing.program import Program, Site, Trace, counted_sites
from numpyro_ibp.tracing.sites import entry_support, is_latent, matrix_sites
from numpyro_ibp.tracing.terms import Probe


class DiscreteSite(NamedTuple):
    name: str
    counted: bool  # whether its prior goes through `Counted`
    terms: tuple[str, ...]  # the sites whose densities a change of it must evaluate
    row_axes: dict[str, int] | None  # None if it must be updated entry by entry
    reason: str


class SlotAxis(NamedTuple):
    """An axis of some site that runs over a matrix's slots."""

    matrix: str
    axis: int
    by_entry: bool  # whether each entry belongs to the same entry of the matrix, as V's do


class Structure(NamedTuple):
    matrices: tuple[str, ...]
    discrete: tuple[DiscreteSite, ...]
    continuous: tuple[str, ...]
    slot_axes: dict[str, list[SlotAxis]]


def _check_integers(site: Site) -> None:
    support = entry_support(site)
    if support is not constraints.boolean and not hasattr(support, "lower_bound"):
        raise ValueError(
            f"IBPGibbs cannot update the discrete site {site['name']!r}, whose entries are tied "
            f"together by the support {support}. Write it with Bernoulli, Categorical or count "
            "sites, or give it a block of its own in numpyro.infer.Gibbs."
        )


def _discrete_site(probe: Probe, name: str, counted: bool) -> DiscreteSite:
    terms = (*probe.children(name), *([] if counted else [name]))
    axes = probe.row_axes(name)
    if name in probe.counted and not counted:
        axes = "another block updates its α, so its sticks must be integrated out"
    if isinstance(axes, str):
        return DiscreteSite(name, counted, terms, None, f"{name!r} goes entry by entry: {axes}")
    reason = f"each row of {name!r} touches only its own terms"
    return DiscreteSite(name, counted, terms, axes, reason)


def slot_axes(probe: Probe, matrices: list[str], name: str) -> list[SlotAxis]:
    """An axis runs over the slots if the entries of empty slots have no effect on the data."""
    shape, found = probe.shapes[name].shape, {}
    if probe.free_shapes[name] != shape:
        return []
    for matrix in [k for k in matrices if name in probe.parents[k]] or matrices:
        size = probe.shapes[matrix].shape
        if len(size) != 2 or size[1] == 1:
            continue
        Z, empty = probe.rng.random(size) < 0.5, np.arange(size[1]) % 2 == 0
        Z[0] = True
        for axis in (a for a, n in enumerate(shape) if n == size[1] and a not in found):
            where = np.expand_dims(empty, [a for a in range(len(shape)) if a != axis])
            if probe.idle(matrix, name, Z & ~empty, where):
                by_entry = (shape, axis) == (size, 1) and probe.idle(matrix, name, Z, ~Z)
                found[axis] = SlotAxis(matrix, axis, by_entry)
    return list(found.values())


def analyse(program: Program) -> Structure:
    def read(trace: Trace) -> list[str]:
        for site in trace.values():
            if is_latent(site) and site["fn"].support.is_discrete:
                _check_integers(site)
        return matrix_sites(trace)

    matrices, probe, counted = program.read(read), Probe(program), counted_sites(program)
    if not probe.discrete:
        raise ValueError(
            "The model has no discrete latent site, so IBPGibbs has nothing to do. Use NUTS. If "
            "the model is wrapped in IBPReparam, pass the original model instead."
        )
    return Structure(
        tuple(matrices),
        tuple(_discrete_site(probe, name, name in counted) for name in probe.discrete),
        tuple(name for name in probe.shapes if name not in probe.discrete),
        {name: slot_axes(probe, matrices, name) for name in probe.shapes if name not in matrices},
    )
