"""The network's sampler against enumeration and its joint law, and its density against SciPy."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from scipy import sparse, special, stats

from numpyro_ibp import IBP, IBPGibbs, models
from numpyro_ibp.distributions.network import NetworkLinks
from numpyro_ibp.models.priors import entries
from numpyro_ibp.samplers import network_gibbs
from tests.monte_carlo import MAX_Z, run_chains, worst_joint_z, worst_matrix_z

NODES, SLOTS = 6, 3


def rates(Z, V, activity, within, between, background, directed):
    """By hand, with any leading axes."""
    held, W = Z * V, np.where(np.eye(Z.shape[-1], dtype=bool), within, between)
    rate = activity * activity.mT * (held @ W @ held.mT + background)
    return rate if directed else rate + rate.mT


@pytest.mark.parametrize(("directed", "counted"), [(False, False), (True, True)])
def test_the_density_of_the_links_alone_is_that_of_all_pairs(directed, counted):
    rng = np.random.default_rng(0)
    shapes = (60, 2), (60, 1), (2, 1), (2, 2), ()
    parts = [rng.random((60, 2)) < 0.4, *(np.asarray(rng.gamma(2, 0.4, x)) for x in shapes)]
    X = 1.0 * rng.poisson(rate := rates(*parts, directed))
    X[rng.random(X.shape) < 0.2] = np.nan
    terms = stats.poisson.logpmf(X, rate)
    if not counted:
        X = np.minimum(X, 1)
        terms = stats.bernoulli.logpmf(X, -np.expm1(-rate))
    listed = ~np.eye(60, dtype=bool) if directed else np.triu(np.ones((60, 60), bool), 1)
    fn = NetworkLinks(*map(jnp.asarray, parts), directed, counted)
    for found in (fn.log_prob(sparse.csr_array(X)), jax.jit(fn.log_prob)(X)):
        np.testing.assert_allclose(found, np.nansum(terms[listed]), rtol=1e-4)


def tiny(X):
    Z = numpyro.sample("Z", IBP(1.0, num_rows=4, truncation=2))
    V, activity = entries("V", dist.Gamma(3.0, 3.0), 4, 2), entries("a", dist.Gamma(4.0, 4.0), 4, 1)
    within = entries("within", dist.Gamma(2.0, 2.0), 2, 1)
    between = entries("between", dist.Gamma(1.0, 5.0), 2, 2)
    background = numpyro.sample("background", dist.Gamma(1.0, 10.0))
    numpyro.sample(
        "X", NetworkLinks(Z, V, activity, within, between, background, False, False), obs=X
    )


def enumeration_z():
    """Every Z, with the 17 continuous numbers integrated out over Sobol points."""
    X = np.array([[0, 1, 1, 0], [1, 0, 1, np.nan], [1, 1, 0, 0], [0, np.nan, 0, 0]])
    points = stats.qmc.Sobol(19, seed=0).random(2**15)
    laws = [(3, 3, (4, 2)), (4, 4, (4, 1)), (2, 2, (2, 1)), (1, 5, (2, 2)), (1, 10, (1, 1))]
    parts = [
        stats.gamma.ppf(u, a, scale=1 / b).reshape(-1, *shape)
        for u, (a, b, shape) in zip(np.split(points, [8, 12, 14, 18], 1), laws, strict=True)
    ]
    matrices = np.array([*itertools.product((0, 1), repeat=8)]).reshape(-1, 4, 2)
    i, j = np.nonzero(np.triu(~np.isnan(X), 1))

    def log_likelihood(Z):
        rate = rates(Z, *parts, False)[:, i, j]
        return special.logsumexp(np.where(X[i, j] > 0, np.log(-np.expm1(-rate)), -rate).sum(1))

    posterior = IBP(1.0, num_rows=4, truncation=2).log_prob(matrices) + np.array(
        [*map(log_likelihood, matrices)]
    )

    def number(z):
        return z["Z"].ravel() @ 2 ** jnp.arange(7, -1, -1)

    kernel = IBPGibbs(tiny, search=False)
    indices = run_chains(kernel, (X,), number, chains=40, burn=100, steps=3000)
    assert kernel.plan.name == "tuned"
    return worst_matrix_z(indices, np.asarray(posterior, float), matrices)


@pytest.mark.exact
def test_it_matches_enumeration():
    assert enumeration_z() < MAX_Z


def joint_z(directed, counted, prior="ibp", chains=1000, steps=25):
    options = {"directed": directed, "counted": counted, "density": 0.02, "prior": prior}
    template = partial(models.network, truncation=SLOTS, **options)
    hidden = np.random.default_rng(0).random((NODES, NODES)) < 0.2
    hidden, blank = (
        hidden if directed else np.triu(hidden) | np.triu(hidden).T,
        np.zeros((NODES, NODES)),
    )
    kernel = IBPGibbs(template, search=False)
    state = kernel.init(jax.random.key(0), 0, None, (blank,), {})

    def simulate(key, z):
        model = handlers.substitute(handlers.seed(handlers.uncondition(template), key), z)
        sites = {k: site["value"] for k, site in handlers.trace(model).get_trace(blank).items()}
        return jnp.where(hidden, jnp.nan, sites.pop("X")), sites

    def statistics(X, z):
        Z, links = z["Z"], jnp.minimum(jnp.nan_to_num(X), 3)
        means = jnp.stack([jnp.arcsinh(10.0 * z[k]).mean() for k in sorted(z)])
        counts, together = Z.sum(0), Z.T @ links @ Z
        shapes = [(counts > 0).sum(), (counts == 1).sum(), counts[0], Z[0] @ Z[1], Z[-1].sum()]
        shapes += [jnp.trace(together), (together * jnp.tanh(z["between"])).sum(), links.sum()]
        shapes += [links.sum(1) @ jnp.tanh(x).sum(1) for x in (z["activity"], Z * z["V"])]
        return jnp.concatenate([jnp.array(shapes), means, means**2, means * shapes[0]])

    return worst_joint_z(kernel, state, simulate, statistics, chains=chains, steps=steps)


@pytest.mark.parametrize(
    "form",
    [
        pytest.param((True, True), marks=pytest.mark.exact),
        pytest.param((False, False), marks=pytest.mark.slow),
        pytest.param((True, False, "finite"), marks=pytest.mark.slow),
    ],
)
def test_joint_distribution(form):
    assert joint_z(*form) < MAX_Z


@pytest.mark.slow
def test_it_catches_pairs_that_are_watched_after_their_link(monkeypatch):
    def wrong(*args):
        return (found := right(*args))._replace(rest=jnp.floor(found.rest))

    right = network_gibbs.trace_links
    monkeypatch.setattr(network_gibbs, "trace_links", wrong)
    assert enumeration_z() > MAX_Z
