"""The search for counts in rows of unknown depth, at the cost of the stored cells.

A row's depth is its weight on the background. Its weights on the features follow the depth too, but
each varies for reasons of its own.
"""

import numpy as np
from scipy import sparse

from numpyro_ibp.search import counts
from numpyro_ibp.search.counts import Table
from numpyro_ibp.search.score import Matrix
from numpyro_ibp.search.start import Start

_WEIGHT_VARIANCE = 0.5  # about 1, as under a shape of 2, which is the middle of its prior
_LEAST_VARIANCE = 0.15**2  # of depths that matter; the model's own least is 0.1²
BEYOND_CHANCE = 5.0  # standard errors


def totals(
    X: sparse.csr_array, missing: sparse.csr_array, exposure: Matrix
) -> tuple[Matrix, Matrix]:
    """Each row's total, and what the average row would have in its observed cells."""
    columns = (X.sum(0) + 0.1) / np.maximum(exposure.sum() - exposure @ missing, exposure.min())
    return X.sum(1) + 1, exposure * np.maximum(columns.sum() - missing @ columns, 0) + 1


def evened(H: Matrix, A: Matrix, exposure: Matrix) -> tuple[Matrix, Matrix]:
    """Features that carry some background fit as well, if their holders seem shallower for it.

    Each gives it back, as far as it has any, until the depths do not depend on who holds it. A is
    slots by columns, and the last slot is the background.
    """
    H = H.copy()
    A = A.copy()
    weights = H / exposure[:, None]
    holds = (H[:, :-1] > 0) - (H[:, :-1] > 0).mean(0)
    carried = np.linalg.lstsq(holds.T @ weights[:, :-1], -holds.T @ weights[:, -1])[0]
    carried = carried.clip(0, np.quantile(A[:-1] / A[-1], 0.1, axis=1))
    H[:, -1] += H[:, :-1] @ carried
    A[:-1] = np.maximum(A[:-1] - np.outer(carried, A[-1]), 0.02 * A[:-1])
    return H, A


def log_weights(held: Matrix) -> tuple[np.ndarray, Matrix]:
    """Who clearly holds each feature, and their standardised logs. Small weights are errors."""
    Z = held > 0.3
    logs = np.log(np.where(Z, held, 1))
    logs = Z * (logs - logs.sum(0) / np.maximum(Z.sum(0), 1))
    return Z, logs / (np.sqrt((logs**2).sum(0) / np.maximum(Z.sum(0), 1)) + 1e-12)


def correlated(products: float, count: float) -> bool:
    return bool(products > max(0.2 * count, BEYOND_CHANCE * np.sqrt(count)))


def rise_together(held: Matrix) -> bool:
    """Whether a row's weights, each of mean 1 where it is held, rise and fall together."""
    Z, logs = log_weights(held)
    pairs = np.triu_indices(held.shape[1], 1)
    return correlated((logs.T @ logs)[pairs].sum(), (1.0 * Z.T @ Z)[pairs].sum())


def _depths(table: Table, H: Matrix, A: Matrix, exposure: Matrix, learn: bool) -> Matrix:
    """What each row's slots agree on. :param learn: whether each slot's unit is yet to be found."""
    amounts = H / exposure[:, None]
    trust = H * table.row_costs(A)  # the counts that each slot has in each row
    trust[:, :-1] /= 1 + _WEIGHT_VARIANCE * trust[:, :-1]
    depths = np.ones(len(H))
    for _ in range(5 if learn else 1):
        units = (amounts.sum(0) + 1e-12) / (depths @ (H > 0) + 1e-12) if learn else 1
        # One count's worth of belief in a depth of 1 serves a row that has none.
        depths = ((trust * amounts / units).sum(1) + 1) / (trust.sum(1) + 1)
        depths /= depths.mean() if learn else 1
    return depths


def _excess(table: Table, start: Start, exposure: Matrix) -> float:
    """The overdispersion φ, from E x(x − 1) = rate² + φ · rate."""
    H = np.column_stack([start.held, np.ones(len(exposure))]) * exposure[:, None]
    A = np.vstack([start.A, start.offset])
    squares = ((H.T @ H) * (A @ A.T)).sum() - (
        Table(table.missing, table.X).rates(H, A.T) ** 2
    ).sum()
    x = table.X.data
    return float((x @ (x - 1) - squares) / (x.sum() + 1))


