"""Predicting the observed sites of a user's own model, by the model itself.

Each function takes the sites' names, and returns an array for one or a dict for several.
"""

import math
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from numpyro_ibp.data.tables import Labelled
from numpyro_ibp.results.posterior import Posterior
from numpyro_ibp.results.sites import Run
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import Values, full_precision, in_turn

_REPLICATES = 1000  # of each cell, for its interval


def meant(posterior: Posterior, site: str | None) -> list[str]:
    """The sites that this argument stands for, or none if the known law of X predicts them."""
    known = posterior.sites
    outputs, predicted = (known.outputs, list(known.predictions)) if known else ([], [])
    if site is not None and site not in outputs + predicted:
        raise ValueError(
            "site must be one of the observed sites of your own model, "
            f"{sorted({*outputs, *predicted})}, but got {site!r}."
        )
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


def means(
    posterior: Posterior, names: list[str], part: Callable[[np.ndarray], np.ndarray]
) -> Labelled:
    found = {}
    for name in names:
        if posterior.sites is None or (mean := posterior.sites.predictions[name]) is None:
            raise ValueError(f"The law of {name!r} has no mean. Use NumPyro's Predictive.")
        found[name] = part(mean)
    return _one_or_all(found)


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
        fn = sites.unmask(run.program.trace(values)[name]["fn"])
        batch = np.broadcast_shapes(shape[: len(shape) - fn.event_dim], fn.batch_shape)
        return fn.expand(batch).sample(jax.random.fold_in(jax.random.key(seed), number))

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
