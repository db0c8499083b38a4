"""The search for counts: a spectral start for a non-negative factorisation, made sparse.

`X` holds the positive counts and `missing` has ones in the missing cells. Both stay sparse.
"""

import numpy as np
from scipy import sparse

from numpyro_ibp.search.score import Matrix
from numpyro_ibp.search.spectral import leading, sparse_rotation
from numpyro_ibp.search.start import Start

_MAX_COUNTS = 2**18  # the search sees a sample of the rows of larger data
_LARGE = 50  # a median count above which multiplicative updates are too rough
_TRACES = 0.1, 0.03, 0.01, 0.003  # of a usual weight, below which weights are cut, in turn
_FRESH = 5  # passes for which the observed share of each cost is kept, since it moves slowly
_TINY = 1e-12  # keeps rates and costs off zero, far below one count


class Table:
    def __init__(self, X: sparse.csr_array, missing: sparse.csr_array) -> None:
        self.X = X
        self.missing = missing
        self.cells = X.tocoo().coords

    def like(self, values: Matrix) -> sparse.csr_array:
        return sparse.csr_array((values, self.X.indices, self.X.indptr), self.X.shape)

    def rates(self, H: Matrix, A: Matrix) -> Matrix:
        """H is rows by slots, and A columns by slots."""
        rates = np.empty(self.X.nnz)
        rows, columns = self.cells
        H = H.astype(np.float32)
        A = A.astype(np.float32)
        for first in range(0, len(rates), 2048):
            part = slice(first, first + 2048)
            rates[part] = np.vecdot(H.take(rows[part], 0), A.take(columns[part], 0))
        return rates + _TINY

    def row_costs(self, A: Matrix) -> Matrix:
        return np.maximum(A.sum(0) - self.missing @ A, _TINY)

    def column_costs(self, H: Matrix) -> Matrix:
        return np.maximum(H.sum(0) - self.missing.T @ H, _TINY)

    def fit(
        self, H: Matrix, A: Matrix, passes: int, features: bool = True, depths: bool = False
    ) -> None:
        """Multiplicative updates (Lee and Seung 2001). The last slot is the background.

        :param depths: whether the weights on the background are fitted too.
        """
        free = slice(None if depths else -1)
        for turn in range(passes):
            if not turn or (features and not turn % _FRESH):
                by_row = self.row_costs(A) / (A.sum(0) + _TINY)
                by_column = self.column_costs(H) / (H.sum(0) + _TINY) if features else 1
            pulls = self._ratios(H, A) @ A.astype(np.float32)
            H[:, free] *= (pulls / np.maximum(by_row * A.sum(0), _TINY))[:, free]
            H[H < _TINY] = 0
            if features:
                A *= self._ratios(H, A).T @ H.astype(np.float32)
                A[:] = np.maximum(A / np.maximum(by_column * H.sum(0), _TINY), _TINY)

    def _ratios(self, H: Matrix, A: Matrix) -> sparse.csr_array:
        return self.like((self.X.data / self.rates(H, A)).astype(np.float32))

    def refine(self, H: Matrix, A: Matrix, locked: bool) -> None:
        """A Newton step for each row and then each column, within their bounds.

        Large counts show the slightest misfit, which a sampler would patch with new features.
        """
        for own, other, by_rows in ((H, A, True), (A, H, False)):
            rates = self.rates(H, A)
            first, second = (self.like(self.X.data / rates**power) for power in (1, 2))
            first, second = (first, second) if by_rows else (first.T, second.T)
            slope = first @ other - (self.row_costs(A) if by_rows else self.column_costs(H))
            gram = np.stack([second @ (other * slot[:, None]) for slot in other.T])
            least = 0 * own if by_rows else own / 10
            free = (own > 0) | (not locked)
            for k in [*range(own.shape[1] - by_rows)] * 30:
                curvature = gram[k, :, k]
                step = np.divide(slope[:, k], curvature, out=0 * curvature, where=curvature > 0)
                step = np.maximum(step * free[:, k], least[:, k] - own[:, k])
                own[:, k] += step
                slope -= gram[k] * step[:, None]

    def thin(self, H: Matrix, A: Matrix) -> None:
        """Set to zero each weight that gains its row less than one nat."""
        rates = self.rates(H, A)
        costs = self.row_costs(A)
        rows, columns = self.cells
        for k in range(H.shape[1] - 1):
            part = np.minimum(H[rows, k] * A[columns, k], rates * (1 - 1e-6))
            gain = self.like(-self.X.data * np.log1p(-part / rates)).sum(1) - H[:, k] * costs[:, k]
            H[gain < 1, k] = 0
            rates -= part * (gain < 1)[rows]


