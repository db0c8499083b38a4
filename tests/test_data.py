"""Every form of the same numbers reads as the same matrix, or gets a clear error."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from numpyro_ibp.data.containers import as_matrix, as_ratings
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.models import TEMPLATES, scaling
from tests.fits import quiet

seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)
DTYPES = ["?", "u1", "i1", ">i4", "u8", "f2", "f4", ">f8", "g"]


@st.composite
def matrices(draw, shape=None):
    shape = shape or draw(st.tuples(st.integers(1, 7), st.integers(1, 5)))
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    values = rng.integers(draw(st.sampled_from([1, 2, 100])), size=shape)
    missing = rng.random(shape) < draw(st.sampled_from([0, 0.3, 0.9]))
    for axis in draw(st.sets(st.sampled_from([0, 1]))):
        missing.swapaxes(0, axis)[0] = True
    return values.astype(draw(st.sampled_from(DTYPES))), missing


def forms(values, missing):
    plain = np.where(missing, np.nan, values.astype(float))
    yield from (plain.tolist(), np.asfortranarray(plain), np.repeat(plain, 2, 1)[:, ::2])
    yield from (np.ma.masked_array(values, missing), np.where(missing, None, plain).tolist())
    yield from (jnp.asarray(plain), sparse.csc_matrix(plain), sparse.dok_array(plain))
    yield from (pd.DataFrame(plain).astype(kind) for kind in ("Int64", "Float32", object))
    yield pd.DataFrame(plain).astype("Int64").astype(object)
    if not missing.any():
        yield values


@seeded
@given(matrices(), st.sampled_from(["gaussian", "sparse_coding", "factor_analysis", "poisson"]))
def test_every_form_reaches_the_sampler_as_the_same_numbers(matrix, model):
    values, missing = matrix
    template, seen = TEMPLATES[model], []
    for form in forms(values, missing):
        before = repr(form)
        X = template.family.read("X", as_matrix("X", form)[0])
        X, units, _ = template.scaling(Observed(X), lambda x: [x])
        seen.append(X.toarray() if sparse.issparse(X) else X)
        assert repr(form) == before
        np.testing.assert_array_equal(seen[-1], seen[0])
    expected = np.where(missing, np.nan, values.astype(float))
    np.testing.assert_allclose(units.location + units.scale * seen[0], expected, atol=1e-4)


@seeded
@given(matrices(), st.sampled_from([1e-200, 1, 1e200]))
def test_moments_match_numpy_however_the_rows_are_split(matrix, factor):
    X = np.ma.masked_array(matrix[0].astype(float), matrix[1])
    parts = [scaling.moments(factor * part.filled(np.nan)) for part in (X[:1], X[1:]) if len(part)]
    found = scaling.pool(scaling.Moments(*map(np.stack, zip(*parts, strict=True))))
    np.testing.assert_allclose(found.mean / factor, X.mean(0).filled(0), atol=1e-9)
    np.testing.assert_allclose(found.std / factor, X.std(0).filled(0), atol=1e-9)


def check_a_fit(matrix, model):
    """The answers are finite and well shaped, or the error is one of the data's own."""
    X = np.ma.masked_array(*matrix)
    try:
        result = quiet(X, model, truncation=4, num_warmup=10, num_samples=8, num_chains=1)
    except ValueError as error:
        assert X.mask.all() if "nothing to fit" in str(error) else model == "binary" and X.max() > 1
        return
    mean, (lower, upper) = result.impute(), result.impute_interval(0.99)
    assert mean.shape == X.shape and np.isfinite(mean).all() and (lower <= upper).all()
    assert ((result.assignments >= 0) & (result.assignments <= 1)).all()
    assert result.transform(X).shape == (len(X), result.num_features)
    assert np.isfinite(result.score(X)).all()


@settings(seeded, max_examples=25)
@given(matrices(shape=(6, 3)))
def test_odd_matrices_fit(matrix):
    matrix[1][-1, -1] = True  # with and without missing cells are two programs to compile
    check_a_fit(matrix, "gaussian")


@pytest.mark.slow
@settings(seeded, max_examples=18)
@given(matrices(), st.sampled_from(sorted(TEMPLATES)))
def test_odd_matrices_of_any_shape_fit_under_any_template(matrix, model):
    check_a_fit(matrix, model)


def test_for_ratings_a_stored_zero_is_a_rating_and_an_absent_cell_is_missing():
    stored = sparse.coo_matrix(([0, 4, np.nan], ([0, 1, 1], [1, 0, 1])), (2, 2))
    for form in (stored, stored.tocsc(), [[np.nan, 0], [4, np.nan]]):
        found = as_ratings("X", as_matrix("X", form)[0]).tocoo()
        assert (found.data.tolist(), found.row.tolist(), found.col.tolist()) == (
            [0, 4],
            [0, 1],
            [1, 0],
        )


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (pd.DataFrame({"age": [1], "town": ["Oslo"], "zip": ["0150"]}), "'town'.*'zip'"),
        (pd.DataFrame({"age": [1, 2], "mixed": [1, "2"]}), "'mixed'"),
        (pd.DataFrame({"when": pd.to_datetime(["2020"]), "c": pd.Categorical([1])}), "'when'.*'c'"),
        (pd.DataFrame([[1, 2, 3]], columns=["a", "b", "a"]), r"more than one column named \['a'\]"),
        (
            pd.DataFrame([[1, 2]], columns=["a", None]),
            r"no name for its columns at positions \[1\]",
        ),
        (pd.Series([1.0, 2.0]), "2-D matrix"),
        (np.array([[1, "2"]], object), "real numbers"),
        (sparse.csr_array((10**6, 10**6)), r"would need about [\d,.]+ GB of memory"),
    ],
)
def test_what_is_wrong_is_named(X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quiet(X, "gaussian")


def test_a_stated_limit_on_memory():
    with pytest.raises(ValueError, match=r"would need about 0\.\d\d GB .* max_memory allows 0.01"):
        quiet(np.zeros((10_000, 100)), max_memory=1e7)
