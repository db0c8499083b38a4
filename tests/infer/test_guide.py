"""`AutoIBP` as a user meets it: training, reading the result, and misuse."""

import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Predictive, Trace_ELBO, TraceGraph_ELBO, TraceMeanField_ELBO
from scipy import special, stats

from numpyro_ibp import (
    IBP,
    IBP_ELBO,
    AutoIBP,
    BernoulliProcess,
    BetaProcess,
    FiniteIBP,
    StickBreaking,
    StickBreakingIBP,
)
from numpyro_ibp.infer.guide_layout import read_layout
from tests import cases
from tests.approximate import textbook, tiny
from tests.approximate.textbook import recovery, train

KEY = jax.random.key(1)
BLOCKS = cases.blocks(0)
slow = pytest.mark.slow


def start(model, *args, loss=None):
    svi = SVI(model, AutoIBP(model), numpyro.optim.Adam(0.02), loss or IBP_ELBO())
    return svi, svi.init(KEY, *args)


@pytest.fixture(scope="module")
def trained():
    return train(textbook.model, BLOCKS.X, steps=1000)


def test_the_textbook_model(trained):
    guide, params = trained
    assert recovery(BLOCKS, guide, params) == (4, 4)
    median = guide.median(params)
    draws = guide.sample_posterior(KEY, params, sample_shape=(2, 25))
    assert median["Z"].dtype == draws["Z"].dtype == jnp.int32
    assert draws["Z"].shape == (2, 25, 100, 32) and set(np.unique(draws["Z"])) == {0, 1}
    assert np.median(draws["Z"].any(-2).sum(-1)) == 4
    assert abs(median["sigma"] / cases.NOISE - 1) < 0.05
    assert guide.sample_posterior(KEY, params, BLOCKS.X)["A"].shape == (32, 36)


def test_predictive_and_pickling(trained):
    guide, params = trained
    copy = pickle.loads(pickle.dumps(guide))
    predictive = Predictive(
        textbook.model, guide=copy, params=params, num_samples=20, return_sites=["Z", "A"]
    )
    draws = predictive(KEY, cases.hide(BLOCKS.X)[0])
    error = (draws["Z"] @ draws["A"]).mean(0) - BLOCKS.Z @ BLOCKS.A
    assert error.std() < 0.5 * cases.NOISE
    assert set(Predictive(guide, params=params, num_samples=2)(KEY)) == {"alpha", "Z", "A", "sigma"}


@pytest.mark.parametrize("X", [cases.blocks(1).X, BLOCKS.X[:50]])
def test_new_rows_are_refused(trained, X):
    guide, params = trained
    with pytest.raises(ValueError, match="train again with the new rows"):
        Predictive(textbook.model, guide=guide, params=params, num_samples=2)(KEY, X)
    with pytest.raises(ValueError, match="train again with the new rows"):
        guide.sample_posterior(KEY, params, X)


@slow
def test_a_guide_starts_afresh_on_other_data():
    guide, _ = train(textbook.model, BLOCKS.X[:60], steps=1)
    other = cases.flat(0, rows=200, columns=30, features=3)
    svi = SVI(textbook.model, guide, numpyro.optim.Adam(0.02), IBP_ELBO())
    assert recovery(other, guide, svi.run(KEY, 300, other.X, progress_bar=False).params) == (3, 3)


@slow
@pytest.mark.parametrize("batch", [None, 25])
def test_training_mends_a_bad_start_and_switches_spare_features_off(batch):
    rng = np.random.default_rng(0)
    wrong = BLOCKS.Z ^ (rng.random(BLOCKS.Z.shape) < 0.2)
    Z = np.hstack([wrong, rng.random((100, 4)) < 0.1])
    guide, params = train(
        textbook.model, BLOCKS.X, 8, batch, steps=4000, rate=0.03, init_values={"Z": Z}
    )
    assert recovery(BLOCKS, guide, params) == (4, 4)
    # The best rule, with the true features, errs on about 1% of entries.
    assert (guide.median(params)["Z"][:, :4] != BLOCKS.Z).mean() < 0.04


