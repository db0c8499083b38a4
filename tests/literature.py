"""Models as papers state them, with planted data. Most are no product Z A of the data's rows."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from scipy.special import expit

from numpyro_ibp import IBP
from tests.gallery import Planted

K, FEATURES = 8, 4


def buffet(rows, name="Z"):
    alpha = sample(f"alpha_{name}", dist.Gamma(1.0, 1.0))
    return sample(name, IBP(alpha, num_rows=rows, truncation=K))


def table(name, law, *shape):
    return sample(name, law.expand(shape).to_event())


def records(rows, columns, y, N, D):
    """The linear-Gaussian model, with one cell in each record."""
    Z, A = buffet(N), table("A", dist.Normal(), K, D)
    noise = sample("noise", dist.HalfNormal())
    with plate("records", len(rows)):
        sample("y", dist.Normal(jnp.sum(Z[rows] * A[:, columns].T, 1), noise), obs=y)


def skills(Y):
    """DINA: a person answers an item well who has every skill that it needs."""
    people, items = Y.shape
    needs = buffet(items)
    slip, guess = (table(name, dist.Beta(1.0, 8.0), items) for name in ("slip", "guess"))
    has = table("has", dist.Bernoulli(table("share", dist.Beta(2.0, 2.0), K)), people, K)
    lacking = (1 - has) @ needs.T
    sample("Y", dist.Bernoulli(jnp.where(lacking > 0, guess, 1 - slip)), obs=Y)


def covariance(X):
    """Sparse factor analysis, with the factors integrated out."""
    D = X.shape[1]
    loadings = buffet(D) * table("V", dist.Normal(), D, K)
    noise = table("noise", dist.HalfNormal(), D)
    sample("X", dist.LowRankMultivariateNormal(jnp.zeros(D), loadings, noise**2), obs=X)


def autoregression(X):
    """Sparse loadings on factors that follow an AR(1) process."""
    D = X.shape[1]
    loadings = buffet(D) * table("V", dist.Normal(), D, K)
    memory, noise = table("memory", dist.Uniform(-1, 1), K), sample("noise", dist.HalfNormal())

    def step(before, x):
        now = sample("F", dist.Normal(memory * before).to_event(1))
        sample("X", dist.Normal(loadings @ now, noise).to_event(1), obs=x)
        return now, None

    scan(step, jnp.zeros(K), X)


def links(Y):
    """The latent feature relational model."""
    Z = buffet(len(Y))
    odds = Z @ table("W", dist.Normal(0, 3), K, K) @ Z.T + sample("bias", dist.Normal(0, 3))
    sample("Y", dist.Bernoulli(logits=odds).mask(~np.eye(len(Y), dtype=bool)), obs=Y)


def similarities(first, second, s, N):
    """Additive clustering, from a list of pairs."""
    Z, salience = buffet(N), table("salience", dist.Gamma(2.0, 2.0), K)
    sample(
        "s",
        dist.Normal((Z[first] * Z[second]) @ salience, sample("noise", dist.HalfNormal())),
        obs=s,
    )


def causes(X):
    """Hidden causes, each on or off in a trial, bring on symptoms by a noisy or."""
    symptoms, trials = X.shape
    Z = buffet(symptoms)
    on = table("on", dist.Bernoulli(sample("rate", dist.Beta(1.0, 1.0))), K, trials)
    strength, leak = sample("strength", dist.Beta(2.0, 1.0)), sample("leak", dist.Beta(1.0, 10.0))
    sample("X", dist.Bernoulli(1 - (1 - leak) * (1 - strength) ** (Z @ on)), obs=X)


def subclones(reads, depth):
    """Each tumour sample is a mixture of subclones, and Z says which mutations each has."""
    mutations, samples = reads.shape
    Z = buffet(mutations)
    shares = table("shares", dist.Dirichlet(jnp.ones(K)), samples)
    sample("reads", dist.Binomial(depth, 0.01 + 0.98 * Z @ shares.T), obs=reads)


def collapsed(X):
    """The linear-Gaussian model, with the features integrated out."""
    N = len(X)
    size, noise = sample("size", dist.HalfNormal()), sample("noise", dist.HalfNormal())
    law = dist.LowRankMultivariateNormal(jnp.zeros(N), size * buffet(N), jnp.full(N, noise**2))
    sample("X", law, obs=X.T)


def choices(wins, trials):
    """Elimination by aspects: an option wins by the worth of the aspects that the other lacks."""
    Z = buffet(len(wins))
    edge = (Z * table("worth", dist.Gamma(1.0, 1.0), K)) @ (1 - Z).T + 0.05
    sample("wins", dist.Binomial(trials, edge / (edge + edge.T)), obs=wins)


MODELS = {
    model.__name__: model
    for model in (
        records,
        skills,
        covariance,
        autoregression,
        links,
        similarities,
        causes,
        subclones,
        collapsed,
        choices,
    )
}


def planted(name, seed):
    """Index arrays and sizes are the same for every seed."""
    rng = np.random.default_rng(seed)
    rows = {"records": 100, "links": 50, "subclones": 60, "collapsed": 60}.get(name, 30)
    Z = 1.0 * (rng.random((rows, FEATURES)).argsort(0) < 0.35 * rows)
    signed = Z * rng.choice([-1, 1], Z.shape) * rng.uniform(0.7, 1.5, Z.shape)
    match name:
        case "records":
            i, j = np.nonzero(np.random.default_rng(0).random((rows, 30)) < 0.7)
            args = i, j, rng.normal((Z @ rng.normal(size=(FEATURES, 30)))[i, j], 0.4), rows, 30
        case "skills":
            Z[:12] = np.tile(np.eye(FEATURES), (3, 1))  # which identifies the skills
            Z[~Z.any(1), 0] = 1
            able = (rng.random((300, FEATURES)) > 0.6) @ Z.T == 0
            args = (1 * (able ^ (rng.random(able.shape) < 0.1)),)
        case "covariance" | "autoregression":
            F = rng.normal(size=(200 if name == "covariance" else 100, FEATURES))
            for t in range(1, len(F) * (name == "autoregression")):
                F[t] += 0.7 * F[t - 1]
            args = (rng.normal(F @ signed.T, 0.5),)
            Z = signed
        case "links":
            W = 5 * np.eye(FEATURES) + rng.normal(0, 0.5, (FEATURES, FEATURES))
            args = (1 * (rng.random((rows, rows)) < expit(Z @ W @ Z.T - 3)),)
        case "similarities":
            i, j = np.triu_indices(rows, 1)
            args = i, j, rng.normal((Z[i] * Z[j]) @ rng.uniform(0.5, 1.5, FEATURES), 0.2), rows
        case "causes":
            active = Z @ (rng.random((FEATURES, 200)) < 0.25)
            args = (1 * (rng.random(active.shape) > 0.97 * 0.1**active),)
        case "subclones":
            shares = rng.dirichlet(np.ones(K), 20)[:, :FEATURES]  # the rest have no mutation
            args = rng.binomial(100, 0.01 + 0.98 * Z @ shares.T), 100
        case "collapsed":
            args = (rng.normal(Z @ rng.normal(size=(FEATURES, 20)), 0.5),)
        case "choices":
            edge = (Z * rng.uniform(0.5, 2, FEATURES)) @ (1 - Z).T + 0.05
            args = rng.binomial(20, edge / (edge + edge.T)), 20
    return Planted(tuple(np.float32(x) if np.asarray(x).dtype == float else x for x in args), Z)
