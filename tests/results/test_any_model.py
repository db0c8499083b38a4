"""`Fit` of models that are no plain product, from draws at planted values in shuffled slots."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC

from numpyro_ibp import IBP, Fit, IBPGibbs
from numpyro_ibp.results.external import from_draws
from tests import gallery, planted
from tests.fits import quiet

N, D, K = 40, 8, 5
RNG = np.random.default_rng(0)
Z = 1 * (RNG.random((2 * N, 3)) < [0.7, 0.45, 0.15])
A, B, C = RNG.normal(0, 2, (3, D)), RNG.normal(size=(3, 4)), RNG.normal(size=2 * N)
MEANS = {"X": Z @ A + C[:, None], "Y": np.exp(1 + Z @ B)}
X, Y = MEANS["X"] + RNG.normal(0, 0.3, (2 * N, D)), RNG.poisson(MEANS["Y"])
OLD, NEW = (X[:N], Y[:N], C[:N]), (X[N:], Y[N:], C[N:])


def model(X, Y, C):
    Z = numpyro.sample("Z", IBP(0.3, num_rows=len(X), truncation=K))
    A = numpyro.sample("A", dist.Normal(0, 2).expand([K, D]))
    B = numpyro.sample("B", dist.Normal().expand([4, K]))
    slope = numpyro.sample("slope", dist.Normal())
    numpyro.deterministic("sizes", (A**2).sum(1))
    numpyro.sample("X", dist.Normal(Z @ A + slope * C[:, None], 0.3), obs=X)
    numpyro.sample("Y", dist.Poisson(jax.numpy.exp(1 + Z @ B.T)), obs=Y)


@pytest.fixture(scope="module")
def result():
    """Two chains of 6 draws."""

    def draw(seed):
        order, spare = np.random.default_rng(seed).permutation(K), np.full((2, D), seed + 1.0)
        held = np.pad(Z[:N], ((0, 0), (0, 2)))
        values = held[:, order], np.vstack([A, spare])[order], np.vstack([B, spare[:, :4]])[order].T
        return dict(zip("ZAB", values, strict=True)) | {"slope": 1.0}

    draws = jax.tree.map(lambda *x: np.reshape(x, (2, 6, *np.shape(x[0]))), *map(draw, range(12)))
    return Fit(from_draws(model, draws, OLD, {}))


def test_sites_are_aligned_and_every_observed_site_is_predicted(result, tmp_path):
    result.save(tmp_path / "fit")
    for each in (result, loaded := Fit.load(tmp_path / "fit")):
        wanted = {"Z": Z[:N], "A": A, "B": B.T, "slope": 1, "sizes": (A**2).sum(1)}
        assert each.sites.keys() == wanted.keys()
        for name, value in wanted.items():
            np.testing.assert_allclose(each.sites[name], value, rtol=1e-5)
        np.testing.assert_allclose(each.features, np.hstack([A, B]), rtol=1e-5)
        for name, mean in MEANS.items():
            np.testing.assert_allclose(each.impute()[name], mean[:N], atol=1e-4, rtol=1e-5)
            np.testing.assert_allclose(each.predict([3], [1], name), mean[3, 1], rtol=1e-4)
        assert 0.5 < each.summary()["variance_explained"].sum() < 1
    with pytest.raises(ValueError, match="a file cannot hold"):
        loaded.given(*NEW)
    with pytest.raises(ValueError, match=r"\['X', 'Y'\]"):
        result.impute("W")


def test_stable_keeps_the_sites_in_step(result):
    posterior = result._posterior
    tested = posterior.alignment._replace(support=np.array([0.9, 0.1, 0.9]))
    stable = Fit(posterior._replace(alignment=tested)).stable()
    np.testing.assert_allclose(stable.sites["B"], B[[0, 2]].T, rtol=1e-5)
    new = stable.given(*(x[:9] for x in NEW))
    np.testing.assert_allclose(new.assignments, Z[N : N + 9][:, [0, 2]], atol=0.02)
    np.testing.assert_allclose(new.impute("X"), MEANS["X"][N : N + 9], atol=0.1)


def test_replicates_come_from_the_model(result):
    draws = result.sample_predictive(400, site="Y")
    assert (abs(draws.mean(0) - MEANS["Y"][:N]) < 5 * np.sqrt(MEANS["Y"][:N] / 400)).all()
    low, high = result.impute_interval(site="X")
    assert (high - low).mean() == pytest.approx(2 * 1.645 * 0.3, rel=0.02)


def test_as_many_new_rows_as_old_ones_get_their_own_features(result):
    new = result.given(*NEW)
    np.testing.assert_allclose(new.assignments, Z[N:], atol=0.02)
    np.testing.assert_allclose(new.features, result.features)
    np.testing.assert_array_equal(new.support, result.support)


def test_given_names_what_is_wrong(result):
    with pytest.raises(ValueError, match="Pass all that it takes"):
        result.given(X[:9])


def test_a_matrix_that_is_left_out_is_predicted(result):
    new = result.given(X[N:], None, C[N:])
    np.testing.assert_allclose(new.impute("Y"), MEANS["Y"][N:], rtol=0.05)


def test_the_truncation_binds_when_lasting_features_fill_it_or_it_is_mostly_full(result):
    def with_slots(slots, times_full):
        used = slots - (np.arange(6) >= times_full)
        full = [c._replace(traces=c.traces | {"num_features": used}) for c in chains]
        return Fit(result._posterior._replace(chains=full, truncation=slots)).diagnostics()

    chains = result._posterior.chains
    for found in (with_slots(3, 2), with_slots(5, 6)):
        assert any("truncation binds" in problem for problem in found.problems)
    assert not any("truncation binds" in problem for problem in with_slots(5, 2).problems)
    assert any("passing features" in note for note in with_slots(5, 2).notes)


def test_nothing_is_called_stable_that_was_not_tested(result):
    result = Fit(result._posterior._replace(run=None))  # as a file holds it
    assert np.isnan(result.support).all() and "no problem" not in repr(result)
    assert repr(result).startswith("Fit(support not tested")
    with pytest.warns(UserWarning, match="Support was not tested"):
        assert result.stable().num_features == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", gallery.NAMES)
def test_the_gallery_from_a_cold_start(name):
    case = gallery.planted(name, 0, rows=300)
    old, new = ([x[rows] for x in case.args] for rows in (slice(250), slice(250, None)))
    mcmc = MCMC(IBPGibbs(gallery.MODELS[name]), num_warmup=100, num_samples=100, progress_bar=False)
    mcmc.run(jax.random.key(0), *old)
    result = Fit.from_mcmc(mcmc, *old)
    later = result.given(*new)
    if name == "sparse_loadings":
        assert case.solved(result) and (later.impute() - new[0]).std() < 0.5
    else:
        both = np.vstack([result.weights, later.weights])
        assert case.found(both).all() and result.num_features <= case.held.shape[1] + 1
        assert case._replace(held=case.held[250:]).found(later.weights).all()


@pytest.mark.parametrize(
    ("name", "noise"),
    [
        ("sparse_coding", "plain"),
        *(
            pytest.param(name, "plain", marks=pytest.mark.slow)
            for name in planted.TEMPLATES
            if name != "sparse_coding"
        ),
        *(
            pytest.param(name, "robust", marks=pytest.mark.slow)
            for name in ("poisson", "factor_analysis")
        ),
    ],
)
def test_given_after_fit_agrees_with_the_fits_own_rows(name, noise):
    X = planted.TEMPLATES[name](0).X
    options = {} if name in ("binary", "parts", "ratings") else {"noise": noise}
    result = quiet(X, name, **options, num_chains=1, num_warmup=50, num_samples=50)
    new = result.given(X[:60])
    np.testing.assert_allclose(new.features, result.features, rtol=1e-5)
    for own, old in ((new.weights, result.weights), (new.impute(), result.impute())):
        assert np.corrcoef(own.ravel(), old[:60].ravel())[0, 1] > 0.95


def test_rare_events_are_no_misfit_but_skewed_or_shared_noise_is():
    rng = np.random.default_rng(0)
    held, W = 1 * (rng.random((100, 4)) < 0.3), rng.random((4, 200)) < 0.25

    def problems(law, X):
        def model(X):
            Z = numpyro.sample("Z", IBP(1.0, num_rows=100, truncation=4))
            numpyro.sample("X", law(Z @ W), obs=X)

        return Fit(from_draws(model, {"Z": np.tile(held, (1, 4, 1, 1))}, (X,), {})).check()

    def noisy_or(causes):
        return dist.Bernoulli(1 - 0.97 * 0.1**causes)

    assert problems(noisy_or, 1 * (rng.random((100, 200)) < noisy_or(held @ W).probs)) == []
    skewed = held @ W + rng.exponential(size=(100, 200)) - 1
    assert any("skewed upward" in x for x in problems(lambda x: dist.Normal(1.0 * x), skewed))
    shared = held @ W + rng.normal(size=(100, 200))
    shared[:, 1] = (held @ W)[:, 1] + (shared - held @ W)[:, 0]
    assert problems(lambda x: dist.Normal(1.0 * x), shared) == [
        "column pair (0, 1) has noise that is correlated"
    ]
