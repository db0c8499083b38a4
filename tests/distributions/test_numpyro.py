"""Every distribution behaves as NumPyro's own do."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive, log_likelihood
from numpyro.infer.util import log_density

import numpyro_ibp as ibp

KEY = jax.random.key(0)
ALPHAS = np.float32([0.5, 30.0])
FAMILIES = {
    "IBP": lambda a: ibp.IBP(a, 2.0, discount=0.25, num_rows=4, truncation=3),
    "FiniteIBP": lambda a: ibp.FiniteIBP(a, 2.0, num_rows=4, truncation=3),
    "StickBreakingIBP": lambda a: ibp.StickBreakingIBP(a, num_rows=4, truncation=3),
    "BernoulliProcess": lambda a: ibp.BernoulliProcess(
        logits=jnp.log(jnp.asarray(a))[..., None] - jnp.arange(3), num_rows=4
    ),
    "StickBreaking": lambda a: ibp.StickBreaking(a, truncation=3),
    "BetaProcess": lambda a: ibp.BetaProcess(a, 2.0, truncation=3, as_logits=True),
}
Z = np.array([[1, 0, 1], [1, 0, 0], [0, 0, 0], [1, 0, 0]])


@pytest.fixture(params=FAMILIES)
def build(request):
    return FAMILIES[request.param]


def value_for(distribution):
    return Z if distribution.is_discrete else np.array([0.7, 0.4, 0.1])


def test_batches_vmap_jit_and_pytrees_agree(build):
    batch = build(ALPHAS)
    value = value_for(batch)
    assert batch.batch_shape == (2,) and not batch.has_enumerate_support

    def describe(distribution):
        return distribution.log_prob(value), distribution.mean, distribution.variance

    single = jax.jit(describe)
    separately = [np.stack(x) for x in zip(*(single(build(a)) for a in ALPHAS), strict=True)]
    together = jax.jit(describe)(pickle.loads(pickle.dumps(batch)))
    mapped = jax.jit(jax.vmap(lambda a: describe(build(a))))(ALPHAS)
    for expected, *others in zip(separately, together, mapped, strict=True):
        np.testing.assert_allclose(others, [expected] * 2, rtol=1e-5)


@pytest.mark.slow
def test_the_gradient_matches_finite_differences(build):
    value = value_for(build(1.0))
    with jax.enable_x64(True):
        evaluate = jax.jit(jax.value_and_grad(lambda a: build(a).log_prob(value)))
        slope = (evaluate(1.5 + 1e-5)[0] - evaluate(1.5 - 1e-5)[0]) / 2e-5
        assert evaluate(1.5)[1] == pytest.approx(float(slope), rel=1e-6)


def test_plates_predictive_and_log_likelihood(build):
    def model():
        with numpyro.plate("copies", 3, dim=-2), numpyro.plate("alphas", 2, dim=-1):
            numpyro.sample("x", build(ALPHAS))

    batch = build(ALPHAS)
    draws = Predictive(model, num_samples=500, parallel=True)(KEY)
    x = np.asarray(draws["x"])
    assert x.shape == (500, 3, 2, *batch.event_shape)
    error = np.abs(x.mean(0) - batch.mean)
    assert (error < 5 * np.sqrt(batch.variance / 500)).all()

    def observed():
        numpyro.sample("x", build(numpyro.sample("alpha", dist.Gamma(1, 1))), obs=value_for(batch))

    found = log_likelihood(observed, {"alpha": ALPHAS})["x"]
    np.testing.assert_allclose(found, batch.log_prob(value_for(batch)), rtol=1e-5)


def test_expand_and_mask(build):
    batch = build(ALPHAS)
    value = value_for(batch)
    masked = batch.expand((3, 2)).mask(np.array([True, False]))
    # A masked value may be anything.
    values = np.stack([value, np.full(value.shape, np.nan)])
    expected = [[batch.log_prob(value)[0], 0]] * 3
    np.testing.assert_allclose(jax.jit(masked.log_prob)(values), expected, rtol=1e-5)


@pytest.mark.slow
def test_draws_in_float64(build):
    with jax.enable_x64(True):
        batch = build(ALPHAS)
        x = np.asarray(batch.sample(KEY, (2000,)))
        assert x.dtype == (np.int32 if batch.is_discrete else np.float64)
        assert (np.abs(x.mean(0) - batch.mean) < 5 * np.sqrt(batch.variance / 2000)).all()


def test_render_model():
    def model():
        alpha = numpyro.sample("alpha", dist.LogNormal(2.0, 0.1))
        logits = numpyro.sample("logits", ibp.StickBreaking(alpha, truncation=3, as_logits=True))
        numpyro.sample("given", ibp.BernoulliProcess(logits=logits, num_rows=4))
        for name, family in FAMILIES.items():
            numpyro.sample(name, family(alpha))

    source = numpyro.render_model(model, render_distributions=True).source
    assert "logits -> given" in source
    for name in FAMILIES:
        assert f"alpha -> {name}\n" in source


def test_the_default_truncation_works_in_a_compiled_model():
    def model():
        numpyro.sample("Z", ibp.IBP(0.003, num_rows=4))

    value = np.zeros(ibp.IBP(0.003, num_rows=4).event_shape, int)
    found = jax.jit(lambda Z: log_density(model, (), {}, {"Z": Z})[0])(value)
    assert found == pytest.approx(-0.003 * 25 / 12, rel=1e-3)


@pytest.mark.parametrize("name", list(FAMILIES)[:4])
def test_matrices_may_be_bool_or_float_but_must_be_binary(name):
    prior = FAMILIES[name](ALPHAS)
    for value in Z.astype(bool), Z.astype(float), Z.astype(np.int8), Z.tolist():
        np.testing.assert_array_equal(prior.log_prob(value), prior.log_prob(Z))
    for bad in 2, -1, 0.5, np.nan:
        with pytest.warns(UserWarning, match="Out-of-support"):
            assert (prior.log_prob(np.where(Z, bad, 0)) == -np.inf).all()


def test_non_binary_matrices_are_impossible_without_validation_too():
    assert ibp.IBP(1.0, num_rows=4, truncation=3, validate_args=False).log_prob(2 * Z) == -np.inf


def test_a_wrong_event_shape_is_an_error(build):
    distribution = build(1.0)
    for shape in (), (1,), (4, 1), (3, 4), (4, 3, 2):
        with pytest.raises(ValueError, match="has event shape"):
            distribution.log_prob(np.zeros(shape))


# The likelihoods. All sizes are equal, and the steps number as many, so that any axis would pass.
HELD = np.array([[1, 0, 1], [1, 1, 0], [0, 1, 0]])
COUNTS, ROW = np.array([[2.0, 0, 1], [3, 1, 0], [0, 4, 1]]), np.array([0.5, 1.0, 2.0])
LIKELIHOODS = {
    "gaussian": lambda a: ibp.GaussianFactors(HELD, a * COUNTS.copy(), a, offset=a / 2),
    "by columns": lambda a: ibp.GaussianFactors(HELD, COUNTS, a * ROW, weights=ROW, offset=ROW),
    "batched": lambda a: ibp.GaussianFactors(np.stack([HELD, HELD.T, 1 - HELD]), COUNTS, a),
    "poisson": lambda a: ibp.PoissonFactors(HELD, COUNTS, a, exposure=a),
    "dispersed": lambda a: ibp.PoissonFactors(HELD, COUNTS, ROW, exposure=ROW, overdispersion=a),
    "collapsed": lambda a: ibp.CollapsedGaussian(HELD, a, 2.0, num_columns=3),
}
EVERY = FAMILIES | LIKELIHOODS


def example(name):
    return COUNTS if name in LIKELIHOODS else value_for(EVERY[name](1.0))


@pytest.mark.parametrize("steps", [3, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", EVERY)
def test_scan_gives_each_steps_own_density(name, steps):
    def model(parameters):
        def step(carry, a):
            numpyro.sample("x", EVERY[name](a), obs=jnp.asarray(example(name)))
            return carry, None

        scan(step, None, parameters)

    parameters = jnp.asarray(ROW[:steps])
    found = jax.jit(lambda x: log_density(model, (x,), {}, {})[0])(parameters)
    each = jax.jit(jax.vmap(lambda a: EVERY[name](a).log_prob(example(name))))(parameters)
    assert found == pytest.approx(float(each.sum()), rel=1e-5)


@pytest.mark.parametrize("name", EVERY)
def test_has_rsample_says_whether_draws_have_gradients(name):
    continuous = name in ("gaussian", "by columns", "batched", "collapsed")
    continuous |= name in ("StickBreaking", "BetaProcess")
    assert EVERY[name](1.0).has_rsample == continuous
    if continuous and name in LIKELIHOODS:
        assert jax.grad(lambda a: EVERY[name](a).rsample(KEY).var())(1.0) > 0


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_a_likelihood_is_a_pytree_with_its_shapes_and_gradient(name):
    make = LIKELIHOODS[name]
    fn, evaluate = make(1.5), jax.jit(lambda fn: fn.log_prob(COUNTS))
    expected = evaluate(fn)
    assert expected.shape == fn.batch_shape
    np.testing.assert_allclose(evaluate(pickle.loads(pickle.dumps(fn))), expected)
    wide = fn.expand((2, *fn.batch_shape))
    assert jax.eval_shape(lambda: wide.sample(KEY, (4,))).shape == (4, 2, *fn.batch_shape, 3, 3)
    np.testing.assert_allclose(evaluate(wide), [expected] * 2, rtol=1e-6)
    with jax.enable_x64(True):
        X = COUNTS.copy()  # JAX may hold a float32 conversion of the original
        total = jax.jit(jax.value_and_grad(lambda a: make(a).log_prob(X).sum()))
        slope = (total(1.5 + 1e-5)[0] - total(1.5 - 1e-5)[0]) / 2e-5
        assert total(1.5)[1] == pytest.approx(float(slope), rel=1e-5)
