"""A table is read by its labels, whichever package made it, and results come back in its kind."""

import datetime
import functools
from decimal import Decimal

import anndata
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import handlers
from numpyro.infer import MCMC
from scipy import sparse

from numpyro_ibp import (
    IBP,
    CollapsedGaussian,
    Fit,
    GaussianFactors,
    IBPGibbs,
    PoissonFactors,
    fit,
    models,
)
from numpyro_ibp.data.containers import as_matrix, as_ratings
from numpyro_ibp.data.joining import in_columns, in_rows
from numpyro_ibp.data.tables import Labels, labels_of
from numpyro_ibp.estimator import IBPTransformer
from tests import cases, planted
from tests.fits import fitted, quiet

KINDS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    "xarray": lambda frame: xr.DataArray(frame.astype(float), dims=("image", "pixel")),
}
X = cases.blocks(0).X
FRAME = pd.DataFrame(X, [f"r{i}" for i in range(len(X))], [f"{j:03}" for j in range(X.shape[1])])
SHORT = {"num_warmup": 100, "num_samples": 100, "num_chains": 2}


def annotated(frame):
    return anndata.AnnData(frame.astype(float).rename(index=str))


@functools.cache
def fit_of(kind):
    return quiet(KINDS[kind](FRAME), **SHORT)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.sampled_from([*KINDS.values(), lambda frame: pa.RecordBatch.from_pandas(frame), annotated]),
    st.lists(st.sampled_from(["float64", "float32", "Int8", "UInt64"]), min_size=4, max_size=4),
    st.permutations(range(5)),
    st.permutations(range(4)),
)
def test_every_table_in_any_order_gives_one_matrix(make, dtypes, rows, columns):
    plain = np.where(np.eye(5, 4), np.nan, np.arange(20).reshape(5, 4))
    frame = pd.DataFrame(plain[rows], columns=list("abcd"))
    typed = frame.astype(dict(zip("abcd", dtypes, strict=True))).iloc[:, columns]
    found, _ = in_columns("X", *as_matrix("X", make(typed)), labels_of(frame))
    np.testing.assert_array_equal(found, plain[rows])


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_the_same_fit_in_its_own_kind(kind, tmp_path):
    plain, table = fitted("gaussian")[1], KINDS[kind](FRAME)
    fit_of(kind).save(tmp_path / "fit")
    backward = KINDS[kind](FRAME.iloc[:9, ::-1])
    for result in (fit_of(kind), Fit.load(tmp_path / "fit")):
        assert list(result.columns) == list(FRAME.columns)
        for ask in (
            lambda x, _: x.features,
            lambda x, _: x.assignments,
            lambda x, _: x.impute(),
            lambda x, _: x.covariance(),
            lambda x, new: x.transform(new),
        ):
            found = ask(result, backward)
            assert type(found) is type(table)
            np.testing.assert_array_equal(np.asarray(found), ask(plain, X[:9]))
        np.testing.assert_array_equal(np.asarray(result.score(backward)), plain.score(X[:9]))
        np.testing.assert_array_equal(np.asarray(result.offset), plain.offset)
        assert [list(x) for x in labels_of(result.impute())[:2] if x is not None] == [
            list(x) for x in labels_of(table)[:2] if x is not None
        ]
        assert list(result.to_arviz().posterior["column"]) == list(FRAME.columns)


def test_xarrays_axes_are_matched_by_name():
    table, result = KINDS["xarray"](FRAME[:36]), fit_of("xarray")
    xr.testing.assert_identical(result.transform(table.T), result.transform(table))
    assert result.transform(table).dims == ("image", "feature")


def test_the_wrong_columns_are_named_and_no_cell_at_all_gets_a_word():
    renamed = FRAME[:2].rename(columns={"007": 7})
    with pytest.raises(ValueError, match=r"lacks \['007'\] and has the unknown \[7\]"):
        fit_of("polars").transform(renamed)
    with pytest.warns(UserWarning, match="X_new has no observed cell"):
        fit_of("pandas").transform(FRAME[:2] * np.nan)


DECIMALS = pa.table({"a": [Decimal("1.5"), None], "b": pa.nulls(2), "c": [True, None]})


