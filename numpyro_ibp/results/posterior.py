"""What a `Fit` is made from: the draws with their data, and the aligned features in each draw."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from numpyro_ibp.data import Labels
from numpyro_ibp.models.recipe import Form, Units
from numpyro_ibp.results.alignment import Alignment, shares
from numpyro_ibp.results.observations import OBSERVATIONS, Observation
from numpyro_ibp.runs.draws import Chain, Draw


def chunks(count: int, width: int, cells: int = 2**21) -> Iterator[slice]:
    """Slices of `count` rows of this width, each of about so many cells."""
    size = max(cells // max(width, 1), 1)
    return (slice(first, min(first + size, count)) for first in range(0, count, size))


def spaced(items: list, count: int) -> list:
    """At most `count` of the items, evenly spaced."""
    return [items[i] for i in np.unique(np.linspace(0, len(items) - 1, count).round().astype(int))]


class Posterior(NamedTuple):
    """Rows and columns here are those of Z A, so they are X's transpose if the form is."""

    form: Form
    X: Any  # at unit scale, and not transposed
    exposure: np.ndarray | None
    units: Units
    labels: Labels | None
    chains: list[Chain]
    alignment: Alignment
    truncation: int
    num_rows: int  # of Z, over all processes

    @property
    def shape(self) -> tuple[int, int]:
        return self.X.shape[::-1] if self.form.transposed else self.X.shape

    @property
    def observation(self) -> Observation:
        return OBSERVATIONS[self.form.observation]

    @property
    def draws(self) -> list[Draw]:
        return [draw for chain in self.chains for draw in chain.draws]

    def agreeing(self) -> tuple[np.ndarray, list[Draw]]:
        """The members and draws of the chains that the summaries come from."""
        length, (members, chains) = len(self.chains[0].draws), self.alignment
        index = np.concatenate([c * length + np.arange(length) for c in chains])
        return members[:, index], [draw for c in chains for draw in self.chains[c].draws]

    def like_X(self, matrix: np.ndarray) -> np.ndarray:
        return np.swapaxes(matrix, -2, -1) if self.form.transposed else matrix

    def in_units(self, matrix: np.ndarray) -> np.ndarray:
        """A matrix like Z A, turned in place into one like X."""
        matrix = self.like_X(matrix)
        matrix *= self.units.scale
        matrix += self.units.location
        return matrix

    def cells(self, rows: slice) -> np.ndarray:
        """Some rows of the data, with NaN where they are missing."""
        if not sparse.issparse(self.X):
            return self.like_X(self.X)[rows].astype(float)
        part = self.X[rows].tocoo()
        cells = np.full(part.shape, np.nan if self.form.ratings else 0.0)
        cells[part.coords] = part.data
        return cells

    def at(self, draw: Draw, rows: slice) -> tuple[np.ndarray, dict[str, Any]]:
        """The predictor of some rows, and the draw's values for them."""
        predictor, values = draw.predictor(rows), draw.values
        if np.ndim(values.get("spread", 0)) == 2:
            values = values | {"spread": values["spread"][rows]}
        return predictor if self.exposure is None else predictor * self.exposure[rows, None], values

    def _signed(self, member: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """The aligned features' entries of an array whose last axis is a draw's slots."""
        padded: Any = np.concatenate([np.zeros((len(slots), 1), slots.dtype), slots], axis=1)
        return padded[:, abs(member)] * np.sign(member).astype(np.int8)

    def values_in(self, member: np.ndarray, draw: Draw) -> np.ndarray:
        """(features, columns); zero for a feature that the draw lacks."""
        return self._signed(member, draw.A.T).T

    def held_in(self, member: np.ndarray, draw: Draw, rows: slice = slice(None)) -> np.ndarray:
        """(rows, features) of Z ⊗ V."""
        return self._signed(member, draw.held(rows)) + (self.form.complement & (member < 0))

    def features_in(self, member: np.ndarray, draw: Draw) -> np.ndarray:
        """(features, X's columns), in X's units."""
        found = (
            self.held_in(member, draw).T if self.form.transposed else self.values_in(member, draw)
        )
        return found.astype(float) * self.units.scale


class Summary(NamedTuple):
    """Means over the agreeing chains at unit scale, given that each feature exists."""

    existence: np.ndarray
    assignments: np.ndarray
    held: np.ndarray
    columns_held: np.ndarray  # (features, columns): how often a value is not zero
    values: dict[str, Any]  # as a draw's, for the aligned features


def summarise(posterior: Posterior) -> Summary:
    (members, draws), form = posterior.agreeing(), posterior.form
    (rows, columns), seen = posterior.shape, np.count_nonzero(members, axis=1)
    assignments = np.zeros((rows, len(members)))
    held = np.zeros_like(assignments) if form.weights else assignments
    A, columns_held = np.zeros((2, len(members), columns))
    mean_row, row_offset = np.zeros(columns), np.zeros(rows if form.transposed else 0)
    for member, draw in zip(members.T, draws, strict=True):
        values = posterior.values_in(member, draw)
        A += values
        columns_held += values != 0
        for part in chunks(rows, len(draw.A)):
            found = posterior.held_in(member, draw, part)
            assignments[part] += found != 0
            if form.weights:
                held[part] += found
        # The features that are left out live on in the offset, by their mean.
        if form.transposed:
            row_offset += draw.held() @ draw.A.mean(1) / len(draws)
        else:
            means = (
                draw.held().mean(0) if form.weights else draw.values["counts"] / posterior.num_rows
            )
            mean_row += means @ draw.A / len(draws)
    assignments /= seen
    if form.weights:
        held /= seen

    A, share = A / seen[:, None], shares(members, draws, form, posterior.num_rows)
    names = draws[0].values.keys() - {"A", "V", "counts", "next_row", "iteration"}
    means = {k: sum(draw.values[k].astype(float) for draw in draws) / len(draws) for k in names}
    if form.transposed:
        means["row_offset"] = means.get("row_offset", 0) + row_offset - held @ A.mean(1)
    else:
        offset = means["offset"] + mean_row - (held.mean(0) if form.weights else share) @ A
        counts = form.observation == "poisson"
        means["offset"] = np.maximum(offset, means["offset"] / 2) if counts else offset
    next_row = share * posterior.num_rows / (posterior.num_rows + 1)
    means |= {"A": A, "next_row": next_row}
    return Summary(seen / len(draws), assignments, held, columns_held / seen[:, None], means)
