"""How the columns of a mixed table map onto hidden Gaussian columns.

A nominal column has a hidden column for each level, and any other column has one.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

BEYOND = 1e4  # stands for an infinite bound, which would give NaN gradients


class Link(NamedTuple):
    """One column of a table, as the model sees it."""

    kind: str  # as users name it, or "constant" for a column that the model leaves out
    view: int = 0
    levels: int = 1  # of a nominal column
    cuts: Sequence[float] = ()  # between the levels of a binary or ordinal one, before they move
    # Of a positive column or a count: a typical value, the logit of its bend before that moves,
    # the distance between two counts, and the largest value.
    curve: Sequence[float] = ()


@dataclass(frozen=True)
class Layout:
    """It is known by its text, which is what a model's arguments and a file hold."""

    text: str

    @classmethod
    def of(cls, links: Sequence[Link]) -> "Layout":
        return layout_of(json.dumps(links, separators=(",", ":")))

    @cached_property
    def links(self) -> list[Link]:
        return [Link(*link) for link in json.loads(self.text)]

    @cached_property
    def column(self) -> np.ndarray:
        """The table's column behind each hidden one."""
        return np.repeat(np.arange(len(self.links)), [link.levels for link in self.links])

    @cached_property
    def view(self) -> np.ndarray:
        return np.array([link.view for link in self.links])[self.column]

    @cached_property
    def kind(self) -> np.ndarray:
        return np.array([link.kind for link in self.links])[self.column]

    @property
    def num_views(self) -> int:
        return self.links[-1].view + 1

    def where(self, *kinds: str) -> np.ndarray:
        """The hidden columns of these kinds."""
        return np.flatnonzero(np.isin(self.kind, kinds))

    @cached_property
    def curves(self) -> np.ndarray:
        """(4, positive columns and counts)."""
        return np.reshape([link.curve for link in self.links if link.curve], (-1, 4)).T

    @cached_property
    def cuts(self) -> np.ndarray:
        """(binary and ordinal columns, most cuts), padded with `BEYOND`."""
        each = [list(link.cuts) for link in self.links if link.cuts]
        width = max(map(len, each), default=1)
        return np.reshape([x + [BEYOND] * (width - len(x)) for x in each], (-1, width))

    @cached_property
    def gaps(self) -> np.ndarray:
        """Which gaps between cuts are learned. The outer cuts stay, so one gap alone is not."""
        inner = self.cuts[:, 1:] < BEYOND
        return inner & (inner.sum(1, keepdims=True) > 1)

    @cached_property
    def owners(self) -> np.ndarray:
        """The hidden column of each learned number of the links: the bends, and then the gaps."""
        graded = self.where("binary", "ordinal")[np.nonzero(self.gaps)[0]]
        return np.concatenate([self.where("positive", "count"), graded])

    @cached_property
    def groups(self) -> np.ndarray:
        """For each hidden column of a nominal one, the latter's place among its kind."""
        return np.unique(self.column[self.where("nominal")], return_inverse=True)[1]


layout_of = lru_cache(maxsize=32)(Layout)
