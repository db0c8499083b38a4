"""The search, on kinds of data that differ from the headline cases in size, density and noise."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numpyro_ibp.search import linear
from tests import cases


def search(X, offset=True, max_features=128):
    return linear.find(np.random.default_rng(0), X, offset, max_features)


@pytest.mark.parametrize(
    "make",
    [
        partial(cases.flat, share=0.5),
        partial(cases.flat, rows=60, columns=500, features=6, share=0.3),
        partial(cases.flat, shape=lambda A: A / 4),
        partial(cases.buffet, rows=300, alpha=8.0),
        partial(cases.buffet, rows=12_000, alpha=2.0),
    ],
    ids=["dense", "wide", "faint", "crowded", "more rows than the search sees"],
)
def test_finds_every_feature(make):
    case = make(50)
    start = search(case.X)
    assert case.found(start.A).all()
    residual = case.X - start.Z @ start.A - start.offset
    assert residual.std() == pytest.approx(cases.NOISE, rel=0.1)
    assert start.noise_scale == pytest.approx(cases.NOISE, rel=0.05)


def test_with_half_the_cells_missing():
    case = cases.flat(51)
    assert case.found(search(cases.hide(case.X, 0.5)[0]).A).all()


def test_without_an_offset_it_takes_the_true_side():
    case = cases.flat(52, features=5, share=0.7)
    start = search(case.X, offset=False)
    assert sorted(map(tuple, start.Z.T)) == sorted(map(tuple, case.Z.T))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    rows=st.integers(1, 12),
    columns=st.integers(1, 6),
    levels=st.sampled_from([1, 2, 1000]),
    missing=st.sampled_from([0, 0.3, 0.95]),
    offset=st.booleans(),
    slots=st.integers(1, 4),
)
def test_degenerate_data_gives_a_valid_start(rows, columns, levels, missing, offset, slots):
    X = np.random.default_rng(rows).integers(levels, size=(rows, columns))
    start = search(cases.hide(X, missing)[0], offset, slots)
    assert start.Z.shape == (rows, len(start.A))
    assert len(start.A) <= slots
    assert all(
        np.isfinite(part).all() for part in (*start[:3], start.noise_scale, start.feature_scale)
    )
    assert min(start.noise_scale, start.feature_scale) > 0
