"""The search for a mixed table. Nothing here is compiled."""

import numpy as np
import pytest

from numpyro_ibp.core.layout import Layout, Link
from numpyro_ibp.search import mixed


@pytest.mark.parametrize("rows, width", [(400, 15), (100, 60)])
def test_a_dense_start_predicts_a_missing_view_about_as_the_true_law_does(rows, width):
    rng, sizes = np.random.default_rng(0), 0.8 ** np.arange(20)
    A = sizes[:, None] * rng.normal(size=(20, 3 * width)) / np.linalg.norm(sizes)
    truth = rng.normal(size=(rows, 20)) @ A + rng.normal(0, 0.05, (rows, 3 * width))
    X, seen = truth.copy(), slice(2 * width)
    X[::5, -width:] = np.nan
    layout = Layout.of([Link("real", view=j // width) for j in range(3 * width)])
    start = mixed.find(rng, layout, X, None, 64)
    covariance = A.T @ A + 0.05**2 * np.eye(3 * width)
    best = X[:, seen] @ np.linalg.solve(covariance[seen, seen], covariance[seen])
    ours, least = ((x - truth)[np.isnan(X)].std() for x in (start.held @ start.A, best))
    assert start.Z.all(0).sum() > 10 and ours < 2 * least
