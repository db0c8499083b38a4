import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro.diagnostics import effective_sample_size
from numpyro.distributions.transforms import biject_to
from numpyro.infer import MCMC, NUTS
from scipy import integrate, special, stats

from numpyro_ibp import BetaProcess, StickBreaking
from tests import oracles

KEY = jax.random.key(0)
STICKS = StickBreaking(1.0, truncation=500, as_logits=True)
TINY = BetaProcess(0.1, truncation=100, as_logits=True)


def log_weights(logits):
    return special.log_expit(np.asarray(logits, np.float64))


def stick_uniforms(logits, alpha):
    """The CDF of each Beta(α, 1) factor: independent and uniform if the law is right."""
    return np.exp(alpha * np.diff(log_weights(logits), prepend=0.0))


def assert_uniform(values):
    assert stats.kstest(np.ravel(values), "uniform").pvalue > 1e-4


def test_500_sticks_are_drawn_exactly():
    logits = STICKS.sample(KEY, (2000,))
    assert logits.dtype == np.float32 and STICKS.support(logits).all()
    uniforms = stick_uniforms(logits, 1.0)
    assert_uniform(uniforms)
    assert_uniform(stats.gamma.cdf(-log_weights(logits[:, -1]), 500))
    # Some of these draws hold a tie, which must still map to finite coordinates.
    assert (uniforms == 1).any()
    assert np.isfinite(jax.jit(biject_to(STICKS.support).inv.__call__)(logits)).all()


def test_the_density_of_500_sticks_and_its_gradient():
    alpha, logits = 0.75, np.asarray(STICKS.sample(KEY, (2000,))[0])
    value, (by_alpha, by_logits) = jax.jit(
        jax.value_and_grad(
            lambda a, x: StickBreaking(a, truncation=500, as_logits=True).log_prob(x), (0, 1)
        )
    )(alpha, logits)
    # −log of each factor is Exponential(α), and d log π / d logit = 1 − π.
    gaps = -np.diff(log_weights(logits), prepend=0.0)
    exact = stats.expon.logpdf(gaps, scale=1 / alpha).sum() + log_weights(-logits).sum()
    assert value == pytest.approx(exact, rel=1e-6)
    assert by_alpha == pytest.approx(500 / alpha - gaps.sum(), rel=1e-5)
    exact_gradient = -np.exp(log_weights(logits))
    exact_gradient[-1] += alpha * (1 + exact_gradient[-1])
    np.testing.assert_allclose(by_logits, exact_gradient, atol=1e-6)


def test_tiny_beta_weights_are_drawn_exactly():
    logits = TINY.sample(KEY, (2000,))
    assert logits.dtype == np.float32
    # The CDF of Beta(a, 1) is πᵃ.
    assert_uniform(np.exp(0.001 * log_weights(logits)))


@pytest.mark.parametrize("beta", [1.0, 0.25, 4096.0])
def test_the_density_of_tiny_beta_weights_and_its_gradient(beta):
    logits = np.append(-np.geomspace(1e-3, 5000, 98), [0.0, 30.0]).astype(np.float32)
    value, (by_parameters, by_logits) = tiny_density((0.1, beta), logits)
    ones, zeros = log_weights(logits).sum(), log_weights(-logits).sum()

    def exact(alpha, beta):
        a = alpha * beta / 100
        return a * ones + beta * zeros - 100 * oracles.mp.log(oracles.mp.beta(a, beta))

    assert value == pytest.approx(float(exact(0.1, beta)), rel=2e-6)
    np.testing.assert_allclose(by_parameters, oracles.gradient(exact, (0.1, beta)), rtol=2e-5)
    exact_gradient = beta * (0.001 * special.expit(-logits) - special.expit(logits))
    np.testing.assert_allclose(by_logits, exact_gradient, rtol=1e-4)


@jax.jit
def tiny_density(parameters, logits):
    return jax.value_and_grad(
        lambda p, x: BetaProcess(*p, truncation=100, as_logits=True).log_prob(x), (0, 1)
    )(parameters, logits)


@pytest.mark.parametrize(
    ("family", "derivative"),
    [
        (BetaProcess, special.polygamma(1, 0.001) / 100),
        # The last logit is log π to within rounding, and has mean −K / α.
        (StickBreaking, 100 / 0.1**2),
    ],
)
def test_reparameterized_draws_have_the_right_gradient(family, derivative):
    def last(alpha):
        return family(alpha, truncation=100, as_logits=True).rsample(KEY, (2000,))[:, -1]

    oracles.assert_mean(jax.jit(jax.jacfwd(last))(0.1), derivative)


