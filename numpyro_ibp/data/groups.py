"""Rows that belong together, and so must not vouch for each other: groups, and copies of a row."""

import hashlib

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.data.covariates import read_by_row
from numpyro_ibp.data.tables import Labels, Table

_NEIGHBOURS = 2  # rows that differ in one cell; a row with so many may well recur by chance
_FEW_PATTERNS = 256  # more distinct rows than this show their features in any half of them


def read_groups(groups: Table, X: Labels, rows: int, name: str = "groups") -> np.ndarray:
    """A number for each row's label, which is the same in every process."""
    columns = read_by_row(name, groups, X, rows)[0]
    if len(columns) != 1:
        raise ValueError(
            f"{name} must be one label for each row, but has {len(columns)} columns. Pass the one "
            "with the largest groups, such as the donor."
        )
    values, labels, _ = columns[0].labelled()
    digests = b"".join(hashlib.sha256(str(x).encode()).digest()[:8] for x in labels or ())
    return np.frombuffer(digests, "<i8")[values.astype(int)]


def _hashes(cells: sparse.coo_array) -> np.ndarray:
    """Of each stored cell's column and value. The constants are SplitMix64's."""
    word = np.nan_to_num(cells.data.astype(float), nan=np.inf).view(np.uint64)
    for _ in range(2):
        word = (word ^ (word >> 30)) * np.uint64(0xBF58476D1CE4E5B9) + cells.col.astype(np.uint64)
        word = (word ^ (word >> 27)) * np.uint64(0x94D049BB133111EB)
    return word


def _copies(X: Matrix) -> np.ndarray:
    """A number for each row, which only its copies share."""
    cells = sparse.coo_array(X)
    terms = _hashes(cells)
    sums = np.zeros(X.shape[0], np.uint64)
    np.add.at(sums, cells.row, terms)
    keys, first, kind = np.unique(sums, return_index=True, return_inverse=True)
    apart = np.arange(X.shape[0])
    if len(keys) == len(sums):
        return apart
    if len(keys) <= _FEW_PATTERNS:
        # Without noise, K features give up to 2ᴷ rows of rank K, and each recurs in its own right.
        distinct = np.nan_to_num(sparse.csr_array(X)[first].toarray())
        rank = np.linalg.matrix_rank(distinct - distinct[0], rtol=1e-5)
        if rank <= np.log2(len(keys)) + 1 and rank < np.count_nonzero(np.ptp(distinct, axis=0)):
            return apart
    # Two rows differ in one cell if their sums agree once a cell is left out of one or both.
    own = np.isin(cells.row, first)
    owners = np.append(kind[cells.row[own]], np.arange(len(keys)))
    partial = np.append(sums[cells.row[own]] - terms[own], keys)
    _, place, count = np.unique(partial, return_inverse=True, return_counts=True)
    by_chance = (np.bincount(owners, count[place] - 1) >= _NEIGHBOURS) | (keys == 0)
    return np.where(by_chance[kind], apart, first[kind])


def together(X: Matrix, groups: np.ndarray | None) -> np.ndarray:
    """For each row, a number from 0 up that it shares with its group and its copies."""
    rows = np.arange(X.shape[0])
    leaders = [_copies(X)]
    if groups is not None:
        _, first, group = np.unique(groups, return_index=True, return_inverse=True)
        leaders.append(first[group])
    ends = np.tile(rows, len(leaders)), np.concatenate(leaders)
    graph = sparse.coo_array((np.ones(len(ends[0])), ends), (len(rows), len(rows)))
    joined = connected_components(graph, directed=False)[1]
    # A few equal rows may chain all the user's groups into one.
    return joined if groups is None or np.bincount(joined).max() <= len(rows) / 2 else group


def halves(rng: np.random.Generator, groups: np.ndarray, splits: int) -> list[np.ndarray]:
    """The two halves of each split in turn, with no group in both. All are of one size."""
    sizes = np.bincount(groups)
    parts = []
    for _ in range(splits):
        order = rng.permutation(len(sizes))
        ends = sizes[order].cumsum()[:-1]
        cut = ends[abs(ends - len(groups) // 2).argmin()]
        rows = np.argsort(np.argsort(order)[groups], kind="stable")
        parts += [rows[:cut], rows[cut:]]
    size = min(map(len, parts))
    # Of a larger half, every group gives its share.
    return [np.sort((rng.permutation(x) if len(x) > size + 1 else x)[:size]) for x in parts]
