"""`IBPReparam` against enumeration, and under NumPyro's own machinery."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide
from numpyro.infer.util import log_density
from scipy import optimize

from numpyro_ibp import IBP, BernoulliProcess, BetaProcess, FiniteIBP, IBPReparam, StickBreaking
from numpyro_ibp.infer.reparam_sites import values_for
from tests import oracles
from tests.approximate import tiny
from tests.monte_carlo import MAX_Z, z_scores

KEY = jax.random.key(0)
CHAINS = 16


def slow_except(fast, names):
    return [n if n in fast else pytest.param(n, marks=pytest.mark.slow) for n in names]


def relax(model, temperature=0.1):
    return handlers.reparam(model, config={"Z": IBPReparam(temperature)})


def nuts(model, *args, samples=1000):
    mcmc = MCMC(
        NUTS(model),
        num_warmup=300,
        num_samples=samples,
        num_chains=CHAINS,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(KEY, *args)
    return mcmc.get_samples(group_by_chain=True)


@pytest.mark.parametrize("prior", slow_except({"three_parameter", "bernoulli"}, tiny.PRIORS))
def test_hardened_draws_have_exactly_the_prior_even_when_hot(prior):
    Z = IBPReparam.harden(tiny.relaxed_prior_draws(prior, 2.0, 100_000))
    assert Z.dtype == jnp.int32
    oracles.assert_frequencies(oracles.matrix_index(Z), tiny.prior_probs(prior))


@pytest.mark.parametrize(
    "prior",
    [
        pytest.param(k, marks=pytest.mark.exact if k == "three_parameter" else pytest.mark.slow)
        for k in tiny.PRIORS
    ],
)
def test_nuts_samples_the_relaxed_posterior(prior):
    """NUTS uses the stand-ins' densities, and the reference uses only their draws."""
    Z = np.asarray(IBPReparam.harden(nuts(tiny.relaxed(0.3), prior))["Z"])
    reference = tiny.hardened_posterior(tiny.relaxed_prior_draws(prior, 0.3, 1_000_000))

    def statistics(Z):
        counts = Z.any(-2).sum(-1)[..., None] == np.arange(tiny.SLOTS + 1)
        return np.concatenate([Z.reshape(*Z.shape[:-2], -1), counts], -1)

    assert z_scores(statistics(Z).mean(1), reference @ statistics(tiny.MATRICES)).max() < MAX_Z


def test_the_bias_vanishes_with_the_temperature():
    def distance(temperature):
        draws = tiny.relaxed_prior_draws("bernoulli_process", temperature, 400_000)
        return abs(tiny.hardened_posterior(draws) - tiny.posterior("bernoulli_process")).sum() / 2

    # Sampling alone leaves a distance of about 0.005.
    assert distance(0.001) < 0.01 < distance(0.1) < distance(1.0)


@pytest.mark.slow
def test_hyperparameters_keep_their_prior_without_data():
    """This fails unless every stand-in's density is normalised in α, β and the discount."""

    def model():
        alpha, beta = numpyro.sample("rates", dist.Gamma(4.0, 4.0).expand([2]).to_event(1))
        discount = numpyro.sample("discount", dist.Beta(3.0, 7.0))
        numpyro.sample("Z", IBP(alpha, beta, discount=discount, num_rows=4, truncation=3))

    draws = nuts(relax(model))
    assert z_scores(np.asarray(draws["rates"]).mean(1), 1.0).max() < MAX_Z
    assert z_scores(np.asarray(draws["discount"]).mean(1), 0.3) < MAX_Z


@pytest.mark.parametrize("prior", tiny.PRIORS)
def test_plates_expand_and_to_event(prior):
    def model():
        with numpyro.plate("groups", 5):
            numpyro.sample("Z", tiny.PRIORS[prior]().expand([5, 4]).to_event(1))

    def shapes():
        trace = handlers.trace(handlers.seed(relax(model), 0)).get_trace()
        sites = [site for site in trace.values() if site["type"] == "sample"]
        return trace["Z"]["value"], [site["fn"].log_prob(site["value"]) for site in sites]

    Z, densities = jax.eval_shape(shapes)
    assert Z.shape == (5, 4, tiny.ROWS, tiny.SLOTS)
    assert {density.shape for density in densities} == {(5,)}


@pytest.mark.slow
def test_each_member_of_a_batch_has_its_own_parameters():
    def model():
        with numpyro.plate("groups", 2):
            numpyro.sample("Z", IBP(np.array([0.3, 2.0]), np.array([0.5, 3.0]), **tiny._size))

    Z = IBPReparam.harden(Predictive(relax(model), num_samples=50_000, parallel=True)(KEY))["Z"]
    for i, parameters in enumerate([(0.3, 0.5), (2.0, 3.0)]):
        expected = oracles.ibp_probs(tiny.ROWS, tiny.SLOTS, *parameters)
        oracles.assert_frequencies(oracles.matrix_index(Z[:, i]), expected)


@pytest.mark.parametrize(
    "weights", [{"probs": [0.0, 1.0, 1e-40]}, {"logits": [-np.inf, np.inf, -1e6]}]
)
def test_extreme_weights_give_sure_entries_and_finite_gradients(weights):
    ((kind, values),) = weights.items()

    def density(values):
        def model():
            Z = numpyro.sample("Z", BernoulliProcess(**{kind: values}, num_rows=2))
            numpyro.factor("X", Z.sum())

        total, trace = log_density(relax(model), (), {}, {"Z_entries": jnp.zeros((2, 3))})
        return total, trace["Z"]["value"]

    gradient, Z = jax.jit(jax.grad(density, has_aux=True))(jnp.array(values))
    assert np.isfinite(gradient).all()
    np.testing.assert_allclose(Z, [[0, 1, 0]] * 2, atol=1e-6)


