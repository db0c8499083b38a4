"""The part of `Fit` that describes its features."""

from __future__ import annotations

import warnings
from collections import Counter
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from numpyro_ibp.core.checks import check_between, check_count
from numpyro_ibp.data.tables import Axis, Labelled
from numpyro_ibp.fitting import resuming
from numpyro_ibp.results import (
    annotated,
    checking,
    effects,
    export,
    intervals,
    loadings,
    network,
    noise,
    overview,
    prediction,
)
from numpyro_ibp.results.diagnostics import UNTESTED, Diagnostics, diagnose
from numpyro_ibp.results.draws import traces_of
from numpyro_ibp.results.posterior import Posterior, Summary, summarise
from numpyro_ibp.results.run import Origin
from numpyro_ibp.results.support import STABLE

if TYPE_CHECKING:
    from anndata import AnnData
    from xarray import DataTree


class Summaries:
    """`Fit` documents the attributes."""

    def __init__(
        self, posterior: Posterior, origin: Origin | None = None, summary: Summary | None = None
    ) -> None:
        self._posterior = posterior
        self._origin = origin
        self._parent: Self | None = None  # whose features it has, if it is of new rows
        self._coarse = coarse = posterior.coarse
        if coarse is not None and coarse.shown is not None:
            summary = coarse.summary.take(np.arange(coarse.shown))
        else:
            self._coarse = None  # unless its features are the ones shown
        self._summary = summary = summary or summarise(posterior)
        location, scale = posterior.units
        form = posterior.form
        mean = summary.parameters
        self.columns = posterior.labels.columns
        self._on = posterior.labels.on
        held = summary.held
        features = mean.A
        offset = mean.offset
        if form.transposed:
            held, features, offset = features.T, held.T, np.asarray(mean.row_offset)

        self.features = self._on(features * scale, "feature", "column")
        self.existence: np.ndarray = summary.existence
        self._holders: Axis = "column" if form.transposed else "row"
        self.assignments = self._on(summary.assignments, self._holders, "feature")
        self.weights = self._on(held, "row", "feature")
        location = location + effects.at_zero(posterior, mean.effects)
        self.offset = self._on(location + scale * offset, "column")
        self.effects = effects.mean(posterior)
        self.affinities = mean.affinities
        self._schema = posterior.labels.schema
        self.kinds = self._schema and self._schema.kinds
        if (known := posterior.observed.offset) is not None:
            self.offset = self._on(location + scale * (offset + known), "row", "column")
        self.noise_scale = self.overdispersion = self.item_assignments = self.row_offset = None
        self.noise = noise.describe(posterior, mean)
        if self.noise["model"] == "robust":
            self.noise_scale = noise.overall(posterior, self.noise)
        elif mean.dispersion is not None and form.law.counts:
            self.overdispersion = float(mean.dispersion)
        elif mean.dispersion is not None:
            size = scale * (mean.dispersion.ravel() if mean.dispersion.ndim else mean.dispersion)
            self.noise_scale = self._on(size, "column") if np.ndim(size) else float(size)
        if form.columns_hold:
            self.item_assignments = self._on(summary.columns_held.T, "column", "feature")
            self.row_offset = self._on(scale * np.asarray(mean.row_offset), "row")
        self.factor_correlations = self.standardised_loadings = self.communalities = None
        if form.transposed and summary.parameters.V_prior is not None:
            self.factor_correlations = self._on(
                loadings.correlations(summary), "feature", "feature"
            )
            self.standardised_loadings = self._on(summary.held, "column", "feature")
            self.communalities = self._on(loadings.communalities(summary), "column")
        self.truncation = posterior.truncation
        self.traces = traces_of(posterior.chains)

    def _bounds(self, both: np.ndarray, axis: Axis) -> tuple[Labelled, Labelled]:
        return self._on(both[0], axis, "column"), self._on(both[1], axis, "column")

    @property
    def num_features(self) -> int:
        return len(self.existence)

    @cached_property
    def _tested(self) -> Posterior:
        """With the results of the test of replication, which may have been left until now."""
        if self._coarse or self._posterior.alignment.support is not None:
            return self._posterior
        if self._parent is not None:
            alignment = self._posterior.alignment._replace(support=self._parent.support)
            return self._posterior._replace(alignment=alignment)
        return resuming.tested(self._posterior, self._origin, self._summary)

    @property
    def support(self) -> np.ndarray:
        """(features,), from 0 to 1: how surely each feature would be found again.

        It measures how well fresh fits of parts of the data agree on the feature. It is NaN
        where the model cannot be fitted again, as when its arguments cannot be cut by rows.
        """
        if self._coarse:
            return self._coarse.support[: self.num_features]
        return np.asarray(self._tested.alignment.support)

    def stable(self, support: float = STABLE) -> Self:
        """A fit that shows only features above this support. It predicts as this one does.

        Where this fit has a feature only in pieces, the stable fit has it whole.
        """
        check_between("support", support, 0, 1)
        if np.isnan(self.support).any():
            warnings.warn(UNTESTED, stacklevel=2)
        tested = self._tested
        if coarse := tested.coarse:
            shown = coarse.only(coarse.support[: coarse.shown] > support)
            result = type(self)(tested._replace(coarse=shown), self._origin)
        else:
            keep = self.support > support
            known = tested.sites and tested.sites.take(tested.alignment.order(keep))
            alignment = tested.alignment.only(keep)
            result = type(self)(tested._replace(alignment=alignment, sites=known), self._origin)
        result._parent = self._parent and self._parent.stable(support)
        return result

    @property
    def sites(self) -> dict[str, np.ndarray]:
        """The posterior mean of each site of your own model. A slot axis runs over the features."""
        known = self._posterior.sites
        shown = np.arange(self.num_features)
        return {} if known is None else known.take(shown).values

    @cached_property
    def _detailed(self) -> tuple[Posterior, Summary]:
        """With all the posterior's own features."""
        if self._posterior.alignment.rest is None and not self._coarse:
            return self._posterior, self._summary
        whole = self._posterior._replace(alignment=self._posterior.alignment.whole())
        return whole, summarise(whole)

    @property
    def _whole(self) -> tuple[Posterior, Summary]:
        """With the features that `stable` set aside, since rows have those too."""
        return (self._posterior, self._coarse.summary) if self._coarse else self._detailed

    @cached_property
    def _explained(self) -> np.ndarray:
        return overview.shares(*self._whole)[: self.num_features]

    def variance_explained(self) -> Labelled:
        """Each feature's share of X's variance, or of its deviance for counts and labels.

        It is (features,), or for views features by views.
        """
        if not (names := overview.views(self._posterior)):
            return self._explained[:, 0].copy()
        views = self._posterior.labels._replace(columns=names)
        return views.on(self._explained.copy(), "feature", "column")

    def summary(self, top: int = 3) -> Labelled:
        """A table with a row for each feature, and its `top` largest columns in words.

        The stable ones come first. `status` says why each other one is not, and `stable_feature`
        is the feature of `stable()` that it is or is a part of, or else −1.
        """
        top = check_count("top", top)
        posterior = self._whole[0]._replace(coarse=self._tested.coarse)
        return overview.table(posterior, self._whole[1], self.support, top)

    def loadings(self, least: float = 0.3) -> Labelled:
        """A table of `standardised_loadings`, sorted by factor and with those below `least` left
        blank, and each column's communality and uniqueness."""
        check_between("least", least, 0, 1)
        return loadings.table(self._of_factors("loadings"), self._summary, least)

    def _of_factors(self, what: str) -> Posterior:
        if self.factor_correlations is None:
            raise ValueError(f'{what} is for the template "factor_analysis". Use summary() here.')
        return self._posterior

    def communities(self) -> Labelled:
        """One label for each node of a network: its main feature, or −1 if it has none."""
        network.law_of(self._posterior, "communities")
        return self._on(network.main_features(self._summary), "row")

    @cached_property
    def outliers(self) -> Labelled | None:
        """The probability that each cell is a gross error; None if the template has none."""
        template = self._origin and self._origin.template
        could = template and template.robust and not template.family.counts
        if not could and not self._schema and self._summary.parameters.outlier_rate is None:
            return None
        return self._on(prediction.outliers(self._posterior), "row", "column")

    def check(self) -> list[str]:
        """How X differs from the model's replicates of it, in words. Empty if it does not."""
        return list(checking.misfits(self._posterior))

    def num_features_posterior(self) -> np.ndarray:
        """Entry k is the probability of k slots in use, counting passing one-row features."""
        counts = self.traces["num_features"].ravel()
        return np.bincount(counts, minlength=self.truncation + 1) / len(counts)

    def feature_interval(self, probability: float = 0.9) -> tuple[Labelled, Labelled]:
        """The lower and upper credible bounds of `features`, given that each exists."""
        levels = prediction.tails(probability)
        if self._coarse:
            bounds = intervals.of_coarse(self._posterior, self._coarse, levels)
        else:
            bounds = intervals.of_features(*self._whole, levels)
        return self._bounds(bounds[:, : self.num_features], "feature")

    def effect_interval(self, probability: float = 0.9) -> tuple[Labelled, Labelled]:
        """The lower and upper credible bounds of `effects`."""
        return effects.bounds(self._posterior, prediction.tails(probability))

    def covariance(self) -> Labelled:
        """The posterior mean of the covariance between the columns of a new row."""
        return self._on(prediction.covariance(self._posterior), "column", "column")

    def covariance_interval(self, probability: float = 0.9) -> tuple[Labelled, Labelled]:
        """The lower and upper credible bounds of each entry of the covariance."""
        return self._bounds(prediction.covariance(self._posterior, probability), "column")

    def best_assignments(self) -> Labelled:
        """The binary Z, over the aligned features, with the fewest expected wrong entries."""
        best = self._summary.assignments * self.existence > 0.5
        return self._on(best.astype(np.int32), self._holders, "feature")

    def diagnostics(self) -> Diagnostics:
        """R-hat, effective sample sizes, the chains' agreement, and any problems in words."""
        if self._parent is not None:  # new rows have no chains of their own
            return self._parent.diagnostics()
        grown = self._origin and not self._origin.fixed_truncation
        tested = vars(self).get("_tested", self._posterior)
        posterior, summary = self._detailed
        posterior = posterior._replace(coarse=tested.coarse)
        argument = "max_truncation" if grown else "truncation"
        return diagnose(posterior, summary, tested.alignment.support, argument, not self._origin)

    def to_arviz(self, pointwise: str | None = "cell") -> DataTree:
        """The kept draws, with a log likelihood for each "cell", each "row", or none."""
        return export.to_arviz(self._posterior, pointwise)

    def to_anndata(self, adata: AnnData | None = None, key: str = "ibp") -> AnnData:
        """Write into the AnnData or MuData that was fitted, by its labels, or else into a new one.

        `obsm["X_ibp"]` gets the weights, `varm["ibp"]` the features, `"ibp_assignments"` the
        assignments along their own axis, and `uns["ibp"]` the figures of each feature.
        """
        figures = {"existence": self.existence, "support": self.support}
        figures["variance_explained"] = np.asarray(self.variance_explained())
        arrays = np.asarray(self.weights), np.asarray(self.features).T, self._summary.assignments
        return annotated.write(self._posterior, adata, key, *arrays, figures)

    def __repr__(self) -> str:
        coarse = None if self._coarse else self._tested.coarse
        stable = f"{((coarse.support if coarse else self.support) > STABLE).sum()} stable features"
        stable = "support not tested" if np.isnan(self.support).any() else stable
        rows, columns = self._posterior.observed.X.shape
        found = self.diagnostics()
        how = f"{self._origin.name} by {self._origin.method}: " if self._origin else ""
        size = "" if self.noise_scale is None else f", noise scale {np.mean(self.noise_scale):.3g}"
        if schema := self._schema:
            kinds = Counter(x.kind for x in schema.variables)
            columns = kinds.total()
            size = f" ({', '.join(f'{n} {k}' for k, n in kinds.items())})"
        size += ", robust noise" * (self.noise["model"] == "robust")
        health = "see diagnostics() for notes" if found.notes else "no problem found"
        health = "see diagnostics() for problems" if found.problems else health
        return (
            f"Fit({stable}; {how}{self.num_features} "
            f"features of {rows} rows and {columns} columns{size}; "
            f"{len(found.agreeing_chains)} of {found.num_chains} chains agree, {health})"
        )
