"""Forward filtering and smoothing of a chain of few states, as products of matrices.

Products are associative, so a scan of logarithmic depth gives them all (Särkkä and García-Fernández
2021). States run along the first axes and rows along the last. A chain is in state 0 before each
sequence.
"""

from collections.abc import Callable
from functools import reduce
from operator import add

import numpy as np

from numpyro_ibp.core.axes import AnyArray


def emissions(gains: AnyArray) -> AnyArray:
    """Each state's likelihood in each row, over the row's largest."""
    xp = gains.__array_namespace__()
    return xp.exp(gains - reduce(xp.maximum, list(gains)))


def steps(likelihoods: AnyArray, moves: AnyArray, starts: AnyArray) -> AnyArray:
    """For each row, the weight of going from each state to each, and of what the row then shows."""
    xp = likelihoods.__array_namespace__()
    return xp.where(starts, moves[:1, ..., None], moves[..., None]) * likelihoods


def product(a: AnyArray, b: AnyArray) -> AnyArray:
    """Up to a factor for each row, which keeps it in range."""
    found = reduce(add, [a[:, i, None] * b[i] for i in range(len(b))])
    return found / found.sum((0, 1))


def _running(combine: Callable[[np.ndarray, np.ndarray], AnyArray], x: np.ndarray) -> np.ndarray:
    """`lax.associative_scan` along the last axis, in NumPy."""
    length = x.shape[-1]
    if length < 2:
        return x
    found = x.copy()
    found[..., 1::2] = odd = _running(combine, np.asarray(combine(x[..., :-1:2], x[..., 1::2])))
    found[..., 2::2] = combine(odd[..., : (length - 1) // 2], x[..., 2::2])
    return found


def smoothed(gains: np.ndarray, moves: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For two-state chains over one sequence: the chance of being on in each row, the expected
    transitions, and the entropy of the path.

    :param gains: (..., rows), in log likelihood from being on.
    :param moves: (2, 2, ...), the chance of each transition.
    """
    starts = np.arange(gains.shape[-1]) == 0
    likelihoods = np.asarray(emissions(np.stack([0 * gains, gains])))
    each = np.asarray(steps(likelihoods, moves, starts))
    both = _running(product, np.stack([each, each.swapaxes(0, 1)[..., ::-1]], axis=2))
    forward = both[0, :, 0] / both[0, :, 0].sum(0)
    backward = np.roll(both[:, :, 1].sum(0)[..., ::-1], -1, -1)
    backward[..., -1] = 1
    chances = forward * backward
    chances /= chances.sum(0)
    before = np.roll(forward, 1, -1)
    before[0, ..., 0] = 1
    before[1, ..., 0] = 0
    joint = before[:, None] * moves[..., None]
    predicted = joint.sum(0)
    counts = np.vecdot(joint, chances / predicted)
    evidence = np.log((predicted * likelihoods).sum(0)) + gains.clip(0)
    entropy = (evidence - gains * chances[1]).sum(-1) - (counts * np.log(moves)).sum((0, 1))
    return chances[1], counts, np.asarray(entropy)