@pytest.mark.parametrize(
    "faults",
    [
        "missing split spurious",
        *(pytest.param(x, marks=slow) for x in ("missing", "split", "twin")),
    ],
)
def test_training_moves_whole_features(faults):
    case = cases.flat(0, rows=120, columns=30, features=4, share=0.3)
    half = np.random.default_rng(0).random(120) < 0.5
    first, second, *rest = case.Z.T > 0
    held = [first] * ("missing" not in faults) + rest
    held += [second & half, second & ~half] if "split" in faults else [second]
    held += [second] * ("twin" in faults) + [half[::-1]] * ("spurious" in faults)
    Z = np.pad(np.transpose(held), ((0, 0), (0, 8 - len(held))))
    guide, params = train(textbook.model, case.X, 8, steps=1000, rate=0.01, init_values={"Z": Z})
    assert recovery(case, guide, params) == (4, 4)
    assert abs(guide.median(params)["sigma"] / cases.NOISE - 1) < 0.05


def test_a_gradient_that_is_seldom_finite_is_not_silent():
    def model(share):
        Z = numpyro.sample("Z", dist.Bernoulli(0.5))
        size = numpyro.param("size", 1.0)
        rare = jax.random.uniform(numpyro.prng_key()) < share
        numpyro.factor("root", -Z - jnp.sqrt(jnp.where(rare, 0, 1) * size**2))

    svi = SVI(model, AutoIBP(model), numpyro.optim.Adam(0.001), IBP_ELBO())
    state = svi.init(KEY, 0.0)

    @jax.jit
    def size(share):
        run = svi.run(KEY, 200, share, init_state=state, progress_bar=False)
        return run.params["size"]

    with warnings.catch_warnings(action="error"):
        assert 0.7 < size(0.1) < 0.9
    with pytest.warns(UserWarning, match=r"gradient of \['size'\] is not finite"):
        assert size(1.0) == 1


@pytest.mark.parametrize(("size", "kept"), [(0.0, False), (1.0, True)])
def test_a_row_keeps_a_slot_to_itself_only_for_a_real_feature(size, kept):
    """Without one, the row's noise is large enough that a feature fitted to it would hold it."""
    X, alone = BLOCKS.X.copy(), np.arange(100) == 0
    signs = np.random.default_rng(0).choice([-1, 1], 36)
    X[0] = BLOCKS.Z[0] @ BLOCKS.A + (1.2 * cases.NOISE + size) * signs
    Z = np.column_stack([BLOCKS.Z, alone])
    guide, params = train(textbook.model, X, 5, steps=1500, rate=0.03, init_values={"Z": Z})
    np.testing.assert_array_equal(guide.median(params)["Z"][:, 4], alone & kept)


@pytest.mark.slow
def test_it_reaches_a_posterior_that_has_independent_entries():
    X = np.array([[0.9, 0.4], [0.2, 1.1], [0.6, -0.3]])

    def model():
        Z = numpyro.sample("Z", BernoulliProcess(tiny.WEIGHTS, num_rows=3))
        V = numpyro.sample("V", dist.Poisson(2.0).expand([3]).to_event(1))
        numpyro.deterministic("total", V.sum())
        numpyro.sample("X", dist.Normal(Z, 0.5).to_event(2), obs=X)
        numpyro.sample("Y", dist.Normal(V, 0.7).to_event(1), obs=np.array([0.2, 3.4, 6.0]))

    guide, params = train(model, steps=3000)
    draws = guide.sample_posterior(KEY, params, sample_shape=(4000,))
    exact = special.expit(special.logit(tiny.WEIGHTS) + (X - 0.5) / 0.25)
    assert (abs(draws["Z"].mean(0) - exact) < 4.5 * np.sqrt(exact * (1 - exact) / 4000)).all()
    v = np.arange(30)[:, None]
    joint = stats.poisson.pmf(v, 2.0) * stats.norm.pdf([0.2, 3.4, 6.0], v, 0.7)
    error = draws["V"].mean(0) - (v * joint).sum(0) / joint.sum(0)
    assert (abs(error) < 4.5 * draws["V"].std(0) / np.sqrt(4000)).all()
    np.testing.assert_array_equal(draws["total"], draws["V"].sum(1))


