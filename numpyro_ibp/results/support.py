"""Support: how often a feature comes back in fits of halves of the rows.

Each split has two halves with no row in common, and a feature scores only as far as both have it
(complementary pairs: Shah and Samworth 2013). So the accident of one row scores nothing.
"""

from typing import NamedTuple

import numpy as np

from numpyro_ibp.results.alignment import Form, cosines
from numpyro_ibp.results.posterior import Posterior, Summary

STABLE = 0.5
_ALIKE = 0.85, 0.95  # the cosines at which a half's feature counts not at all, and wholly
_SAME_ROWS = 0.5  # the least correlation of their weights, which rules out a chance likeness
_FEWEST_COLUMNS = 8  # with fewer, distinct features are parallel by chance


class Found(NamedTuple):
    """Features as a user reads them, at unit scale."""

    features: np.ndarray  # (features, columns of X)
    weights: np.ndarray  # (rows of X, features)

    @classmethod
    def of(cls, form: Form, A: np.ndarray, held: np.ndarray) -> "Found":
        return cls(held.T, A.T) if form.transposed else cls(A, held)

    def on(self, rows: np.ndarray) -> "Found":
        return self._replace(weights=self.weights[rows])


def scores(whole: Found, half: Found) -> np.ndarray:
    """From 0 to 1, for each of the whole's features. Both have the weights of the same rows."""
    from scipy.optimize import linear_sum_assignment  # it would double this package's import time

    values = cosines(whole.features, half.features)
    ours, theirs = (x.weights.T for x in (whole, half))
    rows = cosines(*(x - x.mean(1, keepdims=True) for x in (ours, theirs))) * np.sign(values)
    alike = abs(values) * (rows > _SAME_ROWS)
    i, j = linear_sum_assignment(alike * (alike > _ALIKE[0]) * (1 + rows), maximize=True)
    found = np.zeros(len(values))
    found[i] = np.interp(alike[i, j], _ALIKE, (0, 1))
    return found


def joined(found: Found) -> Found:
    """With each feature that is only another amount of a stronger one folded into it, and zero.

    Without weights, a model can build a graded feature only from several parallel ones.
    """
    features, weights = found.features.astype(float), found.weights.astype(float)
    if features.shape[1] < _FEWEST_COLUMNS:
        return found
    order = np.argsort(-weights.var(0) * (features**2).sum(1), kind="stable")
    parallel = abs(cosines(features, features)) > np.mean(_ALIKE)
    for place, k in enumerate(order):
        if stronger := [j for j in order[:place] if parallel[j, k] and features[j].any()]:
            j = stronger[0]
            weights[:, j] += (
                weights[:, k] * (features[k] @ features[j]) / (features[j] @ features[j])
            )
            features[k] = 0
    return Found(features, weights)


def from_chains(posterior: Posterior, summary: Summary) -> np.ndarray:
    """A weaker stand-in where the model cannot be run again, since chains share their accidents.

    It is the share of all draws that have a feature, times the chance that each half of a split
    would have two of its rows.
    """
    members, holders = posterior.alignment.members, summary.assignments.sum(0)
    split = np.maximum(1 - (1 + holders) * 2.0 ** (1 - holders), 0)
    return np.count_nonzero(members, axis=1) / members.shape[1] * split
