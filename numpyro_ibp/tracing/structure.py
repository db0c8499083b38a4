"""Reading a model that the tuned plan does not cover: its sites' roles, rows and slots."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from numpyro_ibp.tracing.program import Program, Site, Trace, Values, counted_sites
from numpyro_ibp.tracing.sites import entry_support, free_shape, is_latent, matrix_sites
from numpyro_ibp.tracing.slots import Slots
from numpyro_ibp.tracing.terms import Probe, RowAxes, all_terms, row_terms


class DiscreteSite(NamedTuple):
    name: str
    counted: bool  # whether its prior goes through `Counted`
    terms: tuple[str, ...]  # the sites whose densities a change of it must evaluate
    row_axes: RowAxes | None  # None if it must be updated entry by entry
    reason: str
    along: int = 0  # the site's own axis for its rows

    def matrix(self, value: Array) -> Array:
        value = jnp.moveaxis(jnp.atleast_1d(value), self.along, 0)
        return value.reshape(len(value), -1)

    def value(self, Z: Array, like: Array) -> Array:
        """The inverse of `matrix`."""
        shape = jnp.moveaxis(jnp.atleast_1d(like), self.along, 0).shape
        return jnp.moveaxis(Z.reshape(shape), 0, self.along).reshape(like.shape)

    def terms_at(self, program: Program, values: Values, Z: Array) -> Array:
        """At this `matrix` of the site: each row's terms, or else any partial sums."""
        trace = program.trace(values | {self.name: self.value(Z, values[self.name])})
        if self.row_axes is None:
            return all_terms(trace, self.terms)
        return jnp.zeros(len(Z)) + row_terms(trace, self.row_axes)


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
    slots: tuple[Slots, ...]  # of each matrix whose rows are apart, and whose features are sites
    # False if every matrix is batched, or if the features are parameters still to be trained.
    searchable: bool


def _check_integers(site: Site) -> None:
    support = entry_support(site)
    if support is not constraints.boolean and not hasattr(support, "lower_bound"):
        raise ValueError(
            f"IBPGibbs cannot update the discrete site {site['name']!r}, whose entries are tied "
            f"together by the support {support}. Write it with Bernoulli, Categorical or count "
            "sites, or give it a block of its own in numpyro.infer.Gibbs."
        )


def _discrete_site(probe: Probe, name: str, counted: bool, is_matrix: bool) -> DiscreteSite:
    along, axes = probe.rows(name, is_matrix)
    if name in probe.counted and not counted:
        axes = "another block updates its α, so its sticks must be integrated out"
    # Paths are drawn whole only where the rows are apart. Elsewhere the prior is one more term.
    counted = counted and not (isinstance(axes, str) and name in probe.ordered)
    # In a scan, a site may be its own child.
    terms = tuple(dict.fromkeys([*probe.children(name), *([] if counted else [name])]))
    if isinstance(axes, str):
        return DiscreteSite(name, counted, terms, None, f"{name!r} goes entry by entry: {axes}")
    reason = f"each row of {name!r} touches only its own terms"
    return DiscreteSite(name, counted, terms, axes, reason, along)


def slot_axes(probe: Probe, matrices: list[str], name: str) -> list[SlotAxis]:
    """An axis runs over the slots if the entries of empty slots have no effect on the data."""
    shape = probe.free_shapes[name]
    own = probe.shapes[name].shape
    found = {}
    if own != shape and (len(own), own[:-1]) != (len(shape), shape[:-1]):
        return []
    axes = shape if own == shape else shape[:-1]  # a simplex lacks one coordinate
    for matrix in [k for k in matrices if name in probe.parents[k]] or matrices:
        size = probe.shapes[matrix].shape
        if len(size) != 2 or size[1] == 1:
            continue
        Z = probe.rng.random(size) < 0.5
        empty = np.arange(size[1]) % 2 == 0
        Z[0] = True
        for axis in (a for a, n in enumerate(axes) if n == size[1] and a not in found):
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

    matrices = program.read(read)
    probe = Probe(program)
    counted = counted_sites(program)
    discrete = tuple(
        _discrete_site(probe, name, name in counted, name in matrices) for name in probe.discrete
    )
    continuous = tuple(name for name in probe.shapes if name not in probe.discrete)
    axes = {name: slot_axes(probe, matrices, name) for name in probe.shapes if name not in matrices}
    slots = []
    for site in discrete:
        others = (k for k in continuous if k not in probe.parents[site.name] and len(axes[k]) == 1)
        own = {name: axes[name][0] for name in others if axes[name][0].matrix == site.name}
        features = {name: x.axis for name, x in own.items() if not x.by_entry}
        weights = tuple(name for name, x in own.items() if x.by_entry)
        if site.row_axes and any(features.keys() & probe.parents[k] for k in site.row_axes):
            slots.append(Slots(site.name, features, weights, site.row_axes))
    flat = any(probe.shapes[name].ndim == 2 for name in matrices)
    searchable = flat and (any(axes.values()) or not program.has_params())
    return Structure(tuple(matrices), discrete, continuous, axes, tuple(slots), searchable)


def holders(structure: Structure, trace: Trace) -> Values:
    """How many rows bear on each entry of each continuous site, as far as Z shows."""
    found = {}
    for name in structure.continuous:
        ndim = len(free_shape(trace[name]))
        axes = structure.slot_axes[name]
        held = jnp.full((1,) * ndim, float(bool(axes)))
        for matrix, axis, by_entry in axes:
            Z = trace[matrix]["value"]
            others = [a for a in range(ndim) if a != axis]
            held *= Z if by_entry else jnp.expand_dims(Z.sum(0), others)
        found[name] = held
    return found
