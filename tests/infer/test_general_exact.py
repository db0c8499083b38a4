"""The row-parallel and entry-by-entry plans against enumerated posteriors."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import NUTS, Gibbs
from numpyro.infer.util import log_density
from scipy import stats
from scipy.special import logsumexp

from numpyro_ibp import (
    IBP,
    BernoulliProcess,
    BetaProcess,
    FiniteIBP,
    GaussianFactors,
    IBPGibbs,
    MarkovIBP,
    StickBreaking,
    StickBreakingIBP,
)
from numpyro_ibp.distributions.markov import KnownChains
from numpyro_ibp.samplers import discrete
from numpyro_ibp.tracing.terms import Probe
from tests.monte_carlo import MAX_Z, run_chains, worst_matrix_z, z_scores
from tests.oracles import all_matrices, matrix_index

# All sizes are equal, so that no axis can be told by its length.
N = K = D = 3
MATRICES = all_matrices(N, K)
A = np.array([[1.0, -0.5, 0.3], [0.2, 1.1, -0.7], [-0.6, 0.4, 0.9]])
X = np.array([[1.1, 0.4, -0.2], [-0.3, 1.2, 0.5], [0.7, -0.4, 0.8]])
ROWS, ENTRIES = "row-parallel", "entry-by-entry"

PRIORS = {
    "one": lambda: IBP(1.2, num_rows=N, truncation=K),
    "three": lambda: IBP(0.9, 2.0, discount=0.4, num_rows=N, truncation=K),
    "sticks": lambda: StickBreakingIBP(1.5, num_rows=N, truncation=K),
    "finite": lambda: FiniteIBP(1.5, 0.7, num_rows=N, truncation=K),
    "markov": lambda: MarkovIBP(1.2, stay_on=3.0, num_rows=N, truncation=K, sequences=[2, 1]),
    "given": lambda: BernoulliProcess(np.array([0.6, 0.3, 0.15]), num_rows=N),
    "bernoulli": lambda: dist.Bernoulli(np.array([0.6, 0.3, 0.15])).expand([N, K]),
}


def student(Z):
    numpyro.sample("X", dist.StudentT(3.0, Z @ A, 0.7).to_event(2), obs=X)


def poisson(Z):
    with numpyro.plate("rows", N, dim=-2), numpyro.plate("columns", D):
        numpyro.sample("X", dist.Poisson(0.3 + 2 * Z @ abs(A)), obs=np.round(2 * abs(X)))


def logistic_transposed(Z):
    with numpyro.handlers.mask(mask=X != 0.4), numpyro.handlers.scale(scale=1.5):
        numpyro.sample("X", dist.Bernoulli(logits=2 * (Z @ A).T - 0.3), obs=X > 0.45)


def factor(Z):
    numpyro.factor("X", -abs(Z @ A - X).sum(1))


def network(Z):
    numpyro.sample("X", dist.Bernoulli(logits=2 * Z @ A @ Z.T - 0.4).to_event(2), obs=X > 0.45)


def gaussian_of(transform):
    return lambda Z: numpyro.sample("X", dist.Normal(transform(Z) @ A, 0.8).to_event(2), obs=X)


centred = gaussian_of(lambda Z: Z - Z.mean(0))
cumulative = gaussian_of(lambda Z: Z.cumsum(0) / 2)
ordered = gaussian_of(lambda Z: jnp.sort(Z, axis=0))
threshold = gaussian_of(lambda Z: Z * jnp.where(Z.sum() >= 4, 0.3, 1.0))


def enumeration_z(model, plan, log_posterior=None, kernel=None, steps=3000):
    if log_posterior is None:
        log_posterior = jax.vmap(lambda Z: log_density(model, (), {}, {"Z": Z})[0])(MATRICES)
    kernel = kernel or IBPGibbs(model, search=False)
    indices = run_chains(
        kernel, (), lambda z: matrix_index(z["Z"]), chains=24, burn=200, steps=steps
    )
    assert plan is None or kernel.plan.name == plan
    return worst_matrix_z(indices, np.asarray(log_posterior, float), MATRICES)


def model_of(prior, likelihood):
    return lambda: likelihood(numpyro.sample("Z", PRIORS[prior]()))


LIKELIHOODS = {
    student: ROWS,
    poisson: ROWS,
    logistic_transposed: ROWS,
    factor: ROWS,
    network: ENTRIES,
    centred: ENTRIES,
}
QUICK = {"one": (student, network), "sticks": (logistic_transposed,), "bernoulli": (poisson,)}
QUICK["markov"] = (student,)


@pytest.mark.parametrize(
    ("prior", "likelihood"),
    [
        pytest.param(prior, each, marks=[] if each in QUICK.get(prior, ()) else pytest.mark.slow)
        for prior, each in itertools.product(PRIORS, LIKELIHOODS)
    ],
)
def test_matches_the_enumerated_posterior(prior, likelihood):
    assert enumeration_z(model_of(prior, likelihood), LIKELIHOODS[likelihood]) < MAX_Z


@pytest.mark.exact
def test_paths_under_the_tuned_plan_match_the_enumerated_posterior():
    def model():
        Z = numpyro.sample("Z", PRIORS["markov"]())
        A = numpyro.sample("A", dist.Normal().expand([K, D]).to_event(2))
        numpyro.sample("X", GaussianFactors(Z, A, 0.5), obs=X)

    evidence = [
        stats.multivariate_normal(cov=Z @ Z.T + np.eye(N) / 4).logpdf(X.T) for Z in MATRICES
    ]
    log_posterior = PRIORS["markov"]().log_prob(MATRICES) + np.sum(evidence, 1)
    assert enumeration_z(model, "tuned", log_posterior) < MAX_Z


@pytest.mark.slow
def test_known_chains_match_the_enumerated_posterior():
    chances = np.array([[0.3, 0.1, 0.5], [0.8, 0.6, 0.2]])

    def model():
        student(numpyro.sample("Z", KnownChains(chances, PRIORS["markov"]())))

    before = np.roll(MATRICES, 1, 1) * np.array([0, 1, 0])[:, None]
    log_prior = stats.bernoulli(np.where(before, *chances[::-1])).logpmf(MATRICES)
    log_posterior = log_prior.sum((1, 2)) + stats.t(3, MATRICES @ A, 0.7).logpdf(X).sum((1, 2))
    assert enumeration_z(model, ROWS, log_posterior) < MAX_Z


@pytest.mark.slow
def test_paths_are_exact_where_a_coupling_is_missed(monkeypatch):
    monkeypatch.setattr(Probe, "row_axes", lambda self, name: {"X": 0})
    assert enumeration_z(model_of("markov", cumulative), ROWS) < MAX_Z


@pytest.mark.parametrize("likelihood", [threshold, cumulative, ordered])
def test_couplings_are_seen_and_are_harmless_when_missed(likelihood, monkeypatch):
    model = model_of("one", likelihood)
    assert IBPGibbs(model).explain().name == ENTRIES
    monkeypatch.setattr(Probe, "row_axes", lambda self, name: {"X": 0})
    assert enumeration_z(model, ROWS) < MAX_Z


def test_enumeration_catches_a_missed_coupling_without_the_reverse_proposal(monkeypatch):
    monkeypatch.setattr(Probe, "row_axes", lambda self, name: {"X": 0})
    monkeypatch.setattr(discrete, "softplus", lambda x: jnp.maximum(x, 0))
    assert enumeration_z(model_of("one", cumulative), ROWS) > MAX_Z


@pytest.mark.parametrize(
    ("terms", "plan"), [(lambda Z: 0.0 * Z, ROWS), (lambda Z: 0.0 * Z.sum(), ENTRIES)]
)
def test_no_entry_alternates_under_a_flat_likelihood(terms, plan):
    def model():
        Z = numpyro.sample("Z", BernoulliProcess(np.full(K, 0.5), num_rows=N))
        numpyro.factor("flat", terms(Z))

    kernel = IBPGibbs(model)
    Z = run_chains(kernel, (), lambda z: z["Z"], chains=2, burn=0, steps=2000)
    assert kernel.plan.name == plan
    np.testing.assert_allclose((Z[:, 1:] != Z[:, :-1]).mean((0, 1)), 0.5, atol=0.06)


def collapsed_log_likelihood(noise):
    covariances = MATRICES @ MATRICES.swapaxes(1, 2) + noise**2 * np.eye(N)
    return np.array([stats.multivariate_normal(cov=c).logpdf(2 * X.T).sum() for c in covariances])


def features():
    return numpyro.sample("A", dist.Normal().expand([K, D]).to_event(2))


def marginal_log_prior(make):
    """The prior of Z with a Gamma(2, 1) parameter integrated out, by Gauss-Laguerre quadrature."""
    nodes, weights = np.polynomial.laguerre.laggauss(24)
    terms = [np.asarray(make(x).log_prob(MATRICES), float) for x in nodes]
    return logsumexp(terms, b=(weights * nodes)[:, None], axis=0)


def sticks_of(alpha):
    return StickBreakingIBP(alpha, num_rows=N, truncation=K)


def finite_of(alpha):
    return FiniteIBP(alpha, num_rows=N, truncation=K)


def ibp_of(beta):
    return IBP(1.0, beta, num_rows=N, truncation=K)


def bernoulli_under(weights):
    def prior(alpha):
        logits = numpyro.sample("weights", weights(alpha, truncation=K, as_logits=True))
        return dist.Bernoulli(logits=logits).expand([N, K]).to_event(2)

    return prior


def process_under_sticks(alpha):
    return BernoulliProcess(
        numpyro.sample("weights", StickBreaking(alpha, truncation=K)), num_rows=N
    )


def conjugate_model(prior, likelihood=lambda Z, A: dist.Normal(Z @ A, 0.7).to_event(2)):
    def model():
        Z = numpyro.sample("Z", prior(numpyro.sample("parameter", dist.Gamma(2.0, 1.0))))
        numpyro.sample("X", likelihood(Z, features()), obs=2 * X)

    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "marginal"),
    [
        (ibp_of, ibp_of),
        (sticks_of, sticks_of),
        pytest.param(finite_of, finite_of, marks=pytest.mark.slow),
        (bernoulli_under(BetaProcess), finite_of),
        pytest.param(process_under_sticks, sticks_of, marks=pytest.mark.slow),
    ],
)
def test_with_continuous_sites_under_nuts(prior, marginal):
    log_posterior = marginal_log_prior(marginal) + collapsed_log_likelihood(0.7)
    assert enumeration_z(conjugate_model(prior), ROWS, log_posterior, steps=2000) < MAX_Z


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "sites"),
    [(ibp_of, ["Z", "A"]), pytest.param(sticks_of, ["Z"], marks=pytest.mark.slow)],
)
def test_as_a_block_of_numpyros_gibbs(prior, sites):
    """With sticks, the other block moves α with them integrated out."""
    model = conjugate_model(prior, lambda Z, A: GaussianFactors(Z, A, 0.7))
    kernel = Gibbs([(IBPGibbs(model), sites), (NUTS(model), None)])
    log_posterior = marginal_log_prior(prior) + collapsed_log_likelihood(0.7)
    assert enumeration_z(model, None, log_posterior, kernel, steps=600) < MAX_Z


@pytest.mark.slow
def test_two_matrices_count_weights_and_a_categorical_site():
    data = np.array([[2.2], [0.4]])

    def model():
        Z = numpyro.sample("Z", IBP(1.0, num_rows=2, truncation=1))
        Y = numpyro.sample("Y", FiniteIBP(1.0, num_rows=2, truncation=2))
        V = numpyro.sample("V", dist.Poisson(1.5).expand([2, 1]))
        c = numpyro.sample("c", dist.Categorical(np.array([0.2, 0.5, 0.3])))
        mean = Z * V + Y @ np.array([[0.5], [-1.0]]) + 0.4 * c
        numpyro.sample("X", dist.Normal(mean, 0.8), obs=data)

    def flatten(z):
        return jnp.concatenate([jnp.ravel(z[k]) for k in "ZYVc"] + [(z["Z"] * z["V"]).ravel()])

    counts = np.array(list(itertools.product(range(12), repeat=2)))[..., None]
    grid = itertools.product(all_matrices(2, 1), all_matrices(2, 2), counts, range(3))
    states = dict(zip("ZYVc", map(np.array, zip(*grid, strict=True)), strict=True))
    weights = jax.nn.softmax(jax.vmap(lambda z: log_density(model, (), {}, z)[0])(states))
    expected = np.asarray(weights, float) @ np.asarray(jax.vmap(flatten)(states))
    kernel = IBPGibbs(model)
    draws = run_chains(kernel, (), flatten, chains=24, burn=100, steps=4000)
    assert kernel.plan.name == ROWS
    assert z_scores(draws.mean(1), expected).max() < MAX_Z


@pytest.mark.exact
def test_gaussian_weights():
    def model():
        Z = numpyro.sample("Z", PRIORS["one"]())
        V = numpyro.sample("V", dist.Normal().expand([N, K]).to_event(2))
        numpyro.sample("X", GaussianFactors(Z, A, 0.6, weights=V), obs=X)

    def row(z, x):
        return stats.multivariate_normal(cov=(A.T * z) @ A + 0.36 * np.eye(D)).logpdf(x)

    likelihood = np.array([sum(map(row, Z, X)) for Z in MATRICES])
    log_posterior = PRIORS["one"]().log_prob(MATRICES) + likelihood
    assert enumeration_z(model, ROWS, log_posterior, steps=2000) < MAX_Z


def test_a_concentration_is_sliced_exactly():
    counts, rates = np.round(4 * abs(X)), 0.3 + 4 * MATRICES @ abs(A)

    def model():
        Z = numpyro.sample("Z", PRIORS["one"]())
        size = numpyro.sample("size", dist.Gamma(2.0, 1.0))
        numpyro.sample("X", dist.NegativeBinomial2(0.3 + 4 * Z @ abs(A), size), obs=counts)

    nodes, weights = np.polynomial.laguerre.laggauss(48)
    terms = [stats.nbinom.logpmf(counts, x, x / (x + rates)).sum((1, 2)) for x in nodes]
    likelihood = logsumexp(terms, b=(weights * nodes)[:, None], axis=0)
    kernel = IBPGibbs(model, search=False)
    assert kernel.init(jax.random.key(0), 0, None, (), {}).auxiliary.continuous is None
    assert enumeration_z(model, ROWS, likelihood + PRIORS["one"]().log_prob(MATRICES)) < MAX_Z
