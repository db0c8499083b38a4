"""Data as users hold it gives the right result, or a message that names the cause."""

import functools
import pickle
import warnings

import anndata
import jax
import mudata
import networkx as nx
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import MCMC

from numpyro_ibp import IBP, FiniteIBP, Fit, GaussianFactors, IBPGibbs, fit
from numpyro_ibp.estimator import IBPTransformer
from numpyro_ibp.results import archive
from tests import cases, networks, tables
from tests.fits import fitted, quiet

SHORT = {"num_warmup": 100, "num_samples": 100, "num_chains": 2}
slow = pytest.mark.slow


@functools.cache
def survey():
    """Eight answers from 1 to 5 with 3% coded 99, heights with a 9999, and days with gaps."""
    rng = np.random.default_rng(0)
    Z = rng.random((120, 2)) < 0.4
    answers = (1.7 + 2.6 * np.repeat(Z, 4, axis=1) + rng.normal(0, 0.5, (120, 8))).round()
    truth = pd.DataFrame(answers.clip(1, 5)).add_prefix("q")
    truth["height"] = (165 + 14 * Z[:, 0] + rng.normal(0, 3, 120)).round()
    truth["day"] = (738_953 + 10 * Z[:, 1] + rng.normal(0, 1.7, 120)).round()
    X = truth.mask((rng.random(truth.shape) < 0.03) & (np.arange(10) < 8), 99)
    X.loc[5, "height"] = 9999
    X.loc[::6, "day"] = np.nan
    with pytest.warns(UserWarning, match=r"\[99\] in 'q0'.*\[9999\] in 'height'") as caught:
        result = fit(X, progress_bar=False)
    return tables.Planted(X, Z), truth, result, caught


def test_codes_days_and_heights():
    case, truth, result, caught = survey()
    assert case.solved(result.stable()) and "mixed by gibbs" in repr(result) and len(caught) == 1
    done, coded = result.impute(), case.X.isin([99, 9999])
    assert np.sqrt(((done - truth).day[::6] ** 2).mean()) < 2.5
    assert abs(done - truth).filter(like="q").max(axis=None) < 2
    assert (result.outliers.to_numpy()[coded] == 1).all()
    with pytest.warns(UserWarning, match="set aside as codes"):
        found = result.transform(case.X)
    assert found.equals(result.transform(case.X.mask(coded)))


@slow
def test_large_counts_keep_their_level():
    case, truth, _, _ = survey()
    done = quiet(case.X, kinds={"day": "count"}).impute()
    assert np.sqrt(((done - truth).day[::6] ** 2).mean()) < 2.5


@functools.cache
def graph():
    """From a list of links, so that the nodes' names are not their positions."""
    links = np.random.default_rng(0).permutation(np.argwhere(np.triu(networks.blocks(0))))
    found = nx.Graph((u, v, {"weight": 0.25}) for u, v in links.tolist())
    return found, quiet(found)


def test_a_weighted_graph_predicts_by_its_nodes_names():
    found, result = graph()
    assert result.stable().num_features == 3 and "network by gibbs" in repr(result)
    u, v = np.triu_indices(60, 1)
    chances, within = result.predict(u, v) / 0.25, networks.WITHIN[u, v]
    assert abs(chances[within].mean() - 0.5) < 0.05 and abs(chances[~within].mean() - 0.04) < 0.02
    table = nx.to_pandas_adjacency(found)
    assert abs(result.transform(table) - result.assignments).mean(axis=None) < 0.05
    np.testing.assert_array_equal(result.completions(1)[0], table)


@slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", networks.WEIGHTS)
def test_communities_whatever_the_weights(name, seed):
    stable = quiet(networks.weighted(seed, name), "network").stable()
    case = networks.Planted(None, np.eye(3)[networks.BLOCK])
    assert stable.num_features == 3 and case.solved(stable)


@pytest.mark.parametrize(
    "make", [lambda: survey()[2], lambda: graph()[1], lambda: fitted("gaussian")[1]]
)
def test_a_pickle_and_a_file_give_the_same_fit(make, tmp_path):
    result = make()
    pickle.loads(pickle.dumps(result)).save(tmp_path / "fit")
    loaded = Fit.load(tmp_path / "fit")
    assert repr(loaded) == repr(result)
    np.testing.assert_array_equal(loaded.completions(1)[0], result.completions(1)[0])
    np.testing.assert_array_equal(loaded.outliers, result.outliers)


def test_answers_of_yes_or_no_take_the_binary_template():
    rng = np.random.default_rng(0)
    Z = rng.random((200, 2)) < 0.35
    result = quiet(1 * (np.repeat(Z, 10, axis=1) ^ (rng.random((200, 20)) < 0.08)))
    assert "binary by gibbs" in repr(result) and result.stable().num_features == 2


def test_repeated_noise_has_no_stable_feature_and_says_what_to_do():
    X = np.repeat(np.random.default_rng(0).normal(size=(25, 36)), 4, axis=0)
    with pytest.warns(UserWarning, match=r"features is stable.*Add rows"):
        result = fit(X, noise="plain", progress_bar=False)
    assert result.num_features > 3 and repr(result).startswith("Fit(0 stable features")
    assert "no problem" not in f"{result!r} {result.diagnostics()}".lower()


def test_a_feature_of_one_group_is_not_stable(tmp_path):
    rng, donor = np.random.default_rng(0), np.arange(100) % 10
    shared, A = rng.random(100) < 0.4, rng.normal(size=(3, 36))
    X = np.column_stack([shared, donor == 0, donor == 1]) @ A + rng.normal(0, 0.3, (100, 36))
    assert quiet(X, noise="plain", **SHORT).stable().num_features == 3
    quiet(X, noise="plain", groups=donor, **SHORT).save(tmp_path / "fit")
    (feature,) = Fit.load(tmp_path / "fit").stable().features
    assert abs(np.corrcoef(feature, A[0])[0, 1]) > 0.98


