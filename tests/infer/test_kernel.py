"""`IBPGibbs` as a citizen of NumPyro: plans, chains, initial values, resuming and errors."""

import os
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import HMC, MCMC, NUTS, DiscreteHMCGibbs, Gibbs, MixedHMC

from numpyro_ibp import IBP, GaussianFactors, IBPGibbs, StickBreakingIBP, bitwise, models
from numpyro_ibp.tracing.program import Program
from numpyro_ibp.tracing.structure import analyse
from tests import cases
from tests.monte_carlo import MAX_Z, z_scores
from tests.oracles import all_matrices

CASE = cases.blocks(0)
X = CASE.X
N, D = X.shape
K = 8
MODELS = {
    "tuned": partial(models.gaussian, truncation=K),
    "row-parallel": partial(cases.textbook, slots=K),
}
both_plans = pytest.mark.parametrize("plan", MODELS)
KEY = jax.random.key(0)


def sampler(model, warmup=60, samples=20, **options):
    kernel = IBPGibbs(model)
    return MCMC(kernel, num_warmup=warmup, num_samples=samples, progress_bar=False, **options)


def draw_Z():
    return numpyro.sample("Z", IBP(2.0, num_rows=N, truncation=K))


def draw_A(loc=0.0, scale=1.0):
    return numpyro.sample("A", dist.Normal(loc, scale).expand([K, D]).to_event(2))


def observe(fn):
    numpyro.sample("X", fn, obs=X)


def in_plates():
    Z = draw_Z()
    with numpyro.plate("slots", K, dim=-2), numpyro.plate("columns", D):
        A = numpyro.sample("A", dist.Normal(jnp.zeros((K, D)), jnp.ones(D)))
    numpyro.deterministic("counts", Z.sum(0))
    observe(GaussianFactors(Z, A, 0.5))


def second_use_of_Z():
    Z = draw_Z()
    observe(GaussianFactors(Z, draw_A(), 0.5))
    numpyro.sample("y", dist.Normal(Z[:, 0]), obs=X[:, 0])


def noise_from_A():
    Z, A = draw_Z(), draw_A()
    observe(GaussianFactors(Z, A, jnp.exp(A.mean())))


def offset_from_a_site():
    level = numpyro.sample("level", dist.Normal())
    observe(GaussianFactors(draw_Z(), draw_A(), 0.5, offset=2 * level))


def scaled():
    Z, A = draw_Z(), draw_A()
    with handlers.scale(scale=0.5):
        observe(GaussianFactors(Z, A, 0.5))


def summed_factor():
    numpyro.factor("X", -((X - draw_Z() @ draw_A()) ** 2).sum())


@pytest.mark.parametrize(
    ("model", "name", "reason"),
    [
        (in_plates, "tuned", "conjugate"),
        (second_use_of_Z, "row-parallel", "'y' depends on ['Z']"),
        (noise_from_A, "row-parallel", "'X' depends on ['A']"),
        (offset_from_a_site, "row-parallel", "computed from latent sites"),
        (scaled, "row-parallel", "'X' is scaled"),
        (lambda: observe(GaussianFactors(draw_Z(), draw_A(1.0), 0.5)), "row-parallel", "mean zero"),
        (
            lambda: observe(GaussianFactors(1 - draw_Z(), draw_A(), 0.5)),
            "row-parallel",
            "unchanged",
        ),
        (
            lambda: observe(GaussianFactors(draw_Z(), draw_A(), np.arange(1.0, D + 1))),
            "row-parallel",
            "more than one noise scale",
        ),
        (summed_factor, "entry-by-entry", "leave it unsummed"),
    ],
)
def test_the_plan_and_its_reason(model, name, reason):
    plan = IBPGibbs(model).explain()
    assert plan.name == name
    assert reason in plan.reason


def test_slot_axes_are_found_when_all_sizes_are_equal():
    def model():
        Z = numpyro.sample("Z", IBP(1.0, num_rows=6, truncation=6))
        V, A, B, C = (numpyro.sample(k, dist.Normal().expand([6, 6]).to_event(2)) for k in "VABC")
        numpyro.sample("X", dist.Normal((Z * V) @ A + Z @ B.T + C).to_event(2), obs=np.eye(6))

    axes = analyse(Program(model, (), {})).slot_axes
    assert axes == {"V": [("Z", 1, True)], "A": [("Z", 0, False)], "B": [("Z", 1, False)], "C": []}


