"""The templates through `fit`: planted features, awkward data and bad data."""

import jax
import numpy as np
import pytest
from numpyro.infer import MCMC
from scipy import sparse
from sklearn.covariance import LedoitWolf
from sklearn.decomposition import FactorAnalysis

from numpyro_ibp import Fit, IBPGibbs, models
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.fitting.noise import choose_noise
from numpyro_ibp.fitting.placement import Placement
from numpyro_ibp.search.spectral import cosines
from tests import cases, planted
from tests.fits import CASES, fitted, quiet

slow = pytest.mark.slow
templates = pytest.mark.parametrize("model", planted.TEMPLATES)
SHORT = {"num_warmup": 30, "num_samples": 20, "num_chains": 1}


@pytest.mark.parametrize("model", CASES)
def test_a_fit_finds_the_planted_features_and_answers_every_question(model, tmp_path):
    case, result = fitted(model)
    (rows, columns), count = case.X.shape, result.num_features
    assert case.found(result.features).all() and count <= len(case.A) + 1
    assert result.features.shape == (count, columns) and result.weights.shape == (rows, count)
    assert result.assignments.shape == (len(case.Z), count)
    assert (result.item_assignments is None) == (model != "ratings")

    mean = result.impute()
    np.testing.assert_allclose(result.predict([3, 0], [1, 7]), mean[[3, 0], [1, 7]], rtol=1e-4)
    if model != "binary":
        parts = result.weights @ result.features + result.offset
        parts += 0 if result.row_offset is None else result.row_offset[:, None]
        assert (parts - mean).std() < 0.2 * mean.std()
    weights = result.transform(case.X[:60], weighted=True)
    assert (weights - result.weights[:60]).std() < 0.2 * weights.std()
    lower, upper = result.feature_interval()
    # A loading that is nearly always zero has the interval [0, 0], and a mean just off it.
    assert ((lower - 0.05 <= result.features) & (result.features <= upper + 0.05)).mean() > 0.95

    new = result.sample_predictive(100, num_rows=100).reshape(-1, columns)
    covariance = result.covariance()
    assert np.linalg.norm(np.cov(new.T) - covariance) < 0.25 * np.linalg.norm(covariance)
    scores = result.score(np.vstack([new[:10], new[:10, ::-1]]))
    assert scores[:10].mean() > scores[10:].mean() + 3

    result.save(tmp_path / "fit")
    loaded = Fit.load(tmp_path / "fit")
    np.testing.assert_array_equal(loaded.impute(), mean)
    np.testing.assert_array_equal(*(each.transform(new[:2]) for each in (loaded, result)))
    more = [each.resume(4, progress_bar=False).traces["log_density"] for each in (loaded, result)]
    assert more[0].shape == (2, 104)
    np.testing.assert_array_equal(*more)
    terms = result.to_arviz("row").log_likelihood["X"].sum("row")
    jacobian = terms[0, -1] - result.traces["log_likelihood"][0, -1]
    np.testing.assert_allclose(
        terms[:, -1] - jacobian, result.traces["log_likelihood"][:, -1], 1e-4
    )


def test_the_covariance_beats_ledoit_wolf_and_factor_analysis_at_the_true_rank():
    (case, result), truth = fitted("factor_analysis"), planted.loadings(0)[1]
    rivals = LedoitWolf().fit(case.X).covariance_, FactorAnalysis(6).fit(case.X).get_covariance()
    ours, *others = (np.linalg.norm(each - truth) for each in (result.covariance(), *rivals))
    assert ours < min(others)
    lower, upper = result.covariance_interval()
    assert ((lower <= truth) & (truth <= upper))[truth != 0].mean() > 0.7


@slow
@templates
def test_a_template_is_an_ordinary_model(model):
    case = CASES[model](2)
    kernel = IBPGibbs(getattr(models, model))
    mcmc = MCMC(kernel, num_warmup=100, num_samples=30, progress_bar=False)
    mcmc.run(jax.random.key(0), case.X, truncation=16, prior="stick_breaking")
    assert kernel.plan.name == "tuned"
    result = Fit.from_mcmc(mcmc, case.X, truncation=16, prior="stick_breaking")
    # That template's sites are in units of each column's spread.
    assert case.found(result.features * (case.X.std(0) if model == "factor_analysis" else 1)).all()


@slow
@templates
def test_empty_constant_and_missing_rows_and_columns(model):
    X = CASES[model](0).X
    X = np.array((X.toarray() if sparse.issparse(X) else X)[:40, :20], float)
    X[0], X[1], X[:, 0], X[:, 1], X[2], X[:, 2] = 0, 1, 0, 1, np.nan, np.nan
    for data in (X, 0 * X, 0 * X + 1):
        result = quiet(data, model, truncation=8, **SHORT)
        answers = result.impute(), result.features, result.covariance(), result.score(data[:4])
        assert all(np.isfinite(answer).all() for answer in answers)
        assert result.score(data[2:3]) == pytest.approx(0, abs=1e-4)


