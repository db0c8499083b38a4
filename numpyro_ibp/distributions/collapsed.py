"""The linear-Gaussian likelihood with its features integrated out."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.batch_util import promote_batch_shape
from numpyro.distributions.util import validate_sample

from numpyro_ibp.core.axes import Shape
from numpyro_ibp.core.checks import check_count, check_positive
from numpyro_ibp.data.containers import as_data
from numpyro_ibp.data.tables import Table
from numpyro_ibp.distributions.arguments import as_array, check_key, with_steps
from numpyro_ibp.distributions.factors import Factors
from numpyro_ibp.likelihoods import collapsed
from numpyro_ibp.likelihoods.cells import dot


class CollapsedGaussian(Distribution):
    """X = Z A + Gaussian noise, with A ~ Normal(0, feature_scale) integrated out.

    The columns of X are independent, each with covariance feature_scale² Z Zᵀ + noise_scale² I.
    A NaN in the observed value is a missing cell, and is integrated out too.

    :param Z: (rows, slots): which rows hold which features.
    :param noise_scale: the noise's standard deviation, the same in every cell.
    :param feature_scale: the standard deviation of an entry of A.
    :param num_columns: of X. Only drawing needs it; without it the event shape is (rows, 1), and
        the density takes any number of columns.

    >>> from numpyro_ibp import CollapsedGaussian
    >>> CollapsedGaussian([[1, 1], [0, 1]], noise_scale=1.0, feature_scale=2.0).variance.tolist()
    [[9.0], [5.0]]
    """

    arg_constraints = {"noise_scale": constraints.positive, "feature_scale": constraints.positive}
    pytree_data_fields = ("Z", "noise_scale", "feature_scale")
    pytree_aux_fields = ("num_columns", "rank_of_Z")
    reparametrized_params = ["noise_scale", "feature_scale"]
    support = Factors.support

    def __init__(
        self,
        Z: ArrayLike,
        noise_scale: ArrayLike,
        feature_scale: ArrayLike,
        *,
        num_columns: int | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.Z, *scales = map(as_array, (Z, noise_scale, feature_scale))
        self.noise_scale, self.feature_scale = scales
        self.rank_of_Z = np.ndim(self.Z)
        if len(shape := np.shape(self.Z)) < 2:
            raise ValueError(f"Z must have shape (..., rows, slots), but got {shape}.")
        for name, scale in zip(self.arg_constraints, scales, strict=True):
            check_positive(name, scale)
            # A vector would pass for one scale a column, and silently make a batch instead.
            if np.ndim(scale) > len(shape) - 2:
                raise ValueError(
                    f"{name} must be one number for each matrix in Z, but has shape "
                    f"{np.shape(scale)}. For a scale that varies over X, use GaussianFactors."
                )
        self.num_columns = None if num_columns is None else check_count("num_columns", num_columns)
        batch_shape = np.broadcast_shapes(shape[:-2], *map(np.shape, scales))
        super().__init__(batch_shape, (shape[-2], num_columns or 1), validate_args=validate_args)

    def _scales(self) -> list[Array]:
        return [jnp.expand_dims(x, (-2, -1)) for x in (self.noise_scale, self.feature_scale)]

    @property
    def mean(self) -> Array:
        return jnp.zeros(self.shape())

    @property
    def variance(self) -> Array:
        noise, feature = self._scales()
        held = jnp.square(jnp.asarray(self.Z, float)).sum(-1, keepdims=True)
        return jnp.broadcast_to(noise**2 + feature**2 * held, self.shape())

    def sample(self, key: Array | None, sample_shape: Shape = ()) -> Array:
        if self.num_columns is None:
            raise ValueError(
                "Z does not say how many columns X has. To draw X, pass num_columns to "
                "CollapsedGaussian."
            )
        noise, feature = self._scales()
        *batch, rows, columns = self.shape(sample_shape)
        draws = jax.random.normal(check_key(key), (*batch, rows + np.shape(self.Z)[-1], columns))
        signal = dot(jnp.asarray(self.Z, float), draws[..., rows:, :])
        return feature * signal + noise * draws[..., :rows, :]

    def check_value(self, value: ArrayLike) -> None:
        """Require a matrix with Z's rows, which NumPyro would otherwise broadcast."""
        shape = np.shape(value)
        rows = self.event_shape[0]
        if len(shape) < 2 or shape[-2:] != (rows, self.num_columns or shape[-1]):
            raise ValueError(
                f"CollapsedGaussian needs a value of shape (..., {rows}, "
                f"{self.num_columns or 'columns'}), with a row for each row of Z, but got {shape}."
            )

    def log_prob(self, value: Table) -> Array:
        return self._log_prob(as_array(as_data("value", value)))

    @validate_sample
    def _log_prob(self, X: Array) -> Array:
        self.check_value(X)
        Z, *scales = (jnp.asarray(x, float) for x in (self.Z, self.noise_scale, self.feature_scale))
        if X.ndim == 2 and not self.batch_shape:
            return collapsed.log_marginal(Z, X, *scales)
        each = jnp.vectorize(collapsed.log_marginal, signature="(n,k),(n,d),(),()->()")
        return each(Z, X, *scales)


@promote_batch_shape.register
def _(fn: CollapsedGaussian) -> Distribution:
    return with_steps(fn, {"Z": 2, "noise_scale": 0, "feature_scale": 0})
