"""A study with every kind of column, two views and covariates, from `fit` to its results."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro.infer import MCMC

from numpyro_ibp import Fit, IBPGibbs, fit, models
from numpyro_ibp.estimator import IBPTransformer
from tests import tables
from tests.fits import quiet

SHORT = {"num_warmup": 60, "num_samples": 60, "num_chains": 2}


@functools.cache
def study():
    """The clinic's columns follow four features, and the assay the first two and a batch."""
    case, rng = tables.planted_table(0, 300, 24), np.random.default_rng(1)
    clinic = case.X.assign(site="Oslo").rename(index="p{}".format)
    batch = pd.Series(rng.choice(["one", "two"], 300), clinic.index, name="batch")
    shift = 2 * rng.normal(size=15)
    assay = case.Z[:, :2] @ rng.normal(size=(2, 15)) + np.outer(batch == "two", shift)
    assay = pd.DataFrame(assay + rng.normal(0, 0.5, assay.shape), clinic.index).add_prefix("g")
    hidden = rng.random(clinic.shape) < 0.1
    hidden[:, [3, 9, 15, 21]] = False  # NumPy's booleans cannot be missing
    X = {"clinic": clinic.mask(hidden), "assay": assay.iloc[:19:-1].copy()}
    X["assay"].iloc[0, 0] = 999
    with pytest.warns(UserWarning, match=r"\('clinic', 'site'\)\] of X are constant"):
        result = fit(X, "mixed", covariates=batch[::-1], progress_bar=False, **SHORT)
    pattern = np.array([[1, 1], [1, 1], [1, 0], [1, 0]]) > 0
    return case._replace(X=X, pattern=pattern, batch=batch, effects=shift), clinic, assay, result


def test_it_finds_the_features_their_views_and_the_batch():
    case, _, _, result = study()
    assert case.solved(result.stable()) and list(result.variance_explained()) == ["clinic", "assay"]
    assert result.kinds["clinic"]["ordinal_4"] == "ordinal" and "4 nominal" in repr(result)
    low, high = (x.loc["batch=two", "assay"] for x in result.effect_interval(0.99))
    assert ((low < case.effects) & (case.effects < high)).sum() >= 14 and (high - low).max() < 0.6
    assert result.outliers.loc["p299", ("assay", "g0")] > 0.9 > result.outliers.sum().sum() / 4
    words = " ".join(result.summary(top=24).leading_columns)
    assert all(x in words for x in ("clinic: real_0 (", "ordinal_4 towards ", "nominal_5 = "))
    assert result.plot_variance_explained().images[0].get_array().shape == (result.num_features, 2)


def test_imputation_keeps_the_table_and_beats_means_and_modes():
    case, clinic, assay, result = study()
    seen, done = case.X["clinic"], result.impute()
    assert list(done) == ["clinic", "assay"] and (done["clinic"].dtypes == seen.dtypes).all()
    assert done["clinic"].mask(seen.isna()).equals(seen) and (done["clinic"].site == "Oslo").all()
    assert ((done["assay"] - assay)[:20] ** 2).mean(axis=None) < 0.45
    numbers, labels = seen.select_dtypes("number"), seen.select_dtypes(["object", "category"])
    errors = [
        ((x - clinic[numbers.columns]) / numbers.std()) ** 2
        for x in (done["clinic"][numbers.columns], numbers.fillna(numbers.mean()))
    ]
    assert errors[0].sum().sum() < 0.7 * errors[1].sum().sum()
    wrong = [
        (x != clinic[labels.columns]).sum().sum()
        for x in (done["clinic"][labels.columns], labels.fillna(labels.mode().iloc[0]))
    ]
    assert wrong[0] < 0.8 * wrong[1]

    for name in ("nominal_5", "ordinal_4"):
        chances, missing = result.probabilities(name), seen[name].isna()
        np.testing.assert_allclose(chances.sum(axis=1), 1, 1e-6)
        assert list(chances.idxmax(axis=1)[missing]) == list(done["clinic"][name][missing])
    row = int(np.flatnonzero(seen.nominal_5.isna())[0])
    assert result.predict([row], [5])[0] == done["clinic"].nominal_5.iloc[row]


def test_intervals_and_completed_tables():
    case, clinic, _, result = study()
    seen = case.X["clinic"]
    missing = seen.filter(regex="real|positive").isna()
    low, high, truth = (
        x[missing.columns] for x in (*(y["clinic"] for y in result.impute_interval()), clinic)
    )
    assert 0.84 < ((low <= truth) & (truth <= high)).to_numpy()[missing].mean() < 0.97
    first, second = (x["clinic"] for x in result.completions(2))
    assert (
        first.notna().all(axis=None)
        and first.mask(seen.isna()).equals(seen)
        and not first.equals(second)
    )
    assert (first.count_2 % 1 == 0).all() and (first.positive_1 >= 0).all()
    new = result.sample_predictive(num_rows=3, covariates=["one", "two", "two"])[0]
    assert new["assay"].shape == (3, 15) and set(new["clinic"].nominal_5) <= set(clinic.nominal_5)


