"""Predicting the observed sites of a user's own model, by the model itself.

Each function takes the sites' names, and returns an array for one or a dict for several.
"""

import contextlib
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from numpyro_ibp.data.joining import cells_at
from numpyro_ibp.data.labels import Labelled, Labels
from numpyro_ibp.families.stock import UNKNOWN
from numpyro_ibp.results import records
from numpyro_ibp.results.posterior import Posterior
from numpyro_ibp.results.sites import Run, observed, predictions
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import Site, Values, full_precision, in_turn
from numpyro_ibp.tracing.terms import site_terms

_REPLICATES = 1000  # of each cell, for its interval
_FOR_MOMENTS = 16  # draws, whose mean is within a quarter of a deviation


def meant(posterior: Posterior, site: str | None) -> list[str]:
    """The sites that this argument stands for, or none if the known law of X predicts them."""
    known = posterior.sites
    outputs, predicted = (known.outputs, list(known.predictions)) if known else ([], [])
    if site is not None and site not in outputs + predicted:
        raise ValueError(
            "site must be one of the observed sites of your own model, "
            f"{sorted({*outputs, *predicted})}, but got {site!r}."
        )
    if site is None and posterior.form.law is not UNKNOWN:
        return []
    return [name for name in ([site] if site else outputs or predicted) if name in predicted]


def run_of(posterior: Posterior) -> Run:
    if posterior.run is None:
        raise ValueError(
            "This needs your model, which a file cannot hold. Call Fit.from_mcmc or "
            "Fit.from_svi again, or use NumPyro's Predictive on your draws."
        )
    return posterior.run


def _one_or_all(by_site: dict[str, np.ndarray]) -> Labelled:
    return by_site if len(by_site) > 1 else next(iter(by_site.values()))


def _checked(name: str, mean: np.ndarray | None) -> np.ndarray:
    if mean is None:
        raise ValueError(f"The law of {name!r} has no mean. Use NumPyro's Predictive.")
    return mean


def means(
    posterior: Posterior, names: list[str], part: Callable[[np.ndarray], np.ndarray]
) -> Labelled:
    known = posterior.sites.predictions if posterior.sites else {}
    return _one_or_all({name: part(_checked(name, known.get(name))) for name in names})


@in_turn()
@full_precision()
def at_cells(
    posterior: Posterior, names: list[str], rows: ArrayLike, columns: ArrayLike, by: str | None
) -> Labelled:
    """Some of the `means`. Long data may lack those cells, so there the model is run on them."""

    def part(mean: np.ndarray) -> np.ndarray:
        matrix = np.atleast_2d(mean.T).T
        return matrix[cells_at(rows, columns, Labels(), matrix.shape, by)]

    def one(name: str) -> np.ndarray:
        run = posterior.run
        if run is None or name not in run.records or run.records[name].row.ndim > 1:
            return np.asarray(means(posterior, [name], part))
        i, j = cells_at(rows, columns, Labels(), run.records[name].shape, by)
        program = records.at_cells(run.program, name, run.records[name], i.ravel(), j.ravel())
        return _checked(name, predictions(run._replace(program=program), [name])[name]).reshape(
            i.shape
        )

    return _one_or_all({name: one(name) for name in names})


def _law(site: Site) -> Distribution:
    """With a batch that covers the site's value."""
    fn = sites.unmask(site["fn"])
    shape = np.shape(site["value"])
    return fn.expand(np.broadcast_shapes(shape[: len(shape) - fn.event_dim], fn.batch_shape))


def _moments_and_draw(key: Array, fn: Distribution) -> tuple[Array, Array, Array]:
    """Where the law has no moments, those of a few more draws will do: they only set a unit."""
    draws = 1.0 * fn.sample(key, (1 + _FOR_MOMENTS,))
    moments = draws[1:].mean(0), draws[1:].std(0)
    with contextlib.suppress(NotImplementedError):
        own = fn.mean, jnp.sqrt(fn.variance)
        moments = jax.tree.map(lambda x, y: jnp.where(jnp.isfinite(x), x, y), own, moments)
    return *moments, draws[0]


