"""A column's kind, its codes for missing cells, and new cells that it never had."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from numpyro_ibp.data.codes import far_values
from numpyro_ibp.data.schema import as_tables, read_like, read_schema

RNG, ROWS = np.random.default_rng(0), 120
CLEAN = pd.DataFrame(
    {
        "answer": RNG.integers(1, 6, ROWS),
        "flag": RNG.integers(0, 2, ROWS),
        "height": RNG.normal(170, 8, ROWS).round(),
        "day": 738_949 + RNG.integers(20, size=ROWS),
        "visits": RNG.poisson(3, ROWS),
        "level": RNG.normal(size=ROWS).round(1),
    }
)


def test_whole_numbers_far_from_zero_are_real():
    assert list(read_schema(CLEAN).kinds.values()) == [
        "count",
        "binary",
        "real",
        "real",
        "count",
        "real",
    ]


@pytest.mark.parametrize("cells", [1, 4, 40, 90])
@pytest.mark.parametrize("code", [[9999], [-99], [998, 999], [-999, 999]])
def test_a_code_is_set_aside_and_named_however_often_it_occurs(code, cells):
    coded, expected = CLEAN.astype(float), CLEAN.astype(float)
    coded.iloc[:cells] = np.resize(code, cells)[:, None] * np.ones(6)
    expected.iloc[:cells] = np.nan
    with pytest.warns(UserWarning, match=rf"\[{code[0]}.* in 'answer'.*These {6 * cells} cells"):
        found = read_schema(coded)
    np.testing.assert_array_equal(found.cells, read_schema(expected).cells)
    assert found.kinds == read_schema(expected).kinds


@pytest.mark.parametrize(("name", "code"), [("answer", 9), ("answer", 50), ("height", 0)])
def test_a_nearer_or_unusual_code_is_known_by_its_repeats(name, code):
    assert list(far_values(np.append(CLEAN[name], [1.0 * code] * 5))) == [code]


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.lognormal(0, 2, ROWS),
        lambda rng: rng.poisson(rng.lognormal(-2, 1.5, ROWS)),
        lambda rng: rng.poisson(1 + 50 * (rng.random(ROWS) < 0.05)),
        lambda rng: rng.choice([0, 1, 10, 100], ROWS),
        lambda rng: rng.lognormal(3, 0.5, ROWS) * (rng.random(ROWS) < 0.4),
    ],
    ids=["heavy tail", "sparse counts", "rare group", "doses", "often zero"],
)
def test_honest_columns_seldom_lose_a_value(draw):
    rng = np.random.default_rng(0)
    assert sum(len(far_values(1.0 * draw(rng))) > 0 for _ in range(300)) <= 3


@pytest.mark.parametrize("name", ["level", "answer", "height"])
@pytest.mark.parametrize("form", ["text", "objects", "polars"])
def test_text_among_numbers_is_set_aside_and_named(name, form):
    table = CLEAN.astype({name: object if form == "objects" else str})
    table.loc[7, name] = "<0.1"
    with pytest.warns(UserWarning, match=rf"\['<0.1'\] in '{name}'"):
        found = read_schema(pl.from_pandas(table) if form == "polars" else table)
    expected = read_schema(CLEAN.assign(**{name: CLEAN[name].where(CLEAN.index != 7)}))
    np.testing.assert_array_equal(found.cells, expected.cells)
    assert found.kinds == expected.kinds
    np.testing.assert_array_equal(
        as_tables(found, found.cells).to_numpy(), as_tables(expected, expected.cells)
    )


def test_labels_that_look_like_numbers_stay_text():
    table = CLEAN.assign(site=CLEAN.answer.astype(str), code=[f"0{i % 30}" for i in range(ROWS)])
    schema = read_schema(table)
    assert schema.kinds["site"] == schema.kinds["code"] == "nominal"
    assert as_tables(schema, schema.cells).equals(table)


def test_one_new_cell_does_not_cost_a_batch():
    grades = ["none", "mild", "bad", "grave"]
    table = CLEAN.assign(
        age=RNG.integers(1, 80, ROWS),
        grade=pd.Categorical(RNG.choice(grades[:3], ROWS), grades, ordered=True),
        ward=pd.Categorical(RNG.choice(list("abc"), ROWS), list("abcd")),
    )
    fitted, new = read_schema(table), table[:12].astype({"age": float})
    expected = new.copy()
    for row, (name, value, read) in enumerate(
        [
            ("age", 37.5, 37.5),
            ("flag", 2, 1),
            ("grade", "grave", "bad"),
            ("ward", "d", np.nan),
            ("answer", 99, np.nan),
            ("visits", -1, np.nan),
        ]
    ):
        new.loc[row, name] = value
        expected[name] = expected[name].mask(expected.index == row, read)
    with pytest.warns(UserWarning, match=r"\[2\] in 'flag'.*\['grave'\] in 'grade', \['d'\] in"):
        found = read_like("X_new", new, fitted, None)
    np.testing.assert_array_equal(found.cells, read_like("X_new", expected, fitted, None).cells)
    assert as_tables(found, found.cells).age[0] == 37.5 and found.matrix()[0, 6] == 38
