"""A model's log density term by term, and which rows of a discrete site touch which terms."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Independent, MaskedDistribution
from scipy import sparse

from numpyro_ibp.core.checks import is_traced
from numpyro_ibp.distributions.factors import Factors
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import Program, Site, Trace, Values

_Point = dict[str, np.ndarray]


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


def row_terms(trace: Trace, axes: Mapping[str, int]) -> Array:
    """The named sites' terms, summed over all but the given axis of each."""
    total = jnp.zeros(())
    for name, axis in axes.items():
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


def observed_cells(site: Site, axis: int) -> Array:
    """An observed site as a matrix with this axis for its rows, and NaN where it is masked."""
    X = jnp.asarray(site["value"], float)
    terms = site_terms(site)
    if (
        isinstance(sites.unwrap(site["fn"]), MaskedDistribution)
        and terms.shape == X.shape[: terms.ndim]
    ):
        X = jnp.where(terms.reshape(terms.shape + (1,) * (X.ndim - terms.ndim)) == 0, jnp.nan, X)
    X = jnp.where(jnp.isinf(X), jnp.nan, X)
    return jnp.moveaxis(X, axis, 0).reshape(X.shape[axis], -1)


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

    def row_axes(self, name: str) -> dict[str, int] | str:
        """The axis of each site along which `name`'s rows have their own terms, or why not."""
        found = self._row_axes(name, 0)
        if isinstance(found, str) and self._sparse.intersection(self.children(name)):
            return other if isinstance(other := self._row_axes(name, 1), dict) else found
        return found

    def _row_axes(self, name: str, sparse_axis: int) -> dict[str, int] | str:
        shape = self.shapes[name].shape
        if not shape:
            return f"{name!r} is a single number"
        rows = np.arange(shape[0])
        names = [k for k in (*self.children(name), name) if k != name or name not in self.counted]
        if matrices := [k for k in names if k in self.counted]:
            return f"the prior of {matrices[0]!r} depends on {name!r}"
        axes: dict[str, set[int]] = {}
        # Any two rows differ in some bit of their index, so these subsets part every pair.
        for bit in range(max(len(rows) - 1, 1).bit_length()):
            for side, share in ((0, 0.5), (1, 0.5), (0, 0.1), (1, 0.9)):
                chosen = (rows >> bit) % 2 == side
                where = (chosen * (self.rng.random(shape[::-1]) < 0.7)).T
                point = self.point(share)
                changed = self.changed(point, self.vary(point, name, where), sparse_axis)
                for site in names:
                    terms = changed[site]
                    fits = {a for a, size in enumerate(terms.shape) if size == len(rows)}
                    fits &= {sparse_axis} if site in self._sparse else fits
                    if not fits:
                        return (
                            f"the density of {site!r} has shape {terms.shape}, with no axis for "
                            f"the {len(rows)} rows of {name!r} (if it is a sum, leave it unsummed)"
                        )
                    apart = {a for a in fits if not terms.compress(~chosen, a).any()}
                    axes[site] = axes.get(site, fits) & apart
                    if not axes[site]:
                        return f"a row of {name!r} changes other rows' terms in {site!r}"
        return {site: min(found) for site, found in axes.items()}

    def idle(self, matrix: str, name: str, Z: np.ndarray, where: np.ndarray) -> bool:
        """Whether, at this Z, these entries of a site leave alone all that the matrices feed."""
        point = self.point() | {matrix: Z.astype(np.int32)}
        changed = self.changed(point, self.vary(point, name, where))
        fed = {child for site in self.discrete for child in self.children(site)}
        return not any(changed[k].any() for k in fed if k in changed and k != name)