def _factors(
    rng: np.random.Generator, table: Table, exposure: Matrix, limit: int
) -> tuple[Matrix, Matrix]:
    """H and A, with a free weight on the background."""
    H, A = counts.spectral(
        rng, table, exposure * np.divide(*totals(table.X, table.missing, exposure)), limit
    )
    table.fit(H, A, 60, depths=True)
    # Until weights are cut, all slots are alike. The background is the one that no row lacks.
    shares = H * A.sum(0)
    shares /= shares.sum(1, keepdims=True) + 1e-12
    k = int(np.argmax(np.quantile(shares, 0.25, axis=0) / (counts.usual(shares) + 1e-12)))
    H[:, [k, -1]] = H[:, [-1, k]]
    A[:, [k, -1]] = A[:, [-1, k]]
    for _ in range(3):
        table.fit(H, A, 20, depths=True)
        table.thin(H, A)
        H, features = evened(H, A.T, exposure)
        A = features.T.copy()
    return H, A


def differ(
    rng: np.random.Generator,
    X: sparse.csr_array,
    missing: sparse.csr_array,
    exposure: Matrix,
    limit: int,
) -> tuple[bool, float]:
    """Whether the rows have depths beyond their exposures, and the overdispersion given those."""
    table = Table(X, missing)
    H, A = _factors(rng, table, exposure, limit)
    amounts = H / exposure[:, None]
    amounts /= (amounts.sum(0) + 1e-12) / (np.count_nonzero(amounts, axis=0) + 1e-12)
    # A row with no feature has only Poisson noise about the background, unless it has a depth.
    empty = ~H[:, :-1].any(1)
    found = X.sum(1)[empty]
    expected = (exposure * table.row_costs(A)[:, -1])[empty]
    expected *= found.sum() / (expected.sum() + 1e-12)
    excess = ((found - expected) ** 2 - expected).sum()
    squares = (expected**2).sum()
    uneven = excess > max(
        _LEAST_VARIANCE * squares, BEYOND_CHANCE * np.sqrt(2 * squares + found.sum())
    )
    # Where features fill all the slots, some of them would also be spent on totals that differ.
    varied = np.log(np.divide(*totals(X, missing, exposure))).var() > _LEAST_VARIANCE
    found = uneven or rise_together(amounts) or (varied and H.shape[1] > limit)
    return bool(found), float(_finished(table, H, A, exposure).noise_scale)


def _finished(table: Table, H: Matrix, A: Matrix, exposure: Matrix) -> Start:
    depths = _depths(table, H, A, exposure, learn=True)
    exposure = exposure * depths
    A[:, -1] *= H[:, -1].sum() / exposure.sum()
    H[:, -1] = exposure
    table.fit(H, A, 10)
    table.thin(H, A)
    start = counts.finished(table, H, A, exposure)
    excess = max(_excess(table, start, exposure), 0.01)
    return start._replace(row_factor=depths[:, None], noise_scale=excess)


def extend(X: sparse.csr_array, missing: sparse.csr_array, exposure: Matrix, start: Start) -> Start:
    """Z, V and the depths for these rows, with the features held."""
    table = Table(X, missing)
    A = np.vstack([start.A, start.offset]).T.copy()
    H = np.outer(exposure * np.divide(*totals(X, missing, exposure)), [*start.Z.mean(0), 1])
    table.fit(H, A, 20, features=False, depths=True)
    table.thin(H, A)
    depths = _depths(table, H, A, exposure, learn=False)
    return counts.extend(X, missing, exposure * depths, start)._replace(row_factor=depths[:, None])


def find(
    rng: np.random.Generator,
    X: sparse.csr_array,
    missing: sparse.csr_array,
    exposure: Matrix,
    limit: int,
) -> Start:
    if (rows := counts.sample(rng, X)) is not None:
        return extend(
            X, missing, exposure, find(rng, X[rows], missing[rows], exposure[rows], limit)
        )
    table = Table(X, missing)
    return _finished(table, *_factors(rng, table, exposure, limit), exposure)
