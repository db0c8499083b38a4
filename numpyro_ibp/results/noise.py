"""A fit's noise, as its user reads it."""

import numpy as np

from numpyro_ibp.data.tables import Labelled
from numpyro_ibp.families.law import Parameters
from numpyro_ibp.families.mixed import Mixed
from numpyro_ibp.families.poisson import POISSON
from numpyro_ibp.results.posterior import Posterior

Noise = dict[str, "str | float | Labelled"]


def describe(posterior: Posterior, mean: Parameters) -> Noise:
    if isinstance(posterior.form.law, Mixed):
        return {"model": "mixed"}
    if posterior.form.law.coupled and mean.row_factor is not None:
        return {"model": "network", "activity": posterior.labels.on(mean.row_factor.ravel(), "row")}
    if mean.row_factor is None:
        return {"model": "plain"}
    on = posterior.labels.on
    factors = mean.row_factor.ravel()
    dispersion = np.asarray(mean.dispersion)
    if posterior.form.law is POISSON:
        return {"model": "plain", "depth": on(factors, "row")}
    if posterior.form.law.counts:
        return {"model": "robust", "variation": float(dispersion), "depth": on(factors, "row")}
    draws = [draw.parameters for draw in posterior.agreeing()[1]]
    # The means of the degrees of freedom and of the precisions would hide the loudest noise.
    tails = np.mean([1 / np.asarray(x.df) for x in draws])
    variances = sum(1 / np.ravel(np.asarray(x.row_factor, float)) for x in draws) / len(draws)
    deviations = np.sqrt(np.mean(variances) / (1 - 2 * tails)) * dispersion.ravel()
    return {
        "model": "robust",
        "column_scale": on(posterior.units.scale * deviations, "column"),
        "row_scale": on(np.sqrt(variances / np.mean(variances)), "row"),
        "df": float(1 / tails),
        "outlier_rate": float(np.asarray(mean.outlier_rate)),
    }


def overall(posterior: Posterior, noise: Noise) -> "float | Labelled | None":
    """`noise_scale` under robust noise, in the shape that the template's plain noise has."""
    if posterior.form.law.counts:
        return None
    if posterior.draws[0].V is not None:
        return noise["column_scale"]
    return float(np.sqrt(np.mean(np.asarray(noise["column_scale"]) ** 2)))
