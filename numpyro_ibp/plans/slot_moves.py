"""Restarts, births, deaths, merges, splits and rotations of a matrix's slots, in NumPy.

A move is only a rough start. The slots that it leaves loose are fitted with their entries relaxed,
or with every weight switched on, and `rounded` then makes those sparse again.
"""

from typing import NamedTuple

import numpy as np

from numpyro_ibp.search.scores import cauchy_rotation

Arrays = dict[str, np.ndarray]


class Layout(NamedTuple):
    """What the moves know of one matrix."""

    matrix: str
    axes: list[tuple[str, int]]  # the other sites' axes that run over its slots
    weights: str | None  # the site with a value for each entry
    signed: set[str]  # the sites whose support is all the reals


def _taken(values: Arrays, layout: Layout, source: np.ndarray) -> Arrays:
    """With each slot a copy of the one that `source` names."""
    new = dict(values)
    for name, axis in [(layout.matrix, 1), *layout.axes]:
        new[name] = new[name].take(source, axis)
    return new


def _renewed(values: Arrays, layout: Layout, slots: np.ndarray, fresh: Arrays) -> Arrays:
    new = dict(values)
    for name, axis in layout.axes:
        where = np.expand_dims(slots, [a for a in range(new[name].ndim) if a != axis])
        new[name] = np.where(where, fresh[name], new[name])
    return new


def _pick(rng: np.random.Generator, odds: np.ndarray) -> tuple[int, ...]:
    place = rng.choice(odds.size, p=odds.ravel() / odds.sum())
    return tuple(map(int, np.unravel_index(place, odds.shape)))


def _pair(rng: np.random.Generator, Z: np.ndarray) -> tuple[int, ...]:
    """Two slots in use, the likelier the more their rows are alike, or opposite."""
    centred = Z - Z.mean(0)
    unit = centred / (np.linalg.norm(centred, axis=0) + 1e-9)
    used = np.outer(Z.any(0), Z.any(0)) & ~np.eye(Z.shape[1], dtype=bool)
    return _pick(rng, used * ((unit.T @ unit) ** 2 + 1 / len(Z)))  # 1/N is the mean by chance


def restart(
    rng: np.random.Generator, values: Arrays, layout: Layout, fresh: Arrays, count: int
) -> tuple[Arrays, np.ndarray]:
    """With so many random slots, and which slots are loose."""
    Z = values[layout.matrix]
    loose = np.arange(Z.shape[1]) < count
    new = _renewed(values, layout, np.ones_like(loose), fresh)
    held = loose & (rng.random(Z.shape) < (1 if layout.weights else rng.uniform(0.1, 0.5)))
    return new | {layout.matrix: held}, loose


def move(
    rng: np.random.Generator, values: Arrays, layout: Layout, fresh: Arrays
) -> tuple[Arrays, np.ndarray]:
    """The values after one move, and which slots are loose. `fresh` has values for new slots."""
    Z = values[layout.matrix] > 0
    slots = np.arange(Z.shape[1])
    used = Z.any(0)
    spare = int(used.argmin())
    possible = {
        "birth": not used.all(),
        "split": used.any() and not used.all(),
        "death": used.any(),
        "rebirth": used.any(),
        "complement": used.any() and not layout.weights,
        "merge": used.sum() > 1,
        "rotation": used.sum() > 1,
    }
    kind = rng.choice([name for name, x in possible.items() if x])
    one = _pick(rng, used / np.maximum(Z.sum(0), 1))[0] if used.any() else spare
    loose = np.zeros_like(used)
    match kind:
        case "birth" | "rebirth":
            k = spare if kind == "birth" else one
            loose[k] = True
            values = _renewed(values, layout, loose, fresh)
            Z[:, k] = rng.random(len(Z)) < rng.uniform(0.1, 0.5)
        case "split":
            (j,) = _pick(rng, Z.sum(0))
            values = _taken(values, layout, np.where(slots == spare, j, slots))
            Z[:, spare] = Z[:, j] & (rng.random(len(Z)) < 0.5)
            Z[:, j] ^= Z[:, spare]
            loose[[j, spare]] = True
        case "death":
            Z[:, one] = False
        case "complement":
            Z[:, one] ^= True
        case "merge":
            j, k = _pair(rng, Z)
            Z[:, j] |= Z[:, k]
            Z[:, k] = False
            loose[j] = True
        case "rotation":
            # Between binary slots, the changes of basis are sums and differences.
            j, k = _pair(rng, Z)
            if not layout.weights:
                Z[:, j] = (Z[:, j] ^ Z[:, k], Z[:, j] & ~Z[:, k], Z[:, j] | Z[:, k])[
                    rng.integers(3)
                ]
            loose[[j, k]] = True
    if rng.random() < 0.5:  # the other slots may have to make room
        loose |= Z.any(0)
    if layout.weights:
        # Off, a weight is a draw from its prior. It starts from fresh values, which are small.
        V = values[layout.weights]
        values = values | {layout.weights: np.where(Z | ~loose, V, fresh[layout.weights])}
        Z |= loose
    return values | {layout.matrix: Z}, loose


def rounded(
    rng: np.random.Generator, values: Arrays, layout: Layout, loose: np.ndarray, V: np.ndarray
) -> Arrays:
    """With the loose slots' weights `V` rotated, if they have signs, and the small ones off."""
    new = dict(values)
    Z = new[layout.matrix] = new[layout.matrix].copy()
    W = V[:, loose].astype(float)
    if not W.size or not np.isfinite(W).all():
        return new
    if layout.weights in layout.signed:
        _, sizes, directions = np.linalg.svd(W, full_matrices=len(W) < W.shape[1])
        # Spare directions would be shared out among the features, so some tries leave them out.
        gaps = sizes[:-1] / (sizes[1:] + 1e-9)
        rank = 1 + gaps.argmax() if len(gaps) and rng.random() < 0.5 else len(sizes)
        own = directions.T.copy()
        own[:, :rank] = own[:, :rank] @ cauchy_rotation(W @ own[:, :rank])
        W = W @ own * (np.arange(len(own)) < rank)
        rotation = np.eye(len(loose))
        rotation[np.ix_(loose, loose)] = own
        for name, axis in layout.axes:
            if name in layout.signed:
                new[name] = np.moveaxis(np.moveaxis(new[name], axis, -1) @ rotation, -1, axis)
    # Beside the largest weight of all, a slot that has fitted only noise is emptied.
    largest = abs(W).max(0 if rng.random() < 0.5 else None)
    Z[:, loose] = abs(W) > rng.uniform(0.1, 0.4) * largest
    return new


def commonest_first(values: Arrays, layout: Layout) -> Arrays:
    return _taken(values, layout, np.argsort(-values[layout.matrix].sum(0), kind="stable"))
