"""The large sites of a factor model, by their parts in it."""

from collections.abc import Callable
from typing import Generic, NamedTuple

import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from numpyro_ibp.core.axes import T, U

SLOT_AXES = {"Z": (1,), "V": (1,), "Y": (1,), "A": (0,), "between": (0, 1)}
BY_ROW = ("Z", "V", "row_factor")  # the parts that shards split


class Parts(NamedTuple, Generic[T]):
    """A value or a site's name for each part of (Z ⊗ V)(A ⊗ Yᵀ) + offset + row_offset.

    A part is None if the model lacks it, or holds it fixed.
    """

    Z: T
    A: T
    V: T | None = None
    Y: T | None = None
    offset: T | None = None
    row_offset: T | None = None
    dispersion: T | None = None  # the noise scale or the overdispersion, where the sweep draws it
    row_factor: T | None = None  # each row's noise precision, or its depth of counts
    tails: T | None = None  # one over the noise's degrees of freedom, or the shares of its sizes
    outlier_rate: T | None = None
    effects: T | None = None  # (covariates, columns of X)
    links: T | None = None  # the bends and cuts of a mixed table
    between: T | None = None  # a network's affinities between features; A has those within them
    covariates: T | None = None  # (rows of X, covariates). They are data, lent to each sweep

    def items(self) -> list[tuple[str, T]]:
        return [(part, x) for part, x in self._asdict().items() if x is not None]

    def map(self, function: Callable[[str, T], U]) -> "Parts[U]":
        return Parts(**{part: function(part, x) for part, x in self.items()})


class Priors(NamedTuple, Generic[T]):
    """The conjugate prior of each part, but for Z, whose prior speaks for itself."""

    A: T
    V: T | None = None
    Y: Array | None = None  # logits
    offset: T | None = None
    row_offset: T | None = None
    dispersion: Distribution | None = None
    row_factor: T | None = None
    tails: Distribution | None = None
    outlier_rate: Distribution | None = None
    effects: T | None = None
    links: T | None = None
    between: T | None = None


def in_slots(parts: Parts[np.ndarray], slots: int) -> Parts[np.ndarray]:
    """With empty slots added to make up the number."""

    def pad(part: str, x: np.ndarray) -> np.ndarray:
        widths = [(0, slots - n if a in SLOT_AXES[part] else 0) for a, n in enumerate(x.shape)]
        return np.pad(x, widths, constant_values=part != "Z")

    return parts.map(lambda part, x: pad(part, x) if part in SLOT_AXES else x)
