"""A network as a sparse square matrix, with NaN in its unknown pairs and on its diagonal."""

import sys
import warnings

import numpy as np
from scipy import sparse

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.core.checks import optional
from numpyro_ibp.data.cells import refuse_cells
from numpyro_ibp.data.containers import as_matrix
from numpyro_ibp.data.joining import counts_from, positions
from numpyro_ibp.data.labels import Labels
from numpyro_ibp.data.tables import Table, read_table


def check_links(name: str, X: Matrix) -> None:
    fix = "A link's weight must be 0 or more, or NaN if unknown. Drop the negative links."
    refuse_cells(name, X, lambda x: x < 0, "{}", fix)


def is_networkx(X: object) -> bool:
    return "networkx" in sys.modules and isinstance(X, sys.modules["networkx"].Graph)


def directions(X: Table, directed: object) -> object:
    """The user's word on whether X is directed, or else a graph's own."""
    return True if directed is None and is_networkx(X) and X.is_directed() else directed  # type: ignore[union-attr]


def from_networkx(graph: Table) -> tuple[Matrix, Labels]:
    networkx = sys.modules["networkx"]
    pandas = optional("pandas", "pandas")
    if not len(nodes := pandas.Index(list(graph), tupleize_cols=False)):  # type: ignore[arg-type]
        raise ValueError("X has no node. A network needs at least two.")
    return networkx.to_scipy_sparse_array(graph, dtype=float), Labels(nodes, nodes, "pandas")


def _in_one_order(X: Matrix, labels: Labels) -> tuple[Matrix, Labels]:
    rows = labels.rows
    columns = labels.columns
    numbered = list(range(X.shape[0]))
    if rows is None or columns is None or list(rows) == list(columns):
        return X, labels
    order = positions(rows, columns)
    unlabelled = counts_from(rows, 0)
    if sorted(order) == numbered:
        turned = sparse.csc_array(X)[:, order]
        if not unlabelled or not is_directed(turned):
            return turned, labels._replace(columns=rows)
    if unlabelled and (max(order) < 0 or not is_directed(X)):
        return X, labels._replace(rows=columns)
    if unlabelled:
        raise ValueError(
            "X has the default index, and its columns have other numbers, so nothing says which "
            "node a row is. Give the index the nodes' labels and a name, or pass X.to_numpy()."
        )
    raise ValueError(
        "The rows and the columns of X must be the same nodes, each once, but their labels differ: "
        f"the columns lack {[x for x, j in zip(rows, order, strict=True) if j < 0][:5]}. Use "
        'X.reindex(columns=X.index). For links between two kinds of node, use "binary".'
    )


def _off_diagonal(X: Matrix) -> sparse.csr_array:
    cells = sparse.coo_array(X)
    keep = (cells.row != cells.col) & (cells.data != 0)
    return sparse.csr_array((cells.data[keep], (cells.row[keep], cells.col[keep])), X.shape)


def split(X: Matrix) -> tuple[sparse.csr_array, sparse.csr_array]:
    """The links, and ones in the unknown pairs. Neither has the diagonal."""
    links, unknown = _off_diagonal(X), _off_diagonal(X)
    unknown.data = 1.0 * np.isnan(links.data)
    links.data = np.nan_to_num(links.data)
    links.eliminate_zeros()
    unknown.eliminate_zeros()
    return links, unknown


def joined(links: sparse.csr_array, unknown: sparse.csr_array) -> sparse.csr_array:
    marks = sparse.csr_array(unknown + sparse.eye_array(links.shape[0]))
    marks.data[:] = np.nan
    return sparse.csr_array(links + marks)


def is_directed(X: Matrix) -> bool:
    """Whether the two directions of some pair are known, and differ."""
    links, unknown = split(X)
    gaps = abs(links - links.T)
    return bool((gaps - gaps * unknown.maximum(unknown.T)).count_nonzero())


def read_graph(X: Table, directed: object, layer: str | None) -> tuple[Matrix, Labels]:
    """If it has no directions, the result is symmetric."""
    if not isinstance(directed, bool | np.bool_ | None):
        raise TypeError(f"directed must be True, False or None, but got {directed!r}.")
    if is_networkx(X):
        X, labels = from_networkx(X)
    else:
        X, labels = read_table("X", X, layer=layer)
    X = as_matrix("X", X)[0]
    if X.shape[0] != X.shape[1] or X.shape[0] < 2:
        raise ValueError(
            f"X must be a square adjacency matrix of two nodes or more, but has shape {X.shape}. "
            'From a list of links, make a NetworkX graph. For two kinds of node, use "binary".'
        )
    X, labels = _in_one_order(X, labels)
    check_links("X", X := _off_diagonal(X))
    links, unknown = split(X)
    if not links.nnz:
        raise ValueError("X has no link between two nodes, so there is nothing to fit.")
    half = not (sparse.triu(links).nnz and sparse.tril(links).nnz)
    if directed is None and half and is_directed(X):
        warnings.warn(
            "All links of X lie on one side of its diagonal, and are taken as directed. If it is "
            "half of a symmetric matrix, pass directed=False; else directed=True.",
            stacklevel=2,
        )
    if directed or (directed is None and is_directed(X)):
        return joined(links, unknown), labels
    if is_directed(X) and not half:
        raise ValueError("directed is False, but X is not symmetric. Use the maximum of X and X.T.")
    # A pair is known if either direction is, unless only one side of X was filled in.
    unknown = unknown.maximum(unknown.T) if is_directed(X) else unknown * unknown.T
    links = links.maximum(links.T)
    return joined(links - links * unknown, unknown), labels
