"""`ProbitFactors`: draw the hidden Gaussian values, and run the weighted sweep on them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ibp import rng, search
from numpyro_ibp.data import check_binary
from numpyro_ibp.distributions.probit import ProbitFactors
from numpyro_ibp.infer.families.base import Conditions, Family, Roles, factor_roles, require
from numpyro_ibp.infer.families.gaussian import observations
from numpyro_ibp.infer.families.weighted import normal_roles
from numpyro_ibp.infer.program import Trace, Values
from numpyro_ibp.likelihoods import probit
from numpyro_ibp.likelihoods.cells import DenseCells, dot, from_dense, masked
from numpyro_ibp.samplers import weighted_gibbs
from numpyro_ibp.shard import Shard


def _predictor(state: Values) -> Array:
    return dot(state["Z"] * state["V"], state["A"]) + state["offset"]


class Probit(Family):
    likelihoods = (ProbitFactors,)

    def roles(self, trace: Trace, X: str) -> Roles:
        check_binary(X, trace[X]["value"])
        roles = factor_roles(trace, X)
        require(roles.V and roles.offset, "the weights or the offset are not a latent site")
        return normal_roles(trace, roles)

    def prepare(self, inputs: Values, complete: bool | None = None) -> DenseCells:
        return from_dense(observations(inputs), complete)

    def search(self, rng: np.random.Generator, inputs: Values, slots: int) -> Values:
        return search.binary.find(rng, observations(inputs), slots)

    def extend(self, inputs: Values, start: Values) -> Values:
        return search.binary.extend(observations(inputs), start)

    def sweep(
        self, seed: Array, data: DenseCells, state: Values, counts: Array, given: Conditions
    ) -> tuple[Values, Array, Any]:
        seeds = rng.stream(seed)
        priors, _, odds, shard = given
        latent = probit.draw_latent(shard.own(next(seeds)), data.values, _predictor(state))
        state, counts, _ = weighted_gibbs.step(
            next(seeds),
            data._replace(values=latent),
            state,
            counts,
            priors,
            jnp.ones(()),
            odds,
            shard,
        )
        return state, counts, self.summarise(data, state, None, shard)

    def summarise(self, data: DenseCells, state: Values, spread: Any, shard: Shard) -> Array:
        terms = masked(data.rows, probit.log_pmf(data.values, _predictor(state)))
        return shard.sum(shard.real(terms.sum(1)).sum())
