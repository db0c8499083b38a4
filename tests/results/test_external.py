"""`Fit` from the run of a user's own model."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS

from numpyro_ibp import IBP, CollapsedGaussian, Fit, GaussianFactors, IBPGibbs, IBPReparam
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
    return dist.Normal(mean := (Z @ A) ** 2 + Z @ A[::-1] * Z[:, :1]), mean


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
    result = Fit(from_draws(model, draws, (), {}))
    assert result.num_features == 4
    np.testing.assert_allclose(result.impute(), mean, atol=1e-4)
    if likelihood in (laplace, squared):
        with pytest.raises(ValueError, match="Use NumPyro's Predictive"):
            result.score(X)
        return
    terms = result.to_arviz().log_likelihood["X"][0, 0]
    np.testing.assert_allclose(terms, fn.log_prob(X)[:, 1:].ravel(), atol=1e-3)
    assert np.isfinite(result.score(X[:3])).all()


def at_the_truth(likelihood, X, **more):
    """A fit of two draws of the planted features, under this law of (Z, A, the other sites)."""

    def model():
        Z = numpyro.sample("Z", IBP(1.0, num_rows=N, truncation=4))
        A = numpyro.sample("A", dist.Normal().expand([4, D]))
        rest = {k: numpyro.sample(k, dist.Normal().expand(np.shape(x))) for k, x in more.items()}
        numpyro.sample("X", likelihood(Z, A, **rest), obs=X)

    point = {"Z": CASE.Z.astype(int), "A": CASE.A} | more
    draws = {name: np.broadcast_to(x, (1, 2, *np.shape(x))) for name, x in point.items()}
    return Fit(from_draws(model, draws, (), {}))


class Shifted(dist.Normal):
    @property
    def mean(self):
        return self.loc + 3


class NoMean(dist.Laplace):
    mean = dist.Distribution.mean


@pytest.mark.parametrize(
    "law",
    [
        lambda x: dist.LogNormal(x, 0.5),
        lambda x: dist.LogNormal(x, np.linspace(0.1, 1, N)[:, None]),
        lambda x: dist.Gumbel(x, 2.0),
        lambda x: dist.AsymmetricLaplace(x, 1.0, 3.0),
        lambda x: dist.Gamma(2.0, 2 / (1 + x)),
        lambda x: dist.Normal(x, np.linspace(0.1, 1, N)[:, None]),
        Shifted,
    ],
)
def test_predictions_are_the_laws_own_mean(law, tmp_path):
    fn = law(CASE.Z @ CASE.A)
    result = at_the_truth(lambda Z, A: law(Z @ A), np.array(fn.sample(jax.random.key(0))))
    result.save(tmp_path / "fit")
    for each in (result, Fit.load(tmp_path / "fit")):
        assert CASE.found(each.features).all()
        np.testing.assert_allclose(each.impute(), fn.mean, atol=1e-4)
        np.testing.assert_allclose(each.predict([3], [1]), fn.mean[3, 1], atol=1e-4)


@pytest.mark.parametrize("law", [dist.Cauchy, NoMean])
def test_a_law_with_no_mean_is_refused(law, tmp_path):
    at_the_truth(lambda Z, A: law(Z @ A), CASE.X).save(tmp_path / "fit")
    result = Fit.load(tmp_path / "fit")
    for ask in (result.impute, lambda: result.predict([0], [0])):
        with pytest.raises(ValueError, match="Use NumPyro's Predictive"):
            ask()


@pytest.mark.parametrize("more", [{}, {"weights": np.ones((N, 4))}], ids=["plain", "weighted"])
@pytest.mark.parametrize("shape", [(N, D), (N, 1), (1, D), (D,), ()])
def test_a_known_offset_of_any_shape(shape, more, tmp_path):
    offset = np.random.default_rng(0).normal(0, 5, shape)
    X, rows = CASE.X + offset, {"offset": offset[:7]} if shape[:1] == (N,) else {}
    plain, result = (
        at_the_truth(partial(GaussianFactors, noise_scale=0.5, offset=known), data, **more)
        for known, data in ((0.0, CASE.X), (offset, X))
    )
    result.save(tmp_path / "fit")
    for each in (result, Fit.load(tmp_path / "fit")):
        mean = CASE.Z @ CASE.A + offset
        for found in (each.impute(), each.weights @ each.features + each.offset):
            np.testing.assert_allclose(found, mean, atol=1e-4)
        np.testing.assert_allclose(each.predict([3, 0], [1, 7]), mean[[3, 0], [1, 7]], atol=1e-4)
        for ask in (Fit.transform, Fit.score):
            np.testing.assert_allclose(ask(each, X[:7], **rows), ask(plain, CASE.X[:7]), atol=1e-3)
        new = each.sample_predictive(num_rows=7, **rows) - np.broadcast_to(offset, X.shape)[:7]
        np.testing.assert_allclose(new, plain.sample_predictive(num_rows=7), atol=1e-4)
    with pytest.raises(ValueError, match="Pass offset" if rows else "Leave it out"):
        result.transform(X[:7], offset=None if rows else X[:7])


def test_a_known_offset_when_the_rows_of_z_have_noise_of_their_own():
    offset, noise = np.random.default_rng(0).normal(0, 5, (N, D)), np.linspace(0.4, 1, N)[:, None]
    law = partial(GaussianFactors, noise_scale=noise, offset=offset)
    result = at_the_truth(law, CASE.X + offset, weights=np.ones((N, 4)))
    np.testing.assert_allclose(result.impute().T, CASE.Z @ CASE.A + offset, atol=1e-4)
    np.testing.assert_allclose(result.predict([3], [50]), result.impute()[3, 50], atol=1e-4)
    assert result.transform((CASE.X + offset).T, offset=offset.T).shape == (D, 4)
