"""Splitting data in two, several times over, so that fits of the parts can be compared."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.data import graphs, groups
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.results import support
from numpyro_ibp.results.support import Found

_SPLITS = 4  # the best three count, so one may fail
FIRST_PARTS = 4  # of two splits, which are searched; the others only if these leave a doubt
_SMALL = 2**13  # cells, below which a half's fit fails so often that there are two more splits
_FOLDS = 5  # half of a node's links may not show its community, so a part lacks only a fifth
_FEW_ROWS = 100  # a half of fewer has under ten rows of a feature that a fifth of them hold
_WIDE = 10  # columns for each row, so that a half of them is still several times as wide as tall


class Splits(NamedTuple):
    """The two parts of each split in turn."""

    parts: list[Observed]
    rows: Sequence[np.ndarray] | None = None  # of each part, unless it has all
    columns: Sequence[np.ndarray] | None = None

    def cells(self, read: Callable[[Observed], Matrix]) -> list[Matrix]:
        if self.columns is None:
            return list(map(read, self.parts))
        whole = read(self.parts[0])
        return [whole[:, own] for own in self.columns]

    def scores(self, whole: Found, fits: Sequence[Found]) -> np.ndarray:
        """`support.scores` of the whole's features, given a fit of each of the first parts."""
        if self.rows is None:
            own = support.by_rows(whole)
            matches = [support.nearest(own, support.by_rows(x)) for x in fits]
        else:
            own = whole.features
            matches = [
                support.matches(whole.on(i), x) for i, x in zip(self.rows, fits, strict=False)
            ]
        return support.scores(own, np.array(matches))


def is_small(shape: tuple[int, ...]) -> bool:
    return shape[0] * shape[1] < _SMALL


def of_rows(rng: np.random.Generator, observed: Observed, units: np.ndarray) -> Splits:
    """:param units: a number for each row, which the rows that belong together share."""
    count = _SPLITS + 2 * is_small(observed.X.shape)
    halves = groups.halves(rng, units, count)
    return Splits([observed.take(rows) for rows in halves], rows=halves)


def spares_columns(shape: tuple[int, ...]) -> bool:
    return shape[0] < _FEW_ROWS and shape[1] >= _WIDE * shape[0]


def of_columns(rng: np.random.Generator, observed: Observed) -> Splits:
    halves = groups.halves(rng, np.arange(observed.X.shape[1]), _SPLITS)
    return Splits([observed] * len(halves), columns=halves)


def of_links(rng: np.random.Generator, observed: Observed, directed: bool) -> Splits:
    """A network's nodes are no sample. So each part lacks some links, which the other one has."""
    links, unknown = graphs.split(observed.X)
    links = sparse.csr_array(links if directed else sparse.triu(links))
    parts = []
    for _ in range(_SPLITS):
        for hidden in rng.multinomial(links.data.astype(int), np.full(_FOLDS, 1 / _FOLDS)).T[:2]:
            kept = links.copy()
            kept.data -= hidden
            kept.eliminate_zeros()
            parts.append(Observed(graphs.joined(kept if directed else kept + kept.T, unknown)))
    return Splits(parts)