def _scores(rng: np.random.Generator, table: Table, exposure: Matrix, limit: int) -> Matrix:
    """How much each row has of each direction that stands above the noise."""
    X = table.X
    missing = table.missing
    r = np.ones((X.shape[0], 1))
    c = np.ones((X.shape[1], 1))
    for _ in range(3):
        c = (X.sum(0)[:, None] + 0.5) / (table.column_costs(r) + 0.5)
        r = (X.sum(1)[:, None] + 0.5) / (table.row_costs(c) + 0.5)
    # Rare rows and columns have heavy-tailed residuals, unless their weights are held down.
    left, right = ((x + 0.2 * x.mean()) ** -0.5 for x in (r, c.T))
    B = sparse.csr_array((X + missing * r * c.T) * left * right)
    U, values, _ = leading(rng, B, limit + 1)
    # Two random halves of the counts differ by Poisson noise alone.
    null = table.like(2.0 * rng.binomial(X.data.astype(np.int64), 0.5) - X.data) * left * right
    edge = leading(rng, sparse.csr_array(null), 1)[1][0]
    rank = np.arange(1, len(values) + 1)
    room = np.maximum((1 - rank / X.shape[0]) * (1 - rank / X.shape[1]), _TINY)
    excess = ((B * B).sum() - np.cumsum(values**2)) / (room * (null * null).sum() + _TINY)
    above = values > 1.05 * edge * np.sqrt(np.maximum(excess, 1))
    scores = (U / left)[:, : np.flatnonzero(above).max(initial=0) + 1]
    if scores.shape[1] == 1:
        return scores[:, :0]
    # The background is the same in every row, so centring takes it out.
    scores /= exposure[:, None]
    U, values, _ = np.linalg.svd(scores - scores.mean(0), full_matrices=False)
    U = U[:, : len(values) - (values[-1] < 0.3 * np.linalg.svd(scores, compute_uv=False)[-1])]
    scores = U @ sparse_rotation(rng, U, 3)
    return np.maximum(scores - np.median(scores, axis=0), 0)[:, :limit]


def usual(amounts: Matrix) -> Matrix:
    """Each slot's mean amount, weighted by itself so that zeros and traces hardly count."""
    return (amounts**2).sum(0) / (amounts.sum(0) + _TINY)


def _with_background(H: Matrix, exposure: Matrix) -> Matrix:
    return np.column_stack([H, np.ones(len(H))]) * np.reshape(exposure, (-1, 1))


def _weights(H: Matrix, exposure: Matrix) -> tuple[np.ndarray, Matrix]:
    V = H[:, :-1] / np.reshape(exposure, (-1, 1))
    return V > 0, np.where(V > 0, V, 1)


def extend(X: sparse.csr_array, missing: sparse.csr_array, exposure: Matrix, start: Start) -> Start:
    """Z and V for these rows, with the features held."""
    table = Table(X, missing)
    A = np.vstack([start.A, start.offset]).T.copy()
    H = _with_background(np.tile(start.Z.mean(0), (X.shape[0], 1)), exposure)
    table.fit(H, A, 15, features=False)
    table.thin(H, A)
    Z, V = _weights(H, exposure)
    return start._replace(Z=Z, V=V)


def sample(rng: np.random.Generator, X: sparse.csr_array) -> np.ndarray | None:
    """The rows that a search sees, if not all."""
    if X.nnz <= 2 * _MAX_COUNTS or X.shape[0] <= 2000:
        return None
    return rng.permutation(X.shape[0])[: max(X.shape[0] * _MAX_COUNTS // X.nnz, 2000)]


def spectral(
    rng: np.random.Generator, table: Table, exposure: Matrix, limit: int
) -> tuple[Matrix, Matrix]:
    """A first H and A."""
    scores = _scores(rng, table, exposure, limit)
    H = _with_background(scores / (scores.mean(0) + _TINY) + 0.02, exposure)
    return H, (table.X.T @ H + 0.01) / (table.column_costs(H) + 0.01) / H.shape[1]


def find(
    rng: np.random.Generator,
    X: sparse.csr_array,
    missing: sparse.csr_array,
    exposure: Matrix,
    limit: int,
) -> Start:
    exposure = np.broadcast_to(exposure, X.shape[:1])
    if (rows := sample(rng, X)) is not None:
        start = find(rng, X[rows], missing[rows], exposure[rows], limit)
        return extend(X, missing, exposure, start)

    table = Table(X, missing)
    H, A = spectral(rng, table, exposure, limit)
    for passes in (60, 20, 20):
        table.fit(H, A, passes)
        table.thin(H, A)
    return finished(table, H, A, exposure)


def finished(table: Table, H: Matrix, A: Matrix, exposure: Matrix) -> Start:
    X = table.X
    if X.nnz and np.median(X.data) > _LARGE:
        # A slightly wider cone of features fits as well, with a trace of each in every row.
        # Larger counts show fainter traces.
        for trace in _TRACES[: 1 + max(int(np.log10(np.median(X.data))) - 3, 0)]:
            H[:, :-1] *= H[:, :-1] > trace * usual(H[:, :-1])
            for turn in range(30):
                table.refine(H, A, locked=turn < 20)
            table.thin(H, A)
    Z, V = _weights(H, exposure)
    counts = Z.sum(0)
    order = np.argsort(-counts)[: np.count_nonzero(counts)]
    Z = Z[:, order]
    V = V[:, order]
    unit = (Z * V).sum(0) / counts[order]
    # The mode has many exact zeros, which a sampler would take long to leave.
    A += 0.05 / (table.column_costs(H) + 1 / (A.mean(1, keepdims=True) + _TINY))
    return Start(Z, (A[:, order] * unit).T, A[:, -1], V / unit)


def without_weights(start: Start) -> Start:
    """The nearest start in which a row holds all of a feature or none."""
    Z = start.held > 0.5
    unit = ((Z * start.held).sum(0) + 1e-3) / (Z.sum(0) + 1e-3)
    return start._replace(Z=Z, V=None, A=start.A * unit[:, None])
