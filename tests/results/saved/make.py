"""Write the files of format version 1, and what the release that wrote them answers.

Run it with that release installed: `python tests/results/saved/make.py FOLDER`. That release is
commit 7b9a7af. It uses public names alone, so that any release can run it.
"""

import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC

from numpyro_ibp import IBP, Fit, GaussianFactors, IBPGibbs, fit

ROWS, COLUMNS = 40, 12
SHORT = {"truncation": 6, "num_warmup": 40, "num_samples": 6, "num_chains": 2}
_rng = np.random.default_rng(0)
_Z, _A = _rng.random((ROWS, 2)) < 0.35, 2 * _rng.standard_normal((2, COLUMNS))
_HOLES = np.where(_rng.random((ROWS, COLUMNS)) < 0.1, np.nan, 0)
REAL = _Z @ _A + _rng.normal(0, 0.3, (ROWS, COLUMNS))
GRADED = REAL + (_Z * _rng.standard_normal(_Z.shape)) @ _A + _HOLES
EXPOSURE = np.linspace(0.5, 2, ROWS)
COUNTS = _rng.poisson(EXPOSURE[:, None] * (_Z @ _A**2 + 0.5)) + _HOLES
OFFSET = _rng.normal(0, 5, (ROWS, COLUMNS))

FITS = {
    "gaussian": (10 * REAL + 3 + _HOLES, {"prior": "stick_breaking"}),
    "sparse_coding": (GRADED, {"model": "sparse_coding"}),
    "factor_analysis": (GRADED, {"model": "factor_analysis"}),
    "poisson": (COUNTS, {"model": "poisson", "exposure": EXPOSURE, "overdispersed": True}),
    "binary": ((REAL > 0.7) + _HOLES, {"model": "binary", "prior": "two_parameter"}),
    "ratings": (GRADED, {"model": "ratings"}),
    "variational": (REAL, {"method": "variational"}),
}
# Each run saves once, half way through its sampling.
CHECKPOINTS = {name: FITS[name] for name in ("gaussian", "poisson")}
LONGER = SHORT | {"num_warmup": 50, "num_samples": 100, "num_chains": 1}
OWN = {
    "student_t": (REAL, lambda Z, A: dist.StudentT(5.0, Z @ A, 0.3).to_event(2)),
    "laplace": (REAL, lambda Z, A: dist.Laplace(Z @ A, 0.3).to_event(2)),
    "offset": (REAL + OFFSET, lambda Z, A: GaussianFactors(Z, A, 0.3, offset=OFFSET)),
}


def answers(result, X, options):
    """What a fit says of itself and of its first rows."""
    rows = {"exposure": options["exposure"][:5]} if "exposure" in options else {}
    found = {name: getattr(result, name) for name in ("features", "assignments", "offset")}
    return found | {
        "impute": result.impute(),
        "transform": result.transform(X[:5], **rows),
        "score": result.score(X[:5], **rows),
        "covariance": result.covariance(),
    }


def own_model(X, likelihood):
    Z = numpyro.sample("Z", IBP(1.0, num_rows=ROWS, truncation=4))
    A = numpyro.sample("A", dist.Normal(0, 2).expand([4, COLUMNS]).to_event(2))
    numpyro.sample("X", likelihood(Z, A), obs=X)


def stop_at_the_second_save(path, X, options):
    saves = []

    def watch(event, arguments):
        if event == "os.rename" and Path(arguments[1]).name == path.name:
            saves.append(event)
            if len(saves) == 3:
                raise KeyboardInterrupt

    sys.addaudithook(watch)
    try:
        fit(X, checkpoint=path, checkpoint_seconds=0, progress_bar=False, **LONGER | options)
    except KeyboardInterrupt:
        return


def main(folder):
    warnings.simplefilter("ignore", UserWarning)
    expected = {}
    for name, (X, options) in FITS.items():
        result = fit(X, progress_bar=False, **SHORT | options)
        result.save(folder / f"{name}.fit")
        expected |= {f"{name}.{k}": x for k, x in answers(result, X, options).items()}
    for name, (X, options) in CHECKPOINTS.items():
        stop_at_the_second_save(folder / f"{name}.checkpoint", X, options)
    for name, (X, likelihood) in OWN.items():
        mcmc = MCMC(IBPGibbs(own_model), num_warmup=50, num_samples=6, progress_bar=False)
        mcmc.run(jax.random.key(0), X, likelihood)
        result = Fit.from_mcmc(mcmc, X, likelihood)
        result.save(folder / f"{name}.fit")
        found = {"features": result.features, "impute": result.impute()}
        found = answers(result, X, {}) if name == "student_t" else found
        expected |= {f"{name}.{k}": x for k, x in found.items()}
    np.savez_compressed(folder / "answers.npz", **expected)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
