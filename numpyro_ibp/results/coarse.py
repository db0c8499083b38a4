"""Fewer features than the posterior has, which fits of parts of the data agree on.

Where they were not found on the model's own scale, they are the projection of the posterior mean of
the predictor on their weights. So they are an estimate, and no draws stand behind them.
"""

from typing import NamedTuple

import numpy as np

from numpyro_ibp.families.law import Parameters
from numpyro_ibp.process.markov import transitions
from numpyro_ibp.results.posterior import Coarse, Posterior, Summary, spaced
from numpyro_ibp.results.support import Found
from numpyro_ibp.search.sides import Side

_SWEEPS = 200  # of a non-negative regression, which cost next to nothing on its Gram matrix
_CELLS = 2**21  # of the residuals, as in `results.explained`
_LEAST_ROWS = 500  # among which a feature of one row in fifty still has ten
_SPREADS = 0.1, 3.0  # of weights over their mean, as in the templates' priors


class Refit(NamedTuple):
    """A fit of the whole data from a consensus, laid out as X is."""

    sample: Found  # on the rows that were split
    weights: np.ndarray  # of this process's rows
    assignments: np.ndarray
    # If its features are on the model's scale: the chance that each value is not zero, and the
    # expected products of the weights.
    columns_held: np.ndarray | None = None
    gram: np.ndarray | None = None
    even_totals: bool = False  # whether rows with depths were brought to one total for it


def _with_ones(weights: np.ndarray) -> np.ndarray:
    return np.column_stack([weights, np.ones(len(weights))])


def _non_negative(gram: np.ndarray, products: np.ndarray) -> np.ndarray:
    side = Side(np.zeros(products.shape))
    for _ in range(_SWEEPS):
        side.sweep(products, gram)
    return side.mean


def _weights_prior(given: Parameters, counts: bool, held: np.ndarray) -> np.ndarray | None:
    """Fitted to the holders' weights, so that `transform` gives new rows the same."""
    if given.V_prior is None or not held.size:
        return given.V_prior
    if counts:
        return np.full(2, np.clip(held.std(), *_SPREADS) ** -2)
    return np.array([held.mean() * bool(given.V_prior[0]), np.clip(held.std(), *_SPREADS)])


def _scales(refit: Refit, transposed: bool, weighted: bool) -> np.ndarray:
    """For each feature, the unit in which a factor's variance, or a holder's usual weight, is 1."""
    if transposed and refit.gram is not None:
        return np.sqrt(np.diag(refit.gram) / len(refit.sample.weights)) + 1e-30
    weights = refit.sample.weights
    sizes = (weights**2).sum(0) / (abs(weights).sum(0) + 1e-30) + 1e-30
    return sizes if weighted else np.ones(len(sizes))


def coarse_of(
    posterior: Posterior, detail: Summary, on_sample: np.ndarray, refit: Refit, scores: np.ndarray
) -> Coarse:
    """Its support is 1 for the features that the posterior's predictor shows, and else 0.

    :param on_sample: the posterior's weights on the rows that were split.
    :param scores: the cosine to expect between each feature and a new sample's match.
    """
    form = posterior.form
    given = detail.parameters
    counts = form.law.counts
    unit = _scales(refit, form.transposed, posterior.draws[0].V is not None)
    if given.V_prior is not None and not given.V_prior[0]:  # the sign is free, as in `align`
        values = refit.sample.features
        unit *= np.where(values.max(1) < -values.min(1), -1, 1)
    W = _with_ones(refit.sample.weights / unit)
    weights = refit.weights / unit

    # The posterior's predictor is H F.
    found = Found.of(form, given.A, detail.held)
    base = np.asarray(given.row_offset) if form.transposed else given.offset
    F = np.vstack([found.features, base])
    H = _with_ones(on_sample)
    if refit.even_totals and given.row_factor is not None and not form.law.coupled:
        # The depths take over what the posterior's weights add to a row's total.
        totals = H @ F.sum(1)
        H = H * (totals.mean() / totals)[:, None]
        own = _with_ones(found.weights) @ F.sum(1) / totals.mean()
        given = given._replace(row_factor=given.row_factor * own[:, None])
    if refit.columns_held is not None:
        A = refit.sample.features * unit[:, None]
        A = np.vstack([A, H.mean(0) @ F - W[:, :-1].mean(0) @ A])
    elif counts:
        A = _non_negative(W.T @ W, W.T @ H @ F)
        A[-1] = np.maximum(A[-1], given.offset / 2)  # a rate of zero would rule a count out
    else:
        A = np.linalg.pinv(W) @ H @ F
    some = spaced(range(len(W)), max(_CELLS // F.shape[1], _LEAST_ROWS))
    gaps = (H[some] @ F - W[some] @ A) ** 2
    left = gaps.mean(0)
    if counts:
        exposure = posterior.observed.exposure
        noise = H.mean(0) @ F / (1 if exposure is None else np.mean(exposure))
    else:
        noise = np.ravel(1.0 if given.dispersion is None else given.dispersion) ** 2
        if given.dispersion is not None:
            more = left if given.dispersion.ndim else left.mean()
            size = np.sqrt(noise + more).reshape(given.dispersion.shape)
            given = given._replace(dispersion=size)
    offset = A[-1]
    A = A[:-1]
    variances = _variances(W[some, :-1], noise + gaps, posterior.observed.X.shape[0])
    # What came back may be a mere effect of the scale on which it was found, as depth is on the
    # roots of small counts. Its whole length is then under two standard errors.
    shown = (A**2 / (variances + 1e-300)).sum(1) > 2**2

    columns_held = 1.0 * (A != 0) if refit.columns_held is None else refit.columns_held
    if form.transposed:
        given = given._replace(A=weights.T, row_offset=offset)
        if given.correlations is not None and refit.gram is not None:
            given = given._replace(correlations=refit.gram / np.outer(unit, unit) / len(W))
        sides = columns_held.T, A.T, np.ones(weights.T.shape)
    else:
        held = (weights / np.maximum(refit.assignments, 0.5))[refit.assignments > 0.5]
        given = given._replace(A=A, offset=offset, V_prior=_weights_prior(given, counts, held))
        sides = refit.assignments, weights, columns_held
    if given.affinities is not None:
        reach = weights * np.asarray(given.row_factor)
        given = given._replace(affinities=_non_negative(reach.T @ reach, reach.T @ A.T).T)
    if posterior.ordered:
        given = given._replace(transitions=np.asarray(transitions(sides[0] > 0.5, [len(weights)])))
    share = sides[0].mean(0)
    rows = posterior.num_rows
    given = given._replace(counts=share * rows, next_row=(share * rows + 0.5) / (rows + 1))
    return Coarse(
        Summary(np.ones(len(A)), *sides, given), 1.0 * shown, _errors(A, variances, scores)
    )


def _variances(W: np.ndarray, squares: np.ndarray, rows: int) -> np.ndarray:
    """Of a regression on each feature (White 1980).

    :param squares: the residuals' expected squares, in the rows of W, which are a sample.
    """
    leverage = (W - W.mean(0)).T ** 2
    totals = leverage.sum(1, keepdims=True) + 1e-30
    return leverage @ squares / totals**2 * len(W) / rows


def _errors(A: np.ndarray, regression: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Those of the regression or, if greater, those of replication."""
    # Two estimates whose cosine is s each miss the truth by a squared length of about 1 − s.
    shares = (A**2 + (A**2).mean(1, keepdims=True)) / 2
    return np.sqrt(np.maximum(regression, (1 - scores.clip(0, 1))[:, None] * shares))
