"""`IBP_ELBO`'s value and gradient against exact sums."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Trace_ELBO

from numpyro_ibp import IBP_ELBO, AutoIBP
from tests import oracles
from tests.approximate import gradients, tiny

FAST = {"three_parameter", "minibatch"}
KEY = jax.random.key(0)


@pytest.mark.parametrize(
    "name",
    [
        name if name in FAST else pytest.param(name, marks=pytest.mark.slow)
        for name in (*tiny.PRIORS, *gradients.MODELS)
    ],
)
def test_the_bound_and_its_gradient_are_unbiased(name):
    oracles.assert_mean(*gradients.compare(name, slots_per_step=1))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"coupled": True}, {"num_particles": 2}])
def test_other_options_are_unbiased_too(options):
    oracles.assert_mean(*gradients.compare("minibatch", **options))


@pytest.mark.slow
def test_the_noise_of_a_row_does_not_grow_with_the_rows():
    # A score-function estimator's would grow at least tenfold.
    assert gradients.noise_per_row(3000, 50) < 1.2 * gradients.noise_per_row(30)


def test_trace_elbo_can_still_evaluate_the_guide():
    params, guide = {"Z_auto_odds": jnp.full((3, 2), 0.3)}, AutoIBP(tiny.model)
    losses = jax.vmap(lambda key: Trace_ELBO().loss(key, params, tiny.model, guide, "bernoulli"))
    exact = gradients.exact_bound("bernoulli", params)
    oracles.assert_mean(-jax.jit(losses)(jax.random.split(KEY, 20_000)), exact)


def test_a_guide_that_does_not_match_is_refused():
    def own_guide(prior):
        numpyro.sample("Z", dist.Bernoulli(np.full((3, 2), 0.5)).to_event(2))

    def loss(model, guide):
        jax.eval_shape(lambda: IBP_ELBO().loss(KEY, {}, model, guide, "bernoulli"))

    with pytest.raises(ValueError, match="only under AutoIBP"):
        loss(tiny.model, own_guide)
    with pytest.raises(ValueError, match="The guide has no site 'Z'"):
        loss(tiny.model, lambda prior: None)
    with pytest.raises(ValueError, match="The model has no latent site 'Z'"):
        loss(lambda prior: None, own_guide)


@pytest.mark.parametrize("argument", ["num_particles", "slots_per_step"])
def test_bad_counts(argument):
    with pytest.raises(ValueError, match=f"{argument} must be at least 1"):
        IBP_ELBO(**{argument: 0})
