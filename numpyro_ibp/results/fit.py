"""`Fit`, the result of `fit`."""

import os
from typing import Any

import jax
import numpy as np
from scipy import sparse

from numpyro_ibp import archive, data
from numpyro_ibp.checks import check_count
from numpyro_ibp.models.counts import checked_exposure
from numpyro_ibp.results import export, external, new_rows, plots, prediction, resuming, storage
from numpyro_ibp.results.diagnostics import Diagnostics, diagnose
from numpyro_ibp.results.posterior import Posterior, summarise


class Fit:
    """A posterior, summarised in X's units: the predictor is about `weights @ features + offset`.

    If X was a DataFrame, arrays that run along its rows or columns carry their labels.

    :ivar features: (features, columns). Those that exist with probability above ½, commonest first.
    :ivar existence: (features,). That probability.
    :ivar assignments: (rows of Z, features). The probability that a row holds a feature.
    :ivar weights: (rows, features). How much of each feature a row of X has, on average.
    :ivar offset: (columns,). The predictor of a row that holds no feature.
    :ivar noise_scale: the noise's standard deviation, perhaps for each column; None without noise.
    :ivar overdispersion: of counts, if it was learned; else None.
    :ivar item_assignments: (columns, features), for ratings; else None.
    :ivar row_offset: (rows,). Each person's bias, for ratings; else None.
    :ivar traces: the feature count, the densities and each scalar site, as (chains, iterations).
        They are those of the standardised data.
    :ivar truncation: the number of slots that the run ended with.
    :ivar columns: a DataFrame's column labels; else None.
    """

    def __init__(self, posterior: Posterior, origin: storage.Origin | None = None) -> None:
        self._posterior, self._origin = posterior, origin
        self._summary = summary = summarise(posterior)
        (location, scale), form, values = posterior.units, posterior.form, summary.values
        labels = posterior.labels or data.Labels(None, None)
        self._index, self.columns = labels.rows, labels.columns
        held, features, offset = summary.held, values["A"], values["offset"]
        if form.transposed:
            held, features, offset = features.T, held.T, values["row_offset"]

        self.features = self._frame(features * scale, None, self.columns)
        self.existence: np.ndarray = summary.existence
        self._holders = self.columns if form.transposed else self._index
        self.assignments = self._frame(summary.assignments, self._holders)
        self.weights = self._frame(held, self._index)
        self.offset = self._frame(location + scale * offset, self.columns)
        self.noise_scale = self.overdispersion = self.item_assignments = self.row_offset = None
        if form.observation == "poisson" and "spread" in values:
            self.overdispersion = float(values["spread"])
        elif "spread" in values:
            noise = scale * (
                np.ravel(values["spread"]) if np.ndim(values["spread"]) else values["spread"]
            )
            self.noise_scale = self._frame(noise, self.columns) if np.ndim(noise) else float(noise)
        if form.ratings:
            self.item_assignments = self._frame(summary.columns_held.T, self.columns)
            self.row_offset = self._frame(scale * values["row_offset"], self._index)
        chains, self.truncation = posterior.chains, posterior.truncation
        self.traces = {k: np.array([chain.traces[k] for chain in chains]) for k in chains[0].traces}

    @staticmethod
    def _frame(values: np.ndarray, index: Any, columns: Any = None) -> Any:
        if index is None and columns is None:
            return values
        pandas = export.optional("pandas", "pandas")
        if values.ndim == 1:
            return pandas.Series(values, index)
        return pandas.DataFrame(values, index, columns)

    @classmethod
    def from_mcmc(cls, mcmc: Any, *args: Any, **kwargs: Any) -> "Fit":
        """From a finished `MCMC` run of any factor model, given the model's arguments."""
        if getattr(mcmc, "last_state", None) is None:
            raise ValueError("mcmc must be a numpyro.infer.MCMC that has run. Call its run first.")
        draws = mcmc.get_samples(group_by_chain=True)
        return cls(external.from_draws(mcmc.sampler.model, draws, args, kwargs))

    @classmethod
    def from_svi(cls, guide: Any, params: dict[str, Any], *args: Any, **kwargs: Any) -> "Fit":
        """From 100 draws of a trained autoguide, given its parameters and the model's arguments."""
        draws = guide.sample_posterior(
            jax.random.key(0), params, *args, sample_shape=(1, 100), **kwargs
        )
        return cls(external.from_draws(guide.model, draws, args, kwargs))

    # Summaries

    @property
    def num_features(self) -> int:
        return len(self.features)

    def num_features_posterior(self) -> np.ndarray:
        """Entry k is the probability of k slots in use, counting passing one-row features."""
        counts = self.traces["num_features"].ravel()
        return np.bincount(counts, minlength=self.truncation + 1) / len(counts)

    def feature_interval(self, probability: float = 0.9) -> tuple[Any, Any]:
        """The lower and upper credible bounds of `features`, given that each exists."""
        levels, (members, draws) = prediction.tails(probability), self._posterior.agreeing()
        found = np.stack(
            [self._posterior.features_in(m, d) for m, d in zip(members.T, draws, strict=True)]
        )
        bounds = np.empty((2, *found.shape[1:]))
        for k, member in enumerate(members):
            bounds[:, k] = np.quantile(found[member != 0, k], levels, axis=0)
        return self._frame(bounds[0], None, self.columns), self._frame(
            bounds[1], None, self.columns
        )

    def best_assignments(self) -> Any:
        """The binary Z, over the aligned features, with the fewest expected wrong entries."""
        best = self._summary.assignments * self.existence > 0.5
        return self._frame(best.astype(np.int32), self._holders)

    def diagnostics(self) -> Diagnostics:
        """R-hat, effective sample sizes, the chains' agreement, and any problems in words."""
        grown = self._origin and not self._origin.fixed_truncation
        return diagnose(self._posterior, "max_truncation" if grown else "truncation")

    def to_arviz(self, pointwise: str | None = "cell") -> Any:
        """The kept draws, with a log likelihood for each "cell", each "row", or none."""
        return export.to_arviz(self._posterior, pointwise)

    def __repr__(self) -> str:
        (rows, columns), found = self._posterior.X.shape, self.diagnostics()
        how = f"{self._origin.model} by {self._origin.method}: " if self._origin else ""
        noise = "" if self.noise_scale is None else f", noise scale {np.mean(self.noise_scale):.3g}"
        health = "see diagnostics() for problems" if found.problems else "no problem found"
        return (
            f"Fit({how}{self.num_features} features of {rows} rows and {columns} columns{noise}; "
            f"{len(found.agreeing_chains)} of {found.num_chains} chains agree, {health})"
        )

    # Prediction

    def impute(self) -> Any:
        """The posterior predictive mean of every cell, observed or missing."""
        return self._frame(prediction.means(self._posterior), self._index, self.columns)

    def impute_interval(self, probability: float = 0.9) -> tuple[Any, Any]:
        """The lower and upper bounds of each cell's predictive interval, noise included."""
        lower, upper = prediction.intervals(self._posterior, probability)
        return tuple(self._frame(x, self._index, self.columns) for x in (lower, upper))

    def predict(self, rows: Any, columns: Any) -> np.ndarray:
        """`impute()[rows, columns]`, by position, without making the whole matrix."""
        both = np.broadcast_arrays(rows, columns)
        for name, index, size in zip(
            ("rows", "columns"), both, self._posterior.X.shape, strict=True
        ):
            if index.size and (
                index.dtype.kind not in "iu" or index.min() < 0 or index.max() >= size
            ):
                raise ValueError(f"{name} must be positions: integers from 0 to {size - 1}.")
        i, j = (index.ravel().astype(int) for index in both)
        return prediction.means_at(self._posterior, i, j).reshape(both[0].shape)

    def _exposure(self, exposure: Any, rows: int) -> np.ndarray:
        if exposure is None and self._posterior.exposure is not None:
            raise ValueError("The fit had exposures, so new rows need them too. Pass exposure.")
        if exposure is not None and self._posterior.form.observation != "poisson":
            raise ValueError("exposure is for counts alone. Leave it out.")
        return checked_exposure(exposure, rows)

    def _read(self, X_new: Any, exposure: Any) -> tuple[Any, np.ndarray, Any]:
        form, width = self._posterior.form, self._posterior.X.shape[1]
        X, labels = data.as_matrix("X_new", data.in_columns("X_new", X_new, self.columns), True)
        if X.shape[1] != width:
            raise ValueError(f"X_new must have the fit's {width} columns, but has {X.shape[1]}.")
        if form.ratings:
            X = data.as_ratings("X_new", X)
        elif form.observation == "poisson":
            X = sparse.csr_array(X)
            data.check_counts("X_new", X)
        elif sparse.issparse(X):
            X = X.toarray()
        if form.observation in ("probit", "logistic"):
            data.check_binary("X_new", X)
        return (
            self._posterior.units.remove(X),
            self._exposure(exposure, X.shape[0]),
            labels and labels.rows,
        )

    def transform(self, X_new: Any, *, weighted: bool = False, exposure: Any = None) -> Any:
        """New rows' `assignments` or, if `weighted`, their `weights`. NaN is a missing cell.

        In factor analysis every row has every factor, so the result is always the weights.
        """
        X, exposure, index = self._read(X_new, exposure)
        found, form = (
            new_rows.transform(self._posterior, self._summary, X, exposure),
            self._posterior.form,
        )
        weighted = form.transposed or (weighted and bool(form.weights))
        return self._frame(found.weights if weighted else found.assignments, index)

    def score(self, X_new: Any, *, exposure: Any = None) -> Any:
        """The log predictive density of each new row's observed cells, if it brings no feature."""
        X, exposure, index = self._read(X_new, exposure)
        return self._frame(new_rows.score(self._posterior, X, exposure), index)

    def sample_predictive(
        self,
        num_draws: int = 1,
        *,
        num_rows: int | None = None,
        exposure: Any = None,
        seed: int = 0,
    ) -> np.ndarray:
        """(draws, rows, columns): replicates of X, or new rows, which may bring new features."""
        rng = np.random.default_rng(check_count("seed", seed, minimum=0))
        if num_rows is not None:
            exposure = self._exposure(exposure, check_count("num_rows", num_rows))
        elif exposure is not None:
            raise ValueError("exposure is for new rows. Pass num_rows too, or leave it out.")
        count = check_count("num_draws", num_draws)
        return prediction.samples(self._posterior, count, num_rows, exposure, rng)

    def covariance(self) -> Any:
        """The posterior mean of the covariance between the columns of a new row."""
        return self._frame(prediction.covariance(self._posterior), self.columns, self.columns)

    def covariance_interval(self, probability: float = 0.9) -> tuple[Any, Any]:
        """The lower and upper credible bounds of each entry of the covariance."""
        lower, upper = prediction.covariance(self._posterior, probability)
        return tuple(self._frame(x, self.columns, self.columns) for x in (lower, upper))

    # Plots. Each returns its axes.

    def plot_assignments(self, ax: Any = None) -> Any:
        """`assignments`, with the features in the left-ordered form of `best_assignments()`."""
        what = "column of X" if self._posterior.form.transposed else "row"
        best = np.asarray(self.best_assignments())
        return plots.assignments(ax, self._summary.assignments, best, self._holders, what)

    def plot_features(
        self, axes: Any = None, *, image_shape: Any = None, top: int = 8, max_features: int = 32
    ) -> Any:
        """A feature on each axes: as an image of this shape, or as its `top` largest columns."""
        values, shares = np.asarray(self.features), self._summary.assignments.mean(0)
        return plots.features(axes, values, shares, self.columns, image_shape, top, max_features)

    def plot_num_features(self, axes: Any = None) -> Any:
        """The number of slots in use: its trace on one axes, and its histogram on another."""
        return plots.num_features(axes, self.traces["num_features"])

    def plot_covariance(self, ax: Any = None) -> Any:
        return plots.covariance(ax, np.asarray(self.covariance()), self.columns)

    # Keeping it

    def save(self, path: str | os.PathLike) -> None:
        """Write one file at exactly this path. It holds the data too."""
        archive.write(path, "fit", storage.to_content(self._posterior, self._origin))

    @classmethod
    def load(cls, path: str | os.PathLike) -> "Fit":
        """Raises `ValueError` if the file is damaged, foreign, or of a newer format."""
        return archive.read(path, "fit", lambda content: cls(*storage.from_content(content)))

    def resume(
        self,
        num_samples: int = 500,
        *,
        prior: Any = None,
        devices: Any = None,
        progress_bar: bool = True,
    ) -> "Fit":
        """A new fit, with so many more iterations of each chain.

        :param prior: the original function, if the prior was one and this fit was loaded.
        :param devices: as in `fit`.
        """
        count = check_count("num_samples", num_samples)
        return Fit(
            *resuming.resume(self._posterior, self._origin, count, prior, devices, progress_bar)
        )
