"""The hook in `conftest.py` catches wrong shapes, and leaves the checks of user input alone."""

import jax.numpy as jnp
import pytest
from jaxtyping import TypeCheckError

from numpyro_ibp import left_order
from numpyro_ibp.likelihoods import gaussian
from numpyro_ibp.process.density import bernoulli_log_prob_from_logits

DATA = gaussian.prepare(jnp.ones((5, 3)), complete=True, centered=False)
FACTORS = gaussian.Factors(jnp.ones((5, 2)), jnp.ones((2, 3)), jnp.zeros(3))


def test_arguments_must_agree_on_an_axis():
    assert bernoulli_log_prob_from_logits(jnp.ones(3), 5, jnp.zeros(3)) < 0
    with pytest.raises(TypeCheckError, match="logits"):
        bernoulli_log_prob_from_logits(jnp.ones(1), 5, jnp.zeros(3))


@pytest.mark.parametrize("wrong", [{"Z": jnp.ones((1, 2))}, {"offset": jnp.zeros((5, 1))}])
def test_a_field_that_would_broadcast_silently_is_caught(wrong):
    assert gaussian.residual(DATA, FACTORS).shape == (5, 3)
    with pytest.raises(TypeCheckError, match="factors"):
        gaussian.residual(DATA, FACTORS._replace(**wrong))


def test_public_functions_raise_their_own_errors():
    with pytest.raises(ValueError, match="must have shape"):
        left_order([0, 1])