@pytest.mark.parametrize(
    "table",
    [
        DECIMALS,
        pl.from_arrow(DECIMALS),
        DECIMALS.to_pandas(types_mapper=pd.ArrowDtype),
        np.array([[1.5, pd.NA, 1], [None, pd.NA, np.nan]], object),
        list(np.ma.masked_equal([[1.5, -999, 1], [-999, -999, -999]], -999)),
    ],
)
def test_decimals_nulls_and_masked_rows(table):
    np.testing.assert_array_equal(as_matrix("X", table)[0], [[1.5, np.nan, 1], [np.nan] * 3])


@pytest.mark.parametrize("make", [pl.DataFrame, pa.table])
@pytest.mark.parametrize("odd", [datetime.date(2020, 1, 1), datetime.timedelta(1), "12"])
def test_a_column_that_is_not_numbers_is_named(make, odd):
    for run in (lambda X: quiet(X, "gaussian"), IBPTransformer().fit):
        with pytest.raises(TypeError, match=r"real numbers: \{'odd'"):
            run(make({"fine": [1.0], "odd": [odd]}))


def test_absent_cells_are_not_taken_for_ratings_nor_zeros_for_missing():
    stored = sparse.csr_matrix([[0, 4], [3, 0]])
    frame = pd.DataFrame(stored.toarray()).astype(pd.SparseDtype(int, 0))
    for form in (frame, pd.DataFrame.sparse.from_spmatrix(1.0 * stored), stored.tobsr((1, 1))):
        assert as_ratings("X", as_matrix("X", form, absent=np.nan)[0]).data.tolist() == [4, 3]
    for run in (lambda X: quiet(X, "ratings"), models.ratings, IBPTransformer("ratings").fit):
        with pytest.raises(ValueError, match="BSR, which pads with zeros"):
            run(stored.tobsr((2, 2)))
        with pytest.raises(ValueError, match="Only some columns"):
            run(frame.assign(more=1))
    with pytest.raises(ValueError, match="filled with NaN"):
        quiet(pd.DataFrame([[np.nan, 4], [3, np.nan]]).astype("Sparse[float]"), "poisson")


def test_what_follows_the_rows_is_matched_by_label():
    labels, depth = Labels(pd.Index(list("abc")), pd.Index(["x", "y"])), {"c": 3, "a": 1, "b": 2}
    more = pd.Series(depth | {"d": 4})
    for form in (pd.Series(depth), more, xr.DataArray(more), pd.Series([1, 2, 3]), [1, 2, 3]):
        assert list(in_rows("exposure", form, labels)) == [1, 2, 3]
    offset = pd.DataFrame({"y": depth, "x": 0})
    assert in_rows("offset", offset, labels).tolist() == [[0, 1], [0, 2], [0, 3]]
    with pytest.raises(ValueError, match=r"exposure .* lacks the rows \['b'\]"):
        in_rows("exposure", more.drop("b"), labels)
    with pytest.raises(ValueError, match="repeats a label"):
        in_rows("exposure", more.rename({"d": "a"}), labels)


def test_exposure_in_another_order_gives_the_same_fit():
    counts = planted.TEMPLATES["poisson"](0).X
    counts = pd.DataFrame(counts.toarray() if sparse.issparse(counts) else counts).iloc[:40, :20]
    depth = pd.Series(np.linspace(0.5, 2, 40))
    short = {"truncation": 4, "num_warmup": 4, "num_samples": 4, "num_chains": 1}
    one, other = (quiet(counts, "poisson", exposure=x, **short) for x in (depth, depth[::-1]))
    pd.testing.assert_frame_equal(one.impute(), other.impute())
    pd.testing.assert_series_equal(*(one.score(counts, exposure=x) for x in (depth, depth[::-1])))
    trace = handlers.trace(handlers.seed(models.poisson, 0)).get_trace(counts, exposure=depth[::-1])
    np.testing.assert_allclose(np.ravel(trace["X"]["fn"].exposure), depth)


MASKED = np.ma.masked_equal([[1, 0], [-999, 1], [0, 1]], -999)
PLAIN = MASKED.astype(float).filled(np.nan)


