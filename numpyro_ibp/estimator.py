"""A scikit-learn transformer over `fit`. It needs the `sklearn` extra."""

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, check_non_negative, validate_data

from numpyro_ibp.data.containers import check_storage, unmasked
from numpyro_ibp.data.joining import in_columns
from numpyro_ibp.data.tables import Table, is_anndata, read_table
from numpyro_ibp.families.probit import Bernoulli
from numpyro_ibp.fitting.fit import fit
from numpyro_ibp.fitting.placement import Devices
from numpyro_ibp.models import TEMPLATES, template_of
from numpyro_ibp.models.priors import Prior
from numpyro_ibp.models.template import Template

__all__ = ["IBPTransformer"]


class IBPTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Latent features, however many the data has. The parameters are those of `numpyro_ibp.fit`.

    :ivar components_: (n_components_, n_features_in_), the features.
    :ivar n_components_: how many were found.
    :ivar fit_: the whole `Fit`.

    >>> rng = np.random.default_rng(0)
    >>> X = (rng.random((100, 2)) < 0.3) @ rng.normal(size=(2, 36)) + rng.normal(0, 0.3, (100, 36))
    >>> IBPTransformer().fit_transform(X).shape
    (100, 2)
    """

    def __init__(
        self,
        model: str | Template = "gaussian",
        method: str = "gibbs",
        *,
        prior: Prior = "ibp",
        num_features: int | None = None,
        truncation: int | None = None,
        max_truncation: int = 128,
        num_warmup: int | None = None,
        num_samples: int | None = None,
        num_chains: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
        devices: Devices = None,
        max_memory: float | None = None,
        noise: str | None = None,
        loadings: str | None = None,
        correlated: bool | None = None,
        overdispersed: bool | None = None,
        depths: bool | None = None,
        batch_size: int | None = None,
        beam_width: int | None = None,
        power: float | None = None,
        nonnegative: bool | None = None,
        kinds: object = None,
        directed: bool | None = None,
        layer: str | None = None,
    ) -> None:
        self.model = model
        self.method = method
        self.prior = prior
        self.num_features = num_features
        self.truncation = truncation
        self.max_truncation = max_truncation
        self.num_warmup = num_warmup
        self.num_samples = num_samples
        self.num_chains = num_chains
        self.random_state = random_state
        self.devices = devices
        self.max_memory = max_memory
        self.noise = noise
        self.loadings = loadings
        self.correlated = correlated
        self.overdispersed = overdispersed
        self.batch_size = batch_size
        self.beam_width = beam_width
        self.power = power
        self.nonnegative = nonnegative
        self.depths = depths
        self.kinds = kinds
        self.directed = directed
        self.layer = layer

    def _validated(self, X: Table, reset: bool = False) -> Table:
        if not (template := template_of(self.model)).reads_matrix:  # it checks its own containers
            if reset and len(getattr(X, "shape", ())) == 2 and not is_anndata(X):
                validate_data(self, X, skip_check_array=True)
            return X
        absent = template.family.absent
        values, labels = read_table("X", X, absent, self.layer if reset or is_anndata(X) else None)
        check_storage("X", values, absent)
        formats = ("csr", "csc", "coo")
        values = check_array(
            unmasked(values), formats, ensure_all_finite="allow-nan", estimator=self, input_name="X"
        )
        if self.__sklearn_tags__().input_tags.positive_only:
            check_non_negative(np.nan_to_num(values.data if issparse(values) else values), "X")
        named = labels.kind not in (None, "xarray") and not is_anndata(X)
        if reset:
            self._labels = labels
        elif not (
            named and hasattr(self, "feature_names_in_")
        ):  # else scikit-learn compares the names
            values, _ = in_columns("X", values, labels, self._labels)
        validate_data(self, X if named else values, reset=reset, skip_check_array=True)
        return values

    def fit(self, X: Table, y: object = None) -> "IBPTransformer":
        options = {k: x for k, x in self.get_params(deep=False).items() if x is not None}
        if template_of(self.model).reads_matrix:  # the layer has been read by then
            options.pop("layer", None)
        seed = options.pop("random_state", None)
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        self.fit_ = fit(self._validated(X, reset=True), **options, seed=seed, progress_bar=False)
        self.components_ = np.asarray(self.fit_.features)
        self.n_components_ = self._n_features_out = self.fit_.num_features
        return self

    def transform(self, X: Table) -> np.ndarray:
        """How much of each feature each row has: for binary features, the probability."""
        check_is_fitted(self)
        return np.asarray(self.fit_.transform(self._validated(X), weighted=True))

    def inverse_transform(self, X: Table) -> np.ndarray:
        """The mean of the rows that have these amounts of the features."""
        check_is_fitted(self)
        if self.fit_.kinds:
            raise ValueError(
                "The labels and numbers of a mixed table make no one matrix of means. Use "
                "fit_.given(X).impute()."
            )
        weights = check_array(X, ensure_min_features=0)
        if weights.shape[1] != self.n_components_:
            raise ValueError(
                f"X must have the {self.n_components_} columns that transform gives, but has "
                f"{weights.shape[1]}."
            )
        law = self.fit_._posterior.form.law
        given = self.fit_._summary.parameters
        predictor = weights @ self.components_ + np.asarray(self.fit_.offset)
        if not law.coupled:
            return law.mean(predictor, given)
        location, scale = self.fit_._posterior.units  # those of a network's weights
        return np.asarray(location + scale * law.mean((predictor - location) / scale, given))

    def score_samples(self, X: Table) -> np.ndarray:
        """The log predictive density of each row."""
        check_is_fitted(self)
        return np.asarray(self.fit_.score(self._validated(X)))

    def score(self, X: Table, y: object = None) -> float:
        return float(self.score_samples(X).mean())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        family = getattr(TEMPLATES.get(self.model, self.model), "family", None)
        tags.input_tags.positive_only = isinstance(family, Bernoulli) or bool(
            family and family.counts
        )
        tags.input_tags.pairwise = bool(family and family.coupled)
        return tags
