"""`Fit` from the run of a user's own model."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS

from numpyro_ibp import IBP, CollapsedGaussian, Fit, IBPGibbs, IBPReparam
from numpyro_ibp.results.external import from_draws
from tests import cases
from tests.approximate import textbook, tiny

CASE = cases.blocks(0)
N, D = CASE.X.shape


def test_from_mcmc():
    model = partial(cases.textbook, noise=partial(dist.StudentT, 8.0), slots=8)
    mcmc = MCMC(IBPGibbs(model), num_warmup=100, num_samples=50, progress_bar=False)
    with pytest.raises(ValueError, match="Call its run first"):
        Fit.from_mcmc(mcmc, CASE.X)
    mcmc.run(jax.random.key(0), CASE.X)
    result, draws = Fit.from_mcmc(mcmc, CASE.X), mcmc.get_samples()
    assert result.num_features == 4 and CASE.found(result.features).all()
    np.testing.assert_allclose(result.impute(), (draws["Z"] @ draws["A"]).mean(0), atol=1e-4)
    assert abs(result.transform(CASE.X) - result.assignments).mean() < 0.02
    expected = dist.StudentT(8.0, draws["Z"][-1] @ draws["A"][-1], draws["sigma"][-1]).log_prob(
        CASE.X
    )
    np.testing.assert_allclose(result.to_arviz().log_likelihood["X"][0, -1], expected, atol=1e-4)
    with pytest.raises(ValueError, match="Pass the arguments of the run"):
        Fit.from_mcmc(mcmc, CASE.X[:50])
    with pytest.raises(ValueError, match="Only the exact samplers of fit"):
        result.resume()


def test_features_that_were_integrated_out_are_drawn():
    def model(X):
        Z = numpyro.sample("Z", IBP(1.0, num_rows=N, truncation=4))
        numpyro.sample("X", CollapsedGaussian(Z, cases.NOISE, 1.0), obs=X)

    X, hidden = cases.hide(CASE.X)
    draws = {"Z": np.tile(CASE.Z.astype(np.int32), (2, 100, 1, 1))}
    result, Z, seen = Fit(from_draws(model, draws, (X,), {})), 1.0 * CASE.Z, ~hidden[:, 0]
    mean = np.linalg.solve(Z[seen].T @ Z[seen] + cases.NOISE**2 * np.eye(4), Z[seen].T @ X[seen, 0])
    assert CASE.found(result.features).all()
    # A feature's spread is about 0.1, and there are 200 draws.
    np.testing.assert_allclose(result.impute()[:, 0], Z @ mean, atol=0.03)


@pytest.mark.slow
def test_from_svi_with_minibatches():
    result = Fit.from_svi(*textbook.train(textbook.model, CASE.X, 8, 50), CASE.X, 8, 50)
    assert result.num_features == 4 and CASE.found(result.features).all()


@pytest.mark.slow
def test_from_a_relaxed_run():
    mcmc = MCMC(NUTS(tiny.relaxed(0.3)), num_warmup=100, num_samples=100, progress_bar=False)
    mcmc.run(jax.random.key(0), "ibp")
    Z = IBPReparam.harden(mcmc.get_samples())["Z"]
    np.testing.assert_allclose(Fit.from_mcmc(mcmc, "ibp").impute(), (Z @ tiny.A).mean(0), atol=1e-4)


def logistic(Z, V, A):
    return dist.Bernoulli(logits=Z @ (2 * A) - 1), jax.nn.sigmoid(Z @ (2 * A) - 1)


def weighted_counts(Z, V, A):
    return dist.Poisson(rate := (Z * V) @ abs(A) + 0.1), rate


def transposed(Z, V, A):
    return dist.Normal(mean := A.T @ (Z * V).T + jnp.arange(N), 1 + jnp.arange(N) / N), mean


def laplace(Z, V, A):
    return dist.Laplace(Z @ A), Z @ A


def squared(Z, V, A):
    return dist.Normal((Z @ A) ** 2 + Z @ A[::-1] * Z[:, :1]), None


@pytest.mark.parametrize("likelihood", [logistic, weighted_counts, transposed, laplace, squared])
def test_the_factors_are_read_from_the_likelihood(likelihood):
    rng = np.random.default_rng(0)
    point = {"Z": CASE.Z.astype(int), "V": rng.gamma(2, size=(N, 4)), "A": CASE.A - 0.2}
    fn, mean = likelihood(**point)
    X = np.array(fn.sample(jax.random.key(0)), float)

    def model():
        Z = numpyro.sample("Z", IBP(1.0, num_rows=N, truncation=4))
        V = numpyro.sample("V", dist.Exponential().expand([N, 4]))
        A = numpyro.sample("A", dist.Normal().expand([4, D]))
        numpyro.sample("X", likelihood(Z, V, A)[0].mask(np.arange(X.shape[1]) > 0), obs=X)

    draws = {name: np.broadcast_to(x, (1, 2, *x.shape)) for name, x in point.items()}
    if mean is None:
        with pytest.raises(ValueError, match="This model has none"):
            from_draws(model, draws, (), {})
        return
    result = Fit(from_draws(model, draws, (), {}))
    assert result.num_features == 4
    np.testing.assert_allclose(result.impute(), mean, atol=1e-4)
    if likelihood is laplace:
        with pytest.raises(ValueError, match="Use NumPyro's Predictive"):
            result.score(X)
        return
    terms = result.to_arviz().log_likelihood["X"][0, 0]
    np.testing.assert_allclose(terms, fn.log_prob(X)[:, 1:].ravel(), atol=1e-3)
    assert np.isfinite(result.score(X[:3])).all()