def forms_of(masked):
    plain = masked.astype(float).filled(np.nan)
    return [masked, list(masked), plain.tolist(), pd.DataFrame(plain), pl.DataFrame(plain)]


FORMS = forms_of(MASKED)


@pytest.mark.parametrize("name", sorted(models.TEMPLATES))
def test_the_templates_read_every_form(name):
    def observed(form):
        model = handlers.seed(getattr(models, name), 0)
        return handlers.trace(model).get_trace(form, truncation=2)["X"]["value"]

    def dense(X):
        return X.toarray() if sparse.issparse(X) else X

    masked = np.ma.hstack([MASKED, MASKED[:, :1]]) if name == "network" else MASKED
    for form in forms_of(masked):
        expected = observed(masked.astype(float).filled(np.nan))
        np.testing.assert_array_equal(dense(observed(form)), dense(expected))


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("law", [GaussianFactors, PoissonFactors])
def test_the_densities_read_every_form(law, validate):
    fn = law(np.ones((3, 1)), np.ones((1, 2)), 0.5, validate_args=validate)
    assert [fn.log_prob(form) for form in FORMS] == [fn.log_prob(PLAIN)] * len(FORMS)


def test_the_collapsed_density_reads_tables():
    fn, whole = CollapsedGaussian(np.ones((3, 1)), 0.5, 1.0), np.nan_to_num(PLAIN)
    for form in (
        whole.tolist(),
        pd.DataFrame(whole),
        pl.DataFrame(whole),
        pd.DataFrame(whole, dtype="Int8"),
    ):
        assert fn.log_prob(form) == fn.log_prob(whole)


def test_a_mask_that_reaches_the_sampler_is_refused():
    def model():
        Z = numpyro.sample("Z", IBP(1.0, num_rows=3, truncation=2))
        A = numpyro.sample("A", dist.Normal().expand((2, 2)).to_event(2))
        numpyro.sample("X", GaussianFactors(Z, A, 0.5), obs=MASKED)

    with pytest.raises(TypeError, match="masked array"):
        MCMC(IBPGibbs(model), num_warmup=1, num_samples=1).run(jax.random.key(0))


def test_the_transformer_reads_names_and_masks():
    step = IBPTransformer(**SHORT).fit(pd.DataFrame(X))
    np.testing.assert_array_equal(step.transform(pd.DataFrame(X).iloc[:, ::-1]), step.transform(X))
    hidden = np.eye(*X.shape, dtype=bool)
    masked = np.ma.masked_array(np.where(hidden, -999, X), hidden)
    np.testing.assert_array_equal(step.transform(masked), step.transform(masked.filled(np.nan)))


def test_the_transformer_passes_options_on():
    with pytest.raises(TypeError, match="overdispersed must be True or False, but got 'yes'"):
        IBPTransformer("poisson", overdispersed="yes").fit(np.ones((3, 2)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("column", "message"),
    [(np.nan, "have no observed cell"), (np.arange(100)[::-1] + 1001, "number its rows")],
)
def test_a_doubtful_column_is_named(column, message):
    with pytest.raises(UserWarning, match=rf"columns \['odd'\] of X {message}"):
        fit(FRAME.assign(odd=column), progress_bar=False)


def test_an_empty_column_gets_no_confident_value():
    levels = X + 100 * np.arange(36)
    levels[:, 5] = np.nan
    lower, upper = quiet(levels, **SHORT).impute_interval()
    assert lower[:, 5].max() < 1 and upper[:, 5].min() > 3499
    assert np.delete(upper - lower, 5, 1).max() < 4


@pytest.mark.parametrize("odd", ["identifier", "noise"])
def test_a_wide_column_does_not_hide_the_features(odd):
    case, rng = cases.flat(0, rows=300, columns=29, features=4, share=0.3), np.random.default_rng(0)
    column = rng.permutation(300) if odd == "identifier" else rng.normal(0, 1000, 300)
    result = quiet(np.column_stack([case.X, column]), num_warmup=60, num_samples=40, num_chains=2)
    assert case.found(result.features[:, :-1]).all() and result.num_features == 4


def test_too_many_slots_are_refused_at_once():
    with pytest.raises(ValueError, match="with 100000 slots would need about"):
        quiet(X, truncation=100_000)
