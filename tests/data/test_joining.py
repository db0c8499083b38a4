"""Rows are joined only on labels that somebody chose, and containers are read as meant."""

import datetime
import decimal

import anndata
import mudata
import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray
from scipy import sparse

from numpyro_ibp.data import graphs
from numpyro_ibp.data.containers import as_data, as_matrix
from numpyro_ibp.data.covariates import like, read_design
from numpyro_ibp.data.joining import cells_at, in_rows
from numpyro_ibp.data.schema import as_tables, read_like, read_schema
from numpyro_ibp.data.tables import Labels
from numpyro_ibp.models import TEMPLATES
from numpyro_ibp.results import archive
from numpyro_ibp.results.tables import read_tables, write_tables

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(RNG.normal(size=(30, 3)), columns=list("abc"))
SHUFFLED = Labels(pd.Index(RNG.permutation(30)))


@pytest.mark.parametrize(
    "other",
    [
        TABLE.set_axis(range(1, 31)),
        TABLE[:25],
        TABLE[:25].set_axis(range(1, 26)),
        TABLE.set_axis(range(5, 35)),
    ],
)
@pytest.mark.parametrize("hold", [lambda x: x, lambda x: anndata.AnnData(x.rename(index=str))])
def test_views_are_not_joined_on_a_default_index(other, hold):
    with pytest.raises(ValueError, match=r"has the default index.*named column of identifiers"):
        read_schema({"one": hold(TABLE), "two": hold(other)})


def test_views_are_joined_on_a_named_index_or_on_rows_cut_from_a_default_one():
    named = TABLE.rename_axis("sample")
    for whole, part in ((named, named[:25]), (TABLE, TABLE.sample(20, random_state=0))):
        cells = read_schema({"one": whole, "two": part}).cells
        np.testing.assert_array_equal(cells[:, 3:], part.reindex(whole.index))


def test_companions_without_labels_go_by_position():
    expected = read_design(TABLE.to_numpy(), Labels(), 30)[0]
    np.testing.assert_allclose(
        read_design(xarray.DataArray(TABLE.to_numpy()), SHUFFLED, 30)[0], expected
    )
    np.testing.assert_allclose(
        read_design(xarray.DataArray(TABLE), SHUFFLED, 30)[0], expected[SHUFFLED.rows]
    )
    with pytest.raises(ValueError, match="has the default index"):
        in_rows("exposure", TABLE.a, Labels(pd.RangeIndex(20)))


def test_integers_name_nodes_and_are_refused_where_they_could_be_either():
    labels, shape = SHUFFLED._replace(columns=SHUFFLED.rows), (30, 30)
    names = SHUFFLED.rows[[3, 4]]
    np.testing.assert_array_equal(
        cells_at(names, names, labels, shape, None, nodes=True), [[3, 4]] * 2
    )
    np.testing.assert_array_equal(cells_at(names, names, labels, shape, "label"), [[3, 4]] * 2)
    np.testing.assert_array_equal(cells_at(names, names, labels, shape, "position"), [names] * 2)
    with pytest.raises(ValueError, match="may be positions or labels"):
        cells_at(names, names, labels, shape, None)
    with pytest.raises(ValueError, match=r"has \[30\], which X's labels lack"):
        cells_at(30, 0, labels, shape, None, nodes=True)
    text = Labels(TABLE.index, TABLE.columns)
    np.testing.assert_array_equal(
        cells_at([2, 5], ["c", "a"], text, (30, 3), None), [[2, 5], [2, 0]]
    )


def test_a_tuple_names_a_node():
    labels = graphs.read_graph(nx.grid_2d_graph(3, 3), None, None)[1]
    found = cells_at([(0, 1), (1, 1)], (2, 2), labels, (9, 9), None, nodes=True)
    np.testing.assert_array_equal(found, [[1, 4], [8, 8]])


def test_an_adjacency_table_with_only_its_columns_named():
    links = nx.to_numpy_array(nx.karate_club_graph())
    nodes = RNG.permutation(len(links))
    found, labels = graphs.read_graph(pd.DataFrame(links, columns=nodes), None, None)
    assert (np.nan_to_num(found.toarray()) == links).all() and list(labels.rows) == list(nodes)


def test_a_directed_graph_is_directed_even_if_every_link_is_returned():
    graph, network = nx.karate_club_graph(), TEMPLATES["network"]
    assert network.defaults(graph.to_directed(), {}) == {"directed": True}
    assert network.defaults(graph, {}) == {}


