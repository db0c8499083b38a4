"""Both forms of the slice sampler, against enumeration and the joint law."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import HMC, MCMC

from numpyro_ibp import IBP, FiniteIBP, IBPGibbs, SliceSampler
from numpyro_ibp.infer import slice_kernel
from numpyro_ibp.samplers import slice_sampler
from tests import cases
from tests.infer.test_tuned_exact import COMPLETE, MISSING, enumeration_z, joint_z
from tests.monte_carlo import MAX_Z, each_key, run_chains, worst_matrix_z, z_scores
from tests.oracles import all_matrices, matrix_index

slow = pytest.mark.slow
A = np.array([[1.5, 0.0], [0.0, 1.5], [0.8, -0.6]])
PRIORS = {
    "one": lambda: IBP(0.7, num_rows=3, truncation=3),
    "three": lambda: IBP(0.5, 2.0, discount=0.2, num_rows=3, truncation=3),
}


def laplace_z(prior, coupled=False):
    def law(Z):
        mean = Z @ A
        return dist.Laplace(mean + 0.5 * jnp.roll(mean, 1, -2) if coupled else mean, 0.9)

    def model():
        numpyro.sample("X", law(numpyro.sample("Z", PRIORS[prior]())).to_event(2), obs=COMPLETE)

    matrices = all_matrices(3, 3)
    joint = PRIORS[prior]().log_prob(matrices) + law(matrices).log_prob(COMPLETE).sum((1, 2))
    kernel = SliceSampler(model, search=False)
    indices = run_chains(
        kernel, (), lambda z: matrix_index(z["Z"]), chains=40, burn=500, steps=8000
    )
    return worst_matrix_z(indices, np.array(joint, float), matrices)


@pytest.mark.parametrize(
    ("prior", "coupled"), [("three", False), pytest.param("one", True, marks=slow)]
)
def test_matches_the_enumerated_posterior(prior, coupled):
    assert laplace_z(prior, coupled) < MAX_Z


@slow
def test_enumeration_catches_a_tenth_too_many_unused_features(monkeypatch):
    right = slice_sampler._unused
    monkeypatch.setattr(
        slice_sampler,
        "_unused",
        lambda seed, process, *rest: right(seed, process._replace(alpha=0.77), *rest),
    )
    assert laplace_z("one") > MAX_Z


class ForGaussian(IBPGibbs):
    def _choose(self, program):
        return slice_kernel.variant(super()._choose(program))


@pytest.mark.exact
@pytest.mark.parametrize(("X", "offset"), [(COMPLETE, False), (MISSING, True)])
def test_the_form_that_fit_uses_matches_it_too(X, offset):
    assert enumeration_z("one", X, offset, ForGaussian) < MAX_Z


@slow
def test_joint_distribution_of_the_form_that_fit_uses():
    assert joint_z("three_parameter", True, truncation=8, sampler=ForGaussian) < MAX_Z


def logistic(X, slots=6):
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 2.0))
    Z = numpyro.sample("Z", IBP(alpha, num_rows=4, truncation=slots))
    A = numpyro.sample("A", dist.Normal(0, 1.5).expand([slots, 3]).to_event(2))
    numpyro.sample("X", dist.Bernoulli(logits=Z @ A).to_event(2), obs=X)


@pytest.mark.exact
def test_joint_distribution_of_a_model_that_is_not_conjugate():
    blank = np.zeros((4, 3), np.int32)
    inner = HMC(logistic, step_size=0.3, trajectory_length=1.0, adapt_step_size=False)
    kernel = SliceSampler(inner, search=False)
    state = kernel.init(jax.random.key(0), 0, None, (blank,), {})

    def simulate(key, z):
        model = handlers.substitute(handlers.seed(handlers.uncondition(logistic), key), z)
        sites = {k: site["value"] for k, site in handlers.trace(model).get_trace(blank).items()}
        return sites.pop("X"), sites

    def statistics(z):
        counts, sizes, log = z["Z"].sum(0), (z["A"] ** 2).mean(1), jnp.log(z["alpha"])
        used = (counts > 0).sum()
        return jnp.array([used, counts.sum(), (counts == 1).sum(), sizes @ counts, log, log * used])

    def chain(key):
        def step(state, key):
            state = kernel.sample(state, (simulate(key, state.z)[0],), {})
            return state, statistics(state.z)

        first, own, rest, other = jax.random.split(key, 4)
        start = state._replace(z=simulate(first, {})[1], rng_key=own)
        path = jax.lax.scan(step, start, jax.random.split(rest, 50))[1]
        fresh = jax.vmap(lambda key: statistics(simulate(key, {})[1]))(jax.random.split(other, 10))
        return path.mean(0) - fresh.mean(0)

    gaps = each_key(chain, jax.random.split(jax.random.key(1), 3000))
    assert z_scores(np.asarray(gaps, float), 0).max() < MAX_Z


@slow
def test_reports_a_buffer_that_binds():
    def overflow(slots):
        def model():
            numpyro.sample("Z", IBP(2.0, num_rows=10, truncation=slots))

        mcmc = MCMC(SliceSampler(model), num_warmup=100, num_samples=300, progress_bar=False)
        mcmc.run(jax.random.key(0))
        return mcmc.get_extra_fields()["overflow"].mean()

    assert overflow(4) > 0.3 and overflow(48) == 0


@slow
def test_finds_blocks_under_heavy_tailed_noise():
    case = cases.blocks(0)
    mcmc = MCMC(SliceSampler(cases.textbook), num_warmup=100, num_samples=50, progress_bar=False)
    mcmc.run(jax.random.key(0), case.X, lambda loc, scale: dist.StudentT(5, loc, scale), 16)
    last = {name: np.asarray(x[-1]) for name, x in mcmc.get_samples().items()}
    assert case.found(last["A"][last["Z"].any(0)]).all()


def test_refuses_a_finite_prior():
    def model():
        numpyro.sample("Z", FiniteIBP(1.0, num_rows=3, truncation=3))

    with pytest.raises(ValueError, match="needs a latent IBP site"):
        SliceSampler(model).explain()
