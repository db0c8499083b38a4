"""Mixed tables, views and covariates on their way in and out. Nothing here samples."""

import anndata
import mudata
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from numpyro_ibp import fit
from numpyro_ibp.data.covariates import like, read_design
from numpyro_ibp.data.schema import as_tables, read_like, read_schema
from numpyro_ibp.data.tables import Labels
from numpyro_ibp.models.mixed import standardised
from tests.tables import planted_table

TABLE = planted_table(2, 60, 6).X
TYPED = pd.DataFrame(
    {
        "small": np.array([0, 3, 250, 7], np.uint8),
        "nullable": pd.array([1, None, 5, 9], "Int64"),
        "single": np.array([-0.1, np.nan, 2.5, 1], np.float32),
        "flag": pd.array([True, None, False, True], "boolean"),
        "objects": [True, None, False, False],
        "text": pd.array(["007", None, "b", "c"], "string"),
        "grade": pd.Categorical(["lo", "hi", None, "mid"], ["lo", "mid", "hi", "top"], True),
        "bins": pd.cut([1, 5, 9, 9], 3),
    },
    index=list("wxyz"),
)


def seen_by_the_sampler(X, kinds=None):
    schema = read_schema(X, kinds)
    matrix, _, arguments = standardised(schema.matrix(), schema)
    return matrix, arguments["layout"]


def test_kinds_come_from_the_types():
    kinds = read_schema(TABLE).kinds
    assert kinds == {name: name.split("_")[0] for name in TABLE}
    assert list(read_schema(TYPED).kinds.values()) == [
        *("count", "count", "real", "binary", "binary", "nominal", "ordinal", "ordinal")
    ]


def test_kinds_are_overridden_by_column_by_view_and_by_a_list_of_labels():
    views, order = (
        {"a": TABLE.iloc[:, :3], "b": TABLE.iloc[:, 3:]},
        ["west", "east", "south", "north"],
    )
    schema = read_schema(views, {"a": "real", "count_2": "positive", "b": {"nominal_5": order}})
    assert list(schema.kinds["a"].values()) == ["real", "real", "positive"]
    assert schema.variables[-1][:2] == ("ordinal", order)
    with pytest.warns(UserWarning, match="has no order, so it is taken as nominal"):
        assert read_schema(TABLE, {"nominal_5": "ordinal"}).kinds["nominal_5"] == "nominal"


@pytest.mark.parametrize("make", [lambda x: x, pl.from_pandas, pa.Table.from_pandas])
def test_a_table_comes_back_in_its_own_types(make):
    table = (
        make(TYPED.drop(columns="bins").reset_index(drop=True))
        if make.__name__ != "<lambda>"
        else TYPED
    )
    schema = read_schema(table)
    back = as_tables(schema, schema.cells)
    if isinstance(table, pa.Table):
        assert (
            back.to_pydict() == table.to_pydict()
            and back.schema.types[:5] == table.schema.types[:5]
        )
    else:
        assert back.equals(table) and list(back.dtypes) == list(table.dtypes)


def test_units_containers_and_the_order_of_levels_change_nothing():
    expected = seen_by_the_sampler(TABLE)
    levels = pd.Categorical(TABLE.nominal_5, ["west", "south", "unused", "north", "east"])
    for other in (
        TABLE.assign(real_0=TABLE.real_0 * 1.8 + 32, positive_1=TABLE.positive_1 / 1e6),
        TABLE.assign(nominal_5=levels, count_2=TABLE.count_2.astype(float)),
        TABLE.assign(nominal_5=TABLE.nominal_5.str[::-1], binary_3=TABLE.binary_3.astype(int)),
        pa.Table.from_pandas(TABLE),
    ):
        matrix, layout = seen_by_the_sampler(other)
        np.testing.assert_allclose(matrix, expected[0], atol=1e-5)
        assert layout == expected[1]


def test_views_are_joined_by_label_and_a_mudata_is_its_views():
    rng, names = np.random.default_rng(0), list("abcde")
    a, b = (pd.DataFrame(rng.normal(size=(5, 3)), names).add_prefix(k) for k in "pq")
    views = {"a": a.iloc[:4], "b": b.iloc[[4, 2, 0]]}
    expected = np.hstack([views[k].reindex(names) for k in views])
    np.testing.assert_array_equal(read_schema(views).cells, expected)
    with mudata.set_options(pull_on_update=False):
        data = mudata.MuData({k: anndata.AnnData(x) for k, x in views.items()})
    np.testing.assert_array_equal((schema := read_schema(data)).cells, expected)
    assert (
        list(back := as_tables(schema, schema.cells)) == ["a", "b"]
        and list(back["b"].index) == names
    )
    new = read_like("X_new", {"b": b.iloc[:2, ::-1]}, schema, None).cells
    assert np.isnan(new[:, :3]).all() and (new[:, 3:] == b.iloc[:2]).all(axis=None)


