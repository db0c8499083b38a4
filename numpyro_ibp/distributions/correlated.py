"""The prior of the factors in `factor_analysis`."""

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Distribution, constraints

from numpyro_ibp.core import rng
from numpyro_ibp.distributions.arguments import check_key
from numpyro_ibp.likelihoods.correlated import Correlated


class CorrelatedFactors(Distribution):
    """(slots, rows), under `Correlated`: a matrix t distribution."""

    support = constraints.independent(constraints.real, 2)
    law = Correlated()

    def __init__(self, slots: int, rows: int) -> None:
        super().__init__((), (slots, rows))

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        def one(key: Array) -> Array:
            return self.law.draw(rng.split(key)[1], self.event_shape)

        for _ in sample_shape:
            one = jax.vmap(one)
        return one(jax.random.split(check_key(key), sample_shape))

    def log_prob(self, value: Array) -> Array:
        return jnp.vectorize(lambda A: self.law.sums(A, True)[0], signature="(k,n)->()")(value)
