"""Models that use `scan`, keyed parameters, mutable state and sparse data."""

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, SVI
from numpyro.primitives import mutable
from scipy import sparse, stats

from numpyro_ibp import IBP, IBP_ELBO, AutoIBP, Fit, IBPGibbs, PoissonFactors
from tests.monte_carlo import MAX_Z, run_chains, worst_matrix_z
from tests.oracles import all_matrices, matrix_index

KEY = jax.random.key(0)
A = np.array([[1.0, -0.5], [0.2, 1.1]])
X = np.array([[1.1, 0.4], [-0.3, 1.2], [0.7, -0.4]])


def drifting():
    """A level that walks from row to row, sampled inside a scan."""
    Z = numpyro.sample("Z", IBP(1.0, num_rows=3, truncation=2))

    def row(level, inputs):
        level += jnp.log(numpyro.sample("step", dist.LogNormal(0.0, 0.5)))
        numpyro.sample("X", dist.Normal(inputs[0] @ A + level, 0.6).to_event(1), obs=inputs[1])
        return level, None

    scan(row, 0.0, (Z, jnp.asarray(X)))


def drifting_posterior(matrices):
    walk = 0.25 * np.minimum.outer(*[np.arange(1, 4)] * 2)
    law = stats.multivariate_normal(cov=np.kron(walk, np.ones((2, 2))) + 0.36 * np.eye(6))
    likelihood = law.logpdf((X - matrices @ A).reshape(len(matrices), -1))
    return likelihood + np.asarray(IBP(1.0, num_rows=3, truncation=2).log_prob(matrices))


def test_gibbs_is_exact_with_latent_sites_inside_scan():
    matrices, kernel = all_matrices(3, 2), IBPGibbs(drifting)
    found = run_chains(kernel, (), lambda z: matrix_index(z["Z"]), chains=16, burn=100, steps=1500)
    assert worst_matrix_z(found, drifting_posterior(matrices), matrices) < MAX_Z


@pytest.mark.slow
def test_svi_fits_sites_inside_scan():
    data = np.linspace(-2, 2, 6)

    def model():
        Z = numpyro.sample("Z", IBP(1.0, num_rows=6, truncation=2))

        def row(carry, x):
            flag = numpyro.sample("flag", dist.Bernoulli(0.5))
            numpyro.sample("sign", dist.Normal(2.0 * flag - 1, 0.5), obs=jnp.sign(x))
            numpyro.sample("x", dist.Normal(numpyro.sample("u", dist.Normal()), 1.0), obs=x)
            return carry, None

        scan(row, None, jnp.asarray(data))
        numpyro.sample("y", dist.Normal(Z.sum(1), 1.0), obs=np.zeros(6))

    guide = AutoIBP(model)
    svi = SVI(model, guide, numpyro.optim.Adam(lambda i: 0.05 * 0.997**i), IBP_ELBO(4))
    params = svi.run(KEY, 1000, progress_bar=False).params
    low, middle, high = guide.quantiles(params, [0.1587, 0.5, 0.8413])["u"]
    np.testing.assert_allclose(middle, data / 2, atol=0.1)
    np.testing.assert_allclose((high - low) / 2, 0.5**0.5, atol=0.1)
    np.testing.assert_array_equal(guide.median(params)["flag"], data > 0)
    assert guide.quantiles(params, [0.001, 0.999])["Z"][:, 0, 0].tolist() == [0, 1]


def keyed(X):
    Z = numpyro.sample("Z", IBP(1.0, num_rows=3, truncation=2))
    shift = numpyro.param("shift", lambda key: 5 + jax.random.normal(key, (2,)))
    shift += numpyro.param("more", lambda key: 3 * jax.random.normal(key, (2,)))
    b = numpyro.deterministic("sum", shift + numpyro.sample("b", dist.Normal(0, 10).expand([2])))
    numpyro.sample("X", dist.Normal(0.01 * Z @ A + b, 0.1), obs=X)


def test_every_step_of_gibbs_sees_one_value_of_a_keyed_parameter():
    mcmc = MCMC(IBPGibbs(keyed), num_warmup=100, num_samples=100, progress_bar=False)
    mcmc.run(KEY, X)
    np.testing.assert_allclose(mcmc.get_samples()["sum"].mean(0), X.mean(0), atol=0.05)
    np.testing.assert_allclose(Fit.from_mcmc(mcmc, X).impute().mean(0), X.mean(0), atol=0.05)


@pytest.mark.parametrize("particles", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_svi_with_mutable_state_and_learned_parameters(particles):
    rng = np.random.default_rng(0)
    data = (rng.random((60, 2)) < 0.4) @ rng.normal(size=(2, 12)) + rng.normal(0, 0.2, (60, 12))

    def model(X):
        Z = numpyro.sample("Z", IBP(1.0, num_rows=60, truncation=4))
        A = numpyro.sample("A", dist.Normal().expand([4, 12]))
        b = numpyro.param("b", lambda key: 0.1 * jax.random.normal(key, (12,)))
        noise = numpyro.param("noise", 1.0, constraint=dist.constraints.positive)
        state = mutable("state", {"steps": jnp.zeros(())})
        state["steps"] += 1
        numpyro.sample("X", dist.Normal(Z @ A + b, noise), obs=X)

    guide = AutoIBP(model)
    svi = SVI(model, guide, numpyro.optim.Adam(0.02), IBP_ELBO(particles))
    run = svi.run(KEY, 500, data, progress_bar=False)
    assert run.state.mutable_state["state"]["steps"] == 501
    result = Fit.from_svi(guide, run.params | run.state.mutable_state, data)
    assert result.noise_scale == pytest.approx(run.params["noise"])
    assert result.noise_scale == pytest.approx(0.2, abs=0.03) and result.num_features == 2


def test_arviz_reads_a_run_on_sparse_data():
    counts = np.random.default_rng(0).poisson(0.5, (12, 5))

    def model(X):
        Z = numpyro.sample("Z", IBP(1.0, num_rows=12, truncation=3))
        A = numpyro.sample("A", dist.Exponential().expand([3, 5]).to_event())
        numpyro.sample("X", PoissonFactors(Z, A, 0.1), obs=X)

    mcmc = MCMC(IBPGibbs(model), num_warmup=2, num_samples=4, progress_bar=False)
    mcmc.run(KEY, data := sparse.csr_array(counts), extra_fields=("log_likelihood",))
    found = arviz.from_numpyro(mcmc, log_likelihood=True)
    np.testing.assert_array_equal(found.observed_data["X"], counts)
    expected = mcmc.get_extra_fields()["log_likelihood"]
    np.testing.assert_allclose(found.log_likelihood["X"][0], expected, rtol=1e-4)
    assert sparse.issparse(Fit.from_mcmc(mcmc, data)._posterior.observed.X)
