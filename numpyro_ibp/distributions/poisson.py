"""`PoissonFactors`, the factor likelihood for counts."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.core.checks import check_between, check_positive, is_traced
from numpyro_ibp.distributions.arguments import as_array, check_key
from numpyro_ibp.distributions.factors import CellsOrMissing, Factors
from numpyro_ibp.likelihoods import poisson
from numpyro_ibp.likelihoods.rate_ratios import Patterns


class PoissonFactors(Factors):
    """Counts with rate exposure · ((Z ⊗ weights) A + background), as one event (rows, columns).

    A NaN in the observed value is a missing cell. A SciPy sparse value is never made dense.

    :param Z: (rows, slots): which rows hold which features.
    :param A: (slots, columns): the features, which are not negative.
    :param background: a positive rate in every row; one number, or one for each column.
    :param weights: how much of each feature a row holds; broadcasts to (rows, slots).
    :param exposure: a known positive factor; one number, or one for each row.
    :param overdispersion: φ > 0 makes the counts negative binomial, with variance rate · (1 + φ).

    >>> PoissonFactors([[1], [0]], [[2.0, 3.0]], 0.5, exposure=[1, 4]).mean.tolist()
    [[2.5, 3.5], [2.0, 2.0]]
    """

    pytree_data_fields = ("exposure", "overdispersion", "row_factor")
    support = CellsOrMissing(lambda x: (x >= 0) & (x < np.inf) & (x == x.round()), discrete=True)

    def __init__(
        self,
        Z: ArrayLike,
        A: ArrayLike,
        background: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        exposure: ArrayLike = 1.0,
        overdispersion: ArrayLike | None = None,
        validate_args: bool | None = None,
    ) -> None:
        background = as_array(background)
        self.exposure = as_array(exposure)
        self.overdispersion = None if overdispersion is None else as_array(overdispersion)
        self.row_factor: Array | None = None  # the rows' depths, which the template alone sets
        check_positive("background", background)
        check_positive("exposure", self.exposure)
        for name, factor in (("A", A), ("weights", weights)):
            if factor is not None:
                check_between(name, factor, 0, np.inf)
        if overdispersion is not None:
            check_positive("overdispersion", self.overdispersion)
        super().__init__(Z, A, weights, background, validate_args, background=background)
        # In a sharded run, Z has rows of padding that the traced stand-in for the exposure lacks.
        rows = self.exposure.shape[:1] if is_traced(self.exposure) else self.event_shape[:1]
        for name, allowed in (("exposure", [(), rows]), ("overdispersion", [()])):
            if (shape := np.shape(getattr(self, name))) not in allowed:
                raise ValueError(f"{name} must have a shape in {allowed}, but has shape {shape}.")

    @property
    def background(self) -> Array:
        return self.offset

    def predictor(self) -> Array:
        depth = 1 if self.row_factor is None else self.row_factor
        return (
            jnp.atleast_1d(self.exposure)[..., None]
            * depth
            * jnp.exp(self._known())
            * self._linear()
        )

    @property
    def mean(self) -> Array:
        return self.predictor()

    @property
    def variance(self) -> Array:
        return self.mean * (1 if self.overdispersion is None else 1 + self.overdispersion)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        gamma_key, key = jax.random.split(check_key(key))
        rate = jnp.broadcast_to(self.mean, self.shape(sample_shape))
        if self.overdispersion is not None:
            rate = self.overdispersion * jax.random.gamma(gamma_key, rate / self.overdispersion)
        return jax.random.poisson(key, rate)

    def _cells(self, value: Array, predictor: Array) -> Array:
        return poisson.log_pmf(value, predictor, self.overdispersion)

    def _sparse_rows(self, value: Matrix) -> Array:
        if np.ndim(self.offset) > 1:
            raise ValueError("Sparse counts need a background that is the same in every row.")
        data = poisson.prepare(value, self.exposure).at_depths(self.row_factor)
        if self.covariates is not None:
            data = data._replace(patterns=Patterns.of(self.covariates))
        factors = poisson.factors(self._held(), self.A, self.offset, data.exposure)
        return poisson.row_log_likelihood(data, *factors, data.ratios(self.effects))(
            self.overdispersion
        )
