"""The sweep for small counts against importance sampling from the prior.

The joint-distribution tests trace their data, and so never reach it.
"""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.util import log_density
from scipy import sparse, stats

from numpyro_ibp import IBP, IBPGibbs, MarkovIBP, PoissonFactors, models
from numpyro_ibp.core import rng
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.families.poisson import POISSON
from numpyro_ibp.likelihoods import cells
from numpyro_ibp.samplers import count_splitting
from tests.monte_carlo import MAX_Z, run_chains, z_scores

X = np.array([[0, 4], [3, np.nan], [1, 0]])
EXPOSURE, RATES, SLOTS, CHAINS = np.array([1.5, 1.0, 0.5]), np.array([0.4, 0.6]), 3, 200


def prior(weighted):
    return (MarkovIBP if weighted == "in order" else IBP)(1.0, num_rows=len(X), truncation=SLOTS)


def model(X, weighted):
    Z, V, background = numpyro.sample("Z", prior(weighted)), None, 0.2
    A = numpyro.sample("A", dist.Gamma(0.6, RATES).expand([SLOTS, 2]).to_event(2))
    if weighted:
        V = numpyro.sample("V", dist.Gamma(1.5, 1.5).expand(Z.shape).to_event(2))
        background = numpyro.sample("background", dist.Gamma(1.0, 4.0).expand([2]).to_event(1))
    excess = numpyro.sample("excess", dist.LogNormal()) if weighted == "overdispersed" else None
    law = PoissonFactors(Z, A, background, weights=V, exposure=EXPOSURE, overdispersion=excess)
    if weighted == "with depths":
        law.row_factor = numpyro.sample("depth", dist.Gamma(2.0, 2.0).expand([3, 1]).to_event(2))
    numpyro.sample("X", law, obs=X)


def statistics(z):
    """The rate of each cell comes first."""
    held, counts = z["Z"] * z.get("V", 1), z["Z"].sum(-2)
    background = z["background"] if "background" in z else 0.2 + 0 * z["A"][..., 0, :]
    rates = z.get("depth", 1) * EXPOSURE[:, None] * (held @ z["A"] + background[..., None, :])
    used = (counts > 0).sum(-1, keepdims=True)
    found = rates.reshape(*used.shape[:-1], -1), background, z["Z"].sum(-1), held.sum(-1)
    found += (np.log(z["depth"][..., 0]),) if "depth" in z else ()
    found += (np.log(z["excess"])[..., None],) if "excess" in z else ()
    return np.concatenate([*found, used, used == 1, np.log(z["A"]).mean(-2)], -1)


def worst_z(weighted, draws=4000):
    generator, shape = np.random.default_rng(0), (CHAINS, draws)
    z = {"Z": np.asarray(prior(weighted).sample(jax.random.key(0), shape))}
    z["A"] = generator.gamma(0.6, 1 / RATES, (*shape, SLOTS, 2))
    if weighted:
        z["V"] = generator.gamma(1.5, 1 / 1.5, z["Z"].shape)
        z["background"] = generator.gamma(1, 1 / 4, (*shape, 2))
    if weighted == "with depths":
        z["depth"] = generator.gamma(2, 1 / 2, (*shape, 3, 1))
    if weighted == "overdispersed":
        z["excess"] = generator.lognormal(size=shape)
    found = statistics(z)
    law = stats.poisson(found[..., : X.size])
    if "excess" in z:
        excess = z["excess"][..., None]
        law = stats.nbinom(found[..., : X.size] / excess, 1 / (1 + excess))
    weights = np.exp(np.nansum(law.logpmf(X.ravel()), -1))
    weights = weights[..., None] / weights.mean()
    mean = (weights * found).mean((0, 1))
    reference = mean + (weights * (found - mean)).mean(1)

    kernel = IBPGibbs(partial(model, weighted=weighted), search=False)
    sizes = {k: x.shape[2:] for k, x in z.items()}
    ends = np.cumsum([np.prod(x, dtype=int) for x in sizes.values()])

    def record(z):
        return jnp.concatenate([z[k].ravel() for k in sizes])

    flat = run_chains(kernel, (X,), record, chains=CHAINS, burn=50, steps=300)
    assert kernel.plan.name == "tuned" and POISSON.prepare(Observed(X)).tokens
    parts = zip(sizes.items(), np.split(flat, ends[:-1], -1), strict=True)
    ours = statistics({k: x.reshape(*x.shape[:2], *size) for (k, size), x in parts}).mean(1)
    varies = reference.std(0) > 1e-9
    return z_scores((ours - reference)[:, varies], 0).max()


@pytest.mark.exact
@pytest.mark.parametrize(
    "weighted",
    [
        pytest.param(True, marks=pytest.mark.slow),
        pytest.param(False, marks=pytest.mark.slow),
        "with depths",
        "overdispersed",
        pytest.param("in order", id="markov", marks=pytest.mark.slow),
    ],
)
def test_it_has_the_posterior_means(weighted):
    assert worst_z(weighted) < MAX_Z


@pytest.mark.slow
def test_it_catches_a_split_that_favours_the_first_slots(monkeypatch):
    right = count_splitting.split
    monkeypatch.setattr(count_splitting, "split", lambda s, t, r, *a: right(s, t, 0.9 * r, *a))
    assert worst_z(True) > MAX_Z


@pytest.mark.slow
def test_it_catches_depths_under_a_wrong_power(monkeypatch):
    right = count_splitting.rescale.step

    def wrong(seed, surplus, costs):
        return right(seed, surplus - 0.5, costs)

    monkeypatch.setattr(count_splitting, "rescale", SimpleNamespace(step=wrong))
    assert worst_z("with depths") > MAX_Z


@pytest.mark.slow
def test_it_catches_bursts_that_are_too_many(monkeypatch):
    right = count_splitting._bursts
    monkeypatch.setattr(count_splitting, "_bursts", lambda *a: right(*a[:3], 1.5 * a[3]))
    assert worst_z("overdispersed") > MAX_Z


def counts():
    X = np.random.default_rng(0).poisson(0.7, (40, 30)) * 1.0
    X[3], X[-1], X[5, 7] = 0, 0, 100
    return X


def test_every_token_goes_to_one_slot_that_its_row_holds():
    X, generator = counts(), np.random.default_rng(1)
    side = cells.from_sparse(sparse.csr_array(X), allow_dense=False).rows
    held = jnp.asarray(generator.random((5, 40)) < 0.5, float).at[-1].set(1).at[2].set(0)
    features = jnp.asarray(generator.random((5, 30)))
    seed, rate = rng.split(jax.random.key(0))[1], side.product(held, features)
    tokens = jax.device_put(cells.in_tokens(side))
    by_row, by_column = count_splitting.split(seed, tokens, rate, (held, features))
    np.testing.assert_array_equal(by_row.sum(0), X.sum(1))
    np.testing.assert_array_equal(by_column.sum(0), X.sum(0))
    assert not by_row[held == 0].any()


def test_it_reports_the_templates_density():
    X, template = counts(), partial(models.poisson, truncation=4)
    X[np.random.default_rng(1).random(X.shape) < 0.01] = np.nan
    kernel = IBPGibbs(template, search=False)
    state = kernel.init(jax.random.key(0), 0, {"Z": np.eye(40, 4) == 0}, (X,), {})
    state = jax.jit(lambda: kernel.sample(state, (X,), {}))()
    expected = jax.jit(lambda: log_density(template, (X,), {}, state.z)[0])()
    np.testing.assert_allclose(state.log_density, expected, rtol=1e-4)
