"""Following features from draw to draw, though they swap slots, come and go, and flip sides.

With an offset, a feature and its complement fit equally well. So two features are compared by the
cosine between their centred contributions to the matrix, which is the same on either side: the
correlation of their rows times the cosine of their values.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from numpyro_ibp.results.draws import Chain

_SAME_IN_A_DRAW = 0.5  # single draws are noisy
_SAME_ON_AVERAGE = 0.8
_CERTAIN = 0.9


class Features(NamedTuple):
    """Totals over the draws in which each feature was seen."""

    rows: np.ndarray  # (features, rows)
    values: np.ndarray  # (features, columns)
    seen: np.ndarray  # (features,)
    num_draws: int

    @property
    def existence(self) -> np.ndarray:
        return self.seen / self.num_draws

    def take(self, index: np.ndarray) -> "Features":
        return Features(self.rows[index], self.values[index], self.seen[index], self.num_draws)

    def flipped(self, flip: np.ndarray) -> "Features":
        rows = np.where(flip[:, None], self.seen[:, None] - self.rows, self.rows)
        return self._replace(rows=rows, values=np.where(flip[:, None], -self.values, self.values))


def _cosines(U: np.ndarray, V: np.ndarray) -> np.ndarray:
    return U @ V.T / (np.outer(np.linalg.norm(U, axis=1), np.linalg.norm(V, axis=1)) + 1e-30)


def _match(a: Features, b: Features, least: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pairs of features at least this alike, and which of b's lie on the other side."""
    rows = _cosines(*(each.rows - each.rows.mean(1, keepdims=True) for each in (a, b)))
    similarity = rows * _cosines(a.values, b.values)
    i, j = linear_sum_assignment(np.where(similarity > least, similarity, 0), maximize=True)
    alike = similarity[i, j] > least
    return i[alike], j[alike], rows[i, j][alike] < 0


def _merge(a: Features, b: Features, least: float) -> Features:
    i, j, flip = _match(a, b, least)
    new = b.take(np.setdiff1d(np.arange(len(b.seen)), j))
    totals = [np.concatenate(pair) for pair in zip(a[:3], new[:3], strict=True)]
    for total, addition in zip(totals, b.take(j).flipped(flip)[:3], strict=True):
        total[i] += addition
    return Features(totals[0], totals[1], totals[2], a.num_draws + b.num_draws)


def follow(chain: Chain) -> Features:
    """The features of one chain."""
    total = None
    for draw in chain.draws:
        Z = draw.Z
        features = Features(Z.T, draw.A, np.ones(len(draw.A), np.float32), 1)
        features = features.take(Z.min(0) == 0)  # what every row holds is part of the offset
        total = features if total is None else _merge(total, features, _SAME_IN_A_DRAW)
        # Passing features would pile up. Keep the most often seen, and among equals the newest.
        keep = np.argsort(total.seen, kind="stable")[-(2 * len(draw.A) + 8) :]
        total = total.take(np.sort(keep))
    assert total is not None
    return total


def _agree(a: Features, b: Features) -> bool:
    """Whether each has every feature of which the other is sure."""
    i, j, _ = _match(a, b, _SAME_ON_AVERAGE)
    unmatched = np.concatenate([np.delete(a.existence, i), np.delete(b.existence, j)])
    return not (unmatched > _CERTAIN).any()


def align(chains: list[Chain]) -> tuple[Features, list[Chain]]:
    """The features that more likely exist than not, commonest first, and the chains behind them.

    Those are the chain of highest mean density and the ones that agree with it: an average over
    different modes would give features that no chain holds.
    """
    best, *others = sorted(chains, key=lambda chain: -chain.traces["log_density"].mean(dtype=float))
    total = reference = follow(best)
    agreeing = [best]
    for chain in others:
        features = follow(chain)
        if _agree(reference, features):
            total = _merge(total, features, _SAME_ON_AVERAGE)
            agreeing.append(chain)
    total = total.take(total.existence > 0.5)
    total = total.flipped(total.rows.mean(1) > total.seen / 2)
    return total.take(np.argsort(-total.rows.sum(1) / total.seen, kind="stable")), agreeing
