"""What a user asks of a `Fit`."""

import arviz
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import special, stats

from numpyro_ibp import fit
from tests import cases
from tests.fits import fitted, quiet

FLAT = cases.flat(0, rows=2000)
TRAIN, NEW = slice(1000), slice(1000, None)


@pytest.fixture(scope="module")
def flat():
    return fit(cases.hide(FLAT.X[TRAIN])[0], truncation=32, progress_bar=False)


def in_true_order(result, matrix):
    return matrix[:, (FLAT.A @ result.features.T).argmax(1)]


def test_transform_agrees_with_the_assignments_and_finds_new_rows(flat):
    assert abs(flat.transform(cases.hide(FLAT.X[TRAIN])[0]) - flat.assignments).mean() < 1e-3
    assert (in_true_order(flat, flat.transform(FLAT.X[NEW]) > 0.5) == FLAT.Z[NEW]).mean() >= 0.99
    np.testing.assert_array_equal(in_true_order(flat, flat.best_assignments()), FLAT.Z[TRAIN])


def test_intervals_cover_what_they_say(flat):
    X, hidden = FLAT.X[TRAIN], cases.hide(FLAT.X[TRAIN])[1]
    lower, upper = flat.impute_interval()
    assert 0.88 <= ((lower <= X) & (upper >= X))[hidden].mean() <= 0.92
    lower, upper = (in_true_order(flat, bound.T).T for bound in flat.feature_interval())
    assert 0.87 <= ((lower <= FLAT.A) & (upper >= FLAT.A)).mean() <= 0.93


def test_score_is_near_the_true_density(flat):
    Z, X = FLAT.Z[NEW][:200], FLAT.X[NEW][:200]
    truth = stats.norm.logpdf(X, Z @ FLAT.A, cases.NOISE).sum(1) + stats.bernoulli.logpmf(
        Z, 0.2
    ).sum(1)
    # Estimating 21 numbers for each column from 800 cells costs 100 · 21 / 1600 nats.
    assert -2.5 < (flat.score(X) - truth).mean() < -0.5


@pytest.mark.slow
def test_the_truncation_does_not_matter_unless_it_binds():
    a, b = (quiet(FLAT.X[TRAIN], truncation=slots) for slots in (32, 64))
    assert a.num_features == b.num_features == 20
    np.testing.assert_allclose(*(in_true_order(r, r.features.T) for r in (a, b)), atol=0.02)
    with pytest.warns(UserWarning) as caught:
        fit(FLAT.X[TRAIN], truncation=8, progress_bar=False)
    assert "The truncation binds" in str(caught[0].message)


def test_a_rows_result_depends_on_no_other_row():
    case, result = fitted("gaussian")
    X = cases.hide(cases.blocks(1).X, 0.6)[0]
    for answer in (result.transform, result.score):
        whole = answer(X)
        np.testing.assert_array_equal(answer(X), whole)
        np.testing.assert_allclose(answer(X[::-7]), whole[::-7], rtol=1e-9, atol=1e-12)
        assert answer(X[:0]).shape == (0, *whole.shape[1:])
    with pytest.raises(ValueError, match="the fit's 36 columns, but has 35"):
        result.score(case.X[:, 1:])


def test_new_rows_bring_new_features_at_the_rate_of_the_process():
    result = fitted("gaussian")[1]
    posterior = result._posterior
    nothing = {"offset": np.zeros(36), "dispersion": np.array(1e-6)}
    draws = [
        draw._replace(parameters=draw.parameters._replace(A=0 * draw.A, **nothing))
        for draw in posterior.draws
    ]
    chains = [posterior.chains[0]._replace(draws=draws)]
    silent = type(result).__new__(type(result))
    silent._posterior = posterior._replace(chains=chains, units=type(posterior.units)())
    ranks = np.linalg.matrix_rank(silent.sample_predictive(1000, num_rows=300), tol=1e-2)
    expected = result.traces["alpha"].mean() * (special.digamma(401) - special.digamma(101))
    assert abs(ranks.mean() - expected) < 4.5 * ranks.std() / np.sqrt(200)


