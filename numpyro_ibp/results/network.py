"""What only a network's fit has: affinities, likely links, and whole adjacency matrices."""

import numpy as np

from numpyro_ibp.core.memory import chunks
from numpyro_ibp.data.graphs import split
from numpyro_ibp.data.labels import Labelled
from numpyro_ibp.families.network import Network
from numpyro_ibp.results import prediction
from numpyro_ibp.results.posterior import Posterior, Summary, spaced

_WORK = 2**33  # products, for a first look at all pairs


def law_of(posterior: Posterior, what: str) -> Network:
    if not isinstance(law := posterior.form.law, Network) or posterior.of_new_rows:
        raise ValueError(f'{what} is for a fit of the template "network", and not for new nodes.')
    return law


def as_adjacency(posterior: Posterior, cells: np.ndarray) -> np.ndarray:
    """(..., nodes, nodes) with an empty diagonal, and symmetric if the network is undirected."""
    if not isinstance(law := posterior.form.law, Network) or posterior.of_new_rows:
        return cells
    upper = np.triu(cells, 1)
    return upper + (np.tril(cells, -1) if law.directed else upper.swapaxes(-1, -2))


def missing_links(posterior: Posterior, top: int, unknown_only: bool) -> Labelled:
    """A few draws pick candidates among all pairs, and then all draws score those."""
    law = law_of(posterior, "missing_links")
    links, unknown = split(posterior.observed.X)
    nodes = links.shape[0]
    i, j = unknown.tocoo().coords
    if not unknown_only:
        slots = len(posterior.draws[0].A) + 1
        found = []
        draws = spaced(posterior.predictive, max(_WORK // (nodes**2 * slots), 1))
        left = np.hstack(
            [
                np.column_stack([x.held(), np.ones(nodes, x.A.dtype)]) * x.parameters.row_factor
                for x in draws
            ]
        )
        right = np.vstack([np.vstack([x.A, x.parameters.offset]) for x in draws])
        least = 0.0
        most = 20 * top + 1000
        for rows in chunks(nodes, nodes, 2**22):
            rates = left[rows] @ right
            rates[links[rows].nonzero()] = -1
            rates[np.arange(len(rates)), np.arange(nodes)[rows]] = -1
            places = np.flatnonzero(rates >= least)
            found.append(np.stack([rates.ravel()[places], places + rows.start * nodes]))
            best = np.hstack(found)
            found = [
                best[:, np.argpartition(-best[0], min(most, best.shape[1]) - 1)[:most]]
                if best.size
                else best
            ]
            least = found[0][0].min() if found[0].shape[1] == most else 0.0
        i, j = np.divmod(found[0][1].astype(int), nodes)
    if not law.directed:
        i, j = np.unique(np.sort([i, j], axis=0), axis=1)
    chances = -np.expm1(prediction.log_densities_at(posterior, i, j, np.zeros(len(i))))
    order = np.argsort(-chances, kind="stable")[:top]
    labels = posterior.labels
    names = np.arange(nodes) if labels.columns is None else np.asarray(labels.columns)
    columns = {"rank": np.arange(len(order)), "source": names[i[order]], "target": names[j[order]]}
    return labels.table({**columns, "probability": chances[order]}, "rank")


def main_features(summary: Summary) -> np.ndarray:
    """Of those that each node is likely to hold, the one that it has most of; or else −1."""
    sizes = summary.held / (summary.held.mean(0) + 1e-300) ** 0.5
    held = (summary.assignments > 0.5) * sizes
    return np.column_stack([np.zeros(len(held)), held]).argmax(1) - 1


def node_order(summary: Summary) -> np.ndarray:
    """By each node's main feature, with those of none last, and then by its other features."""
    main = main_features(summary) % (len(summary.existence) + 1)
    return np.lexsort([*np.packbits(summary.assignments > 0.5, axis=1).T[::-1], main])
