"""How much of the data each feature explains."""

import numpy as np

from numpyro_ibp.data.tables import Names
from numpyro_ibp.families.law import Parameters
from numpyro_ibp.families.mixed import Mixed
from numpyro_ibp.families.stock import UNKNOWN
from numpyro_ibp.results import mixed
from numpyro_ibp.results.posterior import Posterior, Summary
from numpyro_ibp.results.support import Found
from numpyro_ibp.search.linear import column_means

_CELLS = 2**21  # larger data is judged by evenly spaced rows


def _by_regression(posterior: Posterior, summary: Summary) -> np.ndarray:
    """Where the law is unknown: each feature's part of a linear fit of X to the weights."""
    rows, x = posterior.sample(_CELLS)
    known = posterior.sites
    if np.isnan(x).all():  # no data runs along the rows of Z
        return np.full(len(summary.existence), np.nan)
    seen = np.maximum((~np.isnan(x)).mean(0), 1e-300)
    x = np.nan_to_num(x - column_means(x))
    if known and len(known.outputs) > 1:
        x /= x.std(0) + 1e-300  # the sites have their own units
    weights = Found.of(posterior.form, summary.parameters.A, summary.held).weights[rows]
    weights = weights - weights.mean(0)
    parts = np.linalg.lstsq(weights, x)[0] * (weights.T @ x) / seen
    return np.maximum(parts.sum(1), 0) / ((x**2).sum() + 1e-300)


def _predictor(
    posterior: Posterior, summary: Summary, rows: np.ndarray, step: float
) -> tuple[np.ndarray, Parameters]:
    """Of some rows of X, with their weights so much of the way from their means to their own."""
    law = posterior.form.law
    mean = summary.parameters
    transposed = posterior.form.transposed
    A, weights = Found.of(posterior.form, mean.A, summary.held)
    base = weights.mean(0) @ A + (mean.row_offset if transposed else mean.offset)
    if mean.row_offset is not None and not transposed:
        base = base + mean.row_offset[rows, None]
    known = law.known(posterior.observed.take(rows), mean)
    predictor = known.predictor(base + step * (weights[rows] - weights.mean(0)) @ A)
    given = mean._replace(
        dispersion=None if mean.dispersion is None else np.transpose(mean.dispersion)
    )
    if given.row_factor is None:
        return predictor, given
    return law.in_rows(predictor, given, given.row_factor.reshape(-1, 1)[rows])


def typical_residual(posterior: Posterior, summary: Summary) -> float:
    """The median size of what the reported features leave of a cell, in deviations of the noise."""
    rows, x = posterior.sample(_CELLS // 16)
    predictor, given = _predictor(posterior, summary, rows, 1)
    variance = posterior.form.law.variance(predictor, given)
    return float(np.nanmedian(abs(x - predictor) / np.sqrt(variance)))


def shares(posterior: Posterior, summary: Summary) -> np.ndarray:
    """Each feature's part of the fall in deviance, as a share of the deviance without features.

    As the weights go from their means to their values, each cell's fall is divided among the
    features by their parts in the change of its predictor. So the shares add up. A mixed table
    has a column of them for each view.
    """
    if posterior.form.law is UNKNOWN:
        return _by_regression(posterior, summary)
    if isinstance(posterior.form.law, Mixed):
        return mixed.explained(posterior, summary, _CELLS // 8)
    rows, x = posterior.sample(_CELLS)
    law = posterior.form.law
    mean = summary.parameters
    A, weights = Found.of(posterior.form, mean.A, summary.held)
    known = law.known(posterior.observed.take(rows), mean)
    weights = weights[rows] - weights.mean(0)
    before, after = (_predictor(posterior, summary, rows, step) for step in (0, 1))
    seen = ~np.isnan(x)
    x = np.nan_to_num(x)
    seen = seen * (law.gross(x, *after) < 0.5)
    first = before[0]
    change = after[0] - before[0]
    slopes = np.zeros(x.shape)
    last = law.deviance(x, *before)
    total = (seen * last).sum()
    fall = last - law.deviance(x, *after)
    np.divide(fall, change, slopes, where=abs(change) > 1e-9 * (1 + abs(first)))
    unit = known._replace(offset=None).predictor(np.ones((len(x), 1)))
    if law.counts and mean.row_factor is not None:
        unit = unit * mean.row_factor[rows]
    return np.maximum((((seen * slopes * unit) @ A.T) * weights).sum(0), 0) / (total + 1e-300)


def leading(features: np.ndarray, columns: Names, top: int) -> list[str]:
    """Each feature's largest values, with their columns' names."""
    names = list(range(features.shape[1]) if columns is None else columns)
    largest = np.argsort(-abs(features), axis=1, kind="stable")[:, :top]
    return [
        ", ".join(f"{names[j]} ({x[j]:+.3g})" for j in own)
        for x, own in zip(features, largest, strict=True)
    ]
