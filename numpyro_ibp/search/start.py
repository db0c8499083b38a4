"""What a search is told, and what it returns."""

import math
from typing import NamedTuple

import numpy as np

from numpyro_ibp.core.parts import Parts
from numpyro_ibp.search.score import Matrix

_CELLS = 2**20  # bounds the time of a search, whatever the size of the data
_ROWS = 4000  # so that a feature of one row in a hundred shows


class Outline(NamedTuple):
    """Which parts the model has to fit."""

    slots: int
    offset: bool = False
    row_offset: bool = False
    noise: tuple[int, ...] = ()  # (), (columns,) or (rows, 1)
    ratings: bool = False
    weight_mean: float | None = None  # None without weights
    row_factor: bool = False
    positive: bool = False  # whether the features' values are
    correlated: bool = False  # whether they are, between the slots
    ordered: bool = False  # whether the prior makes features last down the rows
    least: int = 0  # a network's search tries so many features, however faint

    @property
    def room(self) -> int:
        """The slots that a search may fill, if a sampler is to have some for births."""
        return max(self.slots * 3 // 4, 1)


def stretches(rows: int) -> np.ndarray:
    """A number for each row, which its neighbours share. As usual in a block bootstrap, there are
    about as many stretches as rows in each."""
    return np.arange(rows) * math.isqrt(rows) // rows


def sample_of(
    rng: np.random.Generator,
    shape: tuple[int, ...],
    cells: int = _CELLS,
    rows: int = _ROWS,
    ordered: bool = False,
) -> np.ndarray | None:
    """The rows that a search sees, if not all: so many cells or rows, whichever is more."""
    most = max(cells // shape[1], rows)
    if ordered:  # a path costs as much as a hundred columns
        most = max(cells // (shape[1] + 100), rows)
        ranks = rng.permutation(math.isqrt(shape[0]))[stretches(shape[0])]
        return np.sort(np.argsort(ranks, kind="stable")[:most]) if shape[0] > most else None
    return rng.permutation(shape[0])[:most] if shape[0] > most else None


class Start(NamedTuple):
    """The commonest feature comes first. A scale is NaN if the search has no guess at it."""

    Z: np.ndarray  # (rows, features) of bool
    A: Matrix
    offset: Matrix
    V: Matrix | None = None
    row_offset: Matrix | None = None
    noise_scale: Matrix | float = math.nan
    feature_scale: float = math.nan
    weight_scale: float = math.nan
    # Of robust noise, whose search gives all of it.
    row_factor: Matrix | None = None
    tails: float | None = None
    outlier_rate: float | None = None
    effects: Matrix | None = None  # of covariates
    # Of a mixed table.
    noise_shares: Matrix | None = None
    links: Matrix | None = None
    between: Matrix | None = None  # of a network
    Y: np.ndarray | None = None  # (columns, features), where not every column holds each
    ordered: bool = False  # whether Z was found as paths, and so is to be extended

    @property
    def held(self) -> Matrix:
        return self.Z * (1.0 if self.V is None else self.V)

    def without_births(self) -> "Start":
        """Without the features that have holders but as yet no values."""
        keep = self.A.any(1)
        V = None if self.V is None else self.V[:, keep]
        return self._replace(Z=self.Z[:, keep], A=self.A[keep], V=V)

    def known(self, covariates: Matrix | None) -> Matrix:
        """What they add to the predictor."""
        if covariates is None or self.effects is None:
            return np.zeros(())
        return covariates @ self.effects

    def parts(self) -> Parts[np.ndarray]:
        Y = np.ones(self.A.T.shape, bool) if self.Y is None else self.Y
        parts = Parts(self.Z, self.A, self.V, Y, self.offset, self.row_offset)
        parts = parts._replace(effects=self.effects)
        if self.between is not None:
            return parts._replace(Y=None, row_factor=self.row_factor, between=self.between)
        if self.links is not None:
            noise = np.asarray(self.noise_scale)
            return parts._replace(dispersion=noise, tails=self.noise_shares, links=self.links)
        if self.row_factor is None:
            return parts
        tails, rate = (x if x is None else np.asarray(x) for x in (self.tails, self.outlier_rate))
        parts = parts._replace(dispersion=np.asarray(self.noise_scale), row_factor=self.row_factor)
        return parts._replace(tails=tails, outlier_rate=rate)