def test_new_rows_from_any_views():
    case, clinic, assay, result = study()
    places, rows = case.partners(result)[0], slice(20, 60)
    for views, count in (({"clinic": clinic[rows].iloc[:, ::-1]}, 4), ({"assay": assay[rows]}, 2)):
        found = result.transform(views, covariates=case.batch)
        assert list(found.index) == list(clinic.index[rows])
        assert ((found.to_numpy()[:, places] > 0.5) == case.Z[rows])[:, :count].mean() > 0.95
    given = result.given({"clinic": clinic[rows]}, covariates=case.batch).impute()["assay"]
    assert ((given - assay[rows]) ** 2).mean(axis=None) < 0.45
    with pytest.raises(ValueError, match=r"'nominal_5' of view 'clinic'.*labels \['up'\]"):
        result.transform({"clinic": clinic[rows].assign(nominal_5="up")}, covariates=case.batch)
    with pytest.raises(ValueError, match="Pass covariates"):
        result.transform({"assay": assay})
    with pytest.raises(TypeError, match="a dict with some of the views"):
        result.transform(assay, covariates=case.batch)


def test_it_saves_resumes_and_exports(tmp_path):
    case, _, assay, result = study()
    result.save(tmp_path / "fit")
    loaded = Fit.load(tmp_path / "fit")
    assert (
        loaded.impute()["clinic"].equals(result.impute()["clinic"]) and loaded.kinds == result.kinds
    )
    assert loaded.effects.equals(result.effects) and loaded.features.equals(result.features)
    scores = [x.score({"assay": assay[:5]}, covariates=case.batch) for x in (loaded, result)]
    assert scores[0].equals(scores[1]) and np.isfinite(scores[0]).all()
    assert loaded.resume(10, progress_bar=False).traces["alpha"].shape == (2, 70)
    assert result.to_arviz("row").posterior["effects"].shape[2:] == result.effects.shape
    assert not [x for x in result.check() if "nominal" in x]


def test_a_checkpoint_carries_on_to_the_same_result(tmp_path):
    case, _, _, result = study()
    for _ in range(2):
        saving = {"checkpoint": tmp_path / "run", "checkpoint_seconds": 0}
        again = quiet(case.X, "mixed", covariates=case.batch, **saving, **SHORT)
        assert again.features.equals(result.features)


@pytest.mark.slow
def test_the_template_is_an_ordinary_model():
    case = tables.planted_table(1, 200, 18, 2)
    mcmc = MCMC(IBPGibbs(models.mixed), num_warmup=50, num_samples=50, progress_bar=False)
    mcmc.run(jax.random.key(0), case.X, truncation=8)
    assert case.solved(Fit.from_mcmc(mcmc, case.X, truncation=8))


@pytest.mark.parametrize(
    "model",
    [
        "gaussian",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("sparse_coding", "factor_analysis", "binary", "poisson", "ratings")
        ),
    ],
)
def test_covariates_in_the_other_templates(model, tmp_path):
    case = tables.planted_batches(0, model)
    X, known = case.X.astype(float), case.batch
    X[:30, :5] = np.nan
    quiet(X, model, covariates=known, **SHORT).save(tmp_path / "fit")
    result = Fit.load(tmp_path / "fit")
    assert list(result.effects.index) == ["0=b", "0=c"]
    assert (
        np.sqrt(((result.effects - case.effects) ** 2).mean(axis=None)) < 0.3 * case.effects.std()
    )
    assert model in ("factor_analysis", "ratings") or case.solved(result.stable())
    means = result.impute()
    assert ((means - case.X)[:30, :5] ** 2).mean() < 0.75 * case.X[:, :5].var(0).mean()
    np.testing.assert_allclose(result.predict([3, 40], [2, 7]), means[[3, 40], [2, 7]], 1e-3, 1e-3)
    again = result.given(case.X[:30], covariates=known[:30]).impute()
    assert ((again - means[:30]) ** 2).mean() < 0.05 * case.X.var()
    if model == "gaussian":
        rebuilt = result.weights @ result.features + result.offset
        rebuilt += (known[:, None] == ["b", "c"]) @ result.effects.to_numpy()
        assert abs(rebuilt - means).mean() < 0.02


def test_the_transformer_takes_a_table():
    case = tables.planted_table(0, 150, 12, 2)
    short = SHORT | {"kinds": {"count_2": "real"}}
    transformer = IBPTransformer("mixed", **short).set_output(transform="pandas")
    found = transformer.fit_transform(case.X)
    assert transformer.fit_.kinds["count_2"] == "real" and found.index.equals(case.X.index)
    assert abs(np.corrcoef(case.Z.T, found.T)[:2, 2:]).max(1).min() > 0.9
    assert np.isfinite(transformer.score(case.X[:5]))
    with pytest.raises(ValueError, match="no one matrix"):
        transformer.inverse_transform(found)
