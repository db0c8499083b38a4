"""A start for a hand-written model: Z from the linear search, and the rest fitted to it.

The search treats the data as linear and Gaussian whatever the model says. That finds the right
rows for most likelihoods that rise with Z A, and the model's own density judges the result.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from scipy import sparse

from numpyro_ibp.core import rng
from numpyro_ibp.distributions.counted import Counted
from numpyro_ibp.plans.starts import search_slots
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import Program, Site, Trace, Values
from numpyro_ibp.tracing.terms import observed_cells, parents

_STEPS = 300  # a step can grow by a fifth each time, so this reaches any scale and then settles
_Ascent = tuple[Array, Array, Array, Array, object]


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
                Z = search_slots(key, X, int(ends[-1]), offset).astype(int)
                guess |= dict(zip(names, jnp.split(Z, ends[:-1], axis=1), strict=True))
            guesses.append(guess)
    return guesses


def _log_joint(trace: Trace) -> Array:
    """The log density, with rough sticks in place of `StickBreakingIBP`'s slow integral."""
    total = jnp.zeros(())
    for site in sites.sample_sites(trace).values():
        if sites.is_counted(site):
            total += Counted.start(site["fn"], site["value"].sum(0)).log_density()
        else:
            total += sites.log_prob(site)
    return total


def _ascend(
    objective: Callable[[Array], Array], x: Array, movable: Array, steps: int
) -> tuple[Array, Array]:
    """The best point met by resilient propagation, whose steps adapt to data of any scale."""
    import optax  # it would double this package's import time

    rprop = optax.rprop(0.05, min_step_size=0.0, max_step_size=jnp.inf)

    def step(carry: _Ascent, _: None) -> tuple[_Ascent, None]:
        x, last, best, top, state = carry
        value, slope = jax.value_and_grad(objective)(x)
        valid = jnp.isfinite(value) & jnp.isfinite(slope).all()
        better = valid & (value > top)
        best, top = jnp.where(better, x, best), jnp.where(better, value, top)
        # A step out of bounds counts as a turn of every slope, which shortens the next.
        sign = jnp.where(valid, movable * jnp.sign(slope), -last)
        change, state = rprop.update(-sign, state)
        return (jnp.where(valid, x + change, best), sign, best, top, state), None

    start = x, 0 * x, x, jnp.array(-jnp.inf, x.dtype), rprop.init(x)
    _, _, best, top, _ = lax.scan(step, start, length=steps + 1)[0]
    return best, top


def warm_start(
    key: Array, program: Program, given: Values | None = None, search: bool = True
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

    free = [k for k in values if k not in given and not trace[k]["fn"].support.is_discrete]
    start, unravel = ravel_pytree({name: sites.unconstrain(trace[name]) for name in free})

    def fit(matrices: Values) -> tuple[Array, Array]:
        def run(x: Array) -> tuple[Trace, Array]:
            return program.constrain(values | matrices, unravel(x))

        def objective(x: Array) -> Array:
            trace, jacobian = run(x)
            return _log_joint(trace) + jacobian

        def likelihood(x: Array) -> Array:
            return _log_joint(sites.observed_sites(run(x)[0]))

        # What the data cannot see, such as an empty slot's feature, stays put. It would fall to
        # its prior's mode, and drag any learned scale down to zero.
        slopes = unravel(jax.grad(likelihood)(start))
        movable = ravel_pytree({k: (g != 0) | ~jnp.any(g != 0) for k, g in slopes.items()})[0]
        return _ascend(objective, start, movable.astype(bool), _STEPS if search else 0)

    stacked = jax.tree.map(lambda *each: jnp.stack(each), *guesses)
    points, scores = lax.map(fit, stacked) if matrices else jax.tree.map(lambda x: x[None], fit({}))
    scores = scores.at[-1].set(jnp.where(jnp.isfinite(scores[:-1]).any(), -jnp.inf, scores[-1]))
    best = scores.argmax()
    chosen = {name: each[best] for name, each in stacked.items()}
    return sites.latent_values(program.constrain(values | chosen, unravel(points[best]))[0])
