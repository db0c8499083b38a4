"""However a model is written, Gibbs and the bound's gradient must match one enumeration."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS, SVI, DiscreteHMCGibbs, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from scipy import stats

from numpyro_ibp import IBP, IBP_ELBO, AutoIBP, IBPGibbs
from numpyro_ibp.tracing import terms
from tests import oracles
from tests.approximate import gradients
from tests.monte_carlo import MAX_Z, run_chains, worst_matrix_z

KEY = jax.random.key(0)
A = np.array([[1.0, -0.5], [0.2, 1.1]])
X = np.array([[1.1, 0.4], [-0.3, 1.2], [0.7, -0.4]])
ROW, COLUMN = np.array([2, 0, 1, 2, 0]), np.array([1, 1, 0, 0, 0])
SEEN = np.arange(6).reshape(3, 2) != 3
PRIOR = IBP(1.0, num_rows=3, truncation=2)
MATRICES = oracles.all_matrices(3, 2)
LIKELIHOOD = (stats.norm.logpdf(X, MATRICES @ A, 0.7) * SEEN).sum((1, 2))
JOINT = LIKELIHOOD + np.asarray(PRIOR.log_prob(MATRICES))


def matrix():
    numpyro.sample("X", dist.Normal(numpyro.sample("Z", PRIOR) @ A, 0.7).mask(SEEN), obs=X)


def plates():
    Z = numpyro.sample("Z", PRIOR)
    with numpyro.plate("columns", 2), numpyro.plate("rows", 3), numpyro.handlers.mask(mask=SEEN):
        numpyro.sample("X", dist.Normal(Z @ A, 0.7), obs=X)


def long(batch=None):
    Z = jnp.asarray(numpyro.sample("Z", PRIOR))
    with numpyro.plate("records", 5, subsample_size=batch):
        i, j, x = (numpyro.subsample(jnp.asarray(x), 0) for x in (ROW, COLUMN, X[ROW, COLUMN]))
        numpyro.sample("X", dist.Normal((Z[i] * jnp.asarray(A.T)[j]).sum(1), 0.7), obs=x)


def summed_in_another_order():
    cells = dist.Normal((numpyro.sample("Z", PRIOR) @ A)[ROW, COLUMN], 0.7).log_prob(X[ROW, COLUMN])
    numpyro.factor("X", jax.ops.segment_sum(cells, (ROW + 1) % 3, 3))


def gibbs_z(model, joint, name="Z", read=lambda Z: Z):
    kernel = IBPGibbs(model, search=False)
    found = run_chains(
        kernel, (), lambda z: oracles.matrix_index(read(z[name])), chains=16, burn=100, steps=3000
    )
    return worst_matrix_z(found, joint, MATRICES), kernel.plan


@pytest.mark.parametrize(
    "model",
    [
        long,
        summed_in_another_order,
        *(pytest.param(x, marks=pytest.mark.slow) for x in (matrix, plates)),
    ],
)
def test_every_spelling_is_row_parallel_and_exact(model):
    z, plan = gibbs_z(model, JOINT)
    assert plan.name == "row-parallel" and z < MAX_Z


def test_wrong_owners_cost_no_exactness(monkeypatch):
    monkeypatch.setattr(terms, "owners", lambda bits, size: terms.Owners(np.roll(ROW, 1), size))
    assert gibbs_z(long, JOINT)[0] < MAX_Z


def beside_a_matrix(model):
    """So that the model's own binary site is not taken for the matrix."""

    def both():
        numpyro.sample("Y", IBP(1.0, num_rows=1, truncation=1))
        model()

    return both


@beside_a_matrix
def by_columns():
    on = numpyro.sample("Z", dist.Bernoulli(0.4).expand([2, 3]))
    numpyro.sample("X", dist.Normal(on.T @ A, 0.7).mask(SEEN), obs=X)