@slow
def test_counts_near_a_million():
    case = planted.poisson(0, level=1e6)
    result = quiet(case.X, "poisson", num_chains=1)
    assert case.found(result.features).all() and result.truncation == 32
    assert ((case.X - result.impute()) / np.sqrt(result.impute())).std() < 1.5


@pytest.mark.parametrize("level", [pytest.param(2e5, marks=slow), 3e7])
def test_transform_is_right_up_to_the_largest_count(level):
    case = planted.poisson(0, level=level)
    result = quiet(case.X, "poisson", truncation=8, **SHORT)
    order = cosines(case.A, result.features).argmax(1)
    for found in (result.assignments, result.transform(case.X)):
        assert ((found[:, order] > 0.5) != case.Z).mean() < 0.01
    for use in (result.transform, lambda X: quiet(X, "poisson")):
        with pytest.raises(ValueError, match="The largest count is 1,000,000,000"):
            use(case.X + 10**9 + 1)


@slow
def test_exposure_and_overdispersion_are_taken_apart_from_the_features():
    rng, case = np.random.default_rng(0), planted.poisson(0, features=3)
    exposure = np.exp(rng.uniform(-1, 1, len(case.Z)))
    X = rng.poisson(rng.gamma(exposure[:, None] * (case.Z @ case.A + 0.5) / 2, 2))
    options = {"exposure": exposure, "overdispersed": True, "truncation": 8, "num_chains": 1}
    result = quiet(X, "poisson", num_samples=100, **options)
    assert case.found(result.features).all()
    assert result.overdispersion == pytest.approx(2, rel=0.1)
    rates = result.impute() / exposure[:, None]
    assert rates[~case.Z.any(1)].mean() == pytest.approx(0.5, rel=0.2)
    with pytest.raises(ValueError, match="Pass exposure"):
        result.score(X[:2])
    assert np.isfinite(result.score(X[:2], exposure=exposure[:2])).all()


def test_sparse_counts_are_never_made_dense_and_give_the_same_fit(monkeypatch):
    case, result = fitted("poisson")
    for kind in (sparse.coo_array, sparse.csr_array, sparse.csc_matrix):
        monkeypatch.setattr(kind, "toarray", None)
    options = {"num_warmup": 100, "num_samples": 100, "num_chains": 2, "noise": "plain"}
    again = quiet(sparse.csc_matrix(case.X), "poisson", **options)
    np.testing.assert_array_equal(again.features, result.features)

    def of_a_sample(matrix):
        assert np.prod(matrix.shape) < 3e5
        return dense(matrix)

    monkeypatch.undo()
    dense, template = sparse.csr_array.toarray, models.TEMPLATES["poisson"]
    monkeypatch.setattr(sparse.csr_array, "toarray", of_a_sample)
    large = Observed(sparse.csr_array(sparse.block_diag([1.0 * case.X] * 8)))
    assert choose_noise(template, {}, "gibbs", large, Placement(2400))[0] is template


@pytest.mark.parametrize("form", [np.array, sparse.csc_array])
@pytest.mark.parametrize(
    ("model", "value", "message"),
    [
        ("poisson", -1, "is -1.0 in row 1, column 2. Counts must be whole"),
        ("poisson", 2.5, "is 2.5 in row 1, column 2. Counts must be whole"),
        ("binary", 2, "is 2.0 in row 1, column 2. Binary data must be 0 or 1"),
        ("ratings", np.inf, "is infinite in row 1, column 2"),
    ],
)
def test_the_first_bad_cell_is_named(form, model, value, message):
    X = form([[0, 1, np.nan], [1, 0, value], [value, 1, 0.0]])
    for run in (lambda: quiet(X, model), lambda: getattr(models, model)(X)):
        with pytest.raises(ValueError, match=message):
            run()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("poisson", {"exposure": [1, 2, 3]}, "one for each of the 2 rows"),
        ("poisson", {"exposure": [1, 0]}, "exposure must be positive"),
        ("poisson", {"overdispersed": 0.5}, "True or False"),
        ("sparse_coding", {"noise": "row"}, "noise must be"),
        ("binary", {"exposure": 1}, "no argument 'exposure'"),
        ("ratings", {"devices": 1}, "devices needs"),
    ],
)
def test_bad_options(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quiet(np.eye(2), model, **options)


@pytest.mark.parametrize("model", ["factor_analysis", "ratings"])
def test_a_fit_that_cannot_be_sharded_cannot_resume_on_shards(model):
    with pytest.raises(ValueError, match="devices needs"):
        fitted(model)[1].resume(1, devices=1)


def test_a_cell_that_is_rated_twice_is_refused():
    twice = sparse.coo_array(([3.0, 4.0, 1.0], ([1, 1, 0], [2, 2, 0])))
    with pytest.raises(ValueError, match="rated 2 times in row 1, column 2"):
        quiet(twice, "ratings")


def test_noise_is_learned_for_each_column():
    np.testing.assert_allclose(fitted("sparse_coding")[1].noise_scale, cases.NOISE, rtol=0.15)
