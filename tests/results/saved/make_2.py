"""Write the files of format version 2, and what the release that wrote them answers.

Run it with that release installed: `python -m tests.results.saved.make_2 FOLDER`.
"""

import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
from numpyro.infer import MCMC

from numpyro_ibp import Fit, IBPGibbs, fit
from tests.results.saved import make
from tests.results.saved.make import COUNTS, EXPOSURE, GRADED, REAL, ROWS, SHORT

_rng = np.random.default_rng(1)
SITE = pd.Series(_rng.choice(["east", "west"], ROWS), name="site")
CLINIC = pd.DataFrame(
    {
        "dose": np.exp(REAL[:, 0] / 2),
        "visits": COUNTS[:, 1],
        "ward": np.array(["day", "general", "isolation"])[REAL[:, 2:5].argmax(1)],
        "grade": pd.cut(REAL[:, 5], 3, labels=["low", "middle", "high"]),
        "smokes": REAL[:, 6] > np.median(REAL[:, 6]),
    }
)
_groups = _rng.random((ROWS, 2)) < 0.35
LINKS = _rng.poisson(0.03 + 1.0 * _groups @ _groups.T) * 1.0

FITS = {
    "robust": (pl.DataFrame(REAL), {"noise": "robust"}),
    "covariates": (GRADED, {"model": "sparse_coding", "noise": "plain", "covariates": SITE}),
    "robust_counts": (COUNTS, {"model": "poisson", "noise": "robust", "exposure": EXPOSURE}),
    "views": (
        {"clinic": CLINIC, "assay": pd.DataFrame(GRADED).iloc[5:]},
        {"model": "mixed", "covariates": SITE},
    ),
    "network": (LINKS, {"model": "network"}),
}
CHECKPOINTS = "views", "network"


def _plain(name, value):
    """Arrays of numbers or of text, whatever the container."""
    if isinstance(value, dict):
        return {k: x for key, each in value.items() for k, x in _plain(name + key, each).items()}
    if isinstance(value, pd.DataFrame):
        numbers, text = value.select_dtypes("number"), value.select_dtypes(exclude="number")
        return {name: numbers.to_numpy(float), f"{name} text": text.to_numpy(str)}
    return {} if value is None else {name: np.asarray(value, float)}


def answers(name, result):
    questions = "features", "assignments", "effects", "affinities", "outliers"
    found = {k: getattr(result, k) for k in questions if name != "own" or k in questions[:2]}
    found |= {"impute": result.impute()}
    found |= {"sites": result.sites} if name == "own" else {}
    found |= {"support": result.support} if name == "robust" else {}
    return _plain("", {k: x() if callable(x) else x for k, x in found.items()})


def main(folder):
    warnings.simplefilter("ignore", UserWarning)
    results = {k: fit(X, progress_bar=False, **SHORT | more) for k, (X, more) in FITS.items()}
    results["robust"] = results["robust"].stable(results["robust"].support.min())
    arguments = REAL, lambda Z, A: dist.Laplace(Z @ A, 0.3).to_event(2)
    mcmc = MCMC(IBPGibbs(make.own_model), num_warmup=50, num_samples=6, progress_bar=False)
    mcmc.run(jax.random.key(0), *arguments)
    results["own"], expected = Fit.from_mcmc(mcmc, *arguments), {}
    for name, result in results.items():
        result.save(folder / f"{name}.fit")
        expected |= {f"{name}.{k}": x for k, x in answers(name, result).items()}
    for name in CHECKPOINTS:
        make.stop_at_the_second_save(folder / f"{name}.checkpoint", *FITS[name])
    np.savez_compressed(folder / "answers.npz", **expected)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
