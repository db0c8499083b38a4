"""Following features from draw to draw, though they swap slots, come and go, and flip sides.

Two features are compared by the cosine between their contributions to the matrix: the cosine of
their rows times the cosine of their values. That ignores a change of sign in both. With an offset,
a feature and its complement fit equally well; centring the rows makes that a change of sign too.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from numpyro_ibp.core.shard import Gather
from numpyro_ibp.families.law import Law
from numpyro_ibp.plans.tuned import TunedPlan
from numpyro_ibp.results.draws import Chain, Draw
from numpyro_ibp.search.spectral import cosines

_SAME_IN_A_DRAW = {False: 0.5, True: 0.2}  # single draws are noisy, and more so with weights
_SAME_ON_AVERAGE = 0.8  # above the 0.71 of a feature and its sum with another of its size
_CERTAIN = 0.9  # of a chain's draws; a rarer feature may be passing, and need not be in all chains
_SKETCH = 4096  # more rows are folded into this many, which moves a cosine by about 0.02


class Form(NamedTuple):
    """How a draw stands for the data."""

    law: Law
    complement: bool = False  # whether an offset makes a feature and its complement fit alike
    transposed: bool = False  # whether the rows of Z are the columns of X
    columns_hold: bool = False  # whether the columns hold features too, as items do in ratings

    @classmethod
    def of(cls, plan: TunedPlan) -> "Form":
        complement = bool(plan.roles.offset and not plan.roles.V and not plan.family.counts)
        return cls(
            plan.family, complement, plan.transposed, bool(plan.roles.Y and plan.roles.row_offset)
        )


class Alignment(NamedTuple):
    # (features, draws of all chains): 1 + the feature's place in the draw, negated if it lies on
    # the other side there, and 0 if the draw lacks it.
    members: np.ndarray
    agreeing: list[int]  # the chain of highest density, and those that have its features
    support: np.ndarray | None = None  # of each feature, once it has been tested
    rest: np.ndarray | None = None  # the members of features that `Fit.stable` has set aside
    # (features, columns), those set aside last. It replaces their means, for new rows.
    consensus: np.ndarray | None = None

    def whole(self) -> "Alignment":
        """With the features that were set aside, after the others."""
        parts = [self.members, *([] if self.rest is None else [self.rest])]
        return Alignment(np.vstack(parts), self.agreeing, consensus=self.consensus)

    def of_draws(self, draws: np.ndarray) -> "Alignment":
        """For one chain whose draws have the slots of these."""
        return Alignment(self.whole().members[:, draws], [0])

    def order(self, keep: np.ndarray) -> np.ndarray:
        """Of all features, once only these are shown."""
        hidden = np.append(~keep, np.ones(len(self.whole().members) - len(keep)))
        return np.argsort(hidden, kind="stable")

    def only(self, keep: np.ndarray) -> "Alignment":
        rest = np.vstack([self.members[~keep], self.whole().members[len(keep) :]])
        support = None if self.support is None else self.support[keep]
        consensus = None if self.consensus is None else self.consensus[self.order(keep)]
        return Alignment(self.members[keep], self.agreeing, support, rest, consensus)


class _Tracks(NamedTuple):
    """Totals over the draws in which each feature was seen. Flipping one negates them all."""

    rows: np.ndarray
    values: np.ndarray
    members: np.ndarray

    @property
    def seen(self) -> np.ndarray:
        return np.count_nonzero(self.members, axis=1)

    def take(self, index: np.ndarray | np.bool_) -> "_Tracks":
        return _Tracks(*(x[index] for x in self))


def _match(a: _Tracks, b: _Tracks, least: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pairs of features at least this alike, and the sign that turns each of b's to a's side."""
    from scipy.optimize import linear_sum_assignment  # it would double this package's import time

    rows = cosines(a.rows, b.rows)
    similarity = rows * cosines(a.values, b.values)
    i, j = linear_sum_assignment(np.where(similarity > least, similarity, 0), maximize=True)
    alike = similarity[i, j] > least
    return i[alike], j[alike], np.where(rows[i, j][alike, None] < 0, -1, 1).astype(np.int8)


def _merge(a: _Tracks, b: _Tracks, least: float) -> _Tracks:
    i, j, sign = _match(a, b, least)
    new = b.take(np.setdiff1d(np.arange(len(b.rows)), j))
    totals = _Tracks(*(np.concatenate(pair) for pair in zip(a, new, strict=True)))
    for total, addition in zip(totals, b.take(j), strict=True):
        total[i] += sign * addition
    return totals


