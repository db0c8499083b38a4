"""A model's log density term by term, and which rows of a discrete site touch which terms."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Independent, MaskedDistribution
from scipy import sparse

from numpyro_ibp.core.axes import AnyArray
from numpyro_ibp.core.checks import is_traced
from numpyro_ibp.distributions.factors import Factors
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import Program, Site, Trace, Values

_Point = dict[str, np.ndarray]
_PASSES = 8  # of two probes each; a term that half of all probes change then escapes 1 time in 2¹⁶


class Owners(NamedTuple):
    """The row that each of a site's terms belongs to, where no axis says it, as in long data."""

    row: AnyArray  # it has length 1 along any axis over which it does not vary
    rows: int

    def sum(self, terms: Array) -> Array:
        alike = [axis for axis, size in enumerate(self.row.shape) if size == 1]
        return jax.ops.segment_sum(terms.sum(alike).ravel(), self.row.ravel(), self.rows)


RowAxes = dict[str, int | Owners]


def site_terms(site: Site, axis: int = 0) -> Array:
    """A sample site's contribution to the log density, split as finely as its wrappers allow.

    A sparse matrix's terms are split along one `axis` only.
    """
    fn = site["fn"]
    split = 0
    while type(fn) is Independent:
        fn, split = fn.base_dist, split + fn.reinterpreted_batch_ndims
    if type(fn).log_prob is Factors.log_prob:
        terms = fn.terms_along(site["value"], axis)
        split = split + 2
    else:
        terms = fn.log_prob(site["value"])
    if site["scale"] is not None:
        terms = terms * jnp.reshape(site["scale"], jnp.shape(site["scale"]) + (1,) * split)
    return jnp.asarray(terms)


def row_terms(trace: Trace, axes: RowAxes) -> Array:
    """The named sites' terms, summed within each row."""
    total = jnp.zeros(())
    for name, axis in axes.items():
        if isinstance(axis, Owners):
            total += axis.sum(site_terms(trace[name]))
        else:
            terms = site_terms(trace[name], axis)
            total += terms.sum([other for other in range(terms.ndim) if other != axis])
    return total


def all_terms(trace: Trace, names: Iterable[str]) -> Array:
    """The named sites' terms as one vector of partial sums, whose differences round less."""
    parts = [jnp.atleast_2d(site_terms(trace[name])).sum(-1).ravel() for name in names]
    return jnp.concatenate([jnp.zeros(1), *parts])


def parents(program: Program) -> dict[str, frozenset[str]]:
    """For each sample site, the sampled sites on which its density may depend."""
    return program.sources(
        lambda trace: {k: sites.inputs(s) for k, s in sites.sample_sites(trace).items()}
    )


def observed_values(site: Site) -> Array:
    """An observed site's values, with NaN where it is masked."""
    X = jnp.asarray(site["value"], float)
    terms = site_terms(site)
    if (
        isinstance(sites.unwrap(site["fn"]), MaskedDistribution)
        and terms.shape == X.shape[: terms.ndim]
    ):
        X = jnp.where(terms.reshape(terms.shape + (1,) * (X.ndim - terms.ndim)) == 0, jnp.nan, X)
    return jnp.where(jnp.isinf(X), jnp.nan, X)


def observed_cells(site: Site, axis: int) -> Array:
    """Those as a matrix, with this axis for its rows."""
    X = jnp.moveaxis(observed_values(site), axis, 0)
    return X.reshape(len(X), -1)


