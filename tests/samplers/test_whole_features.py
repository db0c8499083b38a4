"""Births, deaths, splits and merges under any model."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.special import logsumexp

from numpyro_ibp import IBP, IBPGibbs, StickBreakingIBP
from numpyro_ibp.plans import general
from numpyro_ibp.samplers import whole_features
from tests import gallery
from tests.monte_carlo import MAX_Z, run_chains, worst_matrix_z
from tests.oracles import all_matrices, matrix_index

N, K, NOISE = 3, 3, 0.8
MATRICES, X = all_matrices(N, K), np.array([[1.9, 0.4], [-0.6, 1.5], [1.4, 1.8]])


@pytest.fixture
def _moves_alone(monkeypatch):
    monkeypatch.setattr(general, "sweep", lambda _, __, trace, site, ___: trace[site.name]["value"])
    monkeypatch.setattr(general, "_MOVING", 1.0)


def log_likelihoods(weighted):
    """Of every matrix, with V integrated out exactly, and A by a million draws from its prior."""
    A = np.exp(0.6 * np.random.default_rng(0).standard_normal((10**6, K, 2)))
    patterns = np.array(list(np.ndindex(2, 2, 2)))

    def of_rows(z):
        on, spread = A * z[:, None], 0.7**2 * weighted
        a, c = spread * (on**2).sum(1).T + NOISE**2
        b, (x, y) = spread * on.prod(2).sum(1), X.T[:, :, None] - on.sum(1).T[:, None]
        determinant = a * c - b * b
        return np.exp(-(c * x * x - 2 * b * x * y + a * y * y) / determinant / 2) / determinant**0.5

    first, second, third = np.stack(list(map(of_rows, patterns)), 1)
    table = np.log([(each * second) @ third.T for each in first])
    return table[tuple((MATRICES @ [4, 2, 1]).T)]


def worst_z(prior, weighted, steps=4000):
    def model():
        Z = numpyro.sample("Z", prior(1.2, num_rows=N, truncation=K))
        V = numpyro.sample("V", dist.Normal(1, 0.7).expand([N, K])) if weighted else 1
        A = numpyro.sample("A", dist.LogNormal(0, 0.6).expand([K, 2]))
        numpyro.sample("X", dist.Normal((Z * V) @ A, NOISE), obs=X)

    kernel = IBPGibbs(
        numpyro.infer.HMC(model, num_steps=4, trajectory_length=None, adapt_mass_matrix=False),
        search=False,
    )
    found = run_chains(kernel, (), lambda z: matrix_index(z["Z"]), chains=24, burn=200, steps=steps)
    exact = log_likelihoods(weighted) + prior(1.2, num_rows=N, truncation=K).log_prob(MATRICES)
    return worst_matrix_z(found, np.asarray(exact - logsumexp(exact), float), MATRICES)


@pytest.mark.usefixtures("_moves_alone")
@pytest.mark.parametrize(
    ("prior", "weighted"),
    [
        pytest.param(IBP, True, marks=pytest.mark.exact),
        pytest.param(IBP, False, marks=pytest.mark.slow),
        pytest.param(StickBreakingIBP, False, marks=pytest.mark.slow),
    ],
)
def test_the_moves_match_the_enumerated_posterior(prior, weighted):
    # Under sticks a chain lingers in rare matrices, and a short one has too few visits to judge.
    assert worst_z(prior, weighted, 24000 if prior.holds_sticks else 4000) < MAX_Z


@pytest.mark.slow
@pytest.mark.usefixtures("_moves_alone")
@pytest.mark.parametrize("paired_only", [False, True], ids=["births", "splits"])
def test_enumeration_catches_a_wrong_chance_of_the_reverse(paired_only, monkeypatch):
    right = whole_features._choices

    def wrong(state, grow, paired):
        return right(state, grow, paired) * jnp.where(grow & (paired == paired_only), 2, 1)

    monkeypatch.setattr(whole_features, "_choices", wrong)
    assert worst_z(IBP, False) > MAX_Z


@pytest.mark.slow
@pytest.mark.parametrize("moving", [general._MOVING, 0.0])
def test_the_moves_mend_a_wrong_start(moving, monkeypatch):
    """One feature is missing, one is cut in two by its rows, and one is shared between twins."""
    monkeypatch.setattr(general, "_MOVING", moving)
    case = gallery.planted("linear", 0)
    Z, half = case.held.astype(int), np.arange(gallery.N) % 2
    start = np.column_stack(
        [Z[:, 0] * half, Z[:, 0] * (1 - half), Z[:, [1, 1, 2, 3]], 0 * Z, 0 * half]
    )
    kernel = IBPGibbs(gallery.MODELS["linear"])
    state = kernel.init(jax.random.key(0), 100, {"Z": start}, case.args, {})
    step = jax.jit(lambda state: kernel.sample(state, case.args, {}))
    for _ in range(1500):
        state = step(state)
    found = np.asarray(state.z["Z"])
    assert (case.found(found).all() and (found.sum(0) > 1).sum() == 5) == bool(moving)
