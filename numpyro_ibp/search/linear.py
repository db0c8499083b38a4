"""The search for X = Z A + noise: scaling, missing cells and large data, around `climb`."""

import numpy as np

from numpyro_ibp.search import candidates
from numpyro_ibp.search.climb import assign, entry_costs, search
from numpyro_ibp.search.score import Matrix, Problem, evaluate
from numpyro_ibp.search.start import Start

_MAX_ROWS = 4000  # the search sees a sample of larger data, and then assigns every row
_FEWEST_COLUMNS = 10  # in a tempered search; with fewer, no common feature pays for its entries
_TEMPERINGS = 4  # each at least doubles the columns


def column_means(X: Matrix) -> Matrix:
    """The mean of each column's observed cells, or zero if it has none."""
    return np.nansum(X, 0) / np.maximum((~np.isnan(X)).sum(0), 1)


def fill(X: Matrix, observed: Matrix) -> Matrix:
    """Fill the missing cells of X, which hold the column means, from a low-rank fit."""
    for _ in range(12):
        mean = X.mean(0)
        values, vectors = candidates.leading_directions(X - mean)
        rank = min(candidates.signal_rank(values, X.shape), len(values) // 2)
        U = vectors[:, :rank]
        X = np.where(observed > 0, X, mean + U @ (U.T @ (X - mean)))
    return X


def _independent_columns(R: Matrix, fitted: int) -> float:
    """The number of independent columns whose squares would vary as R's do (Satterthwaite 1946)."""
    squares = candidates.leading_directions(R - R.mean(0))[0] ** 2
    spread = (squares**2).sum() / (squares.sum() ** 2 + 1e-300) - 1 / max(len(R) - 1 - fitted, 1)
    return 1 / max(spread, 1e-9)


def _tempered(rng: np.random.Generator, problem: Problem) -> Matrix:
    """Z, if the columns count only as far as their noise is independent."""
    # At first the features are part of that noise, and would hide themselves.
    worth = max(2 * _independent_columns(problem.Y, 0), _FEWEST_COLUMNS)
    for _ in range(_TEMPERINGS):
        columns = min(round(worth), problem.num_columns)
        Y = problem.Y * np.sqrt(columns / problem.num_columns)
        model = search(rng, problem._replace(Y=Y, num_columns=columns), Y[:, :0])[1]
        if (worth := _independent_columns(model.R, len(model.A))) < 2 * columns:
            break
    return model.Z


def _fit(
    rng: np.random.Generator, X: Matrix, Z: Matrix, offset: bool, max_features: int, tempered: bool
) -> Start:
    """Search from Z, on data of unit scale."""
    missing = np.isnan(X)
    observed = None
    if missing.any():
        observed = 1.0 - missing
        X = fill(np.where(missing, column_means(X), X), observed)
    Y = X - X.mean(0) if offset else X
    whole = problem = Problem(Y, observed, X.shape[1], offset, max_features)
    if observed is None and X.shape[1] > len(X) and Y.any():
        # The score ignores rotations of the columns, and N of them can carry all the data.
        values, vectors = candidates.leading_directions(Y)
        problem = problem._replace(Y=vectors * values)
    if tempered:
        Z = _tempered(rng, problem)
    else:
        problem, model = search(rng, problem, Z)
        Z = model.Z
    model = evaluate(whole if observed is None else problem, Z)
    rest = column_means(np.where(missing, np.nan, X - model.Z @ model.A)) * offset
    noise = model.noise_variance**0.5
    feature = model.feature_variance**0.5
    return Start(model.Z, model.A, rest, noise_scale=noise, feature_scale=feature)


def extend(X: Matrix, start: Start) -> tuple[np.ndarray, Matrix]:
    """Assign all rows to features found on a sample. Returns Z and the rows' squared errors."""
    shares = start.Z.mean(0)
    costs = entry_costs(start.Z, float(start.noise_scale) ** 2)
    inverse = np.linalg.pinv(start.A, rcond=1e-2)
    Z = np.empty((len(X), len(shares)), bool)
    errors = np.empty(len(X))
    for first in range(0, len(X), _MAX_ROWS):
        part = slice(first, first + _MAX_ROWS)
        Y = X[part] - start.offset
        observed = ~np.isnan(Y)
        Y = np.where(observed, Y, shares @ start.A)
        guess = (shares + (Y - shares @ start.A) @ inverse > 0.5).astype(float)
        mask = None if observed.all() else observed.astype(float)
        Z[part] = assign(guess, start.A, Y - guess @ start.A, mask, costs)
        errors[part] = (((Y - Z[part] @ start.A) * observed) ** 2).sum(1)
    return Z, errors


def find(
    rng: np.random.Generator, X: Matrix, offset: bool, max_features: int, tempered: bool = False
) -> Start:
    """A Z of high linear-Gaussian posterior density. NaN is missing.

    :param tempered: allow for noise that is correlated between the columns.
    """
    rows = rng.permutation(len(X))[:_MAX_ROWS] if len(X) > _MAX_ROWS else np.arange(len(X))
    sample = np.asarray(X[rows], float)
    center = column_means(sample) * offset
    scale = (
        float(np.sqrt(np.nansum((sample - center) ** 2) / max((~np.isnan(sample)).sum(), 1))) or 1.0
    )

    def fit(rows: np.ndarray, Z: Matrix) -> Start:
        x = _fit(rng, (X[rows] - center) / scale, Z, offset, max_features, tempered)
        x = x._replace(noise_scale=x.noise_scale * scale, feature_scale=x.feature_scale * scale)
        return x._replace(A=x.A * scale, offset=center + x.offset * scale)

    start = fit(rows, np.zeros((len(rows), 0)))
    Z = start.Z > 0
    if len(rows) < len(X):
        # Features too rare for the sample show in the rows that it fits worst.
        Z, errors = extend(X, start)
        rows = np.union1d(rows, np.argsort(-errors)[: _MAX_ROWS // 8])
        start = fit(rows, Z[rows][:, Z[rows].any(0)].astype(float))
        Z, _ = extend(X, start)
        Z[rows] = start.Z
    order = np.argsort(-Z.sum(0), kind="stable")
    return start._replace(Z=Z[:, order], A=start.A[order])