class Probe:
    """Finds structure by changing some values, and seeing which terms stay exactly the same.

    A probe can miss a coupling, so whatever rests on it must cost speed when wrong, not exactness.
    """

    def __init__(self, program: Program) -> None:
        # The structure does not depend on the data, so ones can stand in for what is traced.
        args, kwargs = jax.tree.map(
            lambda x: np.ones(x.shape, x.dtype) if is_traced(x) else x,
            (program.args, program.kwargs),
        )
        leaves = jax.tree.leaves((program.args, program.kwargs))
        self._blind = any(is_traced(x) and jnp.issubdtype(x.dtype, jnp.integer) for x in leaves)
        self._program = replace(program, args=args, kwargs=kwargs)
        self.rng = np.random.default_rng(0)
        self._terms = cache(self._compile)
        self._sparse = program.read(
            lambda trace: {k for k, site in trace.items() if sparse.issparse(site["value"])}
        )
        self.shapes = program.shapes()
        self.parents = parents(program)
        names = program.read(
            lambda trace: [
                (k, sites.free_shape(s), s["fn"].support.is_discrete, sites.is_counted(s))
                for k, s in trace.items()
                if sites.is_latent(s)
            ]
        )
        self.free_shapes = {name: shape for name, shape, _, _ in names}
        self.discrete = [name for name, _, discrete, _ in names if discrete]
        self.counted = [name for name, _, _, counted in names if counted]
        self.ordered = program.read(
            lambda trace: [name for name in self.counted if trace[name]["fn"].is_ordered]
        )

    def children(self, name: str) -> list[str]:
        return [child for child, found in self.parents.items() if name in found]

    def point(self, share: float = 0.5) -> _Point:
        """Random inputs for `neutral_value`; discrete ones are 1 with probability `share`."""
        return {
            name: np.asarray(self.rng.random(shape) < share, np.int32)
            if name in self.discrete
            else np.asarray(self.rng.uniform(-1, 1, shape), jnp.result_type(float))
            for name, shape in self.free_shapes.items()
        }

    def vary(self, point: _Point, name: str, where: np.ndarray) -> _Point:
        old = point[name]
        new = 1 - old if name in self.discrete else self.point()[name]
        return point | {name: np.where(where, new, old).astype(old.dtype)}

    def _compile(self, axis: int) -> Callable[[_Point], Values]:
        def terms(point: Values) -> dict[str, Array]:
            trace = self._program.trace(
                {}, lambda site: sites.neutral_value(site, point[site["name"]])
            )
            return {k: site_terms(trace[k], axis) for k in self.parents if k not in self.counted}

        return jax.jit(terms).lower(self.point()).compile()

    def changed(self, before: _Point, after: _Point, axis: int = 0) -> dict[str, np.ndarray]:
        """For each site but the counted matrices, which of its terms differ."""
        with jax.core.eval_context():
            old, new = jax.device_get([self._terms(axis)(x) for x in (before, after)])
        return {k: (old[k] != new[k]) & ~(np.isnan(old[k]) & np.isnan(new[k])) for k in old}

    def row_axes(self, name: str, along: int = 0) -> RowAxes | str:
        """For each site, how its terms divide among the rows of `name`, or why they do not."""
        found = self._row_axes(name, along, 0)
        if isinstance(found, str) and self._sparse.intersection(self.children(name)):
            return other if isinstance(other := self._row_axes(name, along, 1), dict) else found
        return found

    def rows(self, name: str, is_matrix: bool) -> tuple[int, RowAxes | str]:
        """The first axis of a discrete site that serves as its rows, and their `row_axes`."""
        first = self.row_axes(name)
        if isinstance(first, str) and not is_matrix:
            for along in range(1, len(self.shapes[name].shape)):
                if isinstance(found := self.row_axes(name, along), dict):
                    return along, found
        return 0, first

    def _row_axes(self, name: str, along: int, sparse_axis: int) -> RowAxes | str:
        shape = self.shapes[name].shape
        if not shape:
            return f"{name!r} is a single number"
        names = [k for k in (*self.children(name), name) if k != name or name not in self.counted]
        if matrices := [k for k in names if k in self.counted]:
            return f"the prior of {matrices[0]!r} depends on {name!r}"
        found: RowAxes = {}
        for site, bits in self.touching(name, along, names, sparse_axis).items():
            if bits.shape[1:] == ():
                return f"the density of {site!r} is one sum over the rows (leave it unsummed)"
            if (bits[0] & bits[1]).any():
                return f"a term of {site!r} depends on several rows of {name!r}"
            axes = [sparse_axis] if site in self._sparse else range(bits.ndim - 1)
            if fits := [axis for axis in axes if _runs_along(bits, axis, shape[along])]:
                found[site] = fits[0]
            elif site in self._sparse or self._blind:
                return f"no axis of {site!r} runs over them, and it is sparse or its indices traced"
            else:
                found[site] = owners(bits, shape[along])
        return found

    def touching(
        self, name: str, axis: int, children: list[str], sparse_axis: int = 0
    ) -> dict[str, np.ndarray]:
        """Which places along an axis of `name` touch each term of its children, as (2, ...terms).

        The two are the bits that are 0, and those that are 1, in the index of some such place.
        Any two places differ in some bit, so a term of several has a bit in both.
        """
        shape = self.free_shapes[name]
        places = np.expand_dims(np.arange(shape[axis]), [a for a in range(len(shape)) if a != axis])
        length = max(shape[axis] - 1, 1).bit_length()
        found: dict[str, np.ndarray] = {}
        for _ in range(_PASSES):
            for bit, side, usual in np.ndindex(length, 2, 2):
                where = ((places >> bit) % 2 == side) & (self.rng.random(shape) < 0.7)
                point = self.point(0.5 if usual else (0.1, 0.9)[side])
                changed = self.changed(point, self.vary(point, name, where), sparse_axis)
                for k in children:
                    found.setdefault(k, np.zeros((2, *changed[k].shape), np.int32))
                    found[k][side] |= changed[k] << bit
            # One pass can confirm an axis. To trust any other pattern takes them all.
            plain = (
                any(_runs_along(x, a, shape[axis]) for a in range(x.ndim - 1))
                for x in found.values()
            )
            if all(plain) or any((x[0] & x[1]).any() for x in found.values()):
                break
        return found

    def idle(self, matrix: str, name: str, Z: np.ndarray, where: np.ndarray) -> bool:
        """Whether, at this Z, these entries of a site leave alone all that the matrices feed."""
        point = self.point() | {matrix: Z.astype(np.int32)}
        changed = self.changed(point, self.vary(point, name, where))
        fed = {child for site in self.discrete for child in self.children(site)}
        return not any(changed[k].any() for k in fed if k in changed and k != name)


def _runs_along(bits: np.ndarray, axis: int, size: int) -> bool:
    """Whether the terms at each place on this axis are touched by the row of that index alone."""
    if bits.shape[1 + axis] != size:
        return False
    zeros, ones = np.moveaxis(bits, 1 + axis, -1)
    return not ((zeros & np.arange(size)) | (ones & ~np.arange(size))).any()


def owners(bits: np.ndarray, size: int) -> Owners:
    """From `Probe.touching`. A term that nothing touched goes to row 0, as none may be lost."""
    row = np.minimum(bits[1], size - 1)
    touched = (bits[0] | bits[1]) > 0
    for axis in range(row.ndim):
        first = row.max(axis, keepdims=True)
        if ((row == first) | ~touched).all():
            row, touched = first, touched.any(axis, keepdims=True)
    return Owners(row, size)