@both_plans
def test_a_run_from_start_to_arviz(plan):
    mcmc = sampler(MODELS[plan], num_chains=2, chain_method="vectorized")
    mcmc.run(jax.random.PRNGKey(0), X, extra_fields=("num_features", "log_density", "flip_rate"))
    draws, fields = (
        mcmc.get_samples(group_by_chain=True),
        mcmc.get_extra_fields(group_by_chain=True),
    )
    assert mcmc.sampler.plan.name == plan
    Z = draws["Z"]
    assert (Z.shape, Z.dtype) == ((2, 20, N, K), jnp.int32)
    # With an offset a feature may turn into its complement between draws, and so change sign.
    features = draws["A"] * np.sign(draws["A"].sum(-1, keepdims=True))
    assert all(CASE.found(A.mean(0)).all() for A in features)
    assert not np.array_equal(*draws["alpha"])
    np.testing.assert_array_equal(fields["num_features"], Z.any(2).sum(2))
    np.testing.assert_allclose(
        fields["flip_rate"][:, 1:], (Z[:, 1:] != Z[:, :-1]).mean((2, 3)), 1e-5
    )
    last = {name: value[1, -1] for name, value in draws.items()}
    expected = numpyro.infer.util.log_density(MODELS[plan], (X,), {}, last)[0]
    np.testing.assert_allclose(fields["log_density"][1, -1], expected, rtol=1e-5)
    assert set(arviz.from_numpyro(mcmc).posterior.data_vars) == set(draws)


@pytest.mark.slow
@both_plans
def test_a_pickled_run_resumes_as_the_original_does(plan):
    mcmc = sampler(MODELS[plan], num_chains=2, chain_method="sequential")
    mcmc.run(KEY, X)
    mcmc.post_warmup_state = mcmc.last_state
    copy = pickle.loads(pickle.dumps(mcmc))
    before = mcmc.get_samples()["alpha"]
    for each in (mcmc, copy):
        each.run(jax.random.PRNGKey(1), X)
    np.testing.assert_allclose(copy.get_samples()["alpha"], mcmc.get_samples()["alpha"], rtol=1e-4)
    assert not np.allclose(before, mcmc.get_samples()["alpha"])


@pytest.mark.slow
def test_parallel_chains():
    script = """
import jax
from tests.infer.test_kernel import CASE, MODELS, sampler
for plan, model in MODELS.items():
    mcmc = sampler(model, num_chains=2, chain_method="parallel")
    mcmc.run(jax.random.key(0), CASE.X)
    assert (mcmc.chain_method, mcmc.sampler.plan.name) == ("parallel", plan)
    assert all(CASE.found(A.mean(0)).all() for A in mcmc.get_samples(True)["A"])
"""
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run(
        [sys.executable, "-c", script], env=env, cwd=Path(__file__).parents[2], check=True
    )


@both_plans
def test_initial_values_of_any_type(plan):
    Z = np.random.default_rng(0).random((N, K)) < 0.3
    kernel, args, kwargs = IBPGibbs(MODELS[plan]), (X,), {}
    for kind in (bool, int, float):
        z = kernel.init(KEY, 10, {"Z": Z.astype(kind), "alpha": 3}, args, kwargs).z
        assert z["Z"].dtype == jnp.int32
        np.testing.assert_array_equal(z["Z"], Z)
        assert z["alpha"] == 3


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"z": 0}, "the latent sites are"),
        ({"Z": np.zeros((N, K + 1))}, "must have shape"),
        ({"Z": np.full((N, K), 0.5)}, "outside the site's support"),
        ({"alpha": -1.0}, "outside the site's support"),
    ],
)
def test_bad_initial_values(given, message):
    with pytest.raises(ValueError, match=message):
        IBPGibbs(MODELS["tuned"]).init(KEY, 10, given, (X,), {})


@pytest.mark.slow
def test_traced_data_may_gain_missing_cells():
    mcmc = sampler(MODELS["tuned"], jit_model_args=True)
    for data in (X, cases.hide(X)[0]):
        mcmc.run(KEY, data)
        assert mcmc.get_samples()["noise_scale"].mean() == pytest.approx(cases.NOISE, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "shift"), [(1e3, 0), (1e-3, 0), (1, 1e3)])
def test_the_template_at_any_scale(factor, shift):
    mcmc = sampler(MODELS["tuned"])
    mcmc.run(KEY, (X * factor + shift).astype(np.float32))
    draws = mcmc.get_samples()
    assert CASE.found(draws["A"].mean(0)).all()
    assert draws["noise_scale"].mean() / factor == pytest.approx(cases.NOISE, rel=0.05)


@pytest.mark.slow
@both_plans
def test_float64_and_deterministic_sites(plan):
    def model(X):
        with handlers.trace() as sites:
            MODELS[plan](X)
        numpyro.deterministic("counts", sites["Z"]["value"].sum(0))

    with jax.enable_x64():
        mcmc = sampler(model)
        mcmc.run(KEY, X.copy())  # JAX may hold a float32 conversion of X itself
        draws = jax.device_get(mcmc.get_samples())
    assert draws["A"].dtype == np.float64
    assert CASE.found(draws["A"].mean(0)).all()
    np.testing.assert_array_equal(draws["counts"], draws["Z"].sum(1))


