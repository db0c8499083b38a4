"""Links whose numbers are Poisson, with rate hᵢᵀ M hⱼ from node i to node j (Zhou 2015).

A node's h is its activity times (Z ⊗ V, 1), and M holds the affinities between features, with the
background last. A binary link shows that the number is not zero. An undirected pair adds up both
directions. Absent links enter only through the sum of h over the nodes.
"""

from dataclasses import dataclass, field
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax

from numpyro_ibp.core.axes import AnyArray, Matrix
from numpyro_ibp.core.checks import is_traced
from numpyro_ibp.data.graphs import split
from numpyro_ibp.likelihoods.cells import dot
from numpyro_ibp.likelihoods.conjugate import positive

UNKNOWN = -1
_BLOCK = 1024  # pairs at a time, so that memory does not grow as links times slots


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Graph:
    """The pairs that are linked or unknown, and each node's own in chunks of one width."""

    ends: AnyArray  # (blocks, 2, pairs)
    values: AnyArray  # (blocks, pairs), with `UNKNOWN`; 0 in the padding, which is last
    owner: AnyArray  # (chunks,), ascending. Every node has a chunk
    partners: AnyArray  # (chunks, width)
    places: AnyArray  # (chunks, width): the pair's, among all blocks
    outward: AnyArray  # (chunks, width): whether the owner is its first end
    directed: bool = field(metadata={"static": True})
    counted: bool = field(metadata={"static": True})  # whether links are counts, and not 0 or 1


def prepare(X: Matrix, directed: bool, counted: bool) -> Graph:
    """If X is traced, every pair is listed."""
    nodes = X.shape[0]
    xp = jnp if is_traced(X) else np
    if is_traced(X):
        i, j = np.nonzero(~np.eye(nodes, dtype=bool) if directed else np.tri(nodes, k=-1).T)
        values = jnp.nan_to_num(X[i, j], nan=UNKNOWN)
    else:
        links, unknown = split(X)
        cells = (links + UNKNOWN * unknown).tocoo()
        # Blocks of like counts take like numbers of rounds.
        order = np.flatnonzero(directed | (cells.row < cells.col))
        order = order[np.argsort(-cells.data[order], kind="stable")]
        i = cells.row[order]
        j = cells.col[order]
        values = cells.data[order]
    size = min(_BLOCK, len(i) + 1)
    spare = 0, size - len(i) % size
    ends = np.pad([i, j], ((0, 0), spare)).reshape(2, -1, size).swapaxes(0, 1).astype(np.int32)
    values = xp.pad(values, spare).reshape(-1, size).astype(np.int32)

    own = np.append(i, j)
    other = np.append(j, i)
    pair = np.tile(np.arange(len(i)), 2)
    order = np.argsort(own, kind="stable")
    lengths = np.bincount(own, minlength=nodes)
    width = int(np.clip(2 ** np.ceil(np.log2(lengths.mean() + 1)), 4, 128))
    chunks = np.maximum(-(-lengths // width), 1)
    shifts = width * (chunks.cumsum() - chunks) - (lengths.cumsum() - lengths)

    def laid(x: np.ndarray, padding: int) -> np.ndarray:
        cells = np.full(chunks.sum() * width, padding, np.int32)
        cells[np.arange(len(own)) + shifts[own[order]]] = x[order]
        return cells.reshape(-1, width)

    owner = np.repeat(np.arange(nodes, dtype=np.int32), chunks)
    outward = np.arange(len(own)) < len(i)
    by_node = laid(other, 0), laid(pair, len(i)), laid(outward, 0) > 0
    return Graph(ends, values, owner, *by_node, directed, counted)


def matrix(within: Array, between: Array, background: Array) -> Array:
    """M, from (slots, 1), (slots, slots) whose diagonal is unused, and a number."""
    M = jnp.where(np.eye(len(within), dtype=bool), within, between)
    return jnp.pad(M, (0, 1)).at[-1, -1].set(background)


def amounts(held: Array, activity: Array) -> Array:
    return activity * jnp.pad(held, ((0, 0), (0, 1)), constant_values=1)


def both_ways(M: Array, directed: bool) -> Array:
    return M if directed else M + M.T


def log_pmf(x: AnyArray, rate: AnyArray, counted: bool, xp: ModuleType = jnp) -> AnyArray:
    rate = xp.maximum(rate, 1e-30)
    if not counted:
        return xp.where(x > 0, xp.log(-xp.expm1(-rate)), -rate)
    gammaln = jax.scipy.special.gammaln if xp is jnp else scipy.special.gammaln
    return x * xp.log(rate) - rate - gammaln(x + 1.0)


def log_likelihood(graph: Graph, H: Array, M: Array) -> Array:
    reach = dot(H, both_ways(M, graph.directed))
    total = H.sum(0)

    def gains(block: tuple[Array, Array]) -> Array:
        """Over the pairs' being absent."""
        (i, j), x = block
        rate = positive((reach[i] * H[j]).sum(1))
        return jnp.where(x == UNKNOWN, rate, rate + log_pmf(x, rate, graph.counted)).sum()

    absent = (dot(H, M) * (total - H)).sum(1).sum()
    return lax.map(gains, (graph.ends, graph.values)).sum() - absent
