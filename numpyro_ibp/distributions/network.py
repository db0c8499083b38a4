"""The likelihood of the `network` template."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.distributions.arguments import check_key
from numpyro_ibp.distributions.poisson import PoissonFactors
from numpyro_ibp.likelihoods import network
from numpyro_ibp.likelihoods.cells import dot


class NetworkLinks(Distribution):
    """An adjacency matrix, under the law of `likelihoods.network`. NaN is an unknown pair."""

    support = PoissonFactors.support
    pytree_data_fields = ("Z", "weights", "row_factor", "A", "between", "offset")
    pytree_aux_fields = ("directed", "counted")
    covariates = effects = None

    def __init__(
        self,
        Z: Array,
        V: Array,
        activity: Array,
        within: Array,
        between: Array,
        background: Array,
        directed: bool,
        counted: bool,
    ) -> None:
        self.Z = Z
        self.weights = V
        self.row_factor = activity
        self.A = within
        self.between = between
        self.offset = background
        self.directed = directed
        self.counted = counted
        super().__init__((), (len(Z), len(Z)))

    def factors(self) -> tuple[Array, Array]:
        H = network.amounts(self.Z * self.weights, self.row_factor)
        return H, network.matrix(self.A, self.between, self.offset)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        H, M = self.factors()
        rate = dot(dot(H, M), H.T) * (1 - np.eye(len(H)))
        links = jax.random.poisson(check_key(key), rate, self.shape(sample_shape))
        links = links if self.directed else links + links.mT
        return 1.0 * (links if self.counted else jnp.minimum(links, 1))

    def log_prob(self, value: Matrix) -> Array:
        graph = network.prepare(value, self.directed, self.counted)
        return network.log_likelihood(graph, *self.factors())
