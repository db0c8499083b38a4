"""Planted features under noise that breaks the plain templates, for tests and benchmarks."""

from functools import partial

import numpy as np

from tests.cases import Case

NOISE = 0.5


def _real(change, weighted=False):
    """Six standard normal features of 40 columns, each in 30% of the rows."""

    def make(seed, rows=400, features=6):
        rng = np.random.default_rng(seed)
        Z, A = rng.random((rows, features)) < 0.3, rng.standard_normal((features, 40))
        mean = (Z * rng.standard_normal(Z.shape) if weighted else Z) @ A
        return Case(change(rng, mean, NOISE * rng.standard_normal(mean.shape)), Z, A, 0.9)

    return make


def _student(rng, mean, noise):
    return mean + NOISE * rng.standard_t(3, mean.shape)


def _columns(rng, mean, noise):
    return mean + noise / NOISE * np.linspace(0.15, 2, 40)


def _gross(rng, mean, noise):
    return np.where(rng.random(mean.shape) < 0.002, 999.0, mean + noise)


def _rows(rng, mean, noise):
    return mean + noise * rng.lognormal(0, 0.5, (len(mean), 1))


def _skewed(rng, mean, noise):
    return mean + NOISE * rng.exponential(1, mean.shape)


def _junk_rows(rng, mean, noise):
    return mean + noise * np.where(rng.random((len(mean), 1)) < 0.05, 8, 1)


def _correlated(rng, mean, noise):
    for j in range(1, 40):
        noise[:, j] = 0.6 * noise[:, j - 1] + 0.8 * noise[:, j]
    return mean + noise


def _dropouts(rng, mean, noise):
    return (mean + noise) * (rng.random(mean.shape) > 0.05)


def _proportional(rng, mean, noise):
    return mean + noise * (0.5 + 0.5 * abs(mean))


def _graded(seed, rows=400):
    """A row has from 0.6 to 1.4 of a feature."""
    case, rng = _real(lambda rng, mean, noise: noise)(seed, rows), np.random.default_rng([seed, 1])
    return case._replace(X=case.X + case.Z * rng.uniform(0.6, 1.4, case.Z.shape) @ case.A)


def _nothing(seed, rows=400):
    case = _real(lambda rng, mean, noise: rng.standard_t(4, mean.shape))
    return case(seed, rows, features=0)


def counts(seed, rows=150, known=None, size=20, depth=0.0):
    """About 2000 counts a row from six spiky features, or from six of the `known` ones."""
    rng = np.random.default_rng(seed)
    A = rng.dirichlet(np.full(96, 0.2), 6) if known is None else rng.permutation(known)[:6]
    Z = rng.random((rows, 6)) < 0.5
    Z[np.arange(rows), rng.integers(6, size=rows)] |= ~Z.any(1)
    held = Z * rng.gamma(2, 1, Z.shape)
    rate = 2000 * held / held.sum(1, keepdims=True) @ A * rng.lognormal(0, depth, (rows, 1))
    return Case(rng.poisson(rate * rng.gamma(size, 1 / size, rate.shape)), Z, A, 0.9)


def _depths(seed, rows=300):
    """A background and six features, in rows whose depth varies severalfold."""
    rng = np.random.default_rng(seed)
    Z, A = rng.random((rows, 6)) < 0.25, 6 * rng.gamma(0.5, 2, (6, 60))
    rate = (Z * rng.gamma(3, 1 / 3, Z.shape)) @ A + rng.gamma(2, 2, 60)
    return Case(rng.poisson(rate * rng.lognormal(0, 0.7, (rows, 1))), Z, A, 0.9)


def scaled_rows(seed, rows=300, share=0.3, spread=0.4, size=1e4, features=6):
    """A background and features without weights. One more feature could pass for the depths."""
    rng = np.random.default_rng(seed)
    Z, A = rng.random((rows, features)) < share, rng.gamma(0.5, 20, (features, 60))
    rate = (Z @ A + rng.gamma(2, 2.5, 60)) * rng.lognormal(0, spread, (rows, 1))
    return Case(rng.poisson(rate * rng.gamma(size, 1 / size, rate.shape)), Z, A, 0.9)


# Each with its template.
MISFITS = {
    "student": (_real(_student), "gaussian"),
    "columns": (_real(_columns), "gaussian"),
    "gross": (_real(_gross), "gaussian"),
    "counts": (counts, "poisson"),
    "nothing": (_nothing, "sparse_coding"),
    "rows": (_real(_rows), "gaussian"),
    "skewed": (_real(_skewed), "gaussian"),
    "junk_rows": (_real(_junk_rows), "gaussian"),
    "correlated": (_real(_correlated), "gaussian"),
    "dropouts": (_real(_dropouts), "gaussian"),
    "proportional": (_real(_proportional), "gaussian"),
    "graded": (_graded, "gaussian"),
    "weighted_student": (_real(_student, True), "sparse_coding"),
    "weighted_gross": (_real(_gross, True), "sparse_coding"),
    "depths": (_depths, "poisson"),
    "mild_depths": (partial(scaled_rows, spread=0.2), "poisson"),
    "rare_depths": (partial(scaled_rows, share=0.12), "poisson"),
    "varied_depths": (partial(scaled_rows, size=10), "poisson"),
}
