"""The Markov prior through `fit`, and in models written by hand."""

from functools import cache

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import MCMC, SVI

from numpyro_ibp import IBP_ELBO, IBPNUTS, AutoIBP, Fit, IBPGibbs, MarkovIBP
from numpyro_ibp.results.forecast import simulate
from tests.fits import quiet
from tests.series import lasting, paths, wrong_steps

SHORT = {"prior": "markov", "num_warmup": 60, "num_samples": 60, "num_chains": 1}
X, Z, A = lasting(0, 2600)
TIMES = pd.date_range("2024-01-01", periods=2000, freq="h")
GAP = slice(1000, 1004)


@cache
def fitted():
    table = pd.DataFrame(X[:2000].copy(), TIMES)
    table.iloc[GAP] = np.nan
    return quiet(table, prior="markov", num_chains=2)


def test_it_finds_features_too_faint_for_single_rows():
    stable = fitted().stable()
    assert stable.num_features == 4
    assert wrong_steps(stable.assignments, Z[:2000]).max() < 0.05
    runs = (np.diff(1 * Z[:2000], axis=0, prepend=0) > 0).sum(0)
    durations = np.sort(stable.summary()["mean_duration"])
    np.testing.assert_allclose(durations, np.sort(Z[:2000].sum(0) / runs), rtol=0.25)
    assert stable.assignments.index.equals(TIMES)
    assert len(stable.plot_timeline().collections) == 4


def test_transform_smooths_a_new_series_and_given_carries_it_on():
    assert wrong_steps(fitted().transform(X[2000:]), Z[2000:]).mean() < 0.04
    alone = fitted().transform(X[2000:], sequences=np.arange(600))
    assert wrong_steps(alone, Z[2000:]).mean() > 0.1
    given = fitted().given(X[2000:])
    assert wrong_steps(given.assignments, Z[2000:]).mean() < 0.04
    assert np.linalg.norm(given.forecast(1).mean - Z[-1] @ A) < 1


def test_impute_bridges_a_gap():
    truth = (Z @ A)[GAP]
    errors = [((x - truth) ** 2).mean() for x in (fitted().impute()[GAP].to_numpy(), X.mean(0))]
    assert errors[0] < errors[1] / 2


def test_a_forecast_starts_at_the_last_state_and_ends_at_the_mean():
    mean, lower, upper = fitted().forecast(300)
    assert mean.index.equals(pd.date_range(TIMES[-1], periods=301, freq="h")[1:])
    np.testing.assert_allclose(mean.iloc[-1], X[:2000].mean(0), atol=0.2)
    assert np.linalg.norm(mean.iloc[0] - Z[1999] @ A) < np.linalg.norm(X.mean(0) - Z[1999] @ A) / 2
    assert 0.86 < ((lower < X[2000:2300]) & (upper > X[2000:2300])).to_numpy().mean() < 0.94
    first = fitted().sample_predictive(300, num_rows=2)[:, 0].mean(0)
    np.testing.assert_allclose(first, mean.iloc[0], atol=0.3)


def test_simulated_paths_have_their_chances():
    chances = np.array([[0.1, 0.8], [0.7, 0.3]])
    found = simulate(np.random.default_rng(0), chances, np.array([True, False]), 40_000)
    for state, expected in enumerate(chances):
        measured = np.mean(found[1:], axis=0, where=found[:-1] == state)
        np.testing.assert_allclose(measured, expected, atol=0.02)


def test_sequences_are_labels_or_lengths_and_are_saved(tmp_path):
    result = quiet(X[:300], sequences=["a"] * 100 + ["b"] * 200, **SHORT)
    same = quiet(X[:300], sequences=[100, 200], **SHORT)
    np.testing.assert_array_equal(result.traces["log_density"], same.traces["log_density"])
    result.save(tmp_path / "fit")
    loaded = Fit.load(tmp_path / "fit")
    np.testing.assert_array_equal(loaded.forecast(3).mean, result.forecast(3).mean)
    resumed = (x.resume(10, progress_bar=False).traces["log_density"] for x in (loaded, result))
    np.testing.assert_array_equal(*resumed)


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        (pd.DataFrame(X[:50], TIMES[:50][::-1]), {}, "unsorted"),
        (pd.DataFrame(X[:50], TIMES[:51].delete(7)), {}, "unevenly spaced"),
        (pd.DataFrame(X[:50], TIMES[:51].delete(7).to_period("h")), {}, "unevenly spaced"),
        (X[:50], {"sequences": [20, 20]}, "add up to the 50 rows"),
        (X[:50], {"sequences": np.arange(50) % 2}, "must follow each other"),
        (X[:50], {"sequences": [25, 25], "prior": "ibp"}, 'Pass prior="markov"'),
        (X[:50], {"model": "factor_analysis"}, "columns that hold features"),
        (X[:50], {"method": "nuts"}, "exchangeable"),
        (X[:50], {"devices": 1}, "cannot be sharded"),
    ],
)
def test_refusals(data, options, words):
    with pytest.raises(ValueError, match=words):
        quiet(data, **SHORT | {"noise": "plain"} | options)


