"""A network's weights become the same counts in any unit."""

import numpy as np
import pytest

from numpyro_ibp.data.graphs import read_graph, split
from numpyro_ibp.search.weights import as_counts, counted_like
from tests import networks

LINKS = networks.blocks(0)


def counted(X):
    counts, units = as_counts(read_graph(X, None, None)[0])
    return split(counts)[0].toarray(), units


@pytest.mark.parametrize("name", networks.WEIGHTS)
def test_the_unit_changes_no_count(name):
    X = networks.weighted(0, name)
    expected, units = counted(X)
    for unit in (1e-6, 0.1, 5, 7.3e4):
        found, own = counted(X * unit)
        np.testing.assert_array_equal(found, expected)
        np.testing.assert_allclose(own, np.multiply(units, unit))
    graph = read_graph(X, None, None)[0]
    again = counted_like(split(graph)[0], graph, as_counts(graph)[0])
    np.testing.assert_array_equal(again.toarray(), expected)


@pytest.mark.parametrize("name", ["equal", "uniform", "lognormal", "one heavy"])
def test_weights_that_say_nothing_leave_the_links(name):
    np.testing.assert_array_equal(counted(networks.weighted(0, name))[0], LINKS)


def test_poisson_counts_stay_as_they_are():
    X = networks.communities(0, 200).X.toarray()
    found, units = counted(X)
    assert X.max() > 2 and (found == X).all() and units == (0, 1)
