"""The search under robust noise: make the noise even and light-tailed, then search as usual.

A low-rank fit stands in for the features while the noise is measured. NaN is a missing cell.
"""

import numpy as np
from scipy.ndimage import median_filter
from scipy.special import betaln

from numpyro_ibp.core.memory import chunks
from numpyro_ibp.likelihoods import robust
from numpyro_ibp.search import candidates, dictionary, linear, series
from numpyro_ibp.search.score import Matrix
from numpyro_ibp.search.start import Outline, Start, sample_of

_CLIP = 2.5  # deviations at which residuals are cut off (Huber 1964)
_KEPT = 0.978  # the share of a Gaussian's variance that this leaves
_PRIOR_CELLS = 8  # a line's variance is shrunk to the common one, as by so many cells
_ROUNDS = 8  # of the low-rank fit; its scales have settled to a few percent by then
_LEAST_ROOM = 0.3  # of the mean; a column with less fits itself, so the others must fit it
_FEW = 0.1  # of the rows. The sampler judges commoner features, which may be faint in every row
_LASTING = 5  # rows of a running median, which keeps any run of three
_FEWEST = 16  # features, which the search may always find


def scales(R: Matrix, room: Matrix | float = 1.0) -> tuple[Matrix, Matrix]:
    """The noise of each column, and each row's multiple of it, unmoved by a few wild cells.

    :param room: the share of each column's noise that a fit has left in the residuals.
    """
    seen = ~np.isnan(R)
    squares = np.where(seen, R, 0) ** 2 / room
    columns = np.quantile(squares, 0.8, axis=0) / 1.64
    rows = np.ones((len(R), 1))
    typical = np.median(columns[columns > 0]) if columns.any() else 1.0
    for _ in range(3):
        # A column with next to no noise would otherwise take over the whole fit.
        columns = np.maximum(columns, typical / 50)
        kept = np.minimum(squares / rows, _CLIP**2 * columns).sum(0) / _KEPT
        columns = np.maximum((kept + typical) / (seen.sum(0) + 1), typical / 50)
        for _ in range(2):
            kept = np.minimum(squares / columns, _CLIP**2 * rows).sum(1, keepdims=True) / _KEPT
            rows = (kept + _PRIOR_CELLS) / (seen.sum(1, keepdims=True) + _PRIOR_CELLS)
        rows /= np.median(rows)
    return np.sqrt(columns), np.sqrt(rows)


def _projected(W: Matrix, basis: Matrix) -> tuple[Matrix, Matrix]:
    """The fit along these directions, and the share of each column's noise that it leaves."""
    fitted = W @ basis @ basis.T
    room = 1 - (basis**2).sum(1)
    # A column of pure noise stands out as a direction of its own, and would then seem exact.
    alone = room < _LEAST_ROOM * room.mean()
    scores = W[:, ~alone] @ basis[~alone]
    fitted[:, alone] = scores @ np.linalg.lstsq(scores, W[:, alone])[0]
    return fitted, np.where(alone, 1, room)