@pytest.mark.slow
def test_nuts_still_moves_after_a_birth():
    """A metric adapted while the slot was empty would reject nearly everything."""
    kernel = IBPGibbs(NUTS(MODELS["row-parallel"], target_accept_prob=0.85))
    state = kernel.init(KEY, 200, None, (X,), {})
    step = jax.jit(lambda state, X: kernel.sample(state, (X,), {}))
    for _ in range(200):
        state = step(state, X)
    assert not state.z["Z"][:, -1].any()
    Z = state.z["Z"].at[:50, -1].set(1)
    state = state._replace(z=state.z | {"Z": Z})
    data = X + np.outer(Z[:, -1], state.z["A"][-1])
    accepted = []
    for _ in range(30):
        state = step(state, data)
        accepted.append(state.accept_prob)
    assert state.z["Z"][:, -1].sum() == 50
    assert np.mean(accepted) > 0.7


@pytest.mark.slow
def test_sticks_stay_with_the_block_that_moves_their_alpha():
    def model():
        alpha = numpyro.sample("alpha", dist.Gamma(2.0, 1.0))
        Z = numpyro.sample("Z", StickBreakingIBP(alpha, num_rows=3, truncation=2))
        A = numpyro.sample("A", dist.Normal().expand([2, 1]).to_event(2))
        noise = numpyro.sample("noise", dist.HalfNormal())
        numpyro.sample("X", GaussianFactors(Z, A, noise), obs=np.ones((3, 1)))

    for sites, plan in ((["Z", "A", "alpha"], "tuned"), (["Z", "A"], "entry-by-entry")):
        kernel = Gibbs([(IBPGibbs(model), sites), (NUTS(model), None)])
        kernel.init(KEY, 0, None, (), {})
        assert kernel.blocks[0][0].plan.name == plan


def inside_the_row_plate():
    A = draw_A()
    with numpyro.plate("rows", N):
        observe(dist.Normal(draw_Z() @ A).to_event(1))


def subsampled():
    Z, A = draw_Z(), draw_A()
    with numpyro.plate("rows", N, subsample_size=10) as rows:
        numpyro.sample("X", dist.Normal(Z[rows] @ A).to_event(1), obs=jnp.asarray(X)[rows])


def tied_counts():
    numpyro.sample("counts", dist.Multinomial(3, jnp.ones(2) / 2))
    summed_factor()


def unmasked_nan():
    numpyro.sample("X", dist.Normal(draw_Z() @ draw_A()).to_event(2), obs=cases.hide(X)[0])


def nan_masked_by_hand():
    data = cases.hide(X)[0]
    numpyro.factor("X", jnp.where(np.isnan(data), 0, -((data - draw_Z() @ draw_A()) ** 2)))


def sampled_alpha_without_truncation():
    numpyro.sample("Z", IBP(numpyro.sample("alpha", dist.Gamma(1.0)), num_rows=N))


@pytest.mark.filterwarnings("ignore:Out-of-support")
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (inside_the_row_plate, "Move the site outside the plate"),
        (subsampled, "Remove subsample_size, or use SVI"),
        (tied_counts, "give it a block of its own"),
        (unmasked_nan, "replace it with 0 and mask"),
        (nan_masked_by_hand, "replace it with 0 and mask"),
        (sampled_alpha_without_truncation, "Pass a fixed one"),
        (draw_A, "Use NUTS"),
        (
            lambda: numpyro.sample("X", GaussianFactors(draw_Z(), draw_A(), 1.0), obs=X.T),
            "event shape",
        ),
        (lambda: models.gaussian(X / np.arange(D).clip(0, 1).astype(float)), "infinite in row 0"),
    ],
)
def test_misuse_gets_an_error_that_names_the_fix(model, message):
    with np.errstate(divide="ignore"), pytest.raises(ValueError, match=message):
        sampler(model).run(KEY)


def test_the_argument_must_be_a_model_or_its_kernel():
    for wrong in (X, NUTS(potential_fn=jnp.sum)):
        with pytest.raises(TypeError, match="model must be"):
            IBPGibbs(wrong)


@pytest.mark.slow
@pytest.mark.parametrize(
    "stock",
    [
        lambda model: DiscreteHMCGibbs(NUTS(model)),
        lambda model: MixedHMC(HMC(model, trajectory_length=1.2), num_discrete_updates=8),
    ],
)
def test_bitwise_under_the_stock_kernels(stock):
    prior, weights, data = (
        IBP(1.0, num_rows=2, truncation=2),
        np.array([1.0, -0.5]),
        np.array([1.2, 0.1]),
    )

    def model():
        numpyro.sample("unused", dist.Normal())
        numpyro.sample("X", dist.Normal(numpyro.sample("Z", prior) @ weights), obs=data)

    matrices = all_matrices(2, 2)
    posterior = jax.nn.softmax(
        prior.log_prob(matrices) - ((matrices @ weights - data) ** 2).sum(1) / 2
    )
    mcmc = MCMC(stock(bitwise(model)), num_warmup=200, num_samples=10_000, progress_bar=False)
    mcmc.run(KEY)
    batches = np.asarray(mcmc.get_samples()["Z"]).reshape(40, -1, 4).mean(1)
    assert z_scores(batches, posterior @ matrices.reshape(-1, 4)).max() < MAX_Z
