"""Intervals for the features that a fit reports."""

import numpy as np
from scipy import special

from numpyro_ibp.results import support
from numpyro_ibp.results.posterior import Coarse, Posterior, Summary, other_chains
from numpyro_ibp.results.support import Found


def _between_modes(posterior: Posterior, summary: Summary, within: np.ndarray) -> np.ndarray:
    """(features, columns): the variance that one mode's draws do not show, at unit scale.

    A mode takes its account of the other features as given. Where a feature changes with that
    account, they are counted as noise in a regression on it, beside the spread of the modes.
    """
    whole = Found.of(posterior.form, summary.parameters.A, summary.held)
    others = [Found.of(posterior.form, x.parameters.A, x.held) for x in other_chains(posterior)]
    if not others:
        return np.zeros(whole.features.shape)
    features = whole.features
    found = np.array([support.matches(whole, x) for x in others])
    has = found.any(2, keepdims=True)
    gaps = has * (found * np.linalg.norm(features, axis=1, keepdims=True) - features)
    spread = (gaps**2).sum(0) / np.maximum(has.sum(0), 1)

    weights = whole.weights - whole.weights.mean(0)
    gram = weights.T @ weights
    own = np.diag(gram)[:, None]
    cross = gram @ features * features
    rest = (cross.sum(0) - 2 * cross + own * features**2).clip(0) / len(weights)
    changed = np.minimum(spread.sum(1) / (within.sum(1) + 1e-300), 1)[:, None]
    return spread + np.where(has.any(0), changed, 1) * rest / (own + 1e-300)


def of_coarse(posterior: Posterior, coarse: Coarse, levels: list[float]) -> np.ndarray:
    """(2, features, columns), from their standard errors."""
    own = Found.of(posterior.form, coarse.summary.parameters.A, coarse.summary.held).features
    bounds = own + np.multiply.outer(special.ndtri(levels), coarse.errors)
    return bounds.clip(0 if (own >= 0).all() else -np.inf) * posterior.units.scale


def of_features(posterior: Posterior, summary: Summary, levels: list[float]) -> np.ndarray:
    """(2, features, columns), given that each feature exists."""
    members, draws = posterior.agreeing()
    found = np.stack([posterior.features_in(m, d) for m, d in zip(members.T, draws, strict=True)])
    bounds = np.empty((2, *found.shape[1:]))
    for k, member in enumerate(members):
        bounds[:, k] = np.quantile(found[member != 0, k], levels, axis=0)
    if (
        len(posterior.alignment.agreeing) == len(posterior.chains)
        and posterior.alignment.consensus is None
    ):
        return bounds
    scale = posterior.units.scale
    z = special.ndtri(levels[1])
    half = (bounds[1] - bounds[0]) / 2
    half = np.hypot(
        half, z * scale * np.sqrt(_between_modes(posterior, summary, (half / z / scale) ** 2))
    )
    own = Found.of(posterior.form, summary.parameters.A, summary.held).features * scale
    return np.stack([own - half, own + half]).clip(0 if posterior.form.law.counts else -np.inf)
