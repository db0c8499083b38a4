"""Planted mixed tables, views and batches."""

from typing import NamedTuple

import numpy as np
import pandas as pd

KINDS = ("real", "positive", "count", "binary", "ordinal", "nominal")


class Planted(NamedTuple):
    X: object
    Z: np.ndarray
    pattern: np.ndarray | None = None  # features by views
    batch: np.ndarray | None = None
    effects: np.ndarray | None = None  # of each batch but the first

    def partners(self, result):
        """For each planted feature, the fit's closest, and the correlation of their weights."""
        count, weights = self.Z.shape[1], np.asarray(result.weights)
        if not weights.size:
            return np.zeros(count, int), np.zeros(count)
        found = abs(np.corrcoef(self.Z.T, weights.T)[:count, count:])
        return found.argmax(1), found.max(1)

    def solved(self, result):
        """Every feature, at most one more, and each in just its own views."""
        places, correlations = self.partners(result)
        if correlations.min() < 0.9 or result.num_features > len(places) + 1:
            return False
        if self.pattern is None:
            return True
        return ((np.asarray(result.variance_explained())[places] > 0.01) == self.pattern).all()


def _column(rng, kind, Z, noise):
    hidden = Z @ rng.normal(size=(Z.shape[1], 4)) + rng.normal(0, noise, (len(Z), 4))
    y = hidden[:, 0] - hidden[:, 0].mean()
    if kind == "real":
        return 50 + 10 * y
    if kind == "positive":
        return np.maximum(np.exp(y / 2) - 0.5 * rng.integers(2), 0)
    if kind == "count":
        return rng.poisson(6 * np.exp(y / 2))
    if kind == "binary":
        return y > rng.normal(0, 0.5)
    if kind == "ordinal":
        codes = np.searchsorted(y.std() * np.array([-1, -0.2, 0.3, 1.2]), y)
        return pd.Categorical.from_codes(codes, ["none", "mild", "fair", "bad", "grave"], True)
    return np.array(["north", "east", "south", "west"])[(hidden - hidden.mean(0)).argmax(1)]


def planted_table(seed, rows=400, columns=30, features=4, noise=0.5):
    rng = np.random.default_rng(seed)
    Z = rng.random((rows, features)) < 0.3
    kinds = [KINDS[j % len(KINDS)] for j in range(columns)]
    table = {f"{kind}_{j}": _column(rng, kind, Z, noise) for j, kind in enumerate(kinds)}
    return Planted(pd.DataFrame(table), Z)


def planted_views(seed, rows=200, widths=(300, 40, 12), graded=False):
    """One feature in all views, one in two, and one in each. Some rows lack the second."""
    rng, pattern = np.random.default_rng(seed), np.vstack([[1, 1, 1], [1, 1, 0], np.eye(3)]) > 0
    Z = (rng.random((rows, 5)) < 0.3) * (rng.normal(size=(rows, 5)) if graded else 1)
    views = {}
    for name, width, on in zip(("genes", "proteins", "clinic"), widths, pattern.T, strict=True):
        A = rng.normal(size=(5, width)) * on[:, None]
        views[name] = pd.DataFrame(Z @ A + rng.normal(0, 0.5, (rows, width))).add_prefix(name[0])
    views["proteins"] = views["proteins"].sample(frac=0.9, random_state=seed)
    return Planted(views, Z, pattern)


def planted_batches(seed, model="gaussian", rows=300, columns=40):
    """Four features under a batch effect three times their size. The first follows the batches."""
    rng = np.random.default_rng(seed)
    batch = rng.integers(3, size=rows)
    Z = rng.random((rows, 4)) < np.column_stack(
        [np.array([0.1, 0.3, 0.7])[batch], np.full((rows, 3), 0.3)]
    )
    A, effects = rng.normal(size=(4, columns)), 3 * rng.normal(size=(3, columns))
    if model in ("sparse_coding", "factor_analysis"):
        Z = Z * rng.normal(size=Z.shape)
    if model == "poisson":
        effects /= 4
        X = rng.poisson((Z @ rng.gamma(0.5, 20, A.shape) + 5) * np.exp(effects[batch]))
    elif model == "binary":
        A, effects = rng.normal(size=(4, 3 * columns)), rng.normal(size=(3, 3 * columns))
        X = 1.0 * (Z @ A + effects[batch] + rng.normal(size=(rows, 3 * columns)) > 0)
    else:
        X = Z @ A + effects[batch] + rng.normal(0, 0.5, (rows, columns))
    return Planted(X, Z, None, np.array(["a", "b", "c"])[batch], effects[1:] - effects[0])
