"""Stable features that the posterior has only in pieces, and `num_features`."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import sparse

from numpyro_ibp import Fit, fit
from numpyro_ibp.fitting import replication, resuming
from numpyro_ibp.search.spectral import cosines
from tests import networks, planted
from tests.fits import CASES, fitted, quiet


def wandering(seed, rows=300, columns=80, alike=3):
    """Four parts, each of which every few rows have in a form of their own."""
    rng = np.random.default_rng(seed)
    case = planted.parts(seed, rows, columns, features=4)
    own = rng.lognormal(0, 0.5, (4, rows // alike, columns)).repeat(alike, 1)
    X = np.einsum("nk,kd,knd->nd", case.Z, case.A, own) + rng.normal(0, 0.2, (rows, columns))
    return case._replace(X=X, threshold=0.9)


@pytest.fixture(scope="module")
def result():
    return quiet(wandering(0).X, "parts", num_warmup=100, num_samples=100, num_chains=2)


def with_count(result, count):
    """As `fit(num_features=count)` ends, without sampling again."""
    job = resuming._job(result._posterior, result._origin)
    posterior = replication.with_count(job, result._posterior, result._summary, count, 0)
    return Fit(posterior, result._origin)


def test_the_stable_features_are_whole_where_the_posteriors_are_not(result):
    case, stable = wandering(0), result.stable()
    assert result.num_features > 8 and stable.num_features == 4
    assert case.found(stable.features).all() and (stable.support > 0.5).all()
    assert np.corrcoef(case.Z.T, stable.weights.T)[:4, 4:].max(1).min() > 0.9
    assert stable.weights.min() >= 0 and stable.features.min() >= 0
    assert "4 stable features" in repr(result)
    np.testing.assert_array_equal(stable.impute(), result.impute())


def test_the_summary_puts_them_first_and_says_why_the_others_are_not(result):
    table = result.summary()
    assert list(table["stable_feature"][:4]) == [0, 1, 2, 3] and table.index.is_unique
    assert set(table["status"][:4]) == {"stable"} and "split" in set(table["status"][4:])
    assert set(table["status"][4:]) <= {"split", "too rare", "not found again"}
    np.testing.assert_array_equal(
        table["support"][list(range(len(result.support)))], result.support
    )
    assert list(result.stable().summary()["status"]) == ["stable"] * 4


def test_they_transform_and_last_through_a_file(result, tmp_path):
    X, stable = wandering(0).X, result.stable()
    weights = stable.transform(X[:60], weighted=True)
    assert np.diag(cosines(weights.T, stable.weights[:60].T)).min() > 0.97
    np.testing.assert_allclose(stable.given(X[:60]).weights, weights)
    np.testing.assert_allclose(result.given(X[:60]).stable().weights, weights)
    stable.save(tmp_path / "fit")
    loaded = Fit.load(tmp_path / "fit")
    for name in ("features", "weights", "support", "offset", "noise_scale"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(stable, name))
    np.testing.assert_array_equal(loaded.feature_interval(), stable.feature_interval())
    assert loaded.stable(1.0).num_features == 0


@pytest.mark.slow
def test_their_intervals_hold_the_features_of_another_sample():
    case = wandering(1, rows=600, alike=1)
    own, other = (
        quiet(X, "parts", num_features=4, num_warmup=100, num_samples=100, num_chains=2)
        for X in (case.X[:300], case.X[300:])
    )
    matched = other.features[cosines(own.features, other.features).argmax(1)]
    lower, upper = own.feature_interval()
    # Two estimates differ by √2 times the error of one.
    within = abs(matched - own.features) <= np.sqrt(2) * (upper - own.features)
    assert (lower <= own.features).all() and 0.8 < within[own.features > 0.5].mean() < 0.99


@pytest.mark.parametrize("model", CASES)
def test_every_template_gives_a_coarser_view_and_the_planted_count(model):
    case, whole = fitted(model)
    assert with_count(whole, 2).num_features == 2
    view = with_count(whole, len(case.A))
    assert case._replace(threshold=0.9).found(view.features).all()
    assert view.summary().shape[0] == len(view.support) == len(case.A)
    assert view.transform(case.X[:3]).shape == (3, len(case.A))


def test_a_finer_view_has_features_that_are_not_stable():
    view = with_count(fitted("parts")[1], 10)
    assert view.num_features == 10 > view.stable().num_features


def test_a_networks_view_labels_its_nodes():
    case = networks.binary(networks.communities(0, nodes=200, count=3))
    view = quiet(case.X, "network", num_features=3, num_warmup=50, num_samples=50, num_chains=1)
    assert case.solved(view) and view.affinities.shape == (3, 3)
    labels = np.argsort(case.partners(view)[0])[view.communities()]
    assert case.Z[np.arange(200), labels].mean() > 0.95


def test_the_plot_shows_where_replication_ends(result):
    ax = result.plot_replication()
    ranks, stable = ax.lines[-1].get_data()
    assert stable[list(ranks).index(4)] == 4 and stable[-1] < ranks[-1] / 2
    plt.close(ax.figure)


@pytest.mark.parametrize("count", [0, 2.5, 41])
def test_an_impossible_count_is_refused(count):
    with pytest.raises((ValueError, TypeError), match="num_features must be"):
        fit(sparse.random_array((100, 40), density=0.5, rng=0), "parts", num_features=count)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_depth_in_small_counts_is_no_stable_feature(seed):
    rng = np.random.default_rng(seed)
    X = rng.poisson(rng.lognormal(0, 0.7, (656, 1)) * rng.gamma(1, 0.5, 200))
    assert quiet(sparse.csr_array(X), "poisson", seed=seed).stable().num_features == 0
