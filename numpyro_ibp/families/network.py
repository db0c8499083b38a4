"""`NetworkLinks`. In results a feature is a row: the rates of a holder's links to each node."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution
from scipy import sparse, special

from numpyro_ibp import search
from numpyro_ibp.core.axes import Matrix, Seed
from numpyro_ibp.core.parts import Parts
from numpyro_ibp.data import graphs
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.distributions.network import NetworkLinks
from numpyro_ibp.families import base
from numpyro_ibp.families.base import Conditions, Family, Sweep, site_of
from numpyro_ibp.families.law import (
    Description,
    Parameters,
    Rows,
    Slab,
    gamma_draw,
    gamma_ratio,
    with_new_depths,
)
from numpyro_ibp.families.varied_counts import VariedRows
from numpyro_ibp.likelihoods import network
from numpyro_ibp.likelihoods.cells import dot
from numpyro_ibp.likelihoods.network import Graph
from numpyro_ibp.samplers import network_gibbs
from numpyro_ibp.search.factorisations import Factorisation
from numpyro_ibp.search.start import Outline, Start
from numpyro_ibp.tracing.program import Trace


@dataclass(frozen=True)
class Network(Family[Graph, Array]):
    directed: bool = False
    counted: bool = True

    counts = keeps_sparse = coupled = True
    linear = light = every_cell = False
    cell_bytes = (150, 40)
    run_length = 0.2
    few_cells = 2**15

    def read(self, name: str, X: Matrix) -> Matrix:
        graphs.check_links(name, X)
        return sparse.csr_array(X, dtype=float)

    def mean(self, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        return predictor if self.counted else -np.expm1(-np.maximum(predictor, 0))

    def variance(self, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        return self.mean(predictor, given) * (1 if self.counted else np.exp(-predictor))

    def log_prob(self, x: np.ndarray, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        return np.asarray(network.log_pmf(x, np.asarray(predictor, float), self.counted, np))

    def deviance(self, x: np.ndarray, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        if self.counted:
            return 2 * special.kl_div(x, np.maximum(predictor, 1e-30))
        return -2 * self.log_prob(x, predictor, given)

    def sample(
        self, rng: np.random.Generator, predictor: np.ndarray, given: Parameters
    ) -> np.ndarray:
        predictor = with_new_depths(rng, predictor, given)
        return 1.0 * rng.poisson(np.maximum(predictor, 0)).clip(max=None if self.counted else 1)

    def new_rows(self, observed: Observed, given: Parameters) -> Rows:
        return NetworkRows(observed, given, self)

    def covers(self, fn: Distribution) -> bool:
        return type(fn) is NetworkLinks

    def of(self, fn: Distribution) -> "Network":
        return Network(fn.directed, fn.counted)

    def roles(self, trace: Trace, X: str) -> Parts[str]:
        """Only the template builds this likelihood, so its priors need no checks."""
        roles = base.factor_roles(trace, X)
        fn = trace[X]["fn"]
        activity, between = (site_of(trace, x) for x in (fn.row_factor, fn.between))
        base.require(activity and between and roles.offset, "a site of the network is fixed")
        return roles._replace(row_factor=activity, between=between)

    def dispersion(self, fn: Distribution) -> Array:
        return None  # type: ignore[return-value]

    def describe(self, found: Description[Array], fn: Distribution) -> Description[Array]:
        H, M = fn.factors()
        M = network.both_ways(M, self.directed)
        rates = dot(M, H.T)
        return found._replace(A=rates[:-1], offset=rates[-1], affinities=M[:-1, :-1])

    def prepare(self, observed: Observed, complete: bool | None = None) -> Graph:
        return network.prepare(observed.X, self.directed, self.counted)

    def search(self, rng: np.random.Generator, observed: Observed, outline: Outline) -> Start:
        links, unknown = graphs.split(observed.X)
        rest = self.directed, self.counted, outline.slots, outline.least
        return search.network.find(rng, links, unknown, *rest)

    def factorisation(self, outline: Outline) -> Factorisation:
        return search.factorisations.PARTS

    def gaussian_cells(self, observed: Observed, mean: Parameters) -> Matrix:
        """The links with the degrees evened out. A node's link to itself is unknown."""
        links, unknown = graphs.split(observed.X)
        unknown = graphs.joined(0 * links, unknown)
        ways = [(links, unknown), (links.T, unknown.T)][: 1 + self.directed]
        cells = [search.network.evened(x.sqrt()) + gaps for x, gaps in ways]
        return search.factorisations.compact(sparse.hstack(cells))

    def sweep(self, seed: Seed, data: Graph, parts: Parts[Array], given: Conditions) -> Sweep:
        parts, counts = network_gibbs.step(seed, data, parts, given)
        return parts, counts, self.summarise(data, parts, given)

    def summarise(self, data: Graph, parts: Parts[Array], given: Conditions) -> Array:
        return jnp.asarray(network.log_likelihood(data, *network_gibbs.factors(parts)))


NETWORK = Network()


class NetworkRows(VariedRows):
    """A new node's links to the fitted ones. Proposals take a binary link for its mean count."""

    def __init__(self, observed: Observed, given: Parameters, law: Network) -> None:
        super().__init__(observed, given._replace(dispersion=np.zeros(())))
        self.law = law
        self.links = self.X
        self.counted = law.counted

    def _log_likelihood(self, rates: np.ndarray) -> np.ndarray:
        return (self.seen * self.law.log_prob(self.links, rates, self.given)).sum(1)

    def slab(self, k: int, power: float) -> Slab:
        if not self.counted:
            rates = np.maximum(self.depth * self.unit, 1e-30)
            self.X = self.links * rates / -np.expm1(-rates)
        rest = self.depth * self._without(k)
        part = self.depth * self.A[k]
        law = self._law(rest, part, power)
        mode = law[0] / law[1]
        gain = self._log_likelihood(rest + mode[:, None] * part) - self._log_likelihood(rest)
        return Slab(power * gain + gamma_ratio(mode, *law), mode, lambda u: gamma_draw(u, *law))

    def evaluate(self) -> tuple[np.ndarray, np.ndarray]:
        return self._log_likelihood(self.depth * self.unit), self.held
