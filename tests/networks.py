"""Planted networks."""

from typing import NamedTuple

import numpy as np
from scipy import sparse


class Planted(NamedTuple):
    X: sparse.csr_array
    Z: np.ndarray

    def partners(self, result):
        """For each planted community, the fit's closest, and the correlation of their holders."""
        count, found = self.Z.shape[1], np.asarray(result.assignments)
        if not found.size:
            return np.zeros(count, int), np.zeros(count)
        found = np.corrcoef(self.Z.T, found.T)[:count, count:]
        return found.argmax(1), found.max(1)

    def solved(self, result):
        return self.partners(result)[1].min() > 0.85 and result.num_features <= len(self.Z.T) + 1


def _links(rng, H, W, directed):
    """Poisson counts at the rates H W Hᵀ, drawn at a cost that follows the links."""
    ends, totals = [np.zeros((2, 0), int)], H.sum(0)
    for pair in zip(*np.nonzero(W), strict=True):
        count = rng.poisson(W[pair] * totals[list(pair)].prod() / (2 - directed))
        ends.append([rng.choice(len(H), count, p=H[:, k] / totals[k]) for k in pair])
    i, j = np.hstack(ends)
    X = sparse.csr_array((1.0 * (i != j), (i, j)), (len(H),) * 2)
    X.eliminate_zeros()
    return X if directed else X + X.T


def communities(seed, nodes=500, degree=30, heavy=False, across=False, directed=False, count=6):
    """Each node has one community, and a third of them another. A tenth of the links are random.

    With `across`, the first two link to each other and not within themselves.
    """
    rng = np.random.default_rng(seed)
    Z = np.eye(count, dtype=bool)[rng.integers(count, size=nodes)]
    Z |= np.eye(count, dtype=bool)[rng.integers(count, size=nodes)] & (rng.random((nodes, 1)) < 0.4)
    activity = (1 + rng.pareto(2.0, nodes)).clip(max=nodes**0.5) if heavy else np.ones(nodes)
    H, W = np.column_stack([Z, np.ones(nodes)]) * activity[:, None], np.eye(count + 1)
    if across:
        W[:2, :2] = [[0, 2], [0, 0]] if directed else [[0, 1], [1, 0]]
    inside = H.sum(0)[:-1] @ W[:-1, :-1] @ H.sum(0)[:-1]
    W[-1, -1] = inside / 9 / activity.sum() ** 2
    return Planted(_links(rng, H, W * 0.9 * degree * nodes / inside, directed), Z)


def binary(case):
    return case._replace(X=1.0 * (case.X > 0))


def rewired(case, seed):
    """A random graph with the same expected degrees (Chung and Lu 2002)."""
    degrees = case.X.sum(1)[:, None]
    return 1.0 * (
        _links(np.random.default_rng(seed), degrees, np.eye(1) / degrees.sum(), False) > 0
    )


BLOCK = np.arange(60) // 20
WITHIN = BLOCK[:, None] == BLOCK


def _symmetric(X):
    return np.triu(X, 1) + np.triu(X, 1).T


def blocks(seed):
    """Three clear blocks of 20 nodes."""
    return _symmetric(1.0 * (np.random.default_rng(seed).random((60, 60)) < 0.04 + 0.46 * WITHIN))


WEIGHTS = {
    "equal": lambda rng, X: 5 * X,
    "uniform": lambda rng, X: X * rng.uniform(0.5, 1.5, X.shape),
    "lognormal": lambda rng, X: X * rng.lognormal(size=X.shape),
    "one heavy": lambda rng, X: X * (1 + 999 * (X.cumsum().reshape(X.shape) == 7)),
    "faint everywhere": lambda rng, X: X + 0.01 * rng.random(X.shape),
    "similarities": lambda rng, X: rng.normal(0.4 + 0.2 * WITHIN, 0.08),
    "only in the weights": lambda rng, X: (rng.random(X.shape) < 0.4) * (1 + 9 * WITHIN),
}


def weighted(seed, name):
    return _symmetric(WEIGHTS[name](np.random.default_rng([seed, 1]), blocks(seed)))
