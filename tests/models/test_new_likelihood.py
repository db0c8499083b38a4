"""A likelihood added in one file: Gaussian data of which only the positive part is seen."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.special import log_ndtr

from numpyro_ibp import rng
from numpyro_ibp.distributions.factors import Factors
from numpyro_ibp.infer.families.base import factor_roles
from numpyro_ibp.infer.families.probit import Probit
from numpyro_ibp.infer.families.weighted import normal_roles
from numpyro_ibp.likelihoods import probit
from numpyro_ibp.models.priors import sample_matrix
from numpyro_ibp.models.recipe import RECIPES, Form, Recipe, Units
from numpyro_ibp.models.sites import entries
from numpyro_ibp.samplers import weighted_gibbs
from tests import cases
from tests.fits import quiet


class CensoredFactors(Factors):
    def _cells(self, value, predictor):
        return jnp.where(value > 0, dist.Normal(predictor).log_prob(value), log_ndtr(-predictor))


def likelihood_at(state):
    return CensoredFactors(state["Z"], state["A"], state["V"], state["offset"], None)


class Censored(Probit):
    likelihoods = (CensoredFactors,)

    def roles(self, trace, X):
        return normal_roles(trace, factor_roles(trace, X))

    def search(self, rng, inputs, slots):
        return super().search(rng, inputs | {"X": np.sign(inputs["X"])}, slots)

    def sweep(self, seed, data, state, counts, given):
        below = probit.draw_latent(rng.fold(seed, 0), 0, likelihood_at(state).predictor())
        filled = data._replace(values=jnp.where(data.values > 0, data.values, below))
        state, counts, _ = weighted_gibbs.step(
            rng.fold(seed, 1),
            filled,
            state,
            counts,
            given.priors,
            jnp.ones(()),
            given.odds,
            given.shard,
        )
        return state, counts, self.summarise(data, state, None, given.shard)

    def summarise(self, data, state, spread, shard):
        return likelihood_at(state).log_prob(data.values)


def censored(X, *, prior="ibp", truncation=32):
    Z = sample_matrix("Z", prior, len(X), truncation)
    V = entries("V", dist.Normal(1.0, 0.1), len(X), truncation)
    A = entries("A", dist.Normal(0.0, 2.0), truncation, X.shape[1])
    offset = entries("offset", dist.Normal(), X.shape[1])
    numpyro.sample("X", CensoredFactors(Z, A, V, offset, None), obs=X)


@pytest.mark.slow
def test_fit_runs_it():
    class _Recipe(Recipe):
        template = staticmethod(censored)
        form = Form("unknown", weights="normal")

        def standardise(self, X, options, gather):
            return X, Units(), options

    case = cases.flat(0, rows=300, columns=50, features=4, share=0.3)
    try:
        result = quiet(np.maximum(2 * case.X, 0), "censored", num_chains=1)
    finally:
        del RECIPES["censored"]
    assert case.found(result.features).all()
    assert (result.impute() - 2 * case.Z @ case.A).std() < 0.8
