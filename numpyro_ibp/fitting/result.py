"""`Fit`, the result of `fit`."""

from __future__ import annotations

import os
import warnings
from typing import Any, Self

import jax
import numpy as np
from jax.typing import ArrayLike
from numpyro.infer import MCMC
from numpyro.infer.autoguide import AutoGuide

from numpyro_ibp.core.checks import check_count, check_positive
from numpyro_ibp.data.joining import cells_at
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.data.sequences import following
from numpyro_ibp.data.tables import Labelled, Labels, Table
from numpyro_ibp.fitting import new_data, resuming
from numpyro_ibp.fitting.placement import Devices
from numpyro_ibp.fitting.plotting import Plots
from numpyro_ibp.models import template_of
from numpyro_ibp.models.priors import Prior
from numpyro_ibp.models.template import Template
from numpyro_ibp.results import (
    external,
    forecast,
    given,
    mixed,
    network,
    new_rows,
    prediction,
    through_model,
)
from numpyro_ibp.results.format import read_fit, write_fit
from numpyro_ibp.results.posterior import Posterior, summarise
from numpyro_ibp.tracing.program import Kwargs, Values, in_turn


def _means(posterior: Posterior) -> Labelled:
    if posterior.labels.schema:
        return mixed.impute(posterior)
    means = network.as_adjacency(posterior, prediction.means(posterior))
    return posterior.labels.on(means, "row", "column")


def _intervals(posterior: Posterior, probability: float) -> tuple[Labelled, Labelled]:
    if posterior.labels.schema:
        return mixed.intervals(posterior, probability)
    both = network.as_adjacency(posterior, prediction.intervals(posterior, probability))
    lower, upper = (posterior.labels.on(x, "row", "column") for x in both)
    return lower, upper


class Fit(Plots):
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

    # Prediction

    def impute(self, site: str | None = None) -> Labelled:
        """The posterior predictive mean of every cell, observed or missing.

        A mixed table comes back as it was, with means or likeliest labels in its missing cells.

        :param site: an observed site of your own model. If Z feeds several matrices, the default
            is a dict of them all, here and in `impute_interval`, `predict` and `sample_predictive`.
        """
        if names := through_model.meant(self._posterior, site):
            return through_model.means(self._posterior, names, np.copy)
        return _means(self._posterior)

    def impute_interval(
        self, probability: float = 0.9, site: str | None = None
    ) -> tuple[Labelled, Labelled]:
        """The lower and upper bounds of each cell's predictive interval, noise included."""
        if names := through_model.meant(self._posterior, site):
            return through_model.intervals(self._posterior, names, prediction.tails(probability))
        return _intervals(self._posterior, probability)

    def forecast(
        self,
        steps: int,
        probability: float = 0.9,
        *,
        exposure: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        covariates: Table | None = None,
    ) -> forecast.Forecast:
        """Under a Markov prior, the rows after the last: their `mean`, `lower` and `upper`.

        The bounds are of predictive intervals, noise included. An index of times is carried on.
        """
        posterior = self._posterior
        if not posterior.ordered:
            raise ValueError('forecast needs rows in order. Fit again with prior="markov".')
        prediction.tails(probability)
        known = {"exposure": exposure, "offset": offset, "covariates": covariates}
        new = self._blank(check_count("steps", steps), known)
        lengths = (self._origin and self._origin.sequences) or (posterior.num_rows,)
        times = following(posterior.labels.rows, lengths[-1], steps)
        ahead = forecast.continued(posterior, new, forecast.PATHS, np.random.default_rng(0), times)
        return forecast.Forecast(_means(ahead), *_intervals(ahead, probability))

    def _blank(self, rows: int, known: Kwargs) -> Observed:
        blank = np.broadcast_to(np.nan, (rows, self._posterior.observed.X.shape[1]))
        return new_data.companions(self._posterior, blank, Labels(), known)

    def predict(
        self, rows: ArrayLike, columns: ArrayLike, site: str | None = None, *, by: str | None = None
    ) -> Labelled:
        """Some cells of `impute()`, without making the whole matrix.

        :param by: "label" or "position". It is needed only for integers that could be either, and
            not in a network, where they are then the nodes' names.
        """
        if names := through_model.meant(self._posterior, site):
            return through_model.at_cells(self._posterior, names, rows, columns, by)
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

        After `fit` those are `X_new`, and any `exposure`, `offset`, `covariates`, `layer` or
        `sequences`.
        """
        if self._parent is not None:
            return self._parent.given(*args, **kwargs)
        whole, summary = self._detailed
        lengths = None
        if whole.sites is None:
            new, lengths = self._given_rows(*args, **kwargs)
        else:
            new = given.given(whole, through_model.run_of(whole), args, kwargs)
        consensus = None if whole.form.transposed else summary.parameters.A
        alignment = new.alignment._replace(consensus=consensus)
        if coarse := None if whole.sites else self._tested.coarse:
            coarse = new_rows.coarse_given(whole, coarse, new.observed, lengths)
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
        sequences: Table | None = None,
    ) -> tuple[Posterior, new_rows.Lengths]:
        known = {"exposure": exposure, "offset": offset, "covariates": covariates}
        new, labels = new_data.read(self._posterior, X_new, layer, known)
        lengths = new_data.lengths(self._posterior, sequences, labels, new.X.shape[0])
        return new_rows.given(self._detailed[0], new, lengths)._replace(labels=labels), lengths

    def transform(
        self,
        X_new: Table,
        *,
        weighted: bool = False,
        exposure: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        covariates: Table | None = None,
        layer: str | None = None,
        sequences: Table | None = None,
    ) -> Labelled:
        """New rows' `assignments` or, if `weighted`, their `weights`. NaN is a missing cell.

        In factor analysis every row has every factor, so the result is always the weights.
        An AnnData is read from the fit's own layer, unless `layer` names another.
        Under a Markov prior the rows are a series, or several `sequences`, and are smoothed.
        """
        known = {"exposure": exposure, "offset": offset, "covariates": covariates}
        new, labels = new_data.read(self._posterior, X_new, layer, known)
        posterior = self._posterior
        lengths = new_data.lengths(posterior, sequences, labels, new.X.shape[0])
        assignments, weights = new_rows.transform(*self._whole, new, lengths)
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
        """The log predictive density of each new row's observed cells, if it brings no feature.

        Each row is scored on its own, whatever the prior.
        """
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

        For a mixed table they are a list of tables. Under a Markov prior, new rows carry the
        series on.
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
            new = self._blank(check_count("num_rows", num_rows), known)
        elif wrong := [name for name, x in known.items() if x is not None]:
            raise ValueError(f"{wrong[0]} is for new rows. Pass num_rows too, or neither.")
        count = check_count("num_draws", num_draws)
        if new is not None and self._posterior.ordered:
            ahead = forecast.continued(self._posterior, new, count, rng)
            draws = prediction.samples(ahead, count, None, rng)
        else:
            draws = prediction.samples(self._posterior, count, new, rng)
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
