"""The likelihood of the `network` template."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.distributions import Distribution

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.core.checks import is_traced
from numpyro_ibp.data.containers import densified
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

    def _rates(self) -> Array:
        H, M = self.factors()
        return dot(dot(H, network.both_ways(M, self.directed)), H.T)

    def _pairs(self) -> np.ndarray:
        """The cells that stand for a pair: without directions, those above the diagonal."""
        above = np.tri(len(self.Z), k=-1, dtype=bool).T
        return above | above.T if self.directed else above

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        rates = self._rates() * self._pairs()
        links = jax.random.poisson(check_key(key), rates, self.shape(sample_shape))
        links = links if self.directed else links + links.mT
        return 1.0 * (links if self.counted else jnp.minimum(links, 1))

    def log_prob(self, value: Matrix) -> Array:
        graph = network.prepare(value, self.directed, self.counted)
        return network.log_likelihood(graph, *self.factors())

    def densified(self, value: Matrix) -> np.ndarray:
        return densified(value, 0.0)

    def cell_log_prob(self, value: Matrix) -> Array:
        """Each known pair's log probability, in one cell, and zero in the others."""
        links = value if is_traced(value) else self.densified(value)
        terms = network.log_pmf(jnp.nan_to_num(links), self._rates(), self.counted)
        return jnp.where(self._pairs() & ~jnp.isnan(links), terms, 0)

    def row_changes(self, value: Matrix, moved: "NetworkLinks") -> Array:
        """For each node, the change in `log_prob` if it alone took its features from `moved`."""
        graph = network.prepare(value, self.directed, self.counted)
        H, M = self.factors()
        shift = moved.factors()[0] - H
        ways = network.both_ways(M, self.directed)
        outward = dot(H, ways.T)
        inward = dot(H, ways)

        def add(total: Array, block: tuple) -> tuple[Array, None]:
            (i, j), x = block
            old = (H[i] * outward[j]).sum(1)

            def gain(rate: Array) -> Array:  # over the pair's being absent
                return rate + (x != network.UNKNOWN) * network.log_pmf(abs(x), rate, self.counted)

            for node, reach in ((i, outward[j]), (j, inward[i])):
                new = ((H + shift)[node] * reach).sum(1)
                total = total.at[node].add(gain(new) - gain(old))
            return total, None

        absent = (dot(shift, M + M.T) * (H.sum(0) - H)).sum(1)
        return lax.scan(add, -absent, (graph.ends, graph.values))[0]
