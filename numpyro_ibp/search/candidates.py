"""Guesses at which rows hold a feature. Each function returns one guess a row."""

import numpy as np
from numpy.typing import NDArray

from numpyro_ibp.search.score import Matrix, Model, Problem

Guesses = NDArray[np.bool_]


def leading_directions(R: Matrix) -> tuple[Matrix, Matrix]:
    """R's singular values, largest first, and its left singular vectors."""
    tall = R.shape[0] > R.shape[1]
    squares, vectors = np.linalg.eigh(R.T @ R if tall else R @ R.T)
    keep = np.flatnonzero(squares > 1e-10 * squares[-1])[::-1]
    values = np.sqrt(squares[keep])
    vectors = vectors[:, keep]
    return values, R @ vectors / values if tall else vectors


def signal_rank(values: Matrix, shape: tuple[int, ...]) -> int:
    """How many singular values stand above the noise, whose level is read from the small ones."""
    # Noise of aspect ratio γ has no singular value above 1 + √γ times their root mean square.
    rest = np.sqrt(np.cumsum(values[::-1] ** 2) / np.arange(1, len(values) + 1))[::-1]
    above = values[:-1] > 1.02 * (1 + np.sqrt(min(shape) / max(shape))) * rest[1:]
    return int(np.flatnonzero(above[: len(values) * 4 // 5]).max(initial=-1)) + 1


def _two_means(scores: Matrix) -> Guesses:
    """Split each row of scores into a high and a low group, with the least variance within them."""
    ordered = np.sort(scores, axis=1)
    size = scores.shape[1]
    if size == 1:
        return scores > 0.5
    low = np.arange(1, size)
    sums = np.cumsum(ordered - ordered.mean(1, keepdims=True), axis=1)[:, :-1]
    cut = (sums**2 / (low * (size - low)).astype(scores.dtype)).argmax(1)
    return scores > ordered[np.arange(len(scores)), cut][:, None]


def two_valued(rng: np.random.Generator, model: Model, count: int = 64) -> Guesses:
    """Directions in the residual's leading subspace along which the rows fall into two groups.

    Plain Gibbs settles on sums and differences of features, which fit as well but take more than
    two values. Rare features are extremes of skewness, and features of about half the rows are
    extremes of kurtosis; neither contrast finds both.
    """
    rows = len(model.R)
    R = model.R - model.R.mean(0)
    values, vectors = leading_directions(R)
    if not len(values):
        return np.zeros((0, rows), bool)
    rank = int(np.clip(signal_rank(values, R.shape), 1, max(rows // 4, 1)))
    U = vectors[:, :rank].astype(np.float32)
    W = U[rng.integers(rows, size=count)] + 1e-3 * rng.standard_normal((count, rank), np.float32)
    # Common features stand out best in the first few directions, so some starts see only those.
    visible = np.arange(rank) < rng.integers(1, 2 * rank + 1, size=(count, 1))
    for _ in range(25):
        W *= visible
        W /= np.linalg.norm(W, axis=1, keepdims=True) + 1e-20
        scores = W @ U.T
        powers = scores * scores
        powers[count // 2 :] = (rows * powers[count // 2 :] - 3) * scores[count // 2 :]
        W = powers @ U + 1e-3 * W
    guesses = _two_means(W * visible @ U.T)
    # The residual holds only the part of a feature that the present slots do not explain.
    span = np.linalg.qr(np.column_stack([np.ones(rows), model.Z, U]))[0].astype(np.float32)
    for _ in range(4):
        guesses = _two_means(guesses @ span @ span.T)
    # Blends explain more variance than true features, so only the guesses that lie best in the
    # subspace go forward. The rest get their turn once these are taken out.
    squares = (guesses @ span) ** 2
    counts = guesses.sum(1)
    new = counts - squares[:, : 1 + model.Z.shape[1]].sum(1)
    outside = (counts - squares.sum(1) + 0.1) / (new + 0.1)
    return guesses[outside <= 1.3 * outside.min() + 0.05]


def births(rng: np.random.Generator, model: Model, count: int = 32) -> Guesses:
    """Rows whose residuals point the way that one badly fitted row's does, and that row alone."""
    R = model.R.astype(np.float32)
    errors = (R**2).sum(1)
    worst = np.argsort(-errors)[: count // 2]
    first = np.concatenate([worst, rng.integers(len(R), size=count // 2)])
    alone = guesses = first[:, None] == np.arange(len(R))
    for _ in range(5):
        features = guesses @ R / np.maximum(guesses.sum(1, keepdims=True, dtype=R.dtype), 1)
        guesses = features @ R.T > (features**2).sum(1, keepdims=True) / 2
    return np.vstack([guesses, alone])


def regressions(model: Model) -> Guesses:
    """Each slot as the rows would choose it if they could hold any amount of every feature."""
    gram = model.A @ model.A.T
    gram += np.eye(len(gram)) * (model.noise_variance + 1e-9 * np.trace(gram))
    amounts = model.Z.T + np.linalg.solve(gram, model.A @ model.R.T)
    return np.vstack([amounts > 0.5, _two_means(amounts)])


def relatedness(model: Model) -> Matrix:
    """How alike two slots are in features and in rows: blends of the same features are alike."""

    def cosines(V: Matrix) -> Matrix:
        V = V / (np.linalg.norm(V, axis=1, keepdims=True) + 1e-20)
        return abs(V @ V.T) - np.eye(len(V))

    return cosines(model.A) + cosines((model.Z - model.Z.mean(0)).T)


def pairs(model: Model, limit: int = 200) -> Guesses:
    """Every Boolean function of two slots, up to complement, for the most related pairs."""
    Z = model.Z.T > 0
    j, k = np.triu_indices(len(Z), 1)
    top = np.argsort(-relatedness(model)[j, k])[:limit]
    a, b = Z[j[top]], Z[k[top]]
    return np.vstack([Z, a & b, a & ~b, ~a & b, a | b, a ^ b])


def sides(problem: Problem, guesses: Guesses) -> Guesses:
    """The distinct guesses: the rarer side where an offset makes both fit alike, or else both."""
    guesses = guesses ^ (guesses.mean(1, keepdims=True) > 0.5)
    first = {packed.tobytes(): i for i, packed in enumerate(np.packbits(guesses, axis=1))}
    guesses = guesses[list(first.values())]
    return guesses if problem.offset else np.vstack([guesses, ~guesses])
