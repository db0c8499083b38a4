"""A model small enough to enumerate, shared by the tests and the benchmark of the bias."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from scipy import stats

from numpyro_ibp import IBP, BernoulliProcess, FiniteIBP, IBPReparam, StickBreakingIBP
from tests import oracles

ROWS, SLOTS, NOISE = 3, 2, 0.5
A = np.array([[1.0, 0.0], [0.6, 1.0]])
X = np.array([[1.2, 0.3], [0.5, 0.6], [0.1, -0.2]])
MATRICES = oracles.all_matrices(ROWS, SLOTS)
WEIGHTS = np.array([0.6, 0.2])

_size = {"num_rows": ROWS, "truncation": SLOTS}
PRIORS = {
    "ibp": lambda: IBP(0.7, **_size),
    "three_parameter": lambda: IBP(0.7, 2.0, discount=0.4, **_size),
    "stick_breaking": lambda: StickBreakingIBP(1.5, **_size),
    "finite": lambda: FiniteIBP(1.5, 0.5, **_size),
    "bernoulli_process": lambda: BernoulliProcess(WEIGHTS, num_rows=ROWS),
    "bernoulli": lambda: dist.Bernoulli(WEIGHTS).expand([ROWS, SLOTS]).to_event(2),
}


def prior_probs(prior):
    """P(Z) for each of `MATRICES`, from none of the package's code."""
    counts = MATRICES.sum(1)
    if prior == "ibp":
        return oracles.ibp_probs(ROWS, SLOTS, 0.7)
    if prior == "three_parameter":
        return oracles.ibp_probs(ROWS, SLOTS, 0.7, 2.0, 0.4)
    if prior == "stick_breaking":
        return np.array([float(oracles.stick_breaking_prob(m, ROWS, 1.5)) for m in counts])
    if prior == "finite":
        return np.exp([float(oracles.finite_log_prob(m, ROWS, 1.5, 0.5)) for m in counts])
    return stats.bernoulli.pmf(MATRICES, WEIGHTS).prod((1, 2))


def log_likelihood(Z):
    return stats.norm.logpdf(X, np.asarray(Z, float) @ A, NOISE).sum((-2, -1))


def posterior(prior):
    joint = prior_probs(prior) * np.exp(log_likelihood(MATRICES))
    return joint / joint.sum()


def model(prior):
    Z = numpyro.sample("Z", PRIORS[prior]())
    numpyro.sample("X", dist.Normal(Z @ jnp.asarray(A), NOISE).to_event(2), obs=X)


def relaxed(temperature):
    return handlers.reparam(model, config={"Z": IBPReparam(temperature)})


def relaxed_prior_draws(prior, temperature, count, seed=0):
    def draw(key):
        return handlers.trace(handlers.seed(relaxed(temperature), key)).get_trace(prior)["Z"][
            "value"
        ]

    return np.asarray(jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(seed), count)))


def hardened_posterior(draws):
    """The law of the hardened Z under the relaxed model, by weighting draws from its prior."""
    index = oracles.matrix_index(draws > 0.5)
    mass = np.bincount(index, np.exp(log_likelihood(draws)), len(MATRICES))
    return mass / mass.sum()