def cleaned(X: Matrix) -> tuple[Matrix, Matrix]:
    """X with its wild cells and rows drawn in towards a low-rank fit, and the columns' noise."""
    missing = np.isnan(X)
    centre = np.ma.median(np.ma.array(X, mask=missing), axis=0).filled(0)
    fitted = np.zeros(X.shape) + centre
    room: Matrix = np.ones(X.shape[1])
    for _ in range(_ROUNDS):
        columns, rows = scales(X - fitted, room)
        limit = _CLIP * columns * rows
        Y = fitted + np.clip(np.nan_to_num(X - fitted), -limit, limit)
        centre = np.average(Y, 0, rows[:, 0] ** -2)
        W = (Y - centre) / columns
        values, vectors = candidates.leading_directions((W / np.maximum(rows, 1)).T)
        rank = min(candidates.signal_rank(values, X.shape), min(X.shape) // 2) if W.any() else 0
        low_rank, room = _projected(W, vectors[:, :rank])
        fitted = centre + low_rank * columns
    # A few rows that stand out may hold rare features. Many are noise, and each would get a slot.
    loud = rows**2 > 1 + 4 * np.sqrt(2 / X.shape[1])
    if loud.sum() > 8 + 0.02 * len(X):
        Y = fitted + (Y - fitted) / np.maximum(rows, 1)
    return np.where(missing, np.nan, Y), columns


def _without_spikes(X: Matrix) -> tuple[Matrix, Matrix]:
    """`cleaned` for a series, where what lasts is no gross error, however rare it is."""
    latest = np.maximum.accumulate(np.arange(len(X))[:, None] * ~np.isnan(X))
    level = median_filter(np.nan_to_num(np.take_along_axis(X, latest, 0)), (_LASTING, 1))
    columns = scales(X - level)[0]
    return X.clip(level - _CLIP * columns, level + _CLIP * columns), columns


def residual(X: Matrix, start: Start) -> Matrix:
    R = X - start.held @ start.A - start.offset
    return R if start.row_offset is None else R - start.row_offset[:, None]


def features(rng: np.random.Generator, X: Matrix, outline: Outline) -> Start:
    """The features, with those of one row among them, and nothing yet of the noise."""
    if outline.noise[1:]:
        return dictionary.find(rng, cleaned(X.T)[0].T, outline)
    paths = outline.weight_mean is None and outline.ordered
    Y, columns = _without_spikes(X) if paths else cleaned(X)
    typical = float(np.median(columns))
    unit = np.maximum(columns, typical / 3)
    if paths:
        start = series.find(rng, Y / unit, outline.room, robust=True)
    elif outline.weight_mean is None:
        most = max(len(X) // 2, _FEWEST) if len(X) < X.shape[1] else outline.slots
        start = linear.find(rng, Y / unit, True, min(outline.slots, most))
        if len(start.A) == most < outline.slots:
            # Two rows to a feature: the noise is correlated over the many columns, so that any set
            # of rows seems to differ from the rest. Such a start would cut every feature in pieces.
            start = linear.find(rng, Y / unit, True, most, tempered=True)
    else:
        start = dictionary.find(rng, Y / unit, outline)
    A = start.A * unit
    holders = (start.held**2).sum(0)[:, None]
    found = A[A.any(1)][:, columns <= 5 * typical]
    size = float(np.sqrt((found**2).mean())) if found.size else typical
    # All columns share the features' prior, which shrinks what a very noisy column shows.
    A *= holders / (holders + (columns / size) ** 2 + 1e-12)
    offset = start.offset * unit + start.held.mean(0) @ (start.A * unit - A)
    return Start(start.Z, A, offset, start.V, feature_scale=size, ordered=paths)


def worthwhile(X: Matrix, start: Start, transposed: bool) -> np.ndarray:
    """Which features explain more than their holders' having louder noise would."""
    holders = start.Z.sum(0)
    R = residual(X, start)
    if transposed or start.ordered:  # a path has been judged by its own prior
        return holders > 1
    columns = scales(R)[0]
    cells = (~np.isnan(R)).sum(1)

    def errors(R: Matrix) -> Matrix:
        """Each row's, with a heavy-tailed prior on its noise and a bound on each cell's part."""
        squares = np.nan_to_num(R / columns) ** 2
        return 4 + np.minimum(squares, 16 * (1 + np.median(squares, axis=1, keepdims=True))).sum(1)

    keep = holders > 1
    for k in np.flatnonzero(keep & start.A.any(1))[::-1]:
        rows = start.Z[:, k]
        held = start.held[start.Z[:, k], k]
        without = R[rows] + np.outer(held, start.A[k])
        gain = (2 + cells[rows] / 2) @ np.log(errors(without) / errors(R[rows]))
        # What a feature costs: its values, at the precision that its holders give them, and Z.
        cost = np.log1p(held @ held * (start.feature_scale / columns) ** 2).sum() / 2
        if gain < cost - betaln(holders[k], len(X) - holders[k] + 1) and holders[k] < _FEW * len(X):
            keep[k] = False
            R[rows] = without
    return keep


def _tails(noise: Matrix) -> tuple[float, float, float]:
    """The likeliest tails and factor of the scale on a grid, and the share of gross errors."""
    noise = noise[~np.isnan(noise)]
    noise = noise[:: 1 + len(noise) // 2**13]
    rate = min(((abs(noise) > 10).sum() + 1) / (len(noise) + 2), 0.1)

    def fit(pair: tuple[float, float]) -> float:
        terms = robust.log_density(noise / pair[1], pair[0], rate, np)
        return float(terms.sum()) - len(noise) * np.log(pair[1])

    grid = [(x, y / (1 + x / 2)) for x in (0.01, 0.05, 0.12, 0.2, 0.3, 0.38) for y in (0.8, 0.9, 1)]
    return *max(grid, key=fit), rate


def find(rng: np.random.Generator, X: Matrix, outline: Outline) -> Start:
    transposed = bool(outline.noise[1:])
    if not transposed and (sample := sample_of(rng, X.shape, ordered=outline.ordered)) is not None:
        return extend(X, find(rng, X[sample], outline))
    X = np.asarray(X, float)
    start = features(rng, X, outline)
    shared = worthwhile(X, start, transposed)
    V = None if start.V is None else start.V[:, shared]
    start = start._replace(Z=start.Z[:, shared], A=start.A[shared], V=V)
    R = residual(X, start).T if transposed else residual(X, start)
    columns, rows = scales(R)
    tails, factor, rate = _tails(R / columns / rows)
    noise, factors = (columns[:, None], rows[:, 0]) if transposed else (columns, rows)
    return start._replace(
        noise_scale=factor * noise, row_factor=factors**-2, tails=tails, outlier_rate=rate
    )


def extend(X: Matrix, start: Start) -> Start:
    """Z, V and the row factors for these rows, with the features and the noise held."""
    unit = np.asarray(start.noise_scale)
    held = start.held @ start.A
    even = Start(start.Z, start.A / unit, 0 * unit, start.V, noise_scale=1.0, feature_scale=1.0)
    low = held.min(0) / unit - 3
    high = held.max(0) / unit + 3
    parts = []
    for rows in chunks(*X.shape):
        W = (X[rows] - start.offset) / unit
        Y = np.clip(W, low, high)
        for _ in range(3):
            if start.ordered:
                found = series.extend(Y, even)
            elif start.V is None:
                found = even._replace(Z=linear.extend(Y, even)[0])
            else:
                found = dictionary.extend(Y, even)
            R = residual(W, found)
            Y = W - R + np.clip(R, -2 * _CLIP, 2 * _CLIP)
        parts.append((found.Z, found.held, scales(R)[1] ** -2))
    Z, V, factors = map(np.vstack, zip(*parts, strict=True))
    return start._replace(Z=Z, V=None if start.V is None else V, row_factor=factors)