def _gamma(name):
    return numpyro.sample(name, dist.Gamma(1.0, 1.0))


def _bernoulli(family, rows):
    logits = numpyro.sample("weights", family(_gamma("alpha"), truncation=8, as_logits=True))
    return dist.Bernoulli(logits=logits).expand([rows, 8]).to_event(2)


PRIORS = {
    "three_parameter": lambda rows: IBP(
        _gamma("alpha"), _gamma("beta"), discount=0.3, num_rows=rows, truncation=8
    ),
    "sticks": lambda rows: StickBreakingIBP(_gamma("alpha"), num_rows=rows, truncation=8),
    "finite": lambda rows: FiniteIBP(_gamma("alpha"), _gamma("beta"), num_rows=rows, truncation=8),
    "bernoulli_sticks": lambda rows: _bernoulli(StickBreaking, rows),
    "bernoulli_beta": lambda rows: _bernoulli(BetaProcess, rows),
}


@slow
@pytest.mark.parametrize("prior", PRIORS)
def test_each_prior_with_student_t_noise(prior):
    def model(X):
        Z = numpyro.sample("Z", PRIORS[prior](len(X)))
        A = numpyro.sample("A", dist.Normal(0, 1).expand([8, 36]).to_event(2))
        sigma = numpyro.sample("sigma", dist.HalfNormal(1.0))
        numpyro.sample("X", dist.StudentT(5.0, Z @ A, sigma).to_event(2), obs=X)

    assert recovery(BLOCKS, *train(model, BLOCKS.X)) == (4, 4)


@slow
def test_gaussian_weights_in_a_minibatch():
    rng, case = np.random.default_rng(1), cases.flat(0, rows=200, columns=40, features=3, share=0.3)
    V = 1 + 0.2 * rng.standard_normal(case.Z.shape)
    X = (case.Z * V) @ case.A + cases.NOISE * rng.standard_normal(case.X.shape)

    def model(X):
        Z = numpyro.sample("Z", IBP(1.0, num_rows=200, truncation=8))
        A = numpyro.sample("A", dist.Normal(0, 1).expand([8, 40]).to_event(2))
        with numpyro.plate("rows", 200, subsample_size=50):
            V = numpyro.sample("V", dist.Normal(1, 0.2).expand([8]).to_event(1))
            mean = (numpyro.subsample(Z, 1) * V) @ A
            numpyro.sample("X", dist.Normal(mean, 0.5).to_event(1), obs=numpyro.subsample(X, 1))

    guide, params = train(model, X, steps=3000)
    assert recovery(case, guide, params)[0] == 3
    median = guide.median(params)
    assert median["V"].shape == (200, 8)
    truth = (case.Z * V) @ case.A
    error = (median["Z"] * median["V"]) @ median["A"] - truth
    assert error.std() < (case.Z @ case.A - truth).std()


@slow
def test_a_network():
    rng = np.random.default_rng(0)
    truth = rng.random((40, 2)) < 0.4
    logits = 5.0 * truth @ truth.T - 2.5
    links = (rng.random((40, 40)) < special.expit(logits)).astype(int)

    def model(links):
        Z = numpyro.sample("Z", IBP(1.0, num_rows=40, truncation=4))
        W = numpyro.sample("W", dist.Normal(0, 3).expand([4, 4]).to_event(2))
        bias = numpyro.sample("bias", dist.Normal(0, 3))
        odds = numpyro.deterministic("odds", Z @ W @ Z.T + bias)
        numpyro.sample("links", dist.Bernoulli(logits=odds).to_event(2), obs=links)

    guide, params = train(model, links, steps=1500)
    assert ((guide.median(params)["odds"] > 0) == (logits > 0)).mean() > 0.97


@slow
def test_the_textbook_model_on_flat():
    case = cases.flat(0)
    found, on = recovery(case, *train(textbook.model, case.X))
    assert found >= 19 and on <= 22


