"""The effects of covariates, in the units of X and of the covariates."""

import numpy as np

from numpyro_ibp.data.tables import Labelled
from numpyro_ibp.results.posterior import Posterior


def in_units(posterior: Posterior, effects: np.ndarray) -> np.ndarray:
    """(..., terms, columns). After `Fit.from_mcmc` the covariates are as the model saw them."""
    design = posterior.labels.design
    return (effects if design is None else design.whitener @ effects) * posterior.units.scale


def labelled(posterior: Posterior, values: np.ndarray) -> Labelled:
    """A table whenever X or the covariates were one, or the terms need their names."""
    labels = posterior.labels
    design = posterior.labels.design
    if design is None or not (labels.kind or design.labels.kind or any(design.levels)):
        return values
    if labels.kind in (None, "pandas", "xarray"):
        own = labels._replace(rows=design.terms, kind=labels.kind or "pandas")
        return own._replace(dims=("covariate", labels.dims[1])).on(values, "row", "column")
    return labels.on(values, "row", "column")


def at_zero(posterior: Posterior, effects: np.ndarray | None) -> np.ndarray | float:
    """What takes the offset from the mean covariates to zeros and reference levels."""
    design = posterior.labels.design
    if design is None or effects is None or posterior.form.law.counts:
        return 0.0
    return -design.mean @ in_units(posterior, effects)


def bounds(posterior: Posterior, levels: list[float]) -> tuple[Labelled, Labelled]:
    draws = [draw.parameters.effects for draw in posterior.predictive]
    if draws[0] is None:
        raise ValueError("This fit has no effects. Pass covariates to fit.")
    low, high = np.quantile(in_units(posterior, np.array(draws)), levels, axis=0)
    return labelled(posterior, low), labelled(posterior, high)


def mean(posterior: Posterior) -> "Labelled | None":
    """Over all chains, since effects mean the same in every mode."""
    draws = [draw.parameters.effects for draw in posterior.predictive]
    if draws[0] is None:
        return None
    return labelled(posterior, in_units(posterior, np.mean(np.array(draws), 0, float)))
