"""`fit` on data that breaks its model, and what a user reads of the result."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure

from numpyro_ibp import Fit, compare, fit
from tests import cases
from tests.fits import fitted, quiet
from tests.misfits import MISFITS

SHORT = {"num_warmup": 60, "num_samples": 40, "num_chains": 2}


def assert_kept(result, X, path):
    result.save(path)
    loaded = Fit.load(path)
    np.testing.assert_array_equal(loaded.features, result.features)
    np.testing.assert_array_equal(loaded.support, result.support)
    np.testing.assert_array_equal(loaded.transform(X[:5]), result.transform(X[:5]))
    np.testing.assert_array_equal(loaded.impute(), result.impute())
    return loaded


def test_every_kind_of_noise_at_once(tmp_path):
    rng, case = np.random.default_rng(0), cases.flat(0, rows=300, columns=30, features=4, share=0.3)
    scales, truth = np.append(np.linspace(0.2, 0.8, 29), 1000), case.Z @ case.A
    clean = truth + scales * rng.standard_t(5, truth.shape)
    wrong = (rng.random(truth.shape) < 0.003) & (scales < 1)
    X, hidden = cases.hide(np.where(wrong, 999, clean), 0.1)
    X = pd.DataFrame(X, columns=[f"c{j}" for j in range(30)])
    result = fit(X, num_warmup=100, num_samples=200, num_chains=2, progress_bar=False)

    assert case.found(result.features).all() and result.num_features == 4
    assert repr(result).startswith("Fit(4 stable features") and not result.check()
    np.testing.assert_array_equal(result.outliers > 0.9, wrong & ~hidden)
    assert 3.5 < result.noise["df"] < 8 and isinstance(result.noise_scale, float)
    np.testing.assert_allclose(result.noise["column_scale"], scales * (5 / 3) ** 0.5, rtol=0.25)
    assert (result.impute().to_numpy() - truth)[:, :29].std() < 0.15
    np.testing.assert_allclose(result.predict([3], [1]), result.impute().iloc[3, 1], rtol=1e-4)
    lower, upper = (x.to_numpy() for x in result.impute_interval())
    assert 0.86 < ((lower < clean) & (clean < upper))[hidden].mean() < 0.94
    assert abs(result.transform(X) - result.assignments).mean(axis=None) < 0.01
    assert np.isfinite(result.score(X[:5])).all() and np.isfinite(result.covariance()).all(
        axis=None
    )
    assert np.isfinite(result.sample_predictive(2, num_rows=3)).all()
    assert result.to_arviz("row").posterior["column_noise"].shape[-1] == 30

    longer = assert_kept(result, X, tmp_path / "fit").resume(10, progress_bar=False)
    levels = longer.traces["log_likelihood"]
    assert abs(levels[:, 200] - levels.mean()).max() < 5 * levels.std()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["counts", "depths", "weighted_gross", "graded"])
def test_the_planted_features_are_the_stable_ones(name, tmp_path):
    make, model = MISFITS[name]
    case = make(3)
    result = quiet(case.X, model, **SHORT | {"num_samples": 150})
    stable = result.stable()
    assert case.found(stable.features).all() and stable.num_features <= 7
    assert abs(stable.transform(case.X) - stable.assignments).mean() < 0.05
    assert_kept(stable, case.X, tmp_path / "fit")


@pytest.mark.slow
def test_factor_analysis_with_gross_errors():
    case, X = fitted("factor_analysis")[0], fitted("factor_analysis")[0].X.copy()
    X[[3, 40, 77], [5, 5, 120]] = 999
    result = quiet(X, "factor_analysis", **SHORT)
    assert case.found(result.stable().features).all() and not result.check()
    np.testing.assert_array_equal(result.outliers > 0.9, X == 999)
    assert (result.transform(X) - result.weights).std() < 0.15
    assert 0.3 < result.variance_explained().sum() < 0.9


def test_plain_noise_is_kept_on_request_and_its_accidents_are_not_stable(tmp_path):
    case = cases.flat(0, rows=400, columns=36, features=4, share=0.3)
    X = case.X.copy()
    X[5] += np.random.default_rng(0).normal(0, 2, 36)
    X[:, 0] += np.random.default_rng(1).normal(0, 0.6, 400)  # too little to pay for a feature
    result = quiet(X, noise="plain", num_warmup=100, num_samples=100, num_chains=2)
    stable = result.stable()
    assert result.noise == {"model": "plain"} and not result.outliers.any()
    assert result.num_features > 4 and result.existence[4] > 0.9
    assert case.found(stable.features).all() and stable.num_features == 4
    assert any("column 0 has more noise" in x for x in result.check())

    kept = result.support > 0.5
    np.testing.assert_array_equal(stable.features, result.features[kept])
    np.testing.assert_allclose(stable.transform(X), result.transform(X)[:, kept], atol=0.05)
    np.testing.assert_allclose(stable.variance_explained(), result.variance_explained()[kept])
    assert stable.feature_interval()[0].shape == (4, 36) and stable.stable(1).num_features == 0
    assert stable.plot_support(Figure().subplots()).get_ylabel() == "support"
    assert assert_kept(stable, X, tmp_path / "fit").stable().num_features == 4
    with pytest.raises(ValueError, match="support"):
        result.stable(50)


def test_the_summary_and_the_variance_explained():
    case, result = fitted("gaussian")
    centred = case.X - case.X.mean(0)
    whole = (
        1
        - ((case.X - result.weights @ result.features - result.offset) ** 2).sum()
        / (centred**2).sum()
    )
    alone = case.Z.var(0) * (case.A**2).sum(1) / centred.var(0).sum()
    alone = alone[(result.features @ case.A.T).argmax(1)]
    np.testing.assert_allclose(result.variance_explained().sum(), whole, rtol=1e-3)
    np.testing.assert_allclose(result.variance_explained(), alone, rtol=0.2)
    table = result.summary(top=2)
    figures = ["rows", "variance_explained", "support"]
    assert list(table) == [*figures, "status", "stable_feature", "leading_columns"]
    np.testing.assert_allclose(table["rows"], result.assignments.sum(0), atol=0.5)
    assert table["leading_columns"][0].startswith(f"{abs(result.features[0]).argmax()} (")
    assert not result.check()


def test_no_chain_stays_far_behind():
    rng = np.random.default_rng(0)
    truth = (rng.random((300, 2)) < 0.4) @ np.array([[5.0], [12.0]])
    result = quiet(truth + rng.normal(0, 0.5, truth.shape))
    assert np.ptp(result.traces["log_likelihood"].mean(1)) < 30
    assert (result.impute() - truth).std() < 0.3


def test_a_chain_far_behind_is_left_out_with_a_word():
    posterior = fitted("gaussian")[1]._posterior
    good, bad = posterior.chains
    wrong = [x._replace(parameters=x.parameters._replace(A=0 * x.A)) for x in bad.draws]
    traces = bad.traces | {k: bad.traces[k] - 1000 for k in ("log_density", "log_likelihood")}
    alignment = posterior.alignment._replace(agreeing=[0])
    both = Fit(
        posterior._replace(
            chains=[good, bad._replace(draws=wrong, traces=traces)], alignment=alignment
        )
    )
    alone = alignment._replace(members=alignment.members[:, : len(good.draws)])
    np.testing.assert_array_equal(
        both.impute(), Fit(posterior._replace(chains=[good], alignment=alone)).impute()
    )
    assert "chains [1] are stuck far behind" in both.diagnostics().problems[0]


@pytest.mark.slow
def test_compare_ranks_templates_on_one_scale():
    X = pl.DataFrame(fitted("poisson")[0].X[:150, :30], orient="row")
    plain = {name: {"model": name, "noise": "plain"} for name in ("gaussian", "poisson")}
    tables = {kind: {"model": "mixed", "kinds": kind} for kind in ("count", "real")}
    table = compare(X, plain | tables, progress_bar=False, **SHORT)
    assert table["model"].to_list()[:2] == ["poisson", "count"] and table["log_density"][3] > -4
    table = table.filter(pl.col("model").is_in(list(plain)))
    assert table["model"].to_list() == ["poisson", "gaussian"] and table["difference"][0] == 0
    assert table["difference"][1] < -3 * table["difference_error"][1]
    assert -4 < table["log_density"][1] < table["log_density"][0] < -1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X: fit(X, noise="heavy"), "noise must be one of"),
        (lambda X: fit(X, method="map", noise="robust"), "only plain noise"),
        (lambda X: fit(abs(X).round(), "poisson", noise="robust", overdispersed=True), "its own"),
        (lambda X: compare(X, "gaussian"), "must be a list"),
        (lambda X: compare(X, ["gaussian", "poisson"]), "Counts must be whole"),
        (lambda X: compare(abs(X.T @ X), ["network", "gaussian"]), "a unit of its own"),
        (lambda X: compare(X[:2, :2], ["gaussian"]), "too few observed cells"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(cases.blocks(0).X)
