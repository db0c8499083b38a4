"""The linear-Gaussian log posterior of Z with A integrated out, and greedy moves on whole slots."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaln

Matrix = NDArray[np.floating]


class Problem(NamedTuple):
    Y: Matrix  # the data: centred if there is an offset, missing cells filled, perhaps rotated
    observed: Matrix | None
    num_columns: int  # before any rotation
    offset: bool
    max_features: int


class Model(NamedTuple):
    Z: Matrix
    A: Matrix
    R: Matrix  # the residual
    noise_variance: float
    feature_variance: float
    score: float

    @property
    def ridge(self) -> float:
        return self.noise_variance / self.feature_variance


def design(problem: Problem, Z: Matrix) -> Matrix:
    """Z as the regression sees it: an offset with a flat prior amounts to centring."""
    return Z - Z.mean(0) if problem.offset else Z


def _slot_log_prior(counts: Matrix, num_rows: int) -> Matrix:
    """The log weight of a slot under the IBP with α = 1."""
    return betaln(counts.astype(float), num_rows - counts.astype(float) + 1)


def evaluate(problem: Problem, Z: Matrix) -> Model:
    """Fit A and both variances to Z, and score it."""
    Y = problem.Y
    columns = problem.num_columns
    rows = len(Z)
    cells = rows * columns
    centered = design(problem, Z)
    spectrum, basis = np.linalg.eigh(centered.T @ centered)
    spectrum = np.maximum(spectrum, 0)
    cross = basis.T @ (centered.T @ Y)
    energy = (cross**2).sum(1)
    total = np.vdot(Y, Y)
    seen = 1.0 if problem.observed is None else problem.observed.mean()
    # Fixed-point equations for the variances that maximise the evidence (MacKay 1992). The data
    # has unit scale, and one pseudo-observation of each variance keeps it off zero.
    noise = 0.1
    feature = 0.5
    for _ in range(8):
        precision = spectrum + noise / feature
        used = columns * (spectrum / precision).sum()
        size = (energy / precision**2).sum()
        error = max(total - (energy / precision).sum() - size * noise / feature, 0)
        noise = (error + 1e-6 * cells) / max(seen * (cells - used), 1)
        feature = (size + 0.1 * columns) / (used + columns / 2)
    precision = spectrum + noise / feature
    A = basis @ (cross / precision[:, None])
    score = (
        -seen * cells / 2 * np.log(noise)
        - (total - (energy / precision).sum()) / (2 * noise)
        - columns / 2 * np.log(precision * feature / noise).sum()
        + _slot_log_prior(Z.sum(0), rows).sum()
    )
    return Model(Z, A, Y - centered @ A, noise, feature, score)


def _gains(
    problem: Problem, model: Model, gram: Matrix, cross: Matrix, prior: Matrix, slots: list[int]
) -> tuple[Matrix, Matrix, Matrix]:
    """The gains of adding each pool member, dropping each slot, and doing both, at fixed variances.

    `gram` has the pool's products with the slots, then with themselves in a last column.
    """
    ridge = model.ridge
    half = problem.num_columns / 2
    inverse = np.linalg.inv(gram[slots, :-1] + ridge * np.eye(len(slots)))
    A = inverse @ cross[slots]
    overlap = gram[:, :-1] @ inverse
    novelty = np.maximum(gram[:, -1] - (overlap * gram[:, :-1]).sum(1), 0) + ridge
    feature = (cross - gram[:, :-1] @ A) / novelty[:, None]
    size = (feature**2).sum(1)
    own = (A**2).sum(1)

    def worth(size: Matrix, precision: Matrix) -> Matrix:
        return size * precision / (2 * model.noise_variance) - half * np.log(precision / ridge)

    add = worth(size, novelty) + prior
    drop = -worth(own, 1 / np.diag(inverse)) - prior[slots]
    own_after = own - 2 * overlap * (feature @ A.T) + overlap**2 * size[:, None]
    precision_after = 1 / (np.diag(inverse) + overlap**2 / novelty[:, None])
    return add, drop, add[:, None] - worth(own_after, precision_after) - prior[slots]


def select(problem: Problem, model: Model, candidates: NDArray[np.bool_]) -> Matrix:
    """Add, drop and swap slots while the score rises. `candidates` has one candidate a row."""
    rows, num_slots = model.Z.shape
    pool = np.vstack([model.Z.T > 0, candidates]).astype(np.float32)
    counts = pool.sum(1, dtype=float)
    keep = (counts > 0) & (counts < rows + (not problem.offset))
    keep[:num_slots] = True
    pool = pool[keep]
    counts = counts[keep]
    mean = counts / rows if problem.offset else np.zeros_like(counts)
    prior = _slot_log_prior(counts, rows)

    def products(members: list[int]) -> Matrix:
        return pool @ pool[members].T - np.outer(counts, mean[members])

    slots = list(range(num_slots))
    gram = np.column_stack([products(slots), counts * (1 - mean)])
    # Products of binary vectors are exact in float32; going through the residual keeps the rest so.
    cross = pool @ model.R.astype(np.float32) + gram[:, :-1] @ model.A

    add, _, swap = _gains(problem, model, gram, cross, prior, slots)
    promise = np.maximum(add, swap.max(1, initial=-np.inf))
    promise[:num_slots] = np.inf
    short = np.argsort(-promise, kind="stable")[: num_slots + min(100, (promise > 0).sum())]
    pool, counts, mean, cross, prior = (x[short] for x in (pool, counts, mean, cross, prior))
    full = products(list(range(len(pool))))

    for _ in range(len(pool)):
        gram = np.column_stack([full[:, slots], np.diag(full)])
        add, drop, swap = _gains(problem, model, gram, cross, prior, slots)
        if drop.max(initial=0) > 0:
            del slots[drop.argmax()]
        elif swap.max(initial=0) > 0.1:
            member, slot = np.unravel_index(swap.argmax(), swap.shape)
            slots[slot] = int(member)
        elif add.max(initial=0) > 0.1 and len(slots) < problem.max_features:
            slots.append(int(add.argmax()))
        else:
            break
    return pool[slots].T.astype(float)