@pytest.mark.parametrize(
    ("prior", "to_uniforms"),
    [
        (STICKS, lambda logits: stick_uniforms(logits, 1.0)),
        (TINY, lambda logits: np.exp(0.001 * log_weights(logits))),
        pytest.param(
            StickBreaking(10.0, truncation=150),
            lambda x: stick_uniforms(special.logit(x), 10.0),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["500 sticks", "tiny beta weights", "sticks as probabilities"],
)
def test_nuts_recovers_the_prior(prior, to_uniforms):
    mcmc = MCMC(
        NUTS(lambda: numpyro.sample("weights", prior)),
        num_warmup=400,
        num_samples=1000,
        progress_bar=False,
    )
    mcmc.run(KEY, extra_fields=("num_steps",))
    uniforms = to_uniforms(np.asarray(mcmc.get_samples()["weights"], np.float64))
    extra = mcmc.get_extra_fields()
    # Each slot must mix, and the slots together pin the whole distribution down.
    sizes = effective_sample_size(uniforms[None])
    print(f"\n{sizes.min()=:.0f} {extra['diverging'].sum()=} {extra['num_steps'].mean()=}")
    assert sizes.min() > 200 and extra["diverging"].sum() <= 10 and extra["num_steps"].mean() < 70
    levels = np.array([0.01, 0.1, 0.5, 0.9, 0.99])
    below = (uniforms[..., None] < levels).mean(1)
    oracles.assert_mean(below, levels, effective_sample_size(below[None]))


def test_densities_of_probabilities_match_scipy():
    weights = np.array([[0.9, 0.5, 0.01], [0.3, 0.2, 0.1]])
    exact = stats.beta.logpdf(weights, 1.5 * 3 / 3, 3).sum(-1)
    np.testing.assert_allclose(BetaProcess(1.5, 3.0, truncation=3).log_prob(weights), exact, 1e-5)
    previous = np.column_stack([np.ones(2), weights[:, :-1]])
    exact = stats.beta.logpdf(weights, 1.5, 1, scale=previous).sum(-1)
    np.testing.assert_allclose(StickBreaking(1.5, truncation=3).log_prob(weights), exact, 1e-5)
    assert BetaProcess(2.0, truncation=2).log_prob([0.0, 1.0]) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("as_logits", [False, True])
def test_moments_match_draws(as_logits):
    for prior in (
        StickBreaking(30.0, truncation=100, as_logits=as_logits),
        BetaProcess(30.0, 2.0, truncation=100, as_logits=as_logits),
    ):
        draws = np.asarray(prior.sample(KEY, (2000,)))[:, ::33]
        oracles.assert_mean(draws, prior.mean[::33])
        oracles.assert_mean((draws - prior.mean[::33]) ** 2, prior.variance[::33])


@pytest.mark.parametrize("alpha", [0.01, 1.0, 1000.0])
def test_moments_of_stick_logits_match_integration(alpha):
    prior = StickBreaking(alpha, truncation=500, as_logits=True)
    for k in 1, 2, 500:

        def logit(u, k=k):
            gap = stats.gamma.ppf(u, k) / alpha
            return -gap - np.log(-np.expm1(-gap))

        mean = integrate.quad(logit, 0, 1)[0]
        variance = integrate.quad(lambda u, mean=mean: (logit(u) - mean) ** 2, 0, 1)[0]
        assert prior.mean[k - 1] == pytest.approx(mean, rel=1e-5, abs=1e-6)
        assert prior.variance[k - 1] == pytest.approx(variance, rel=1e-5)


@pytest.mark.parametrize("as_logits", [False, True])
@pytest.mark.parametrize("family", [StickBreaking, BetaProcess])
def test_bijections(family, as_logits):
    support = family(5.0, truncation=20, as_logits=as_logits).support
    transform = biject_to(support)
    x = np.random.default_rng(0).normal(size=(2, 20))

    @jax.jit
    def evaluate(x):
        y = transform(x)
        jacobians = jax.vmap(jax.jacfwd(transform))(x)
        inside = support(y) & support(support.feasible_like(y))
        return inside, transform.inv(y), transform.log_abs_det_jacobian(x, y), jacobians

    with jax.enable_x64(True):
        inside, back, log_det, jacobians = map(np.asarray, evaluate(x))
    assert inside.all()
    np.testing.assert_allclose(back, x, atol=1e-10)
    np.testing.assert_allclose(log_det, np.linalg.slogdet(jacobians)[1], rtol=1e-10)


@pytest.mark.parametrize("as_logits", [False, True])
def test_rising_sticks_are_impossible(as_logits):
    prior = StickBreaking(1.0, truncation=2, as_logits=as_logits, validate_args=False)
    assert prior.log_prob(jnp.array([0.2, 0.3])) == -np.inf


@pytest.mark.parametrize(
    "build",
    [
        lambda **kwargs: StickBreaking(1.0, truncation=100, **kwargs),
        lambda **kwargs: BetaProcess(2.0, truncation=100, **kwargs),
        lambda **kwargs: BetaProcess(500.0, 0.25, truncation=100, **kwargs),
    ],
    ids=["sticks at 0", "beta weights at 0", "beta weights at 1"],
)
def test_probabilities_warn_when_float32_cannot_hold_them(build):
    with pytest.warns(UserWarning, match="as_logits=True") as caught:
        prior = build()
    assert caught[0].filename == __file__
    assert np.isfinite(prior.log_prob(prior.sample(KEY, (2000,)))).all()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        build(as_logits=True)
        with jax.enable_x64(True):
            build()
