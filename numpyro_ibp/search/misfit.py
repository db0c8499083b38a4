"""Whether data needs robust noise, judged from the residuals of a search.

A misfit counts if it is both beyond chance and large enough to pay for a feature.
"""

from functools import cache

import numpy as np
from scipy import sparse

from numpyro_ibp.likelihoods.robust import GROSS
from numpyro_ibp.search import candidates, counts, depths, linear, robust, varied_counts
from numpyro_ibp.search.depths import BEYOND_CHANCE
from numpyro_ibp.search.score import Matrix
from numpyro_ibp.search.spectral import leading
from numpyro_ibp.search.start import Outline, Start

# The least deviation of the variances, as a share of their mean. Rows get more, since a search
# leaves more noise in a row that holds fewer features.
_UNEVEN_COLUMNS = 0.15
_UNEVEN_ROWS = 0.3
_KURTOSIS = 0.4  # that of Student's t with 20 degrees of freedom, less a Gaussian's
_TIED = 0.25  # of the cells at their column's least or greatest value, as in images of ink
_ZEROS = 1 / 3  # of the cells, above which counts are small
_STRUCTURED = 1.08  # the residuals' leading singular values, over those with random signs
OVERDISPERSED = 0.15  # the least excess variance of a typical count


def _uneven(squares: Matrix, seen: Matrix, least: float) -> bool:
    """Whether the columns' variances differ, given squares of mean 1."""
    cells = seen.sum(0)
    terms = ((squares.sum(0) - cells) ** 2 / np.maximum(cells, 1))[cells > 0] / 2 - 1
    error = np.sqrt((2 + 12 / cells[cells > 0]).sum())
    return bool(terms.sum() > max(BEYOND_CHANCE * error, least**2 * cells.sum() / 2))


def _is_misfit(R: Matrix, own_noise: bool) -> bool:
    """:param own_noise: whether each column may have its own scale."""
    seen = ~np.isnan(R)
    squares = np.nan_to_num(R) ** 2
    if own_noise:
        seen &= squares.sum(0) > 1e-12 * squares.sum()
        squares = seen * squares / (squares.sum(0) / np.maximum(seen.sum(0), 1) + 1e-300)
    cells = max(seen.sum(), 1)
    squares /= squares.sum() / cells + 1e-300
    return bool(
        _uneven(squares, seen, _UNEVEN_COLUMNS)
        or _uneven(squares.T, seen.T, _UNEVEN_ROWS)
        or (squares**2).sum() / cells - 3 > max(_KURTOSIS, BEYOND_CHANCE * np.sqrt(24 / cells))
        or squares.max() > 2 * np.log(1e4 * cells)  # by chance, in under one matrix in 10,000
    )


def _plainly_clean(X: Matrix, own_noise: bool) -> bool:
    """Whether a low-rank fit leaves even noise, without having spent a direction on one line."""
    seen = ~np.isnan(X)
    Y = np.where(seen, X, linear.column_means(X))
    Y = Y if seen.all() else linear.fill(Y, 1.0 * seen)
    if not (Y := Y - Y.mean(0)).any():
        return True
    values, U = candidates.leading_directions(Y)
    rank = candidates.signal_rank(values, X.shape)
    U, V = U[:, :rank], Y.T @ U[:, :rank] / values[:rank]
    rows = 1 - (U**2).sum(1, keepdims=True)
    columns = 1 - (V**2).sum(1)
    if columns.min() < 0.2 or rows.min() < 0.5:
        return False
    R = (Y - U @ (U.T @ Y)) / np.sqrt(rows * columns)
    return bool(R.std() < 1e-3 * Y.std()) or not _is_misfit(np.where(seen, R, np.nan), own_noise)


def of_reals(rng: np.random.Generator, X: Matrix, outline: Outline) -> bool:
    """X is at unit scale, and its rows are not transposed."""
    own_noise = bool(outline.noise)
    transposed = bool(outline.noise[1:])
    if ((np.fmin.reduce(X) == X) | (np.fmax.reduce(X) == X)).sum() > _TIED * (X == X).sum():
        # Heavy tails would take the cells at a bound for exact, and all the others for errors.
        return bool((abs(X) > GROSS).any())
    if _plainly_clean(X, own_noise):
        return False
    start = robust.features(rng, X.T if transposed else X, outline)
    R = robust.residual(X.T if transposed else X, start)
    # The IBP expects about α features of one row, and α log N in all.
    kept = robust.worthwhile(X.T if transposed else X, start, transposed)
    expected = 1 + kept.sum() / np.log(len(start.Z) + 1)
    if (~kept).sum() > expected + 3 * np.sqrt(expected):
        return True
    return float(np.nanstd(R)) > 1e-3 and _is_misfit(R.T if transposed else R, own_noise)


def of_counts(
    rng: np.random.Generator,
    X: sparse.csr_array,
    missing: sparse.csr_array,
    exposure: Matrix,
    limit: int,
) -> bool:
    start = counts.find(rng, X, missing, exposure, limit)
    x = X.toarray()
    seen = 1 - missing.toarray()
    refit = cache(lambda: varied_counts.refit(X, missing, exposure, start))

    def rates(start: Start) -> Matrix:
        depth = 1 if start.row_factor is None else start.row_factor
        return (start.held @ start.A + start.offset) * exposure[:, None] * depth * seen

    rate = rates(start)
    if not (depths.rise_together(start.held) or _overdispersed(x, rate, start)):
        # With enough rows, the search has spent a feature on each column that varies much.
        excess = refit().noise_scale * (rate**2).sum() / (rate.sum() + 1e-30)
        spent = len(refit().A) < len(start.A) - 1 and excess > OVERDISPERSED
        if not (spent or (len(start.A) and varied_counts.has_depths(refit()))):
            return False
    if X.nnz > (1 - _ZEROS) * seen.sum():
        return True
    # Small counts may vary through many faint features, which robust noise would take for its own.
    rate = rates(refit())
    R = np.clip((x - rate) / np.sqrt(rate * (1 + refit().noise_scale * rate) + 0.2), -3, 3)
    found, null = (leading(rng, M - M.mean(0), 3)[1] for M in (R, R * rng.choice([-1, 1], R.shape)))
    return bool(found.sum() < _STRUCTURED * null.sum())


def _overdispersed(x: Matrix, rate: Matrix, start: Start) -> bool:
    R = (x - rate) / np.sqrt(rate + 1)
    rank = 0
    if len(start.A) and R.any():
        # A feature that the search missed would pass for variation, but stands out as a direction.
        values, U = candidates.leading_directions(R)
        rank = min(candidates.signal_rank(values, R.shape), min(R.shape) // 4)
        R -= U[:, :rank] @ (U[:, :rank].T @ R)
    # The fit has taken up some of the noise.
    room = 1 - (start.Z.mean(0).sum() + rank) / x.shape[1] - (len(start.A) + rank) / len(x)
    expected = max(room, 0.2) * (rate / (rate + 1)).sum()
    least = max(OVERDISPERSED * expected, BEYOND_CHANCE * np.sqrt(3 * expected))
    return bool((R**2).sum() - expected > least)
