"""Proposals for Z under any model, from each row's score for a slot of negligible size.

Rows that lack the same feature share a direction among the scores, whatever the link or the
offsets. With the present features added back, the scores are a working response, as in the fitting
of generalised linear models, on which the Gaussian searches can run.
"""

from collections.abc import Iterator
from itertools import combinations
from typing import Generic, NamedTuple

import numpy as np
import scipy

from numpyro_ibp.core.axes import T
from numpyro_ibp.search import candidates, dictionary, linear
from numpyro_ibp.search.score import Matrix
from numpyro_ibp.search.start import Outline, Start

MOST = 11  # proposals in a round
_WILD = 4.0  # deviations of a score, beyond which one cell would pass for a feature
_ALIKE = 0.6  # the cosine of two slots' rows or values, from which a merge is tried
_ANGLES = np.arange(0, np.pi, np.pi / 90)  # the refit mends an error of a degree
_FLOOR = 0.2  # of a typical weight; about the error of one that a few dozen cells bear on
_SWEEPS = 6  # over all pairs; Jacobi's method converges in about so many
_WEAK = 3.0  # times its cost. A slot that gains less may be covered by the others once refitted


class Evidence(NamedTuple, Generic[T]):
    """What the model says of its present fit."""

    scores: T  # (rows, values of a slot); zero where a cell is missing
    held: T  # Z ⊗ V
    features: T  # (slots, values), less those of a negligible slot
    sides: T  # (values,): the sign that a feature must have there, or 0
    gains: T  # (slots,): what the log likelihood would lose without each
    costs: T  # (slots,): what each must gain to be worth having


def _unit(rows: Matrix) -> Matrix:
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-30)


def _oriented(start: Start, sides: Matrix) -> Matrix:
    """Z ⊗ V, on the side that the features' support allows, with weights near 1."""
    lean = _unit(start.A) @ sides
    if start.V is None:
        return np.where(lean < 0, ~start.Z, start.Z).astype(float)
    held = start.held * np.where((lean if sides.any() else start.held.sum(0)) < 0, -1, 1)
    return held / np.sqrt((held**2).sum(0) / start.Z.sum(0))


def cauchy_rotation(W: Matrix, oblique: bool = False) -> Matrix:
    """The rotation under which W's entries are likeliest as Cauchy draws of the noise's scale.

    It turns one pair of columns at a time. Varimax would miss that where features overlap.
    """
    rotation = np.eye(W.shape[1])
    directions = np.array([np.cos(_ANGLES), np.sin(_ANGLES)])
    areas = abs(np.sin(_ANGLES[:, None] - _ANGLES))
    allowed = (areas > 0) if oblique else np.isclose(areas, 1)
    jacobians = np.where(allowed, len(W) * np.log(areas + 1e-30), -np.inf)
    least = _FLOOR**2 * (W**2).mean() + 1e-30
    for _ in range(_SWEEPS):
        before = abs(rotation)
        for pair in map(list, combinations(range(W.shape[1]), 2)):
            # Directions are measured in an orthonormal basis of the pair's plane.
            turned = np.linalg.qr(rotation[:, pair])[0] @ directions
            costs = np.log((W @ turned) ** 2 + least).sum(0)
            best = np.unravel_index((costs[:, None] + costs - jacobians).argmin(), areas.shape)
            rotation[:, pair] = turned[:, list(best)]
        if np.allclose(before, abs(rotation)):
            break
    return rotation


def _rotated(held: Matrix, B: Matrix) -> Iterator[Matrix]:
    """The same span with sparser weights: for features that are uncorrelated, and then for any."""
    left, sizes, _ = np.linalg.svd(B, full_matrices=False)
    W = held @ left * sizes
    for oblique in (False, True):
        W = W @ cauchy_rotation(W, oblique)
        W /= np.sqrt((W**2).mean(0)) + 1e-30
        yield W * (abs(W) > 2 * _FLOOR)


