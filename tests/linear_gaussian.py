"""The linear-Gaussian model by brute force, for a few rows and slots."""

import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

from numpyro_ibp import FiniteIBP
from numpyro_ibp.approximate import power_ep
from numpyro_ibp.approximate.problem import Beliefs, Problem
from tests.oracles import all_matrices

NOISE, FEATURE = 0.6, 1.1


def log_likelihood(Z, X, noise=NOISE, feature=FEATURE):
    """log p(X | Z) from each column's covariance over the rows. Z may be a batch."""
    total = 0.0
    for x, seen in zip(np.asarray(X, float).T, ~np.isnan(X.T), strict=True):
        held, x = Z[..., seen, :], x[seen]
        covariance = feature**2 * held @ held.mT + noise**2 * np.eye(len(x))
        squares = np.linalg.solve(covariance, x) @ x
        total -= (np.linalg.slogdet(2 * np.pi * covariance)[1] + squares) / 2
    return total


def log_joints(prior, X, noise=NOISE):
    """log p(X, Z) for each of `all_matrices`."""
    matrices = all_matrices(*prior.event_shape)
    return np.array(prior.log_prob(matrices), float) + log_likelihood(matrices, X, noise)


def tiny(seed, rows=4, columns=5):
    """Data with two features."""
    rng = np.random.default_rng(seed)
    signal = (rng.random((rows, 2)) < 0.5) @ rng.normal(0, FEATURE, (2, columns))
    return signal + rng.normal(0, NOISE, signal.shape)


def posed(X, slots, seed, **options):
    """The problem at α = 1.5, and random beliefs."""
    rng, shape = np.random.default_rng(seed), (slots, X.shape[1])
    problem = Problem(jnp.nan_to_num(X), jnp.asarray(~np.isnan(X), float), 1.5, **options)
    start = rng.random((len(X), slots)), rng.normal(0, 0.1, shape), np.ones(shape), NOISE, FEATURE
    return problem, Beliefs(*(jnp.asarray(x, float) for x in start))


def marginal_errors(power, seeds):
    """For each data set, EP's mean absolute errors in E[Z Zᵀ] and E[Z A].

    The slots are exchangeable, so these are the marginals that say something about the data.
    """
    matrices, errors = all_matrices(4, 3), []
    shared = matrices @ matrices.mT
    smoothers = shared @ np.linalg.inv(shared + (NOISE / FEATURE) ** 2 * np.eye(4))
    for seed in seeds:
        X = tiny(seed)
        posterior = softmax(log_joints(FiniteIBP(1.5, num_rows=4, truncation=3), X))
        problem, beliefs = posed(X, 3, seed)
        state = power_ep.init(problem, beliefs)
        for _ in range(200):
            state = power_ep.step(problem, state, power)
        probs, mean = map(np.asarray, state.beliefs[:2])
        pairs = probs @ probs.T + np.diag((probs * (1 - probs)).sum(1))
        gaps = (
            pairs - shared.T @ posterior,
            probs @ mean - np.tensordot(posterior, smoothers, 1) @ X,
        )
        errors.append([abs(gap).mean() for gap in gaps])
    return np.array(errors)
