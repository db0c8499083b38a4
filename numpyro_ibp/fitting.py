"""`fit`: from a matrix to its features, with nothing to tune."""

import math
import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from numpyro_ibp import models
from numpyro_ibp.checks import check_count
from numpyro_ibp.data import as_matrix
from numpyro_ibp.infer.runner import Runner
from numpyro_ibp.models.linear_gaussian import NOISE_FLOOR, location_and_scale
from numpyro_ibp.models.priors import Prior
from numpyro_ibp.results.approximate import Schedule
from numpyro_ibp.results.draws import Chain
from numpyro_ibp.results.ensemble import Ensemble
from numpyro_ibp.results.fit import Fit
from numpyro_ibp.results.relaxed import relaxed_chains
from numpyro_ibp.results.variational import variational_chains
from numpyro_ibp.search import find_starts

_MODELS = {"gaussian": models.gaussian}
# Each method's defaults for num_warmup, num_samples and num_chains.
_METHODS = {"gibbs": (300, 500, 4), "nuts": (100, 100, 2), "svi": (1000, 100, 2)}
_APPROXIMATE = {"nuts": relaxed_chains, "svi": variational_chains}
_WARMUP_STAGE = 50  # iterations between looks at the truncation
_MAX_DRAWS = 100  # kept for each chain
_DRAW_BYTES = 2**28  # for all chains together
_GROW_ABOVE, _WARN_ABOVE = 0.02, 0.05


def fit(
    X: Any,
    model: str = "gaussian",
    method: str = "gibbs",
    *,
    prior: Prior = "ibp",
    truncation: int | None = None,
    max_truncation: int = 128,
    num_warmup: int | None = None,
    num_samples: int | None = None,
    num_chains: int | None = None,
    seed: int = 0,
    progress_bar: bool = True,
) -> Fit:
    """Find the hidden features of a matrix, however many there are.

    :param X: rows by columns, at any offset and scale. NaN marks a missing cell.
    :param model: the name of a template in `numpyro_ibp.models`.
    :param method: "gibbs", which is exact; or "nuts" (on a relaxation) or "svi" (mean field),
        which are approximate and seldom add a feature to those that the search finds.
    :param prior: "ibp", "two_parameter", "three_parameter", "stick_breaking" or "finite", each of
        which learns its parameters; or a function `(num_rows, truncation) -> distribution`, which
        may sample its own.
    :param truncation: a fixed number of slots. By default the number grows whenever it binds.
    :param max_truncation: how far it may grow.
    :param num_warmup: iterations of each chain to discard, after the search: by default 300, or
        100 for "nuts". For "svi", steps of the optimiser: by default 1000.
    :param num_samples: iterations of each chain to summarise: by default 500, or 100 for "nuts".
        For "svi", draws from the guide: by default 100.
    :param num_chains: independent chains, each with a search of its own: by default 4, or 2 for
        "nuts" and "svi".
    :param seed: the same seed and data give the same result.
    :param progress_bar: whether to show progress.
    """
    for name, value, choices in (("model", model, [*_MODELS]), ("method", method, [*_METHODS])):
        if value not in choices:
            raise ValueError(f"{name} must be one of {list(choices)}, but got {value!r}.")
    limit = check_count("max_truncation", max_truncation)
    if truncation is not None:
        limit = check_count("truncation", truncation)
    warmup, samples, count = _METHODS[method]
    num_warmup = check_count("num_warmup", warmup if num_warmup is None else num_warmup, minimum=0)
    num_samples = check_count("num_samples", samples if num_samples is None else num_samples)
    num_chains = check_count("num_chains", count if num_chains is None else num_chains)
    rng = np.random.default_rng(check_count("seed", seed, minimum=0))
    X = as_matrix("X", X)
    location, scale = location_and_scale(X)
    X = ((X - location) / scale).astype(jnp.result_type(float))
    Runner(_MODELS[model], prior, limit).plan(X)  # refuses a bad prior before the search

    total = num_chains * (num_warmup + num_samples)
    with tqdm(total=total, desc="searching", disable=not progress_bar) as bar:
        starts = find_starts(rng, X, num_chains, offset=True, max_features=limit)
        slots = truncation or min(_slots_for(max(len(start.A) for start in starts)), limit)
        if method == "gibbs":
            ensemble = Ensemble(Runner(_MODELS[model], prior, slots), X, starts, rng)
            chains = _sample(ensemble, X.shape, limit, num_warmup, num_samples, num_chains, bar)
            slots = ensemble.truncation
        else:
            bar.set_description(method)
            while True:
                keep = _draws_to_keep(X.shape, slots, num_chains)
                schedule = Schedule(num_warmup, num_samples, keep, bar.update)
                runner = Runner(_MODELS[model], prior, slots)
                chains = _APPROXIMATE[method](runner, X, starts, rng, schedule)
                if slots == limit or not _pressure(chains, slots) > _WARN_ABOVE:
                    break
                slots = _more_slots(slots, limit)
                bar.total += total

    _check(chains, slots, "truncation" if truncation else "max_truncation")
    return Fit(chains, location, float(scale), slots)


