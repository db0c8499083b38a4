"""Planted data for each template, shared by the tests and the benchmarks."""

import numpy as np
from scipy import sparse

from tests import cases
from tests.cases import Case


def _holders(rng, rows, features, share):
    return rng.random((rows, features)) < share


def sparse_coding(seed, rows=500, columns=40, features=8, share=0.25):
    rng = np.random.default_rng(seed)
    Z, A = _holders(rng, rows, features, share), rng.standard_normal((features, columns))
    noise = cases.NOISE * rng.standard_normal((rows, columns))
    return Case((Z * rng.standard_normal(Z.shape)) @ A + noise + 3, Z, A)


def loadings(seed, rows=100, columns=200, features=6):
    """Z has a row for each column. Returns the case and the true covariance."""
    rng = np.random.default_rng(seed)
    Z = _holders(rng, columns, features, 0.15)
    L, noise = Z * rng.standard_normal(Z.shape), rng.uniform(0.3, 0.7, columns)
    X = rng.standard_normal((rows, features)) @ L.T + noise * rng.standard_normal((rows, columns))
    return Case(X, Z, L.T), L @ L.T + np.diag(noise**2)


def factor_analysis(seed, **sizes):
    return loadings(seed, **sizes)[0]


def survey(seed, rows=600, items=5, features=4, correlation=0.45):
    """Answers from 1 to 6 on correlated scales. Returns the case and the scales' correlations."""
    rng = np.random.default_rng(seed)
    Z = np.repeat(np.eye(features, dtype=bool), items, 0)
    L = Z * rng.uniform(0.55, 0.85, (len(Z), 1)) * rng.choice([1, 1, -1], (len(Z), 1))
    between = correlation ** abs(np.subtract.outer(*[np.arange(features)] * 2))
    scores = rng.multivariate_normal(np.zeros(features), between, rows)
    hidden = scores @ L.T + np.sqrt(1 - (L**2).sum(1)) * rng.standard_normal((rows, len(Z)))
    return Case(np.clip(np.round(3.5 + 1.4 * hidden), 1, 6), Z, L.T), between


def parts(seed, rows=300, columns=80, features=6, signs=(1,)):
    rng = np.random.default_rng(seed)
    Z, Y = _holders(rng, rows, features, 0.3), _holders(rng, features, columns, 0.25)
    A = Y * rng.gamma(3, 0.6, Y.shape) * rng.choice(signs, Y.shape)
    noise = rng.uniform(0.3, 0.7, columns) * rng.standard_normal((rows, columns))
    return Case((Z * rng.gamma(4, 1 / 4, Z.shape)) @ A + noise + 2, Z, A)


def poisson(seed, rows=300, columns=60, features=6, level=3.0):
    rng = np.random.default_rng(seed)
    Z, A = _holders(rng, rows, features, 0.25), level * rng.gamma(0.5, 2, (features, columns))
    return Case(rng.poisson((Z * rng.gamma(3, 1 / 3, Z.shape)) @ A + level / 6), Z, A)


def binary(seed, rows=500, columns=80, features=5):
    rng = np.random.default_rng(seed)
    Z, A = _holders(rng, rows, features, 0.3), 1.2 * rng.standard_normal((features, columns))
    return Case(1 * (Z @ A - 0.3 + rng.standard_normal((rows, columns)) > 0), Z, A)


def ratings(seed, rows=600, columns=150, features=5):
    """A quarter of the cells are observed."""
    rng = np.random.default_rng(seed)
    Z = _holders(rng, rows, features, 0.35)
    A = rng.standard_normal((features, columns)) * _holders(rng, features, columns, 0.6)
    biases = 3 + 0.4 * rng.standard_normal((rows, 1)) + 0.4 * rng.standard_normal(columns)
    X = (Z * rng.standard_normal(Z.shape)) @ A + biases
    X += cases.NOISE * rng.standard_normal(X.shape)
    seen = np.nonzero(rng.random(X.shape) < 0.25)
    return Case(sparse.csr_array((X[seen], seen), X.shape), Z, A)


TEMPLATES = {
    f.__name__: f for f in (sparse_coding, factor_analysis, parts, poisson, binary, ratings)
}
