"""`IBPNUTS`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, Predictive
from numpyro.infer.util import log_density

from numpyro_ibp import IBP, IBPNUTS, Fit
from numpyro_ibp.infer.reparam import SharpGates
from tests import gallery
from tests.monte_carlo import MAX_Z, run_chains, z_scores

X, A = np.array([[1.1, 0.4], [-0.3, 1.2]]), np.array([[1.0, -0.5], [0.2, 1.1]])


@pytest.mark.exact
def test_it_samples_the_relaxed_posterior_at_the_final_temperature():
    """Against importance sampling from the relaxation's prior."""

    def model():
        Z = numpyro.sample("Z", dist.Bernoulli(0.3).expand([2, 2]))
        numpyro.sample("X", dist.Normal(Z @ A, 0.5), obs=X)

    margins = np.random.default_rng(0).logistic(np.log(0.3 / 0.7), size=(10**6, 2, 2))
    soft = 1 / (1 + np.exp(-margins / 0.5))
    weights = np.exp(-((soft @ A - X) ** 2).sum((1, 2)) / 0.5)
    expected = np.average(margins > 0, 0, weights)
    kernel = IBPNUTS(model, temperature=0.5, search=False)
    draws = run_chains(kernel, (), lambda z: z["Z"], chains=24, burn=100, steps=1000)
    assert abs(z_scores(draws.mean(1), expected)).max() < MAX_Z
    warmer = np.exp(-((1 / (1 + np.exp(-margins)) @ A - X) ** 2).sum((1, 2)) / 0.5)
    assert abs(z_scores(draws.mean(1), np.average(margins > 0, 0, warmer))).max() > MAX_Z


@pytest.mark.exact
def test_births_and_deaths_give_the_relaxed_posterior_of_the_count():
    """Against importance sampling. NUTS alone would seldom open a gate at this temperature."""

    def model():
        Z = numpyro.sample("Z", IBP(0.5, num_rows=2, truncation=2))
        numpyro.sample("X", dist.Normal(Z @ A, 0.5), obs=X)

    def events(Z):
        return jnp.append((Z > 0.5).ravel(), (Z > 0.5).any(0).sum() == jnp.arange(3))

    relaxed = numpyro.handlers.reparam(model, {"Z": SharpGates(0.1)})
    soft = Predictive(relaxed, num_samples=3 * 10**5, parallel=True)(jax.random.key(0))["Z"]
    weights = np.exp(-((np.asarray(soft, float) @ A - X) ** 2).sum((1, 2)) / 0.5)
    expected = np.average(jax.vmap(events)(soft), 0, weights)
    kernel = IBPNUTS(model, search=False)
    draws = run_chains(kernel, (), lambda z: events(z["Z"]), chains=16, burn=100, steps=1000)
    assert z_scores(draws.mean(1), expected).max() < MAX_Z
    assert (np.diff(draws[..., -1]) != 0).mean() > 0.05


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linear", "swap"])
def test_it_finds_the_features_from_cold(name):
    case, model = gallery.planted(name, 0), gallery.MODELS[name]
    mcmc = MCMC(IBPNUTS(model), num_warmup=100, num_samples=100, progress_bar=False)
    mcmc.run(jax.random.key(0), *case.args, extra_fields=("log_density",))
    assert case.solved(Fit.from_mcmc(mcmc, *case.args))
    last = {name: x[-1] for name, x in mcmc.get_samples().items()}
    expected = float(log_density(model, case.args, {}, last)[0])
    assert float(mcmc.get_extra_fields()["log_density"][-1]) == pytest.approx(expected, rel=1e-5)


def test_it_refuses_what_it_cannot_relax():
    def model():
        Z = numpyro.sample("Z", IBP(1.0, num_rows=2, truncation=2))
        numpyro.sample("X", dist.Normal(Z * numpyro.sample("c", dist.Poisson(1.0))), obs=X)

    with pytest.raises(ValueError, match=r"\['c'\].*Use IBPGibbs"):
        IBPNUTS(model).explain()
    with pytest.raises(ValueError, match="temperature"):
        IBPNUTS(model, temperature=0)