@pytest.mark.parametrize(
    ("X", "kinds", "message"),
    [
        (TABLE.assign(name=[f"p{i}" for i in range(60)]), None, "'name'.*different text in every"),
        (TABLE.assign(day=pd.Timestamp("2020")), None, "'day'.*datetime64"),
        (TABLE.assign(odd=[1.5, "n/a"] * 30), None, r"'odd'.*among text, such as \['n/a'\]"),
        (TABLE.assign(odd=[1.5, b"a"] * 30), None, "'odd'.*not only numbers or only text"),
        (TABLE.assign(odd=[f"{i % 20},5" for i in range(60)]), None, "'odd'.*numbers as or among"),
        (TABLE.assign(x=np.inf), None, "'x' of X is infinite"),
        (TABLE, {"real_0": "count"}, "'real_0'.*whole number"),
        (TABLE, {"nominal_5": "real"}, "'nominal_5'.*holds labels"),
        (TABLE, {"nominal_5": "binary"}, "has 4 values, more than 2"),
        (TABLE, {"nominal_5": ["east", "west"]}, "not among the known"),
        (TABLE, {"real": "real"}, r"kinds names \['real'\]"),
        (TABLE, {"real_0": "float"}, "A kind is one of"),
        (np.ones((5, 2)), None, "Every column of X is constant"),
        ({}, None, "has no view"),
        ({"age": [1, 2, 3]}, None, "make a DataFrame"),
        ({"a": np.eye(4), "b": np.eye(3)}, None, "not all have labels"),
        ({"a": TABLE, "b": TABLE.rename(index=str)}, None, "shares no row label"),
        ({"a": TABLE, "b": TABLE.iloc[[0, 0, 1]]}, None, "repeats the row labels"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(X, kinds, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(X, "mixed", kinds=kinds)


def test_other_templates_point_here():
    for X in (TABLE, {"a": np.eye(3)}, np.array([["a", "b"]])):
        with pytest.raises(TypeError, match='"mixed"'):
            fit(X, "gaussian")


def test_covariates_are_matched_by_label_and_whitened():
    rng, names = np.random.default_rng(0), pd.Index([f"s{i}" for i in range(30)])
    known = pd.DataFrame({"age": rng.normal(60, 9, 30), "site": list("cab") * 10}, names)
    C, design = read_design(known.sample(frac=1, random_state=0), Labels(names), 30)
    assert design.terms == ["age", "site=b", "site=c"]
    np.testing.assert_allclose(C.T @ C / 30, np.eye(3), atol=1e-10)
    np.testing.assert_allclose(read_design(known.assign(age=known.age * 12), Labels(), 30)[0], C)
    np.testing.assert_allclose(like(known.iloc[:2, ::-1], design, Labels(), 2), C[:2])
    for same in (known.site, known.site.to_numpy(), list(known.site), pl.Series(list(known.site))):
        np.testing.assert_allclose(
            read_design(same, Labels(), 30)[0], read_design(known[["site"]], Labels(), 30)[0]
        )
    with pytest.warns(UserWarning, match="collinear with the offset"):
        assert (
            np.linalg.matrix_rank(read_design(np.eye(3)[np.arange(30) % 3], Labels(), 30)[0], 1e-6)
            == 2
        )


@pytest.mark.parametrize(
    ("known", "message"),
    [
        (TABLE[["real_0"]].assign(twice=2 * TABLE.real_0), r"\['real_0', 'twice'\] are collinear"),
        (TABLE.real_0.where(TABLE.index != 7), "'real_0' of covariates is missing.*row 7"),
        (TABLE.real_0[5:], "lacks the rows"),
        (np.ones(7), "a row for each of the 60 rows"),
        ("batch", "must be an array or a table"),
    ],
)
def test_bad_covariates_are_refused(known, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(TABLE.iloc[:, :2], "gaussian", covariates=known)
