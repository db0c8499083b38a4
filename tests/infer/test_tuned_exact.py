"""The tuned sampler against enumeration, and against the joint law of its own template."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import stats

from numpyro_ibp import (
    IBP,
    BernoulliProcess,
    FiniteIBP,
    GaussianFactors,
    IBPGibbs,
    StickBreakingIBP,
    models,
)
from numpyro_ibp.process import odds
from numpyro_ibp.samplers import blocks
from tests.monte_carlo import MAX_Z, each_key, run_chains, worst_matrix_z, z_scores
from tests.oracles import all_matrices, matrix_index

N, K, D = 3, 3, 2
NOISE, FEATURE, OFFSET_LOC, OFFSET = 0.6, 1.1, 0.4, 0.8
COMPLETE = np.array([[1.6, -0.3], [1.2, 1.5], [-0.4, 1.9]])
MISSING = np.array([[1.6, np.nan], [1.2, 1.5], [np.nan, 1.9]])
PRIORS = {
    "one": lambda: IBP(1.2, num_rows=N, truncation=K),
    "three": lambda: IBP(0.9, 2.0, discount=0.4, num_rows=N, truncation=K),
    "sticks": lambda: StickBreakingIBP(1.5, num_rows=N, truncation=K),
    "finite": lambda: FiniteIBP(1.5, 0.7, num_rows=N, truncation=K),
    "given": lambda: BernoulliProcess(np.array([0.6, 0.3, 0.1]), num_rows=N),
}


def enumeration_z(prior, X, offset, sampler=IBPGibbs):
    def model(X):
        Z = numpyro.sample("Z", PRIORS[prior]())
        A = numpyro.sample("A", dist.Normal(0, FEATURE).expand([K, D]).to_event(2))
        b = (
            numpyro.sample("b", dist.Normal(OFFSET_LOC, OFFSET).expand([D]))
            if offset
            else OFFSET_LOC
        )
        numpyro.sample("X", GaussianFactors(Z, A, NOISE, offset=b), obs=X)

    matrices = all_matrices(N, K)
    log_posterior = np.array(PRIORS[prior]().log_prob(matrices), float)
    for i, Z in enumerate(matrices):
        covariance = FEATURE**2 * Z @ Z.T + NOISE**2 * np.eye(N) + offset * OFFSET**2
        for x, seen in zip(X.T, ~np.isnan(X.T), strict=True):
            law = stats.multivariate_normal(cov=covariance[seen][:, seen])
            log_posterior[i] += law.logpdf(x[seen] - OFFSET_LOC)
    kernel = sampler(model, search=False)
    indices = run_chains(
        kernel, (X,), lambda z: matrix_index(z["Z"]), chains=40, burn=100, steps=4000
    )
    assert kernel.plan.name == "tuned" or sampler is not IBPGibbs
    return worst_matrix_z(indices, log_posterior, matrices)


@pytest.mark.parametrize(
    ("prior", "X", "offset"),
    [
        ("one", COMPLETE, False),
        pytest.param("one", MISSING, True, marks=pytest.mark.slow),
        ("three", COMPLETE, True),
        pytest.param("three", MISSING, False, marks=pytest.mark.slow),
        pytest.param("sticks", COMPLETE, True, marks=pytest.mark.slow),
        ("sticks", MISSING, False),
        pytest.param("finite", COMPLETE, False, marks=pytest.mark.slow),
        ("finite", MISSING, True),
        ("given", COMPLETE, True),
    ],
)
def test_matches_the_enumerated_posterior(prior, X, offset):
    assert enumeration_z(prior, X, offset) < MAX_Z


@pytest.mark.parametrize("X", [COMPLETE, pytest.param(MISSING, marks=pytest.mark.slow)])
def test_matches_it_in_overlapping_blocks_of_rows(X, monkeypatch):
    def two_blocks(length, visit, carry):
        return jax.lax.fori_loop(0, 2, lambda i, carry: visit(i, i, length - 1, carry), carry)

    monkeypatch.setattr(blocks, "MOST_ROWS", 2)
    monkeypatch.setattr(blocks, "each_block", two_blocks)
    assert enumeration_z("one", X, True) < MAX_Z


def test_enumeration_catches_births_that_are_a_tenth_too_likely(monkeypatch):
    right = odds.log_singleton_weight
    monkeypatch.setattr(odds, "log_singleton_weight", lambda *args: right(*args) + 0.1)
    assert enumeration_z("one", COMPLETE, False) > MAX_Z


def joint_z(
    prior, missing, rows=5, columns=3, truncation=4, chains=1500, steps=40, sampler=IBPGibbs
):
    """Alternating the kernel with fresh data must leave the template's joint law unchanged."""
    template = partial(models.gaussian, prior=prior, truncation=truncation, location=0.5, scale=1.0)
    hidden = missing & (np.random.default_rng(0).random((rows, columns)) < 0.35)
    blank = np.zeros((rows, columns))
    kernel = sampler(template, search=False)
    state = kernel.init(jax.random.key(0), 0, None, (blank,), {})

    def simulate(key, z):
        model = handlers.substitute(handlers.seed(handlers.uncondition(template), key), z)
        sites = {k: site["value"] for k, site in handlers.trace(model).get_trace(blank).items()}
        return jnp.where(hidden, jnp.nan, sites.pop("X")), sites

    def statistics(z):
        Z, A = z["Z"], z["A"] / z["feature_scale"]
        counts, logs = Z.sum(0), jnp.log(jnp.stack([v for v in z.values() if not v.ndim]))
        used = (counts > 0).sum()
        shapes = [used, Z.sum(), counts[0], counts[-1], (counts == 1).sum(), Z[0] @ Z[1]]
        sizes = [(A**2).mean(), (A**2).mean(1) @ counts, A[0] @ A[1], (z["offset"] ** 2).mean()]
        return jnp.concatenate([jnp.array(shapes + sizes), logs, logs**2, logs * used])

    def chain(key):
        first, *keys = jax.random.split(key, 3)
        z = dict(sorted(simulate(first, {})[1].items()))

        def step(state, key):
            state = kernel.sample(state, (simulate(key, state.z)[0],), {})
            return state, statistics(dict(sorted(state.z.items())))

        start = state._replace(z=z, rng_key=keys[0])
        # The sticks are drawn with neither Z nor α here, so they need time to be forgotten.
        burn = 5 * steps if prior == "stick_breaking" else 0
        path = jax.lax.scan(step, start, jax.random.split(keys[1], burn + steps))[1]
        return path[burn:].mean(0)

    def independent(key):
        return statistics(dict(sorted(simulate(key, {})[1].items())))

    means = each_key(chain, jax.random.split(jax.random.key(1), chains))
    reference = jax.jit(jax.vmap(independent))(jax.random.split(jax.random.key(2), chains * 20))
    reference = np.asarray(reference, float).reshape(chains, 20, -1).mean(1)
    return z_scores(np.asarray(means, float) - reference, 0).max()