@pytest.fixture(scope="module")
def labelled():
    names = ["007", "$x^{$", "1e3", "NA", *(f"pixel {i}" for i in range(32))]
    index = pd.date_range("2020-01-01", periods=100, tz="Europe/Oslo", name="day")
    X = pd.DataFrame(cases.blocks(0).X, index, names)
    return X, quiet(X, num_warmup=100, num_samples=100, num_chains=2)


def test_labels_come_back_and_columns_are_matched_by_name(labelled, tmp_path):
    X, result = labelled
    result.save(tmp_path / "fit")
    for each in (result, type(result).load(tmp_path / "fit")):
        np.testing.assert_array_equal(each.features, fitted("gaussian")[1].features)
        for found in (each.features.columns, each.offset.index, each.covariance().index):
            pd.testing.assert_index_equal(found, X.columns)
        for found in (each.assignments, each.impute(), each.score(X)):
            pd.testing.assert_index_equal(found.index, X.index)
        pd.testing.assert_frame_equal(each.transform(X.iloc[:, ::-1]), result.transform(X))
    with pytest.raises(ValueError, match=r"lacks \['007'\] and has the unknown \[7\]"):
        result.transform(X.rename(columns={"007": 7}))


def test_arviz_can_use_it(labelled, flat):
    X, result = labelled
    data = result.to_arviz()
    assert data.posterior["features"].dims == ("chain", "draw", "feature", "column")
    assert list(data.posterior["column"].values) == list(X.columns)
    np.testing.assert_allclose(
        data.posterior["features"].mean(("chain", "draw")), result.features, 1e-4
    )
    assert float(data.posterior["noise_scale"].mean()) == pytest.approx(result.noise_scale, 1e-4)
    assert data.sample_stats["lp"].shape == (2, 100)
    exact = stats.norm.logpdf(X, result.impute(), result.noise_scale).mean()
    assert float(data.log_likelihood["X"].mean()) == pytest.approx(exact, abs=0.06)
    assert float(arviz.rhat(data, var_names=["noise_scale"])["noise_scale"]) < 1.1
    assert "elpd_loo" in str(arviz.loo(data))
    assert flat.to_arviz().log_likelihood["X"].shape[2:] == ((~cases.hide(FLAT.X[TRAIN])[1]).sum(),)


def test_plots_draw_on_the_axes_given(labelled):
    result, figure = labelled[1], Figure()
    axes = figure.subplots(3, 4)
    assert result.plot_assignments(axes[0, 0]) is axes[0, 0]
    numbers = (axes[0, 0].images[0].get_array() > 0.5).T.tolist()
    assert numbers == sorted(numbers, reverse=True)
    result.plot_covariance(axes[0, 1])
    np.testing.assert_array_equal(axes[0, 1].images[0].get_array(), result.covariance())
    result.plot_num_features(axes[0, 2:])
    assert sum(bar.get_height() for bar in axes[0, 3].patches) == pytest.approx(1)
    result.plot_features(axes[1], image_shape=(6, 6))
    np.testing.assert_array_equal(axes[1, 2].images[0].get_array().ravel(), result.features.iloc[2])
    result.plot_features(axes[2], top=36)
    assert axes[2, 0].get_yticklabels()[-1].get_text() == result.features.iloc[0].abs().idxmax()
    figure.draw_without_rendering()
    with pytest.raises(ValueError, match="36 pixels in all"):
        result.plot_features(image_shape=(5, 5))


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda fit: fit.impute_interval(90), "probability must lie between"),
        (lambda fit: fit.predict([100], [0]), "rows must be positions"),
        (lambda fit: fit.to_arviz("all"), "pointwise must be"),
        (lambda fit: fit.sample_predictive(10**6, num_rows=10**7), r"would need about [\d,.]+ GB"),
        (lambda fit: fit.score(np.ones((1, 36)), exposure=2), "for counts alone"),
        (lambda fit: fit.transform(np.ones(36)), r"Use X_new\[None\] for one row"),
    ],
)
def test_bad_questions(ask, message):
    with pytest.raises(ValueError, match=message):
        ask(fitted("gaussian")[1])
