"""What a search is told, and what it returns."""

import math
from typing import NamedTuple

import numpy as np

from numpyro_ibp.core.parts import Parts
from numpyro_ibp.search.score import Matrix


class Outline(NamedTuple):
    """Which parts the model has to fit."""

    slots: int
    offset: bool = False
    row_offset: bool = False
    noise: tuple[int, ...] = ()  # (), (columns,) or (rows, 1)
    ratings: bool = False
    weight_mean: float | None = None  # None without weights
    row_factor: bool = False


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

    @property
    def held(self) -> Matrix:
        return self.Z * (1.0 if self.V is None else self.V)

    def known(self, covariates: Matrix | None) -> Matrix:
        """What they add to the predictor."""
        if covariates is None or self.effects is None:
            return np.zeros(())
        return covariates @ self.effects

    def parts(self) -> Parts[np.ndarray]:
        everywhere = np.ones(self.A.T.shape, bool)
        parts = Parts(self.Z, self.A, self.V, everywhere, self.offset, self.row_offset)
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
