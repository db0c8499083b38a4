"""`Fit`, the result of `fit`."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np
from jax.typing import ArrayLike
from numpyro.infer import MCMC
from numpyro.infer.autoguide import AutoGuide

from numpyro_ibp.core.axes import Shape
from numpyro_ibp.core.checks import check_between, check_count, check_positive
from numpyro_ibp.data.graphs import split
from numpyro_ibp.data.joining import cells_at
from numpyro_ibp.data.tables import Axis, Labelled, Labels, Table
from numpyro_ibp.fitting import new_data, resuming
from numpyro_ibp.fitting.placement import Devices
from numpyro_ibp.models import template_of
from numpyro_ibp.models.priors import Prior
from numpyro_ibp.models.template import Template
from numpyro_ibp.results import (
    annotated,
    checking,
    effects,
    export,
    external,
    given,
    intervals,
    loadings,
    mixed,
    network,
    new_rows,
    noise,
    overview,
    plots,
    prediction,
    through_model,
)
from numpyro_ibp.results.diagnostics import UNTESTED, Diagnostics, diagnose
from numpyro_ibp.results.draws import traces_of
from numpyro_ibp.results.format import read_fit, write_fit
from numpyro_ibp.results.posterior import Posterior, Summary, summarise
from numpyro_ibp.results.run import Origin
from numpyro_ibp.results.support import STABLE
from numpyro_ibp.tracing.program import Values, in_turn

if TYPE_CHECKING:
    from anndata import AnnData
    from matplotlib.axes import Axes
    from xarray import DataTree


class Fit:
    """A posterior, summarised in X's units: the predictor is about `weights @ features + offset`.

    If X was a table, arrays that run along its rows or columns are tables of its kind.

    :ivar features: (features, columns). Those that exist with probability above ½, commonest first.
    :ivar existence: (features,). That probability.
    :ivar assignments: (rows of Z, features). The probability that a row holds a feature.
    :ivar weights: (rows, features). How much of each feature a row of X has, on average.
    :ivar offset: (columns,). The predictor of a row that holds no feature.
    :ivar effects: (covariates, columns), with a row for each level of a category but its first;
        None without covariates. For counts they are on the log of the rate.
    :ivar affinities: (features, features), for a network: the rate of links from a holder of one
        to a holder of the other. Else None.
    :ivar factor_correlations: (features, features), in factor analysis; else None, as are the next.
    :ivar standardised_loadings: (columns, features): `features`, over each column's deviation.
    :ivar communalities: (columns,). The factors' share of each column's variance.
    :ivar kinds: the kind that each column of a mixed table was taken for, by view; else None.
    :ivar noise_scale: the noise's standard deviation, perhaps for each column; None without noise.
    :ivar overdispersion: of counts, under `overdispersed=True`; else None.
    :ivar noise: the "model" of the noise, "plain" or "robust", and the latter's parameters.
    :ivar item_assignments: (columns, features), for ratings; else None.
    :ivar row_offset: (rows,). Each person's bias, for ratings; else None.
    :ivar traces: the feature count, the densities and each scalar site, as (chains, iterations).
        They are those of the standardised data.
    :ivar truncation: the number of slots that the run ended with.
    :ivar columns: a table's column labels; else None.

    >>> from numpyro_ibp import fit
    >>> rng = np.random.default_rng(0)
    >>> X = (rng.random((100, 2)) < 0.3) @ rng.normal(size=(2, 36)) + rng.normal(0, 0.3, (100, 36))
    >>> fit(X, progress_bar=False).transform(X[:5]).shape
    (5, 2)
    """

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

    @classmethod
    @in_turn()
    def from_mcmc(cls, mcmc: MCMC, *args: Any, **kwargs: Any) -> Fit:
        """From a finished `MCMC` run of any model with a binary matrix, given its arguments."""
        if getattr(mcmc, "last_state", None) is None:
            raise ValueError("mcmc must be a numpyro.infer.MCMC that has run. Call its run first.")
        draws = mcmc.get_samples(group_by_chain=True)
        return cls(external.from_draws(mcmc.sampler.model, draws, args, kwargs))

    @classmethod
    @in_turn()
    def from_svi(cls, guide: AutoGuide, params: Values, *args: Any, **kwargs: Any) -> Fit:
        """From 100 draws of a trained autoguide, given its parameters and the model's arguments."""
        draws = guide.sample_posterior(
            jax.random.key(0), params, *args, sample_shape=(1, 100), **kwargs
        )
        return cls(external.from_draws(guide.model, draws, args, kwargs, params))

    # Summaries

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

    # Prediction

    def impute(self, site: str | None = None) -> Labelled:
        """The posterior predictive mean of every cell, observed or missing.

        A mixed table comes back as it was, with means or likeliest labels in its missing cells.

        :param site: an observed site of your own model. If Z feeds several matrices, the default
            is a dict of them all, here and in `impute_interval`, `predict` and `sample_predictive`.
        """
        if names := through_model.meant(self._posterior, site):
            return through_model.means(self._posterior, names, np.copy)
        if self._schema:
            return mixed.impute(self._posterior)
        means = network.as_adjacency(self._posterior, prediction.means(self._posterior))
        return self._on(means, "row", "column")

    def impute_interval(
        self, probability: float = 0.9, site: str | None = None
    ) -> tuple[Labelled, Labelled]:
        """The lower and upper bounds of each cell's predictive interval, noise included."""
        if names := through_model.meant(self._posterior, site):
            return through_model.intervals(self._posterior, names, prediction.tails(probability))
        if self._schema:
            return mixed.intervals(self._posterior, probability)
        both = prediction.intervals(self._posterior, probability)
        return self._bounds(network.as_adjacency(self._posterior, both), "row")

    def predict(
        self, rows: ArrayLike, columns: ArrayLike, site: str | None = None, *, by: str | None = None
    ) -> Labelled:
        """Some cells of `impute()`, without making the whole matrix.

        :param by: "label" or "position". It is needed only for integers that could be either, and
            not in a network, where they are then the nodes' names.
        """
        if names := through_model.meant(self._posterior, site):

            def part(mean: np.ndarray) -> np.ndarray:
                matrix = np.atleast_2d(mean.T).T
                return matrix[cells_at(rows, columns, Labels(), matrix.shape, by)]

            return through_model.means(self._posterior, names, part)
        X = self._schema.cells if self._schema else self._posterior.observed.X
        labels = self._posterior.labels
        if self._schema and labels.columns is not None:
            labels = labels._replace(columns=self._schema.names)
        i, j = cells_at(rows, columns, labels, X.shape, by, self.affinities is not None)
        at = mixed.predict if self._schema else prediction.means_at
        found = at(self._posterior, i.ravel(), j.ravel()).reshape(i.shape)
        return found * (i != j) if self.affinities is not None and not self._parent else found

    @in_turn()
    def given(self, *args: Any, **kwargs: Any) -> Self:
        """A fit of new rows under these features, in this order, from the model's arguments.

        After `fit` those are `X_new`, and any `exposure`, `offset`, `covariates` or `layer`.
        """
        if self._parent is not None:
            return self._parent.given(*args, **kwargs)
        whole, summary = self._detailed
        if whole.sites is None:
            new = self._given_rows(*args, **kwargs)
        else:
            new = given.given(whole, through_model.run_of(whole), args, kwargs)
        consensus = None if whole.form.transposed else summary.parameters.A
        alignment = new.alignment._replace(consensus=consensus)
        if coarse := None if whole.sites else self._tested.coarse:
            coarse = new_rows.coarse_given(whole, coarse, new.observed)
        shown = np.arange(len(summary.existence)) < self.num_features
        if not self._coarse and (whole.sites is None or not shown.all()):
            alignment = alignment._replace(support=np.pad(self.support, (0, (~shown).sum())))
            alignment = alignment if shown.all() else alignment.only(shown)
        new = new._replace(alignment=alignment, coarse=coarse)
        own = summarise(new)._replace(existence=self.existence)
        if whole.form.transposed and new.shape[0] == whole.shape[0]:
            own = own._replace(held=self._summary.held, assignments=self._summary.assignments)
        result = type(self)(new, None, own)
        result._parent = self
        return result

    def _given_rows(
        self,
        X_new: Table,
        *,
        exposure: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        covariates: Table | None = None,
        layer: str | None = None,
    ) -> Posterior:
        known = {"exposure": exposure, "offset": offset, "covariates": covariates}
        new, labels = new_data.read(self._posterior, X_new, layer, known)
        return new_rows.given(self._detailed[0], new)._replace(labels=labels)

    def transform(
        self,
        X_new: Table,
        *,
        weighted: bool = False,
        exposure: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        covariates: Table | None = None,
        layer: str | None = None,
    ) -> Labelled:
        """New rows' `assignments` or, if `weighted`, their `weights`. NaN is a missing cell.

        In factor analysis every row has every factor, so the result is always the weights.
        An AnnData is read from the fit's own layer, unless `layer` names another.
        """
        known = {"exposure": exposure, "offset": offset, "covariates": covariates}
        new, labels = new_data.read(self._posterior, X_new, layer, known)
        posterior = self._posterior
        assignments, weights = new_rows.transform(*self._whole, new)
        weighted = posterior.form.transposed or (weighted and posterior.draws[0].V is not None)
        return labels.on(
            (weights if weighted else assignments)[:, : self.num_features], "row", "feature"
        )

    def score(
        self,
        X_new: Table,
        *,
        exposure: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        covariates: Table | None = None,
        layer: str | None = None,
    ) -> Labelled:
        """The log predictive density of each new row's observed cells, if it brings no feature."""
        known = {"exposure": exposure, "offset": offset, "covariates": covariates}
        new, labels = new_data.read(self._posterior, X_new, layer, known)
        return labels.on(new_rows.score(self._posterior, new), "row")

    def sample_predictive(
        self,
        num_draws: int = 1,
        *,
        num_rows: int | None = None,
        exposure: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        covariates: Table | None = None,
        seed: int = 0,
        site: str | None = None,
    ) -> Labelled:
        """(draws, rows, columns): replicates of X, or new rows, which may bring new features.

        For a mixed table they are a list of tables.
        """
        known = {"exposure": exposure, "offset": offset, "covariates": covariates}
        rng = np.random.default_rng(check_count("seed", seed, minimum=0))
        new = None
        if names := through_model.meant(self._posterior, site):
            if any(x is not None for x in (num_rows, *known.values())):
                raise ValueError(
                    "For new rows of this model, use given(), or NumPyro's Predictive."
                )
            count = check_count("num_draws", num_draws)
            return through_model.samples(self._posterior, names, count, seed)
        if num_rows is not None and self._posterior.form.law.coupled:
            raise ValueError("A network's new nodes cannot be drawn. Leave num_rows out.")
        if num_rows is not None:
            shape = check_count("num_rows", num_rows), self._posterior.observed.X.shape[1]
            blank = np.broadcast_to(np.nan, shape)
            new = new_data.companions(self._posterior, blank, Labels(), known)
        elif wrong := [name for name, x in known.items() if x is not None]:
            raise ValueError(f"{wrong[0]} is for new rows. Pass num_rows too, or neither.")
        draws = prediction.samples(self._posterior, check_count("num_draws", num_draws), new, rng)
        if self._posterior.labels.schema:
            return mixed.tables(self._posterior, draws, new is not None, completing=False)
        return network.as_adjacency(self._posterior, draws) if new is None else draws

    def completions(self, num_draws: int = 5, *, seed: int = 0) -> list[Labelled]:
        """Copies of X with draws in its missing cells, for multiple imputation."""
        posterior = self._posterior
        rng = np.random.default_rng(check_count("seed", seed, minimum=0))
        draws = prediction.samples(posterior, check_count("num_draws", num_draws), None, rng)
        if self._schema:
            return mixed.tables(posterior, draws, new=False, completing=True)
        weights = posterior.labels.weights
        X = (
            posterior.in_units(posterior.cells(slice(None)))
            if weights is None
            else weights.toarray()
        )
        draws = network.as_adjacency(posterior, draws)
        return [self._on(np.where(np.isnan(X), x, X), "row", "column") for x in draws]

    def probabilities(self, column: object, view: str | None = None) -> Labelled:
        """Rows by labels: the predictive probabilities in one column of a mixed table."""
        if not self._schema:
            raise ValueError('probabilities is for the template "mixed". Use impute() here.')
        return mixed.probabilities(self._posterior, column, view)

    def missing_links(self, top: int = 20, *, unknown_only: bool = False) -> Labelled:
        """A table of a network's likeliest links, among pairs that are unknown or have none."""
        return network.missing_links(self._posterior, check_count("top", top), unknown_only)

    def covariance(self) -> Labelled:
        """The posterior mean of the covariance between the columns of a new row."""
        return self._on(prediction.covariance(self._posterior), "column", "column")

    def covariance_interval(self, probability: float = 0.9) -> tuple[Labelled, Labelled]:
        """The lower and upper credible bounds of each entry of the covariance."""
        return self._bounds(prediction.covariance(self._posterior, probability), "column")

    # Plots. Each returns its axes.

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

    # Keeping it

    def save(self, path: str | os.PathLike) -> None:
        """Write one file at exactly this path. It holds the data too."""
        write_fit(path, self._posterior, self._origin)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike,
        *,
        model: str | Template | None = None,
        max_memory: float | None = None,
    ) -> Fit:
        """Raises `ValueError` if the file is damaged, foreign, or of a newer format.

        :param model: the `Template`, if it was your own. A file holds no code.
        :param max_memory: as in `fit`, for all that the result is asked.
        """
        if max_memory is not None:
            check_positive("max_memory", max_memory)
        posterior, origin = read_fit(path, None if model is None else template_of(model))
        return cls(posterior._replace(max_memory=max_memory), origin)

    @in_turn()
    def resume(
        self,
        num_samples: int = 500,
        *,
        prior: Prior | None = None,
        devices: Devices = None,
        progress_bar: bool = True,
    ) -> Fit:
        """A new fit, with so many more iterations of each chain.

        :param prior: the original function, if the prior was one and this fit was loaded.
        :param devices: as in `fit`.
        """
        count = check_count("num_samples", num_samples)
        result = Fit(
            *resuming.resume(self._posterior, self._origin, count, prior, devices, progress_bar)
        )
        for problem in result.diagnostics().problems:
            warnings.warn(problem, stacklevel=3)
        return result
