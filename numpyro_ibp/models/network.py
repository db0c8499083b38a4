"""The template for overlapping communities in a network."""

import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.core.shard import Gather
from numpyro_ibp.data import graphs
from numpyro_ibp.data.labels import Labels
from numpyro_ibp.data.observed import Observed, Units
from numpyro_ibp.data.tables import Table
from numpyro_ibp.distributions.network import NetworkLinks
from numpyro_ibp.families.network import NETWORK
from numpyro_ibp.models.noise import row_factors
from numpyro_ibp.models.observing import template
from numpyro_ibp.models.priors import Prior, entries, feature_scale, sample_matrix
from numpyro_ibp.models.template import Template
from numpyro_ibp.search import weights
from numpyro_ibp.tracing.program import Kwargs

# The shapes of the affinities' priors.
_WITHIN = 0.5  # below 1, so that a feature's holders need not link to each other
_BETWEEN = 0.15  # most pairs have next to none. Under a smaller shape, draws would underflow


@template(lambda nodes, _: (nodes, nodes), needs=["directed", "counted"], density=0.01)
def network(
    X: Table,
    *,
    prior: Prior = "ibp",
    truncation: int = 32,
    directed: bool | None = None,
    counted: bool | None = None,
    density: float | None = None,
) -> None:
    """Node i links to node j at the rate aᵢ aⱼ (background + (Z ⊗ V)ᵢ W (Z ⊗ V)ⱼ).

    The a are the nodes' activities, and W the affinities between features. Links are Poisson, or
    if all are 0 or 1, whether a Poisson count is positive. An undirected pair adds up both
    directions. The sites are the prior's own, `Z`, `weight_shape`, `V`, `activity_shape`,
    `activity`, `within_scale`, `within` (W's diagonal), `between_scale`, `between` (the rest of W),
    `background` and `X`.

    :param X: an adjacency matrix, with NaN in unknown pairs, or a NetworkX graph. Weights become
        counts, as `search.weights` says.
    :param directed: by default, whether X is not symmetric.
    :param counted: whether links are counts. It and `density`, the unit of the priors, are read
        from X unless both are given.
    """
    if counted is None or density is None:
        directed = graphs.directions(X, directed)  # type: ignore[assignment]
        X = weights.as_counts(graphs.read_graph(X, directed, None)[0])[0]
        found = _arguments(X)
        directed = directed or found["directed"]
        counted = found["counted"]
        density = found["density"]
    nodes, columns = np.shape(X)
    if nodes != columns:
        raise ValueError(f"A network's shape must be square, but it is {np.shape(X)}.")

    Z = sample_matrix(prior, nodes, truncation)
    shape = numpyro.sample("weight_shape", dist.LogUniform(0.5, 20.0))
    V = entries("V", dist.Gamma(shape, shape), nodes, truncation)
    activity = row_factors("activity", 0.5, nodes, 1)
    scale = feature_scale(10 * density, "within_scale")
    within = entries("within", dist.Gamma(_WITHIN, _WITHIN / scale), truncation, 1)
    scale = numpyro.sample("between_scale", dist.LogUniform(1e-3 * density, 1e3 * density))
    between = entries("between", dist.Gamma(_BETWEEN, _BETWEEN / scale), truncation, truncation)
    background = numpyro.sample("background", dist.Gamma(1.0, 1 / density))
    links = NetworkLinks(Z, V, activity, within, between, background, bool(directed), counted)
    numpyro.sample("X", links, obs=X)


def _arguments(X: Matrix) -> Kwargs:
    links, unknown = graphs.split(X)
    nodes = X.shape[0]
    directed = bool((links != links.T).nnz or (unknown != unknown.T).nnz)
    density = links.sum() / (nodes * (nodes - 1) - unknown.nnz) / (2 - directed)
    return {
        "directed": directed,
        "counted": bool(links.max() > 1),
        "density": float(f"{density:.1g}"),
    }


class _Network(Template):
    reads_matrix = False

    def defaults(self, X: Table, options: Kwargs) -> Kwargs:
        if options.get("covariates") is not None:
            raise ValueError(
                "covariates act on each column of their own row, but a link belongs to two rows. "
                'Drop them, or fit the adjacency matrix with "binary" or "poisson".'
            )
        directed = graphs.directions(X, options.get("directed"))
        return options if directed is None else {**options, "directed": directed}

    def table(
        self, X: Table, layer: str | None, options: Kwargs, max_memory: float | None = None
    ) -> tuple[Table, Labels]:
        X, labels = graphs.read_graph(X, options.get("directed"), layer)
        return X, labels._replace(weights=X if np.nanmax(abs(X.data - 1)) else None)

    def scaled(
        self, observed: Observed, labels: Labels, gather: Gather
    ) -> tuple[Matrix, Units, Kwargs]:
        counts, units = weights.as_counts(observed.X)
        found = _arguments(counts)
        # A symmetric X is directed only if the user says so.
        return counts, units, {k: x for k, x in found.items() if k != "directed" or x}


NETWORK_LINKS = _Network(network, NETWORK, options=["directed"])
