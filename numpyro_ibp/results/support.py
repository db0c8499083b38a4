"""Support: how well a feature comes back in fits of halves of the rows.

Each split has two halves with no row in common, and a feature scores only as far as their matches
of it agree (complementary pairs: Shah and Samworth 2013). So the accident of a row scores nothing.
"""

from typing import NamedTuple

import numpy as np
import scipy

from numpyro_ibp.results.alignment import Form, cosines

STABLE = 0.5
_ALIKE = 0.84, 0.94  # the cosines with a new sample's match at which support is 0, and 1
# Where all chains agree, matches differ by noise alone, and lie nearer the truth than each other.
_ONE_MODE = 0.05
_RELATED = 0.6  # the least cosine of a feature with its match in another fit
_SAME_ROWS = 0.5  # the least correlation of their weights, which rules out a chance likeness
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

    values, ranks = between(a, b), between(*(scipy.stats.rankdata(x, axis=0) for x in (a, b)))
    return np.where(abs(ranks) > abs(values), ranks, values)


def _unit(features: np.ndarray) -> np.ndarray:
    return features / (np.linalg.norm(features, axis=-1, keepdims=True) + 1e-30)


def matches(whole: Found, other: Found) -> np.ndarray:
    """The other fit's match for each feature, of length 1, or zero. Both have the same rows."""
    found = np.zeros(whole.features.shape)
    if len(other.features):
        values = cosines(whole.features, other.features)
        rows = _correlations(whole.weights, other.weights) * np.sign(values)
        worth = abs(values) * (1 + rows) * ((abs(values) > _RELATED) & (rows > _SAME_ROWS))
        i, j = scipy.optimize.linear_sum_assignment(worth, maximize=True)
        found[i] = _unit(other.features[j]) * np.sign(values * worth)[i, j, None]
    return found


def scores(features: np.ndarray, halves: np.ndarray) -> np.ndarray:
    """(splits, features): the cosine to expect with a new sample's match for each feature.

    :param halves: `matches` in the two halves of each split in turn.
    """
    first = halves[::2]
    second = halves[1::2]
    between = np.maximum((first * second).sum(-1), 0)
    own = (_unit(first + second) * _unit(features)).sum(-1)
    # The halves agree less than two samples of the full size would (Spearman 1910; Brown 1910).
    return np.minimum(2 * between / (1 + between), own)


def from_scores(scores: np.ndarray, holders: np.ndarray, one_mode: bool) -> np.ndarray:
    """By the three best splits, since a short fit may miss a feature but not invent it.

    It is no more than the chance that a split parts the feature's holders.
    """
    better = np.sort(scores, axis=0)[-3:].mean(0) + one_mode * _ONE_MODE
    return np.minimum(np.interp(better, _ALIKE, (0, 1)), 1 - 0.5 ** np.maximum(holders - 1, 0))


def consensus(features: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Each feature at its own length, along the sum of its direction and these."""
    return _unit(_unit(features) + others) * np.linalg.norm(features, axis=1, keepdims=True)


def joined(found: Found) -> Found:
    """With each feature that is only another amount of a stronger one folded into it, and zero.

    Without weights, a model can build a graded feature only from several parallel ones.
    """
    features, weights = found.features.astype(float), found.weights.astype(float)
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