@pytest.mark.parametrize(
    ("prior", "missing"),
    [
        pytest.param("three_parameter", False, marks=pytest.mark.slow),
        pytest.param("ibp", True, marks=pytest.mark.exact),
        pytest.param("finite", False, marks=pytest.mark.slow),
        pytest.param("stick_breaking", False, marks=pytest.mark.slow),
    ],
)
def test_joint_distribution_with_free_hyperparameters(prior, missing):
    assert joint_z(prior, missing) < MAX_Z


@pytest.mark.slow
@pytest.mark.parametrize("missing", [False, True])
@pytest.mark.parametrize("prior", ["ibp", "two_parameter", "three_parameter", "finite"])
def test_joint_distribution_at_length(prior, missing):
    assert joint_z(prior, missing, rows=11, truncation=9, chains=10_000) < MAX_Z


@pytest.mark.parametrize("X", [COMPLETE, MISSING])
def test_reported_density_is_the_templates(X):
    template = partial(models.gaussian, prior="two_parameter", truncation=5)
    kernel = IBPGibbs(template)
    state = kernel.init(jax.random.key(0), 0, None, (X,), {})
    step = jax.jit(lambda state: kernel.sample(state, (X,), {}))
    for _ in range(10):
        state = step(state)
        expected = log_density(template, (X,), {}, state.z)[0]
        np.testing.assert_allclose(state.log_density, expected, atol=2e-3)
        assert state.num_features == state.z["Z"].any(0).sum()