def like_the_data(posterior: Posterior, rows: np.ndarray, count: int) -> Iterator[list[np.ndarray]]:
    """At each of so many draws: the means, the deviations and a replicate of some rows of X."""
    run = run_of(posterior)
    if not run.outputs:
        raise ValueError(
            "check needs data that runs along the rows of Z. Compare your data with "
            "sample_predictive() instead."
        )

    @jax.jit
    def read(number: int, values: Values) -> dict[str, tuple[Array, Array, Array]]:
        trace = run.program.trace(values)
        laws = {name: _law(trace[name]) for name in run.outputs}
        keys = jax.random.split(jax.random.key(number), len(laws))
        pairs = zip(laws.items(), keys, strict=True)
        return {name: _moments_and_draw(key, fn) for (name, fn), key in pairs}

    for number, i in enumerate(np.linspace(0, len(run.draws) - 1, count).astype(int)):
        with in_turn(), full_precision():
            found = jax.device_get(read(number, run.draws[i]))
        parts = ([run.cells(k, 1.0 * found[k][part]) for k in run.outputs] for part in range(3))
        yield [np.nan_to_num(posterior.like_X(np.hstack(x))[rows]) for x in parts]


@in_turn()
@full_precision()
def pointwise(posterior: Posterior, unit: str) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each observed site: its terms at each draw, by "cell" or by "row" of X, and its data."""
    run = run_of(posterior)
    data = run.program.read(lambda trace: {k: trace[k]["value"] for k in observed(trace)})
    needed = 8 * len(run.draws) * sum(math.prod(np.shape(x)) for x in data.values())
    posterior.check_memory("The pointwise log likelihood", needed, "Pass pointwise=None.")

    @jax.jit
    def read(values: Values) -> Values:
        trace = run.program.trace(values)
        found = {name: site_terms(trace[name]) for name in data}
        for name in run.outputs if unit == "row" else ():
            terms = jnp.atleast_1d(found[name])
            if long := run.records.get(name):
                row = long.owners(terms.ndim)
                found[name] = jax.ops.segment_sum(terms.ravel(), row.ravel(), long.shape[0])
            else:
                axis = 0 if posterior.form.transposed else min(run.outputs[name], terms.ndim - 1)
                found[name] = terms.sum([a for a in range(terms.ndim) if a != axis])
        return found

    each = jax.device_get(list(map(read, run.draws)))
    return {k: (np.stack([x[k] for x in each]), np.asarray(value)) for k, value in data.items()}


@in_turn()
@full_precision()
def _replicates(posterior: Posterior, name: str, count: int, seed: int) -> np.ndarray:
    """Draws of an observed site from the model itself, each at a draw of the posterior."""
    run = run_of(posterior)
    shape = run.program.read(lambda trace: np.shape(trace[name]["value"]))
    posterior.check_memory(
        "These draws", 16 * count * math.prod(shape), "Use Predictive on fewer rows."
    )

    @jax.jit
    def draw(number: int, values: Values) -> Array:
        return _law(run.program.trace(values)[name]).sample(
            jax.random.fold_in(jax.random.key(seed), number)
        )

    order = np.resize(np.random.default_rng(seed).permutation(len(run.draws)), count)
    return np.stack([np.asarray(draw(n, run.draws[i])) for n, i in enumerate(order)])


def samples(posterior: Posterior, names: list[str], count: int, seed: int) -> Labelled:
    return _one_or_all({name: _replicates(posterior, name, count, seed) for name in names})


def intervals(
    posterior: Posterior, names: list[str], levels: list[float]
) -> tuple[Labelled, Labelled]:
    def bounds(name: str) -> np.ndarray:
        draws = 1.0 * _replicates(posterior, name, _REPLICATES, 0)
        return np.quantile(draws, levels, 0, method="nearest")

    both = {name: bounds(name) for name in names}
    low, high = (_one_or_all({name: x[i] for name, x in both.items()}) for i in range(2))
    return low, high