def test_whole_numbers_are_labels_where_no_slope_fits():
    batch, noise = np.arange(120) % 3 + 1, RNG.normal(size=(120, 20))
    effects = RNG.normal(size=(4, 20))
    C, design = read_design(batch, Labels(), 120, noise + effects[batch])
    assert design.terms == ["0=2", "0=3"]
    np.testing.assert_allclose(C, read_design(batch.astype(str), Labels(), 120)[0])
    np.testing.assert_allclose(like([2.0, 3.0], design, Labels(), 2), C[1:3])
    assert read_design(batch, Labels(), 120, noise + np.outer(batch, effects[0]))[1].terms == ["0"]


@pytest.mark.parametrize("value", [0, 1, "east", True, False])
def test_a_constant_covariate_warns_and_has_no_effect(value):
    with pytest.warns(UserWarning, match="'same.*are constant"):
        C, design = read_design(TABLE.assign(same=value, too=3), Labels(), 30)
    np.testing.assert_allclose(C[:, :3], read_design(TABLE, Labels(), 30)[0], atol=1e-12)
    assert abs(design.whitener[3:]).max() < 1e-12


def test_the_index_that_pandas_stores_in_arrow_is_no_data():
    shuffled = TABLE.set_axis(SHUFFLED.rows)
    arrow = pa.Table.from_pandas(shuffled)
    for X in (arrow, pl.from_arrow(arrow), pa.Table.from_pandas(shuffled.rename_axis("id"))):
        np.testing.assert_array_equal(as_matrix("X", X)[0], TABLE)
        assert list(read_schema(X).kinds) == list("abc")
    with pytest.raises(ValueError, match="indexes that differ"):
        read_schema({"one": arrow, "two": arrow.take(np.arange(30)[::-1])})


def test_arrows_dictionaries_come_back_as_they_were():
    grade = pd.Categorical(["mid", "hi", None, "lo"], ["lo", "mid", "hi", "top"], ordered=True)
    table = pd.DataFrame({"grade": grade, "site": pd.Categorical([7, 3, 5, 3])})
    schema = read_schema(pa.Table.from_pandas(table))
    assert schema.variables[0][:2] == ("ordinal", ["lo", "mid", "hi"])
    pd.testing.assert_frame_equal(as_tables(schema, schema.cells).to_pandas(), table)


def test_results_keep_their_shape_in_polars_and_arrow():
    assert Labels(kind="pyarrow").on(np.zeros((5, 0)), "row", "feature").num_rows == 5
    square = np.asfortranarray(RNG.normal(size=(3, 3)))
    found = Labels(None, list("abc"), "polars").on(square, "row", "column")
    np.testing.assert_array_equal(found.to_numpy(), square)
    assert read_schema(
        pl.DataFrame({"x": pl.Series(list("cabcab"), dtype=pl.Categorical)})
    ).kinds == {"x": "nominal"}


def test_a_layer_is_read_where_a_modality_has_it_and_samples_are_not_views():
    first, second = (anndata.AnnData(TABLE.rename(index=str).add_prefix(k)) for k in "pq")
    first.layers["counts"] = 2 * first.X
    with mudata.set_options(pull_on_update=False):
        data = mudata.MuData({"one": first, "two": second})
        stacked = mudata.MuData({"one": first[:10].copy(), "two": first[10:].copy()}, axis=1)
    schema = read_schema(data, layer="counts")
    np.testing.assert_array_equal(schema.cells, np.hstack([2 * TABLE, TABLE]))
    np.testing.assert_array_equal(read_like("X_new", data, schema, None).cells, schema.cells)
    with pytest.raises(ValueError, match="No view of X has a layer 'raw'"):
        read_schema(data, layer="raw")
    with pytest.raises(ValueError, match="axis=1"):
        read_schema(stacked)


def test_a_truth_value_that_is_stored_twice_is_one():
    X = sparse.coo_array(([True] * 3, ([0, 0, 1], [1, 1, 0])))
    for found in (as_matrix("X", X)[0], as_data("X", X).astype(float)):
        np.testing.assert_array_equal(found.toarray(), X.toarray())
    assert X.nnz == 3


@pytest.mark.parametrize(
    "levels",
    [
        pd.period_range("2020-01", periods=3, freq="M"),
        pd.to_timedelta([1, 2, 10**15 + 1]),
        [decimal.Decimal(x) for x in ("0.1", "0.25", "3")],
        [datetime.time(hour) for hour in (8, 12, 18)],
    ],
    ids=["period", "duration", "decimal", "time of day"],
)
def test_categories_keep_their_type_in_a_file(levels, tmp_path):
    table = pd.DataFrame({"x": pd.Categorical.from_codes(np.arange(12) % 3, levels)})
    schema = read_schema(table)
    archive.write(tmp_path / "file", "fit", write_tables(schema.labels()) | {"labels": None})
    loaded = archive.read(tmp_path / "file", "fit", read_tables).schema
    assert as_tables(loaded, loaded.cells).equals(table)
    np.testing.assert_array_equal(read_like("X_new", table, loaded, None).cells, schema.cells)