def _edits(held: Matrix, B: Matrix, margins: Matrix) -> Iterator[Matrix]:
    """The death of the weakest slot, and the merge of the most alike two."""
    if margins.min(initial=np.inf) < _WEAK:
        yield np.delete(held, margins.argmin(), 1)
    if len(B) > 1:
        rows = _unit((held - held.mean(0)).T)
        alike = np.triu(np.maximum(abs(_unit(B) @ _unit(B).T), abs(rows @ rows.T)), 1)
        j, k = np.unravel_index(alike.argmax(), alike.shape)
        if alike[j, k] > _ALIKE:
            merged = held.copy()
            merged[:, j] += held[:, k] * (B[k] @ B[j]) / (B[j] @ B[j])
            yield np.delete(merged, k, 1)


def _split(held: Matrix, G: Matrix) -> Iterator[Matrix]:
    """Of the slot whose holders' scores vary most along one direction. Those between get both."""
    found = []
    for k, rows in enumerate(held.T != 0):
        values, vectors = candidates.leading_directions(G[rows] - G[rows].mean(0))
        if len(values) and candidates.signal_rank(values, G[rows].shape):
            found.append((values[0] / values.mean(), k, rows, vectors[:, 0]))
    if found:
        _, k, rows, side = max(found, key=lambda each: each[0])
        new = np.column_stack([held, held[:, k]])
        new[rows, k] *= side > side[side < 0].mean() / 2
        new[rows, -1] *= side < side[side > 0].mean() / 2
        yield new


def _proposals(rng: np.random.Generator, now: Evidence[Matrix], weighted: bool) -> Iterator[Matrix]:
    slots = now.held.shape[1]
    used = now.held.any(0)
    G = np.nan_to_num(now.scores, posinf=0, neginf=0)
    size = np.sqrt((G**2).sum(0) / np.maximum((G != 0).sum(0), 1))
    if not (live := size > 0).any():
        return
    G = G[:, live] / size[live]
    sides = now.sides[live]
    held = now.held[:, used]
    # The variance of a score is its information, and a slot's gain gives its length in those units.
    B = _unit((now.features * size)[used][:, live])
    B = B * np.sqrt(2 * np.maximum(now.gains[used], 1) / (held**2).sum(0))[:, None]
    calm = np.where(G == 0, np.nan, G.clip(-_WILD, _WILD))

    def searches(Y: Matrix, offset: bool, room: int) -> Iterator[Matrix]:
        if weighted:
            yield _oriented(dictionary.find(rng, Y, Outline(room, offset, weight_mean=0.0)), sides)
        yield _oriented(linear.find(rng, Y, offset, room), sides)

    for offset in (True, False):
        yield from searches(held @ B + calm, offset, slots)
    if used.any():
        if weighted and not sides.any():
            yield from _rotated(held, B)
        yield from _edits(held, B, now.gains[used] / now.costs[used])
        if not used.all():
            yield from _split(held, np.nan_to_num(calm))
            yield from (np.hstack([held, new]) for new in searches(calm, True, slots - len(B)))
    else:
        # Far from the fit a link bends the scores, and their ranks are straighter.
        ranks = scipy.stats.rankdata(np.where(G == 0, np.nan, G), axis=0, nan_policy="omit")
        yield from searches(scipy.special.ndtri(ranks / ((G != 0).sum(0) + 1)), True, slots)


def _same(a: Matrix, b: Matrix, weighted: bool) -> bool:
    a, b = ((x if weighted else 1.0 * (x != 0))[:, x.any(0)].T for x in (a, b))
    return len(a) == len(b) and bool((abs(_unit(a) @ _unit(b).T).max(1, initial=0) > 0.99).all())


def propose(rng: np.random.Generator, now: Evidence[Matrix], weighted: bool) -> np.ndarray:
    """(MOST, rows, slots) of Z ⊗ V, commonest first. NaN fills the places that are not needed."""
    found = np.full((MOST, *now.held.shape), np.nan)
    count = 0
    for held in _proposals(rng, now, weighted):
        # A feature of one row is the sampler's business.
        counts = np.count_nonzero(held, axis=0)
        held = held[:, np.argsort(-counts, kind="stable")[: (counts > 1).sum()]]
        if count < MOST and not any(_same(held, x, weighted) for x in (now.held, *found[:count])):
            found[count] = np.pad(held, ((0, 0), (0, now.held.shape[1] - held.shape[1])))
            count += 1
    return found
