"""Support: how well a feature comes back in fits of halves of the rows.

Each split has two halves with no row in common, and a feature scores only as far as their matches
of it agree (complementary pairs: Shah and Samworth 2013). So the accident of a row scores nothing.
"""

from typing import NamedTuple

import numpy as np
import scipy

from numpyro_ibp.results.alignment import Form
from numpyro_ibp.search.spectral import cosines

STABLE = 0.5  # the middle of the scale of support
_ALIKE = 0.84, 0.94  # the cosines with a new sample's match at which support is 0, and 1
# Where all chains agree, matches differ by noise alone, and lie nearer the truth than each other.
_ONE_MODE = 0.05
SURE = 0.6  # a support from the first splits, above which further work would change no verdict
FEW_ROWS = 8  # a search misses a rarer feature in half the rows, for want of rows
_RELATED = 0.6  # the least cosine of a feature with its match in another fit
_SAME_ROWS = 0.5  # the least correlation of their weights, which rules out a chance likeness
_SAME = 0.97  # on both sides, at which no reader would tell two features apart
_PARALLEL = 0.9  # the cosine of two features that are amounts of one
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


def _correlations(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Between columns: the stronger of that of values and that of ranks, which no one row sways."""

    def between(*both: np.ndarray) -> np.ndarray:
        return cosines(*((x - x.mean(0)).T for x in both))

    values = between(a, b)
    ranks = between(*(scipy.stats.rankdata(x, axis=0) for x in (a, b)))
    return np.where(abs(ranks) > abs(values), ranks, values)


def unit(features: np.ndarray) -> np.ndarray:
    return features / (np.linalg.norm(features, axis=-1, keepdims=True) + 1e-30)


def by_rows(found: Found) -> np.ndarray:
    """(features, rows): the centred weights, whose cosines are correlations."""
    return (found.weights - found.weights.mean(0)).T


def nearest(own: np.ndarray, other: np.ndarray, worth: np.ndarray | None = None) -> np.ndarray:
    """One of the other vectors for each of its own, of length 1 and on the same side, or zero.

    :param worth: of each pair; by default, the square of its cosine.
    """
    found = np.zeros(own.shape)
    values = cosines(own, other)
    worth = values**2 if worth is None else worth
    i, j = scipy.optimize.linear_sum_assignment(worth, maximize=True)
    found[i] = unit(other[j]) * np.sign(values * worth)[i, j, None]
    return found


def _likeness(whole: Found, other: Found) -> tuple[np.ndarray, np.ndarray]:
    """Of each pair of features: the size of their cosine, and the correlation of their weights."""
    values = cosines(whole.features, other.features)
    return abs(values), _correlations(whole.weights, other.weights) * np.sign(values)


def matches(whole: Found, other: Found) -> np.ndarray:
    """The other fit's match for each feature, of length 1, or zero. Both have the same rows."""
    values, rows = _likeness(whole, other)
    worth = values * (1 + rows) * ((values > _RELATED) & (rows > _SAME_ROWS))
    return nearest(whole.features, other.features, worth)


def through(own: Found, coarse: Found, support: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """The support that each feature has from a coarse one that it equals; the stable coarse
    feature that it is, or is a part of, or else −1; and whether every stable one has its equal."""
    values, rows = _likeness(own, coarse)
    found = np.zeros(len(values))
    alike = np.minimum(values, rows)
    i, j = scipy.optimize.linear_sum_assignment(alike, maximize=True)
    found[i] = np.minimum(graded(alike[i, j]), support[j])
    related = np.where((support > STABLE) & (rows > 0), np.maximum(values, rows), 0)
    counterparts = np.where(related.max(1) > _RELATED, related.argmax(1), -1)
    counterparts[i] = np.where(found[i] > STABLE, j, counterparts[i])
    same = (alike[i, j] > _SAME) & (support[j] > STABLE)
    return found, counterparts, bool(same.sum() == (support > STABLE).sum())


def scores(features: np.ndarray, halves: np.ndarray) -> np.ndarray:
    """(splits, features): the cosine to expect with a new sample's match for each feature.

    :param halves: `matches` in the two halves of each split in turn.
    """
    first = halves[::2]
    second = halves[1::2]
    between = np.maximum((first * second).sum(-1), 0)
    own = (unit(first + second) * unit(features)).sum(-1)
    # The halves agree less than two samples of the full size would (Spearman 1910; Brown 1910).
    return np.minimum(2 * between / (1 + between), own)


def best(scores: np.ndarray) -> np.ndarray:
    """The mean of the better half of the splits, and of at least three, since a short fit may miss
    a feature but not invent it."""
    return np.sort(scores, axis=0)[-max(len(scores) // 2, 3) :].mean(0)


def graded(scores: np.ndarray) -> np.ndarray:
    return np.interp(scores, _ALIKE, (0, 1))


def from_scores(scores: np.ndarray, holders: np.ndarray) -> np.ndarray:
    """It is no more than the chance that a split parts the feature's holders."""
    return np.minimum(graded(scores), 1 - 0.5 ** np.maximum(holders - 1, 0))


def of_own(scores: np.ndarray, holders: np.ndarray, one_mode: bool) -> np.ndarray:
    """The support of a posterior's own features, from their `scores`."""
    return from_scores(best(scores) + one_mode * _ONE_MODE, holders)


def joined(found: Found) -> Found:
    """With each feature that is only another amount of a stronger one folded into it, and zero.

    Without weights, a model can build a graded feature only from several parallel ones.
    """
    features = found.features.astype(float)
    weights = found.weights.astype(float)
    if features.shape[1] < _FEWEST_COLUMNS:
        return found
    order = np.argsort(-weights.var(0) * (features**2).sum(1), kind="stable")
    parallel = abs(cosines(features, features)) > _PARALLEL
    for place, k in enumerate(order):
        if stronger := [j for j in order[:place] if parallel[j, k] and features[j].any()]:
            j = stronger[0]
            weights[:, j] += (
                weights[:, k] * (features[k] @ features[j]) / (features[j] @ features[j])
            )
            features[k] = 0
    return Found(features, weights)