@beside_a_matrix
def markov():
    def step(before, inputs):
        now = numpyro.sample("Z", dist.Bernoulli(0.2 + 0.6 * before).to_event(1))
        numpyro.sample("X", dist.Normal(now @ A, 0.7).mask(inputs[1]).to_event(1), obs=inputs[0])
        return now, None

    scan(step, jnp.zeros(2, int), (jnp.asarray(X), jnp.asarray(SEEN)))


BEFORE = np.pad(MATRICES[:, :-1], ((0, 0), (1, 0), (0, 0)))
BY_COLUMNS = LIKELIHOOD + stats.bernoulli.logpmf(MATRICES, 0.4).sum((1, 2))
MARKOV = LIKELIHOOD + stats.bernoulli.logpmf(MATRICES, 0.2 + 0.6 * BEFORE).sum((1, 2))


def test_the_rows_of_a_discrete_site_may_be_its_second_axis():
    z, plan = gibbs_z(by_columns, BY_COLUMNS, read=jnp.transpose)
    assert "each row of 'Z'" in plan.reason and z < MAX_Z


def test_a_markov_chain_in_a_scan_counts_its_prior_once():
    assert gibbs_z(markov, MARKOV)[0] < MAX_Z


@pytest.mark.parametrize(
    ("model", "args", "joint"),
    [
        (long, (3,), JOINT),
        pytest.param(long, (), JOINT, marks=pytest.mark.slow),
        (by_columns, (), BY_COLUMNS),
        (markov, (), MARKOV),
    ],
)
def test_the_gradient_of_the_bound_is_unbiased(model, args, joint):
    def bound(odds):
        log_q = dist.Bernoulli(logits=jnp.sinh(odds)).log_prob(MATRICES).sum((1, 2))
        return jnp.exp(log_q) @ (joint - log_q)

    odds = jnp.asarray(np.random.default_rng(0).uniform(-1, 1, (3, 2)), float)
    turn = jnp.transpose if model is by_columns else jnp.asarray
    params = {"Z_auto_odds": turn(odds), "Y_auto_odds": jnp.zeros((1, 1))}
    slopes = gradients.estimates(model, args, params, 50_000, slots_per_step=1)[1]["Z_auto_odds"]
    oracles.assert_mean(np.asarray(slopes, float), np.asarray(turn(jax.grad(bound)(odds))))


def with_noise():
    noise = numpyro.sample("noise", dist.HalfNormal())
    numpyro.sample("X", dist.Normal(numpyro.sample("Z", PRIOR) @ A, noise), obs=X)


@pytest.mark.parametrize("stock", [NUTS, lambda x: DiscreteHMCGibbs(NUTS(x)), AutoNormal])
def test_stock_inference_gets_an_error_that_names_the_fix(stock):
    with pytest.raises(RuntimeError, match=r"IBPGibbs\(model\).*AutoIBP\(model\)"):
        if stock is AutoNormal:
            SVI(with_noise, stock(with_noise), numpyro.optim.Adam(0.1), Trace_ELBO()).init(KEY)
        else:
            MCMC(stock(with_noise), num_warmup=1, num_samples=1).run(KEY)


def test_svi_outlives_draws_of_no_density_and_says_when_the_slots_are_full():
    def model():
        Z = numpyro.sample("Z", IBP(2.0, num_rows=3, truncation=2))
        size = numpyro.sample("size", dist.Gamma(2.0, 1.0))
        numpyro.factor("X", 2 * jnp.log(size * Z.sum(1)) - size * Z.sum(1))

    guide = AutoIBP(model, init_values={"Z": np.array([[1, 0], [0, 1], [1, 0]])})
    run = SVI(model, guide, numpyro.optim.Adam(0.05), IBP_ELBO()).run(KEY, 200, progress_bar=False)
    assert not np.isfinite(run.losses).all()
    with pytest.warns(UserWarning, match="The truncation binds"):
        assert guide.median(run.params)["Z"].any(1).all()
    with pytest.raises(ValueError, match="'size' are not finite"):
        guide.median(run.params | {"size_auto_loc": jnp.array(jnp.nan)})