@pytest.mark.parametrize("prior", slow_except({"ibp"}, list(tiny.PRIORS)[:-1]))
def test_a_start_relaxes_to_its_matrix(prior):
    Z = jnp.array([[0, 0], [1, 0], [1, 0]])

    @jax.jit
    def run():
        values = values_for(KEY, "Z", tiny.PRIORS[prior](), Z, 0.1)
        total, trace = log_density(tiny.relaxed(0.1), (prior,), {}, values)
        return total, trace["Z"]["value"]

    total, relaxed = run()
    assert np.isfinite(total)
    np.testing.assert_allclose(relaxed, Z, atol=0.003)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AutoNormal", "AutoLowRankMultivariateNormal"])
@pytest.mark.parametrize("prior", ["three_parameter", "stick_breaking", "finite"])
def test_stock_autoguides_train(name, prior):
    model = tiny.relaxed(0.5)
    guide = getattr(autoguide, name)(model)
    svi = SVI(model, guide, numpyro.optim.Adam(0.02), Trace_ELBO(4))
    result = svi.run(KEY, 1500, prior, progress_bar=False)
    assert result.losses[-200:].mean() < result.losses[:5].mean()
    draws = guide.sample_posterior(KEY, result.params, prior, sample_shape=(200,))
    fitted = (draws["Z"] @ tiny.A).mean(0)
    assert fitted[0, 0] > fitted[2, 0] + 0.3


@pytest.mark.slow
def test_auto_delta_finds_the_relaxed_mode():
    model, prior = tiny.relaxed(0.5), "bernoulli_process"
    svi = SVI(model, autoguide.AutoDelta(model), numpyro.optim.Adam(0.02), Trace_ELBO())
    result = svi.run(KEY, 1500, prior, progress_bar=False)

    def energy(x):
        return -log_density(model, (prior,), {}, {"Z_entries": x.reshape(3, 2)})[0]

    start = np.ravel(result.params["Z_entries_auto_loc"])
    best = optimize.minimize(jax.jit(energy), start, method="Nelder-Mead")
    np.testing.assert_allclose(result.losses[-1], best.fun, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("prior", slow_except({"sticks"}, ["sticks", "beta_process"]))
def test_weights_alone_run_under_plain_nuts(prior):
    counts, rows = np.array([4, 1]), 5

    def model():
        family = StickBreaking if prior == "sticks" else BetaProcess
        logits = numpyro.sample("logits", family(1.5, truncation=2, as_logits=True))
        Z = oracles.matrix_with_counts(counts, rows)
        numpyro.sample("Z", BernoulliProcess(logits=logits, num_rows=rows), obs=Z)

    if prior == "sticks":
        # A weight's posterior mean is the chance that one more row holds its feature.
        more = [[(1, 0), (1, 1)], [(0, 1), (1, 1)]]
        joint = [
            sum(oracles.stick_breaking_prob(counts + z, rows + 1, 1.5) for z in m) for m in more
        ]
        expected = [float(p / oracles.stick_breaking_prob(counts, rows, 1.5)) for p in joint]
    else:
        expected = (counts + 0.75) / (rows + 1.75)
    weights = np.asarray(jax.nn.sigmoid(nuts(model)["logits"]))
    assert z_scores(weights.mean(1), expected).max() < MAX_Z


def test_harden_gives_the_original_models_sites():
    Z = np.array([[0.2, 0.7]])
    hard = IBPReparam.harden({"Z": Z, "Z_entries": Z, "Z_gates": Z, "share": Z})
    assert set(hard) == {"Z", "share"} and hard["share"] is Z
    np.testing.assert_array_equal(hard["Z"], [[0, 1]])
    with pytest.raises(ValueError, match=r"harden\(draws\["):
        IBPReparam.harden({"Z": Z})
    with pytest.raises(ValueError, match="draws must be in"):
        IBPReparam.harden(np.array([np.nan]))


def test_condition_works_inside_and_is_refused_outside():
    data = {"Z": tiny.MATRICES[37]}
    total, _ = log_density(relax(handlers.condition(tiny.model, data)), ("bernoulli",), {}, {})
    expected = np.log(tiny.prior_probs("bernoulli")[37]) + tiny.log_likelihood(data["Z"])
    np.testing.assert_allclose(total, expected, rtol=1e-5)
    with pytest.raises(ValueError, match=r"reparam\(condition\(model"):
        handlers.seed(handlers.condition(relax(tiny.model), data), 0)("bernoulli")
    handlers.seed(handlers.condition(relax(tiny.model), {"X": tiny.X}), 0)("bernoulli")


@pytest.mark.parametrize("temperature", [0.0, -1.0, np.nan, np.inf, [0.1, 0.2]])
def test_bad_temperatures(temperature):
    with pytest.raises(ValueError, match="temperature must be"):
        IBPReparam(temperature)


def test_other_sites_are_refused():
    class Tilted(FiniteIBP):
        def log_prob_of_counts(self, counts):
            return super().log_prob_of_counts(counts) - counts.sum(-1)

    for fn in (BetaProcess(1.0, truncation=2), Tilted(1.0, num_rows=2, truncation=2)):
        with pytest.raises(TypeError, match=f"'Z' is {type(fn).__name__}"):
            relax(lambda fn=fn: numpyro.sample("Z", fn))()