def _follow(draws: dict[int, Draw], count: int, sketch: Callable[[Draw], np.ndarray]) -> _Tracks:
    """The features of one chain, whose draws have these numbers among `count`."""
    total = None
    for number, draw in draws.items():
        members = np.zeros((len(draw.A), count), np.int32)
        members[:, number] = 1 + np.arange(len(draw.A))
        # In a network the holders are the feature: one that only receives links has no values.
        values = draw.A if draw.parameters.affinities is None else np.ones((len(draw.A), 1))
        tracks = _Tracks(sketch(draw), values.astype(float), members)
        tracks = tracks.take(tracks.rows.any(1))  # what every row holds is part of the offset
        total = (
            tracks if total is None else _merge(total, tracks, _SAME_IN_A_DRAW[draw.V is not None])
        )
        # Passing features would pile up. Keep the most often seen, and among equals the newest.
        keep = np.argsort(total.seen, kind="stable")[-(2 * len(draw.A) + 8) :]
        total = total.take(np.sort(keep))
    assert total is not None
    return total


def _sketcher(rows: int, form: Form, gather: Gather) -> tuple[Callable[[Draw], np.ndarray], int]:
    """A function that gives a draw's rows in a form that keeps cosines, and the number of rows."""
    sizes = gather(rows)
    total = sum(sizes)
    fold = None
    ones = np.ones(rows)
    if total > _SKETCH or len(sizes) > 1:
        rng = np.random.default_rng(0)
        signs = rng.choice(np.array([-1, 1], np.float32), rows)
        where = rng.permutation(max(rows, _SKETCH))[:rows] % _SKETCH, np.arange(rows)
        fold = sparse.csc_array((signs, where), (_SKETCH, rows))
        ones = np.concatenate(gather(fold.sum(1)))

    def sketch(draw: Draw) -> np.ndarray:
        if fold is None:
            held = draw.held()
        else:
            parts = (slice(first, first + 2**16) for first in range(0, rows, 2**16))
            held = np.concatenate(gather(sum(fold[:, part] @ draw.held(part) for part in parts)))
        if form.law.coupled:  # holders that are drawn afresh each time must not seem alike
            return held.T - np.outer(draw.held().mean(0), ones)
        return held.T - form.complement * np.outer(draw.parameters.counts / total, ones)

    return sketch, total


def shares(members: np.ndarray, draws: list[Draw], form: Form, rows: int) -> np.ndarray:
    """The mean share of the rows that hold each feature, over the draws that have it."""
    total = np.zeros(len(members))
    for member, draw in zip(members.T, draws, strict=True):
        has = member != 0
        share = draw.parameters.counts[abs(member[has]) - 1] / rows
        total[has] += np.where(form.complement & (member[has] < 0), 1 - share, share)
    return total / np.maximum(np.count_nonzero(members, axis=1), 1)


def align(chains: list[Chain], form: Form, gather: Gather = lambda value: [value]) -> Alignment:
    """The features that more likely exist than not, commonest first.

    They come from the chain of highest mean density and the ones that agree with it: an average
    over different modes would give features that no chain holds.
    """
    draws = [draw for chain in chains for draw in chain.draws]
    length = len(chains[0].draws)
    sketch, rows = _sketcher(len(draws[0].bits), form, gather)
    tracks = [
        _follow(dict(enumerate(chain.draws, c * length)), len(draws), sketch)
        for c, chain in enumerate(chains)
    ]
    densities = [chain.traces["log_density"].mean(dtype=float) for chain in chains]
    best, *others = np.argsort(-np.array(densities), kind="stable").tolist()
    total = tracks[best]
    agreeing = [best]
    for c in others:
        i, j, _ = _match(tracks[best], tracks[c], _SAME_ON_AVERAGE)
        unmatched = np.concatenate([np.delete(tracks[best].seen, i), np.delete(tracks[c].seen, j)])
        if not (unmatched > _CERTAIN * length).any():
            total = _merge(total, tracks[c], _SAME_ON_AVERAGE)
            agreeing.append(c)
    total = total.take(total.seen > len(agreeing) * length / 2)

    share = shares(total.members, draws, form, rows)
    members = total.members.copy()
    for c in set(others) - set(agreeing):
        i, j, sign = _match(total, tracks[c], _SAME_ON_AVERAGE)
        members[i] += sign * tracks[c].members[j]
    if form.complement:
        flip = share > 0.5
        share = np.minimum(share, 1 - share)
    elif form.law.counts or (prior := draws[0].parameters.V_prior) is None or prior[0]:
        flip = np.sign(total.members).sum(1) < 0  # the sign has a meaning
    else:
        # The loadings are what the user reads, and there they run along the rows of Z.
        values = total.rows if form.transposed and rows <= _SKETCH else total.values
        flip = values.max(1) < -values.min(1)
    members[flip] *= -1
    return Alignment(members[np.argsort(-share, kind="stable")], sorted(agreeing))
