"""A network from its containers to its results."""

import functools

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import roc_auc_score

from numpyro_ibp import Fit, fit
from numpyro_ibp.data.graphs import read_graph
from tests import networks
from tests.fits import quiet

SHORT = {"num_warmup": 60, "num_samples": 60, "num_chains": 2}


@functools.cache
def fitted():
    """Two of four groups link only to each other. The last node has no link, and 20 are new."""
    case = networks.binary(networks.communities(0, 220, 24, across=True, count=4))
    names, links = [f"n{i}" for i in range(220)], case.X.toarray()
    links[199] = links[:, 199] = 0
    hidden = np.triu(np.random.default_rng(0).random((200, 200)) < 0.1)
    whole = pd.DataFrame(links, names, names)
    X = whole.iloc[:200, :200].mask(hidden | hidden.T)
    return case, whole, X, quiet(X, "network", **SHORT)


def test_it_finds_the_groups_and_how_they_link():
    case, _, _, result = fitted()
    case, stable = case._replace(Z=case.Z[:200]), result.stable()
    assert case.solved(stable) and list(stable.assignments.index[:2]) == ["n0", "n1"]
    W = stable.affinities[np.ix_(*[case.partners(stable)[0]] * 2)]
    expected = np.eye(4)[[1, 0, 2, 3]] > 0
    assert W[expected].min() > 5 * W[~expected].max()
    assert stable.summary().variance_explained.min() > 0.01
    assert result.plot_adjacency().images[0].get_array().sum() == np.nansum(fitted()[2])


def test_it_predicts_hidden_pairs():
    _, whole, X, result = fitted()
    truth, hidden, chances = (
        whole.to_numpy()[:200, :200],
        np.triu(X.isna(), 1),
        result.impute().to_numpy(),
    )
    assert (chances == chances.T).all() and not chances.diagonal().any()
    assert roc_auc_score(truth[hidden], chances[hidden]) > 0.77
    assert abs(chances[hidden].mean() - truth[hidden].mean()) < 0.02
    np.testing.assert_allclose(
        result.predict([3, 9, 4], [7, 2, 4]), chances[[3, 9, 4], [7, 2, 4]], 1e-4
    )
    for only, pairs in ((True, hidden), (False, np.triu(X != 1, 1))):
        best = result.missing_links(5, unknown_only=only)
        np.testing.assert_allclose(best.probability, np.sort(chances[pairs])[:-6:-1], 1e-4)
        assert X.loc[best.source[0], best.target[0]] != 1
    drawn = result.sample_predictive(2)
    assert (drawn == drawn.mT).all() and abs(drawn.mean() / truth.mean() - 1) < 0.1


def test_new_nodes_saving_and_resuming(tmp_path):
    case, whole, _, result = fitted()
    result.save(tmp_path / "fit")
    loaded, places = Fit.load(tmp_path / "fit"), case._replace(Z=case.Z[:200]).partners(result)[0]
    np.testing.assert_array_equal(loaded.affinities, result.affinities)
    new = whole.iloc[200:, 199::-1]
    assert ((loaded.transform(new).to_numpy()[:, places] > 0.5) == case.Z[200:]).mean() > 0.93
    assert loaded.given(new).impute().shape == (20, 200) and np.isfinite(loaded.score(new)).all()
    with pytest.raises(ValueError, match="whole number from 0 to 1,"):
        loaded.transform(2 * new)
    assert loaded.resume(10, progress_bar=False).traces["alpha"].shape == (2, 70)


@pytest.mark.slow
def test_directed_counts_and_a_random_graph():
    case = networks.communities(1, 300, 30, across=True, directed=True, count=4)
    result = quiet(case.X, "network").stable()
    first, second = case.partners(result)[0][:2]
    assert (
        case.solved(result)
        and result.affinities[first, second] > 10 * result.affinities[second, first]
    )
    assert (
        not quiet(networks.rewired(networks.communities(1, heavy=True), 0), "network")
        .stable()
        .num_features
    )


def test_containers_give_the_same_matrix():
    graph = nx.les_miserables_graph()
    graph.add_node("nobody")
    table, expected = nx.to_pandas_adjacency(graph), read_graph(graph, None, None)
    assert list(expected[1].rows) == list(graph)
    matrix, half = table.to_numpy(), np.triu(table)
    for X, directed in (
        (table.iloc[:, ::-1], None),
        (sparse.coo_matrix(matrix), None),
        (matrix - 7 * np.eye(78), None),
        (half, False),
    ):
        np.testing.assert_array_equal(
            read_graph(X, directed, None)[0].toarray(), expected[0].toarray()
        )
    with pytest.warns(UserWarning, match="one side of its diagonal"):
        read_graph(half, None, None)


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (np.ones((3, 4)), {}, "must be a square adjacency matrix"),
        (pd.DataFrame(np.ones((2, 2)), ["a", "b"], ["a", "c"]), {}, r"labels differ.*\['b'\]"),
        (np.full((3, 3), -0.5), {}, "must be 0 or more"),
        (np.eye(3), {}, "no link"),
        (np.roll(np.eye(3), 1, 0), {"directed": False}, "not symmetric"),
        (np.ones((3, 3)), {"devices": 1}, "cannot be sharded"),
    ],
)
def test_a_bad_network_is_refused_with_its_cause(X, options, message):
    with pytest.raises(ValueError, match=message):
        fit(X, "network", **options)