@pytest.mark.filterwarnings("ignore:Currently, SVI")
@pytest.mark.parametrize("loss", [Trace_ELBO, TraceGraph_ELBO, TraceMeanField_ELBO])
def test_other_losses_are_refused(trained, loss):
    guide, params = trained
    svi = SVI(textbook.model, guide, numpyro.optim.Adam(0.02), loss())
    with pytest.raises(ValueError, match=r"IBP_ELBO\(\)"):
        svi.run(KEY, 2, BLOCKS.X, init_params=params, progress_bar=False)


@pytest.mark.parametrize("where", ["before", "inside", "whole inside"])
def test_a_prior_for_the_minibatch_alone_is_refused(where):
    def model(X):
        if where == "before":
            Z = numpyro.sample("Z", IBP(1.0, num_rows=10, truncation=4))
        with numpyro.plate("rows", 100, subsample_size=10) as index:
            if where != "before":
                rows = len(index) if where == "inside" else 100
                Z = numpyro.sample("Z", IBP(1.0, num_rows=rows, truncation=4))[0, :10]
            numpyro.sample("X", dist.Normal(Z @ BLOCKS.A).to_event(1), obs=X[index])

    with pytest.raises(ValueError, match=r"num_rows=100, .* numpyro.subsample\(Z, event_dim=1\)"):
        start(model, jnp.asarray(BLOCKS.X))


@slow
def test_a_matrix_over_columns_may_share_the_minibatchs_size():
    def model(X):
        Z = numpyro.sample("Z", IBP(1.0, num_rows=36, truncation=4))
        with numpyro.plate("rows", 100, subsample_size=36):
            F = numpyro.sample("F", dist.Normal().expand([4]).to_event(1))
            numpyro.sample("X", dist.Normal(F @ Z.T).to_event(1), obs=numpyro.subsample(X, 1))

    guide, params = train(model, BLOCKS.X, steps=5)
    assert guide.median(params)["F"].shape == (100, 4)


def test_traced_indices_are_not_taken_to_show_each_terms_row():
    def model(rows):
        Z = numpyro.sample("Z", IBP(1.0, num_rows=3, truncation=2))
        numpyro.sample("y", dist.Normal(Z[rows].sum(1)), obs=np.ones(5))

    def check(rows):
        site = read_layout(model, (rows,), {}).dependents["Z"].site
        assert (site.row_axes is None) == isinstance(rows, jax.core.Tracer)

    check(rows := np.array([0, 2, 1, 2, 0]))
    jax.eval_shape(check, rows)


def test_models_that_it_cannot_fit_are_refused():
    def tied():
        numpyro.sample("V", dist.Multinomial(3, np.ones(2) / 2))

    def in_scan():
        numpyro.sample("Z", dist.Bernoulli(0.5))
        scan(lambda *_: (0.0, numpyro.sample("V", dist.Uniform(0, 2))), 0.0, None, length=2)

    with pytest.raises(ValueError, match="pass the original model"):
        start(tiny.relaxed(0.1), "bernoulli")
    with pytest.raises(ValueError, match="tied together"):
        start(tied)
    with pytest.raises(ValueError, match="inside scan"):
        start(in_scan)
    with pytest.raises(RuntimeError, match="Train it with SVI first"):
        AutoIBP(tiny.model).median({})


@slow
@pytest.mark.filterwarnings("ignore:Out-of-support")
def test_unmasked_missing_cells_are_refused():
    with pytest.raises(ValueError, match="Check the data for NaN"):
        start(textbook.model, cases.hide(BLOCKS.X)[0])


@slow
def test_a_scaled_model_and_guide_have_a_scaled_loss(trained):
    guide, params = trained

    def loss(factor):
        pair = (handlers.scale(each, factor) for each in (textbook.model, guide))
        return jax.jit(jax.value_and_grad(lambda p: IBP_ELBO().loss(KEY, p, *pair, BLOCKS.X)))(
            params
        )

    (whole, slope), (half, half_slope) = loss(1.0), loss(0.5)
    np.testing.assert_allclose(half, whole / 2, rtol=1e-5)
    np.testing.assert_allclose(half_slope["Z_auto_odds"], slope["Z_auto_odds"] / 2, atol=1e-3)
