"""A start for a hand-written model: a search for Z, with the other sites fitted to it.

Where the model shows which sites hold a slot's feature, `model_search` reads it. What that leaves
goes to `density_search`. Both also try guesses from a linear-Gaussian search of the raw data.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from numpyro_ibp.core import rng
from numpyro_ibp.plans import ascent, density_search
from numpyro_ibp.plans.model_search import ModelSearch
from numpyro_ibp.plans.starts import search_slots
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import Program, Site, Trace, Values
from numpyro_ibp.tracing.structure import Structure
from numpyro_ibp.tracing.terms import observed_cells, parents


def _searches(key: Array, program: Program, trace: Trace, matrices: list[str]) -> list[Values]:
    """Guesses at the matrices: with and without an offset, and for each axis that fits."""
    sources = parents(program)
    groups: dict[tuple[str, tuple[int, ...]], list[str]] = {}
    for name in matrices:
        rows = len(trace[name]["value"])
        views = [
            (child, tuple(np.flatnonzero(np.equal(np.shape(site["value"]), rows)).tolist()))
            for child, site in trace.items()
            if name in sources.get(child, ()) and site["is_observed"] and np.size(site["value"])
            if not sparse.issparse(site["value"])
        ]
        views = [view for view in views if view[1] and view[0] not in program.siblings]
        if views:
            largest = max(views, key=lambda view: np.size(trace[view[0]]["value"]))
            groups.setdefault(largest, []).append(name)

    guesses = []
    for turn in range(max((len(axes) for _, axes in groups), default=0)):
        for offset in (False, True):
            guess: Values = {}
            # Matrices that explain the same rows of the same data share out one search.
            for (child, axes), names in groups.items():
                ends = np.cumsum([trace[name]["value"].shape[1] for name in names])
                X = observed_cells(trace[child], axes[turn % len(axes)])
                ordered = any(getattr(trace[name]["fn"], "is_ordered", False) for name in names)
                Z = search_slots(key, X, int(ends[-1]), offset, ordered).astype(int)
                guess |= dict(zip(names, jnp.split(Z, ends[:-1], axis=1), strict=True))
            guesses.append(guess)
    return guesses


def _best(
    program: Program, values: Values, free: Values, guesses: list[Values], search: bool
) -> tuple[Values, Values]:
    """The best guess, and the unconstrained sites. The last guess is taken only in need."""

    def fit(matrices: Values) -> tuple[Values, Array]:
        def density(free: Values, observed: bool) -> Array:
            trace = program.constrain(values | matrices, free)[0]
            return ascent.log_joint(sites.observed_sites(trace) if observed else trace)

        slopes = jax.grad(density)(free, search)
        if not search:
            return free, density(free, False) + sum(0 * g.sum() for g in slopes.values())
        seen = {name: (g != 0) | ~jnp.any(g != 0) for name, g in slopes.items()}
        return ascent.fit(program, values | matrices, free, seen)

    if not guesses[0]:
        return {}, fit({})[0]
    stacked = jax.tree.map(lambda *each: jnp.stack(each), *guesses)
    points, scores = lax.map(fit, stacked)
    scores = jnp.where(jnp.isfinite(scores), scores, -jnp.inf)
    scores = scores.at[-1].set(jnp.where(jnp.isfinite(scores[:-1]).any(), -jnp.inf, scores[-1]))
    return jax.tree.map(lambda each: each[scores.argmax()], (stacked, points))


def describe(structure: Structure) -> str:
    """Which search finds the start, in words."""
    if not structure.searchable:
        return "only of the raw data, since the features are parameters, or no site is one matrix"
    read = [x.matrix for x in structure.slots]
    left = [x.name for x in structure.discrete if x.name not in read]
    words = [f"the rows' scores propose {read}"] * bool(read)
    words += [
        f"the density alone guides the search of {left}, where the scores would need rows with "
        "terms of their own, and a continuous site with values for each slot"
    ] * bool(left)
    return ", and then ".join(words)


def warm_start(
    key: Array,
    program: Program,
    structure: Structure,
    given: Values | None = None,
    search: bool = True,
) -> Values:
    """A value for every latent site. Those in `given` are kept; `search` fits the others."""
    given = dict(given or {})
    key, seed = rng.split(key)
    seeds = rng.stream(seed)

    def guess(site: Site) -> Array:
        # Zeros would be a saddle of any product of two sites, and would switch off Z ⊗ V.
        free = rng.uniform(next(seeds), sites.free_shape(site)) - 0.5
        if not site["fn"].support.is_discrete:
            return sites.neutral_value(site, free)
        return jnp.where(sites.entry_support(site)(1), 1, sites.neutral_value(site, 0 * free))

    trace = program.trace(given, guess)
    values = sites.latent_values(trace)
    matrices = [k for k in sites.matrix_sites(trace) if k not in given]
    empty = {name: jnp.zeros_like(values[name]) for name in matrices}
    flat = [name for name in matrices if values[name].ndim == 2]
    guesses = [empty | each for each in _searches(key, program, trace, flat)] if search else []
    # Full matrices are a last resort, for a likelihood that is zero without them.
    guesses = [*(guesses or [empty]), {name: values[name] for name in matrices}]

    continuous = [k for k in values if k not in given and not trace[k]["fn"].support.is_discrete]
    free = {name: sites.unconstrain(trace[name]) for name in continuous}
    readable = [
        x
        for x in structure.slots
        if search and x.matrix in matrices and not given.keys() & {*x.features, *x.weights}
    ]
    unread = {x.name for x in structure.discrete} - {x.matrix for x in readable} - given.keys()
    by_density = bool(search and flat and unread and structure.searchable)
    alone = len(readable) == len(matrices) == 1
    if alone or (by_density and not readable):
        chosen = empty
        fitted = free
    else:
        chosen, fitted = _best(program, values, free, guesses, search)
    for each in readable:
        name = each.matrix
        # The slots' own sites start afresh for each proposal.
        start = fitted | {k: free[k] for k in each.features}
        tried = jnp.stack([x[name] for x in guesses[0 if alone else -1 :]])
        Z, fitted = ModelSearch(program, each, values | chosen, start).run(key, tried)
        chosen = chosen | {name: Z}
    if by_density:
        others = {x.name: values[x.name] for x in structure.discrete if x.name not in given}
        first = others | chosen, fitted
        chosen, fitted = density_search.run(key, program, structure, values, first, guesses)
    return sites.latent_values(program.constrain(values | chosen, fitted)[0])