@slow
def test_batches_that_are_numbered_leave_no_feature():
    case = tables.planted_batches(0)
    result = quiet(case.X, covariates=1 + np.unique(case.batch, return_inverse=True)[1])
    assert result.stable().num_features == 4 and list(result.effects.index) == ["0=2", "0=3"]


@slow
def test_intervals_cover_beside_dense_factors():
    covered = []
    for seed in range(100, 108):
        rng = np.random.default_rng(seed)
        A, dense = rng.normal(size=(3, 30)), rng.normal(size=(200, 2)) @ rng.normal(size=(2, 30))
        X = (rng.random((200, 3)) < 0.3) @ A + 0.7 * dense + rng.normal(0, 0.5, (200, 30))
        stable = quiet(X).stable()
        found = np.corrcoef(A, stable.features)[:3, 3:]
        low, high = (x[abs(found).argmax(1)] for x in stable.feature_interval())
        covered.append(((low <= A) & (high >= A))[found.max(1) > 0.8].mean())
    assert 0.85 < np.mean(covered) < 0.96


@slow
def test_a_wide_table_whose_draws_fit_what_its_features_do_not():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 12)) @ rng.normal(size=(12, 1500)) + rng.normal(size=(20, 1500))
    result = quiet(X, "sparse_coding")
    assert "see diagnostics() for problems" in repr(result)


def prior_at(alpha):
    return lambda num_rows, truncation: IBP(alpha, num_rows=num_rows, truncation=truncation)


def test_a_prior_is_known_by_its_density(tmp_path):
    X, saving = cases.blocks(0).X, {"checkpoint": tmp_path / "run", "checkpoint_seconds": 0}
    first, again = (quiet(X, prior=prior_at(3.0), **saving, **SHORT) for _ in range(2))
    np.testing.assert_array_equal(first.features, again.features)
    with pytest.raises(ValueError, match=r"differs in.*log density of its prior"):
        quiet(X, prior=prior_at(0.01), **saving, **SHORT)
    first.save(tmp_path / "fit")
    with pytest.raises(ValueError, match="log density of this prior"):
        Fit.load(tmp_path / "fit").resume(prior=prior_at(3.1))


def test_resume_warns_that_the_truncation_binds():
    result = quiet(cases.blocks(0).X, truncation=3, **SHORT)
    with pytest.warns(UserWarning, match="truncation binds"):
        result.resume(10, progress_bar=False)


@pytest.mark.parametrize(("slots", "times"), [(3, 1), (16, 0)])
def test_a_kernel_warns_once_if_the_truncation_binds(slots, times):
    def model(X):
        Z = numpyro.sample("Z", IBP(1.0, num_rows=len(X), truncation=slots))
        A = numpyro.sample("A", dist.Normal().expand([slots, 36]).to_event(2))
        numpyro.sample("X", GaussianFactors(Z, A, 0.5), obs=X)

    mcmc = MCMC(IBPGibbs(model), num_warmup=30, num_samples=30, progress_bar=False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        mcmc.run(jax.random.key(0), cases.blocks(0).X)
    assert sum("truncation binds" in str(x.message) for x in caught) == times


def test_every_question_keeps_within_max_memory(tmp_path):
    case, result = fitted("gaussian")
    result.save(tmp_path / "fit")
    small = Fit.load(tmp_path / "fit", max_memory=100)
    for name in ("impute", "impute_interval", "sample_predictive", "covariance", "to_arviz"):
        with pytest.raises(ValueError, match="max_memory allows"):
            getattr(small, name)()
    with pytest.raises(ValueError, match=r"as a table.*max_memory allows"):
        fit({"view": case.X}, max_memory=100)
    with pytest.raises(ValueError, match=r"These draws.*max_memory allows"):
        quiet(case.X, max_memory=1e8, **SHORT).sample_predictive(10**4)


@slow
def test_a_fit_is_written_into_its_mudata():
    views = tables.planted_views(0, 100, (20, 10, 5)).X
    with mudata.set_options(pull_on_update=False):
        data = mudata.MuData(
            {k: anndata.AnnData(x.rename(index="s{}".format)) for k, x in views.items()}
        )
    result = quiet(data, **SHORT)
    assert result.to_anndata(data) is data
    np.testing.assert_array_equal(data.obsm["X_ibp"], result.weights.loc[data.obs_names])
    np.testing.assert_array_equal(data.varm["ibp"], result.features.T)


@pytest.mark.parametrize("law", [IBP, FiniteIBP])
def test_slot_odds_take_any_kind_of_key(law):
    odds = law(1.0, num_rows=9, truncation=3).slot_odds(
        jax.random.key(0, impl="rbg"), jax.numpy.arange(3)
    )
    assert odds.logits.shape == (3,) and np.isfinite(odds.logits).all()


def test_the_transformer_says_that_counts_are_not_negative():
    tags = [IBPTransformer(x).__sklearn_tags__().input_tags for x in ("poisson", "gaussian")]
    assert [x.positive_only for x in tags] == [True, False]
    with pytest.raises(ValueError, match="Negative values"):
        IBPTransformer("poisson").fit(-np.eye(3))


def test_a_file_with_the_old_name_for_plain_noise_resumes(tmp_path):
    fitted("sparse_coding")[1].save(tmp_path / "fit")
    content = archive.read(tmp_path / "fit", "fit", dict)
    content["origin"]["arguments"]["noise"] = "column"
    archive.write(tmp_path / "fit", "fit", content)
    assert Fit.load(tmp_path / "fit").resume(10, progress_bar=False).num_features > 0