def _slots_for(features: float) -> int:
    """Room for three standard deviations of a count that is Poisson with a rate learned from it."""
    return max(16 * math.ceil((features + 3 * math.sqrt(2 * (features + 1))) / 16), 32)


def _more_slots(slots: int, limit: int) -> int:
    return min(16 * math.ceil(1.5 * slots / 16), limit)


def _draws_to_keep(shape: tuple[int, ...], slots: int, num_chains: int) -> int:
    draw_bytes = num_chains * slots * (shape[0] // 8 + 4 * shape[1])
    return min(max(_DRAW_BYTES // draw_bytes, 10), _MAX_DRAWS)


def _pressure(chains: list[Chain], truncation: int) -> float:
    """How hard the truncation binds: the prior's mass beyond it, or how often it is full."""
    full = np.mean([chain.traces["num_features"] == truncation for chain in chains])
    return float(max(full, np.mean([chain.traces["tail_mass"] for chain in chains])))


def _sample(
    ensemble: Ensemble,
    shape: tuple[int, ...],
    limit: int,
    num_warmup: int,
    num_samples: int,
    num_chains: int,
    bar: tqdm,
) -> list[Chain]:
    """Warm up and sample. The draws that count all come from one truncation."""

    def run(phase: str, iterations: int, keep: int) -> list[Chain]:
        def progress(steps: int, features: int) -> None:
            bar.set_postfix(features=int(features), slots=ensemble.truncation, refresh=False)
            bar.update(steps)

        bar.set_description(phase)
        return ensemble.run(iterations, keep, progress)

    def grew(chains: list[Chain], threshold: float) -> bool:
        slots = ensemble.truncation
        if slots == limit or _pressure(chains, slots) <= threshold:
            return False
        ensemble.grow(_more_slots(slots, limit))
        return True

    remaining = num_warmup
    while True:
        while remaining:
            stage = min(remaining, _WARMUP_STAGE)
            remaining -= stage
            if grew(run("warming up", stage, 0), _GROW_ABOVE) and remaining < stage:
                bar.total += num_chains * (stage - remaining)
                remaining = stage
        keep = _draws_to_keep(shape, ensemble.truncation, num_chains)
        chains = run("sampling", num_samples, keep)
        if not grew(chains, _WARN_ABOVE):
            return chains
        remaining = min(num_warmup, _WARMUP_STAGE)
        bar.total += num_chains * (remaining + num_samples)


def _check(chains: list[Chain], truncation: int, argument: str) -> None:
    if not all(np.isfinite(chain.traces["log_density"]).all() for chain in chains):
        raise FloatingPointError(
            "The log density is not finite. If prior is a function, check that its parameters "
            "are valid for every value of the sites that it samples."
        )
    if _pressure(chains, truncation) > _WARN_ABOVE:
        used = max(chain.traces["num_features"].max() for chain in chains)
        warnings.warn(
            f"The truncation binds: up to {used} of the {truncation} slots were in use, so "
            f"features may be missing or merged, and alpha is biased upward. Raise {argument}.",
            stacklevel=3,
        )
    if np.mean([chain.traces["noise_scale"] for chain in chains]) < 1.5 * NOISE_FLOOR:
        warnings.warn(
            f"The features explain X to within {NOISE_FLOOR:g} of its spread, which is the least "
            "noise that the model allows. Read noise_scale as an upper bound.",
            stacklevel=3,
        )
