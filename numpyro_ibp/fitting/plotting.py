"""The part of `Fit` that draws."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from numpyro_ibp.core.axes import Shape
from numpyro_ibp.core.checks import check_between
from numpyro_ibp.data.graphs import split
from numpyro_ibp.fitting import resuming
from numpyro_ibp.fitting.summaries import Summaries
from numpyro_ibp.results import (
    loadings,
    network,
    overview,
    plots,
)
from numpyro_ibp.results.support import STABLE

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Plots(Summaries):
    """Each returns its axes."""

    def _marked(self) -> np.ndarray:
        """The stable features, unless a plot would have to wait for the test."""
        known = (
            self._coarse or vars(self).get("_tested", self._posterior).alignment.support is not None
        )
        return self.support > STABLE if known else np.zeros(self.num_features, bool)

    def plot_assignments(self, ax: Axes | None = None) -> Axes:
        """`assignments`, with the features in the left-ordered form of `best_assignments()`."""
        what = "column of X" if self._posterior.form.transposed else "row"
        best = np.asarray(self.best_assignments())
        names = self._posterior.labels.along(self._holders)
        return plots.assignments(ax, self._summary.assignments, best, self._marked(), names, what)

    def plot_timeline(self, ax: Axes | None = None) -> Axes:
        """`assignments` along the rows, in their own order and at their own times."""
        times = self._posterior.labels.along(self._holders)
        return plots.timeline(ax, self._summary.assignments, self._marked(), times)

    def plot_features(
        self,
        axes: np.ndarray | None = None,
        *,
        image_shape: Shape | None = None,
        top: int = 8,
        max_features: int = 32,
    ) -> np.ndarray:
        """A feature on each axes: as an image of this shape, or as its `top` largest columns."""
        values = np.asarray(self.features)
        pairs = enumerate(zip(self._summary.assignments.mean(0), self._marked(), strict=True))
        titles = [
            f"{k}: in {share:.0%}" + ", stable" * bool(stable) for k, (share, stable) in pairs
        ]
        return plots.features(axes, values, titles, self.columns, image_shape, top, max_features)

    def plot_support(self, ax: Axes | None = None) -> Axes:
        """Each feature's support against its variance explained. Stable ones are numbered."""
        return plots.support(ax, self._explained.mean(1), self.support, STABLE)

    def plot_replication(self, ax: Axes | None = None) -> Axes:
        """How many features come back, against how many are fitted. It runs those fits."""
        posterior, summary = self._detailed
        return plots.replication(ax, *resuming.replication(posterior, self._origin, summary))

    def plot_loadings(self, ax: Axes | None = None, *, least: float = 0.3) -> Axes:
        """A heat map of the table of `loadings`."""
        check_between("least", least, 0, 1)
        names = loadings.names(self._of_factors("plot_loadings"))
        order = loadings.order(self._summary.held)
        return plots.loadings(ax, self._summary.held[order], [names[j] for j in order], least)

    def plot_variance_explained(self, ax: Axes | None = None) -> Axes:
        """A heat map of features by views."""
        return plots.explained(ax, self._explained, overview.views(self._posterior) or ["X"])

    def plot_adjacency(self, ax: Axes | None = None) -> Axes:
        """A network's links, with the nodes ordered by their features."""
        network.law_of(self._posterior, "plot_adjacency")
        order = network.node_order(self._summary)
        return plots.adjacency(ax, split(self._posterior.observed.X)[0], order, self.columns)

    def plot_num_features(self, axes: np.ndarray | None = None) -> np.ndarray:
        """The number of slots in use: its trace on one axes, and its histogram on another."""
        return plots.num_features(axes, self.traces["num_features"])

    def plot_covariance(self, ax: Axes | None = None) -> Axes:
        return plots.covariance(ax, np.asarray(self.covariance()), self.columns)