def by_hand(X):
    alpha = numpyro.sample("alpha", dist.Gamma(1.0, 1.0))
    Z = numpyro.sample("Z", MarkovIBP(alpha, num_rows=len(X), truncation=8))
    A = numpyro.sample("A", dist.Normal().expand([8, X.shape[1]]).to_event(2))
    numpyro.sample("X", dist.StudentT(20.0, Z @ A, 1.0), obs=X)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["gibbs", "svi"])
def test_a_model_written_by_hand(how):
    (X, X_new), (Z, Z_new) = (np.split(x, [1000]) for x in lasting(1, 1400, count=3)[:2])
    if how == "gibbs":
        mcmc = MCMC(IBPGibbs(by_hand), num_warmup=100, num_samples=100, progress_bar=False)
        mcmc.run(jax.random.key(0), X)
        assert mcmc.sampler.plan.name == "row-parallel"
        result = Fit.from_mcmc(mcmc, X)
    else:
        guide = AutoIBP(by_hand)
        svi = SVI(by_hand, guide, numpyro.optim.Adam(0.02), IBP_ELBO())
        params = svi.run(jax.random.key(0), 600, X, progress_bar=False).params
        result = Fit.from_svi(guide, params, X)
    assert result.num_features in (3, 4)
    assert wrong_steps(result.assignments, Z).max() < 0.06
    assert result.stable().num_features == 3
    assert np.isfinite(result.forecast(2).mean).all()
    assert wrong_steps(result.given(X_new).assignments, Z_new).mean() < 0.05


@pytest.mark.slow
def test_fit_by_svi():
    result = quiet(X[:1000], method="svi", prior="markov", num_chains=1)
    assert wrong_steps(result.assignments, Z[:1000]).max() < 0.06


def test_nuts_is_refused():
    with pytest.raises(ValueError, match="Use IBPGibbs"):
        MCMC(IBPNUTS(by_hand), num_warmup=1, num_samples=1).run(jax.random.key(0), X[:20])


def of_kind(model, rng, Z):
    A = rng.random((Z.shape[1], 30)) < 0.3
    noise = rng.normal(size=(len(Z), 30))
    weights = Z * rng.gamma(20, 1 / 20, Z.shape)
    if model == "poisson":
        return rng.poisson(0.3 + 2 * weights @ A)
    if model == "binary":
        return 2.5 * Z @ A - 1.2 + noise > 0
    if model == "robust":
        return 1.2 * Z @ A + rng.standard_t(3, noise.shape)
    signs = 1 if model in ("parts", "mixed") else rng.normal(size=Z.shape)
    return 3 * (signs * weights) @ A + noise


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", ["robust", "sparse_coding", "parts", "poisson", "binary", "ratings", "mixed"]
)
def test_every_template_whose_rows_hold_features(model):
    rng = np.random.default_rng(0)
    Z = paths(rng, 900, 3)
    X = of_kind(model, rng, Z)
    options = {"noise": "robust"} if model == "robust" else {"model": model}
    result = quiet(X[:700], prior="markov", num_chains=2, **options).stable()
    assert result.num_features == 3
    assert wrong_steps(result.assignments, Z[:700]).max() < 0.06
    assert wrong_steps(result.transform(X[700:]), Z[700:]).mean() < 0.06
    mean, lower, upper = (np.asarray(x, float) for x in result.forecast(4))
    assert mean.shape == (4, 30)
    assert ((lower <= mean + 0.2) & (mean - 0.2 <= upper)).all()
