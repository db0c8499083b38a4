"""`Fit` of long data, lists of pairs, `scan` and other matrices, from draws at planted values."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

from numpyro_ibp import IBP, Fit
from numpyro_ibp.results.external import from_draws
from tests import literature
from tests.literature import K, table

N, D = 40, 12
RNG = np.random.default_rng(0)
Z = 1 * (RNG.random((N, 3)).argsort(0) < [24, 16, 10])
A, BIAS = RNG.normal(0, 1.5, (3, D)), RNG.normal(size=N)
X = RNG.normal(Z @ A, 0.3)
I, J = np.nonzero(SEEN := RNG.random((N, D)) < 0.7)  # noqa: E741


def at(model, args, slot_axes, **values):
    """Four draws, each with the slots in another order."""

    def draw(seed):
        found, orders = dict(values), {}
        for name, axis, matrix in slot_axes:
            order = orders.setdefault(
                matrix, np.random.default_rng([seed, len(orders)]).permutation(K)
            )
            pad = [(0, (K - x) * (a == axis)) for a, x in enumerate(found[name].shape)]
            found[name] = np.pad(found[name], pad, constant_values=0 if name == matrix else 1)
            found[name] = found[name].take(order, axis)
        return found

    draws = jax.tree.map(lambda *x: np.stack(x)[None], *map(draw, range(4)))
    return Fit(from_draws(model, draws, args, {}))


PRODUCT = ("Z", 1, "Z"), ("A", 0, "Z")


def test_long_data_gives_the_fit_of_its_matrix():
    def masked():
        mean = literature.buffet(N) @ table("A", dist.Normal(), K, D)
        law = dist.Normal(mean, numpyro.sample("noise", dist.HalfNormal()))
        numpyro.sample("y", law.mask(SEEN), obs=X)

    values = {"Z": Z, "A": A, "noise": 0.3, "alpha_Z": 1.0}
    long = at(literature.records, (I, J, X[I, J], N, D), PRODUCT, **values)
    matrix = at(masked, (), PRODUCT, **values)
    for ask in (Fit.impute, Fit.variance_explained, lambda x: x.to_arviz().log_likelihood["X"]):
        np.testing.assert_allclose(ask(long), ask(matrix), atol=1e-3)
    np.testing.assert_allclose(long.predict(*np.nonzero(~SEEN)), (Z @ A)[~SEEN], atol=1e-4)
    np.testing.assert_allclose(long.impute("y"), (Z @ A)[I, J], atol=1e-4)
    assert long.variance_explained().sum() > 0.8 and not long.check()


def biased(i, j, y):
    mean = (literature.buffet(N)[i] * table("A", dist.Normal(), K, D).T[j]).sum(1)
    numpyro.sample("y", dist.Laplace(mean + table("bias", dist.Normal(), N)[i], 0.2), obs=y)


def test_long_data_under_any_law_is_read_through_the_model():
    mean = Z @ A + BIAS[:, None]
    y = np.random.default_rng(1).laplace(mean[I, J], 0.2)
    result, misfit = (
        at(biased, (I, J, x), PRODUCT, Z=Z, A=A, bias=BIAS, alpha_Z=1.0)
        for x in (y, y + 2 * (J == 5))
    )
    np.testing.assert_allclose(result.features, A, rtol=1e-5)
    np.testing.assert_allclose(result.predict(*np.nonzero(~SEEN)), mean[~SEEN], atol=1e-4)
    terms = stats.laplace.logpdf(y, mean[I, J], 0.2)
    for unit, expected in (("cell", terms), ("row", np.bincount(I, terms))):
        found = result.to_arviz(unit).log_likelihood["y"][0, 0]
        np.testing.assert_allclose(found, expected, atol=1e-3)
    assert not result.check() and "column 5 has more noise than the model" in misfit.check()


def test_a_list_of_pairs():
    i, j = np.triu_indices(N, 1)
    mean = Z * [1.0, 2.0, 3.0] @ Z.T
    values = {"Z": Z, "salience": np.arange(1.0, 4), "noise": 0.1, "alpha_Z": 1.0}
    axes = ("Z", 1, "Z"), ("salience", 0, "Z")
    result = at(literature.similarities, (i, j, mean[i, j], N), axes, **values)
    np.testing.assert_allclose(result.predict(j, i), mean[j, i], atol=1e-4)
    assert result.variance_explained().min() > 0.02 and np.isnan(result.support).all()


@pytest.mark.parametrize("model", [literature.covariance, literature.autoregression])
def test_loadings_of_factors_that_are_integrated_out_or_in_a_scan(model):
    rng = np.random.default_rng(1)
    V, F = rng.uniform(0.7, 1.5, Z.shape), rng.normal(size=(60, 3))
    values, axes = {"Z": Z, "V": V, "alpha_Z": 1.0}, [("Z", 1, "Z"), ("V", 1, "Z")]
    if model is literature.covariance:
        values["noise"] = np.full(N, 0.3)
    else:
        values |= {"noise": 0.3, "F": F, "memory": np.zeros(K)}
        axes.append(("F", 1, "Z"))
    result = at(model, (rng.normal(F @ (Z * V).T, 0.3),), axes, **values)
    np.testing.assert_allclose(result.features, (Z * V).T, rtol=1e-5)
    assert result.variance_explained().sum() > 0.9


def test_every_matrix_site_is_aligned():
    rng = np.random.default_rng(1)
    Y, W = 1 * (rng.random((D, 2)).argsort(0) < [7, 4]), rng.normal(0, 2, (3, 2))

    def model():
        rows, columns = literature.buffet(N), literature.buffet(D, "Y")
        mean = rows @ table("W", dist.Normal(), K, K) @ columns.T
        numpyro.sample("X", dist.Normal(mean, 0.3), obs=Z @ W @ Y.T)

    axes = ("Z", 1, "Z"), ("W", 0, "Z"), ("Y", 1, "Y"), ("W", 1, "Y")
    sites = at(model, (), axes, Z=Z, Y=Y, W=W, alpha_Z=1.0, alpha_Y=1.0).sites
    for name, value in {"Z": Z, "Y": Y, "W": W}.items():
        np.testing.assert_allclose(sites[name], value, rtol=1e-5)


def supervised(X, y=None):
    held = numpyro.sample("Z", IBP(1.0, num_rows=len(X), truncation=K))
    numpyro.sample("X", dist.Normal(held @ table("A", dist.Normal(), K, D), 0.3), obs=X)
    mean = held @ table("w", dist.Normal(), K)
    with numpyro.plate("rows", len(X)):
        numpyro.sample("y", dist.Normal(mean, 0.01), obs=y)


def test_given_predicts_a_site_that_is_left_out():
    w = np.array([3.0, -2.0, 1.0])
    result = at(supervised, (X, Z @ w), (*PRODUCT, ("w", 0, "Z")), Z=Z, A=A, w=w)
    np.testing.assert_allclose(result.given(X[::-1], y=None).impute("y"), Z[::-1] @ w, atol=0.05)


def test_support_is_for_the_features_that_halves_find_again():
    def model(X):
        mean = literature.buffet(len(X)) @ table("A", dist.Normal(), K, D)
        numpyro.sample("X", dist.Normal(mean, 0.3), obs=X)

    invented = np.column_stack([Z, np.arange(N) % 8 == 0]), np.vstack([A, BIAS[:D]])
    result = at(model, (X,), PRODUCT, Z=invented[0], A=invented[1], alpha_Z=1.0)
    assert result.support[:3].min() > 0.8 and result.support[3] == 0
