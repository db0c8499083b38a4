"""Planted features that last."""

import numpy as np
from scipy.optimize import linear_sum_assignment


def paths(rng, steps, count, on=0.02, off=0.04):
    Z = np.zeros((steps + 1, count), bool)
    for t in range(steps):
        Z[t + 1] = rng.random(count) < np.where(Z[t], 1 - off, on)
    return Z[1:]


def lasting(seed, steps=2000, columns=12, count=4, length=2.0):
    """X, Z and A, under unit noise."""
    rng = np.random.default_rng(seed)
    Z = paths(rng, steps, count)
    A = rng.normal(size=(count, columns))
    A *= length / np.linalg.norm(A, axis=1, keepdims=True)
    return Z @ A + rng.normal(size=(steps, columns)), Z, A


def wrong_steps(assignments, Z):
    """The share of each planted path that its match gets wrong. One with no match is all off."""
    found = np.column_stack([np.asarray(assignments) > 0.5, np.zeros(Z.shape, bool)])
    errors = (Z[:, :, None] != found[:, None]).mean(0)
    return errors[linear_sum_assignment(errors)]
