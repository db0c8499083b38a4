"""The template that `fit` takes when none is named."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from numpyro_ibp.fitting.choice import choose_template
from numpyro_ibp.fitting.placement import Placement
from tests import networks, planted

RNG = np.random.default_rng(0)
REAL, FLAGS = RNG.normal(size=(100, 12)), RNG.random((100, 12)) < 0.3
COUNTS, ANSWERS = planted.TEMPLATES["poisson"](0).X, RNG.integers(1, 6, (100, 12))
CODED = RNG.random((100, 12)) < 0.05
CASES = {
    "gaussian": [
        REAL,
        abs(REAL) * FLAGS,
        np.where(CODED & FLAGS, 999, REAL),
        (170 + 10 * REAL).round(),
        RNG.normal(size=(12, 12)),
        abs(REAL[:, :1] - REAL[:, 0]),  # distances
    ],
    "binary": [FLAGS, np.where(CODED, np.nan, FLAGS), RNG.random((40, 40)) < 0.3],
    "poisson": [COUNTS, RNG.poisson(0.05, (300, 50)), RNG.poisson(3, (100, 12))],
    "mixed": [
        ANSWERS,
        ANSWERS - 1,
        FLAGS + 1,
        2 * FLAGS - 1,
        np.where(CODED, 99, FLAGS),
        np.where(CODED, 999, RNG.poisson(3, (100, 12))),
        np.where(FLAGS, 999, REAL),
        np.hstack([REAL, FLAGS]),
    ],
    "network": [
        networks.communities(0, 100, 10).X.toarray(),
        0.3 * networks.communities(0, 100, 20, directed=True).X.toarray(),
    ],
}


def chosen(X, method="gibbs", **options):
    return choose_template(X, None, method, options, None, Placement(1)).name


@pytest.mark.parametrize(("name", "i"), [(k, i) for k, x in CASES.items() for i in range(len(x))])
def test_it_follows_the_numbers_in_any_container(name, i):
    X = CASES[name][i]
    X = 1.0 * (X.toarray() if sparse.issparse(X) else X)
    assert {chosen(x) for x in (X, X.tolist(), pd.DataFrame(X), sparse.csr_array(X))} == {name}


def test_it_follows_the_container():
    assert chosen(nx.karate_club_graph()) == "network"
    assert chosen({"a": REAL}) == chosen(pd.DataFrame(REAL).assign(site="east")) == "mixed"


def test_it_takes_one_that_has_the_method_and_the_options():
    assert chosen(FLAGS, "variational") == chosen(FLAGS, noise="robust") == "gaussian"
    assert chosen(FLAGS, "svi") == "binary" and chosen(REAL, kinds="real") == "mixed"
    assert chosen(FLAGS, exposure=2.0) == "poisson"
