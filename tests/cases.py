"""Planted data with known features, shared by the tests and the benchmarks."""

from typing import NamedTuple

import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_ibp import IBP

NOISE = 0.5


class Case(NamedTuple):
    X: np.ndarray
    Z: np.ndarray
    A: np.ndarray
    threshold: float = 0.95

    def found(self, features):
        """For each true feature of ten rows or more: does a fitted one point its way?"""
        truth = self.A[self.Z.sum(0) >= 10]
        features = np.asarray(features)
        norms = np.outer(np.linalg.norm(truth, axis=1), np.linalg.norm(features, axis=1))
        return (abs(truth @ features.T) / norms).max(1, initial=0) > self.threshold


def _case(rng, Z, A, **options):
    return Case(Z @ A + NOISE * rng.standard_normal((len(Z), A.shape[1])), Z, A, **options)


def blocks(seed):
    """Four binary shapes, one in each quarter of a 6 × 6 image."""
    rng = np.random.default_rng(seed)
    images = np.zeros((4, 6, 6))
    images[0, :3, :3] = [[0, 1, 0], [1, 1, 1], [0, 1, 0]]
    images[1, :3, 3:] = [[1, 1, 1], [1, 0, 1], [1, 1, 1]]
    images[2, 3:, :3] = [[1, 0, 0], [1, 1, 0], [1, 1, 1]]
    images[3, 3:, 3:] = [[1, 1, 1], [0, 1, 0], [0, 1, 0]]
    return _case(rng, rng.random((100, 4)) < 0.5, images.reshape(4, 36), threshold=0.9)


def flat(seed, rows=1000, columns=100, features=20, share=0.2, shape=lambda A: A):
    rng = np.random.default_rng(seed)
    Z = rng.random((rows, features)) < share
    return _case(rng, Z, shape(rng.standard_normal((features, columns))))


def positive(seed):
    return flat(seed, shape=abs)


def buffet(seed, rows=1000, alpha=4.0):
    rng = np.random.default_rng(seed)
    Z = np.zeros((rows, 0), bool)
    for n in range(rows):
        Z[n] = rng.random(Z.shape[1]) < Z.sum(0) / (n + 1)
        new = np.zeros((rows, rng.poisson(alpha / (n + 1))), bool)
        new[n] = True
        Z = np.hstack([Z, new])
    return _case(rng, Z, rng.standard_normal((Z.shape[1], 100)))


def hide(X, share=0.2, seed=0):
    """X with a random share of its cells set to NaN, and which those are."""
    hidden = np.random.default_rng(seed).random(X.shape) < share
    return np.where(hidden, np.nan, X), hidden


def textbook(X, noise=dist.Normal, slots=32):
    """The linear-Gaussian model as a user would write it, or with another law for the noise."""
    rows, columns = X.shape
    alpha = numpyro.sample("alpha", dist.Gamma(1.0, 1.0))
    Z = numpyro.sample("Z", IBP(alpha, num_rows=rows, truncation=slots))
    A = numpyro.sample("A", dist.Normal(0, 1).expand([slots, columns]).to_event(2))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1.0))
    numpyro.sample("X", noise(Z @ A, sigma).to_event(2), obs=X)
