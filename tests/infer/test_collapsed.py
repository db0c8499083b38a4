"""`CollapsedGibbs` against enumeration, the joint law and a float64 reference."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC
from numpyro.infer.util import log_density

from numpyro_ibp import IBP, CollapsedGaussian, CollapsedGibbs, StickBreakingIBP, models
from numpyro_ibp.likelihoods import collapsed
from numpyro_ibp.samplers import collapsed_gibbs
from tests import cases
from tests.infer.test_tuned_exact import (
    COMPLETE,
    FEATURE,
    MISSING,
    NOISE,
    PRIORS,
    enumeration_z,
    joint_z,
)
from tests.linear_gaussian import log_joints
from tests.monte_carlo import MAX_Z, run_chains, worst_matrix_z
from tests.oracles import all_matrices, matrix_index

slow = pytest.mark.slow


def collapsed_z(prior, X):
    def model(X):
        Z = numpyro.sample("Z", PRIORS[prior]())
        numpyro.sample("X", CollapsedGaussian(Z, NOISE, FEATURE), obs=X)

    kernel = CollapsedGibbs(model, search=False)
    indices = run_chains(
        kernel, (X,), lambda z: matrix_index(z["Z"]), chains=40, burn=50, steps=1500
    )
    return worst_matrix_z(indices, log_joints(PRIORS[prior](), X), all_matrices(3, 3))


@pytest.mark.parametrize(
    ("prior", "X"), [("three", MISSING), pytest.param("one", COMPLETE, marks=slow)]
)
def test_matches_the_enumerated_posterior(prior, X):
    assert collapsed_z(prior, X) < MAX_Z


@pytest.mark.exact
@pytest.mark.parametrize(("prior", "X"), [("finite", COMPLETE), ("one", MISSING)])
def test_matches_it_with_an_offset(prior, X):
    assert enumeration_z(prior, X, True, CollapsedGibbs) < MAX_Z


@slow
def test_enumeration_catches_new_features_that_are_a_tenth_too_likely(monkeypatch):
    right = collapsed_gibbs._log_count_prior
    monkeypatch.setattr(
        collapsed_gibbs, "_log_count_prior", lambda *args: right(*args) + 0.1 * jnp.arange(4)
    )
    assert collapsed_z("one", COMPLETE) > MAX_Z


@slow
@pytest.mark.parametrize(("prior", "missing"), [("three_parameter", False), ("ibp", True)])
def test_joint_distribution(prior, missing):
    assert joint_z(prior, missing, rows=9, sampler=CollapsedGibbs) < MAX_Z


@pytest.mark.parametrize("noise", [0.5, 1e-3])
def test_rank_one_updates_hold_in_float32(noise):
    case = cases.flat(0, rows=10_000, columns=5, features=6)
    Z = np.column_stack([case.Z, np.arange(10_000) == 9990, np.zeros(10_000)])
    X = case.Z @ case.A + noise / cases.NOISE * (case.X - case.Z @ case.A)
    prior = collapsed.Prior(jnp.full(8, noise**2), jnp.zeros((8, 5)))

    def visit(belief, row):
        n, z, x = row
        belief = collapsed.leave_out(belief, prior, z, x, n)
        return collapsed.include(belief, z, x), (z @ belief.mean, z @ belief.covariance @ z)

    rows = jnp.arange(10_000), jnp.asarray(Z, float), jnp.asarray(X, float)
    means, variances = jax.lax.scan(visit, collapsed.Belief.of(*rows[1:]), rows)[1]
    for n in (127, 9983, 9990, 9991, 9999):
        rest, z = np.delete(Z, n, 0), Z[n] * np.delete(Z, n, 0).any(0)
        gain = np.linalg.solve(rest.T @ rest + noise**2 * np.eye(8), z)
        np.testing.assert_allclose(means[n], gain @ rest.T @ np.delete(X, n, 0), atol=noise / 50)
        np.testing.assert_allclose(variances[n], gain @ z, atol=1e-6)


def learned(X):
    alpha = numpyro.sample("alpha", dist.Gamma(1.0, 1.0))
    Z = numpyro.sample("Z", IBP(alpha, num_rows=len(X), truncation=16))
    noise = numpyro.sample("noise", dist.HalfNormal(1.0))
    scale = numpyro.sample("scale", dist.HalfNormal(1.0))
    numpyro.sample("X", CollapsedGaussian(Z, noise, scale), obs=X)


@slow
@pytest.mark.parametrize(
    "options", [{}, {"num_chains": 2, "chain_method": "vectorized", "jit_model_args": True}]
)
def test_finds_blocks_under_mcmc(options):
    case = cases.blocks(0)
    mcmc = MCMC(
        CollapsedGibbs(learned), num_warmup=30, num_samples=30, progress_bar=False, **options
    )
    mcmc.run(jax.random.key(0), case.X, extra_fields=("log_density",))
    samples = mcmc.get_samples()
    assert set(samples) == {"alpha", "Z", "noise", "scale"}
    last = {name: x[-1] for name, x in samples.items()}
    assert case.found(np.linalg.lstsq(last["Z"], case.X)[0] + 1e-9).all()
    assert abs(samples["noise"].mean() / cases.NOISE - 1) < 0.05
    expected = log_density(learned, (case.X,), {}, last)[0]
    np.testing.assert_allclose(mcmc.get_extra_fields()["log_density"][-1], expected, atol=0.02)


def sticks(X):
    Z = numpyro.sample("Z", StickBreakingIBP(1.0, num_rows=3, truncation=3))
    numpyro.sample("X", CollapsedGaussian(Z, 1.0, 1.0), obs=X)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (cases.textbook, "exactly one plain factor likelihood"),
        (models.sparse_coding, "not linear-Gaussian"),
        (sticks, "neither an IBP nor a FiniteIBP"),
    ],
)
def test_refuses_what_it_cannot_collapse(model, reason):
    with pytest.raises(ValueError, match=f"{reason}.*use IBPGibbs"):
        CollapsedGibbs(model).explain(COMPLETE)
