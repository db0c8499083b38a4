"""`ProbitFactors`: draw the hidden Gaussian values, and run the Gaussian sweep on them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ibp import search
from numpyro_ibp.data import check_binary
from numpyro_ibp.distributions.probit import ProbitFactors
from numpyro_ibp.infer.families.base import Conditions, Family, Roles, require
from numpyro_ibp.infer.families.gaussian import binary_roles, binary_sweep, observations
from numpyro_ibp.infer.program import Trace, Values
from numpyro_ibp.likelihoods import gaussian, probit
from numpyro_ibp.likelihoods.cells import DenseCells, dot, from_dense, masked
from numpyro_ibp.samplers import gaussian_gibbs
from numpyro_ibp.shard import Shard


def _predictor(state: Values) -> Array:
    return dot(state["Z"], state["A"]) + state["offset"]


class Probit(Family):
    likelihoods = (ProbitFactors,)
    num_seeds = 1 + gaussian_gibbs.NUM_SEEDS

    def roles(self, trace: Trace, X: str) -> Roles:
        check_binary(X, trace[X]["value"])
        roles = binary_roles(trace, X)
        require(roles.offset, "the offset is not a latent site")
        return roles

    def prepare(self, inputs: Values, complete: bool | None = None) -> DenseCells:
        return from_dense(observations(inputs), complete)

    def search(self, rng: np.random.Generator, inputs: Values, slots: int) -> Values:
        return search.binary.find(rng, observations(inputs), slots)

    def extend(self, inputs: Values, start: Values) -> Values:
        return {"Z": search.binary.extend(observations(inputs), start)}

    def sweep(
        self, seeds: Array, data: DenseCells, state: Values, counts: Array, given: Conditions
    ) -> tuple[Values, Array, Any]:
        shard = given.shard
        latent = probit.draw_latent(shard.own(seeds[0]), data.values, _predictor(state))
        if data.stored is not None:
            latent = jnp.where(data.stored > 0, latent, jnp.nan)
        hidden = gaussian.prepare(
            shard.real(latent, jnp.nan), complete=data.stored is None, centered=False
        )
        state, counts, _ = binary_sweep(seeds[1:], hidden, state, counts, given, jnp.ones(()))
        return state, counts, self.summarise(data, state, None, shard)

    def summarise(self, data: DenseCells, state: Values, spread: Any, shard: Shard) -> Array:
        terms = masked(data.rows, probit.log_pmf(data.values, _predictor(state)))
        return shard.sum(shard.real(terms.sum(1)).sum())
