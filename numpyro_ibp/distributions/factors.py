"""Factor likelihoods. `IBPGibbs` recognises them, and runs their tuned updates.

This file has what they share, and the Gaussian one.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.batch_util import promote_batch_shape
from numpyro.distributions.util import validate_sample
from scipy import sparse

from numpyro_ibp.core.axes import Matrix, Shape
from numpyro_ibp.core.checks import check_positive
from numpyro_ibp.data.containers import as_data, densified
from numpyro_ibp.distributions.arguments import as_array, check_event_shape, check_key, with_steps
from numpyro_ibp.likelihoods import gaussian
from numpyro_ibp.likelihoods.cells import dot


class CellsOrMissing(constraints.Constraint):
    """A matrix whose cells pass a test, or are NaN to mark them missing."""

    event_dim = 2

    def __init__(self, test: Callable[[Matrix], Array], discrete: bool = False) -> None:
        self._test = test
        self._discrete = discrete

    @property
    def is_discrete(self) -> bool:
        return self._discrete

    def __call__(self, x: Matrix) -> Array:
        x = x.tocoo().data[None] if sparse.issparse(x) else x
        return (self._test(x) | (x != x)).all((-2, -1))

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.zeros_like(prototype)

    def tree_flatten(self) -> tuple[tuple[()], tuple[tuple[()], dict[str, object]]]:
        return (), ((), {"_test": self._test, "_discrete": self._discrete})


def _product_shape(Z: Array, A: Array, **cellwise: ArrayLike) -> tuple[int, ...]:
    """The shape of Z @ A, broadcast with the arguments that apply cell by cell."""
    left, right = np.shape(Z), np.shape(A)
    if len(left) < 2 or len(right) < 2 or left[-1] != right[-2]:
        raise ValueError(
            "Z must have shape (..., rows, slots) and A shape (..., slots, columns), with the "
            f"same number of slots, but got {left} and {right}."
        )
    shape = (*np.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])
    for name, value in cellwise.items():
        shape = _broadcast_matrix(name, value, shape, "(rows, columns)")
    return shape


def _broadcast_matrix(name: str, value: ArrayLike, shape: Shape, axes: str) -> Shape:
    try:
        wide = np.broadcast_shapes(np.shape(value), shape)
    except ValueError:
        wide = ()
    if wide[-2:] != shape[-2:]:
        raise ValueError(
            f"{name} must broadcast to {axes} = {shape}, but has shape {np.shape(value)}."
        )
    return wide


class Factors(Distribution):
    """A law for a matrix whose cells are independent given (Z ⊗ weights) A + offset.

    A subclass supplies `_cells`, the log density of each cell given that predictor.
    """

    pytree_data_fields: tuple[str, ...] = ("Z", "A", "weights", "offset", "covariates", "effects")
    pytree_aux_fields = ("rank_of_Z",)  # as it was built, which shows what `scan` has added
    has_rsample = False
    support = CellsOrMissing(lambda x: abs(x) < np.inf)
    _absent = 0.0  # a cell that a sparse matrix lacks

    def __init__(
        self,
        Z: ArrayLike,
        A: ArrayLike,
        weights: ArrayLike | None,
        offset: ArrayLike,
        validate_args: bool | None,
        **cellwise: ArrayLike,
    ) -> None:
        self.Z, self.A, self.offset = map(as_array, (Z, A, offset))
        self.rank_of_Z = np.ndim(self.Z)
        self.covariates: Array | None = None
        self.effects: Array | None = None
        self.weights = None if weights is None else as_array(weights)
        shape = _product_shape(self.Z, self.A, **cellwise, offset=self.offset)
        batch_shape = shape[:-2]
        if self.weights is not None:
            wide = _broadcast_matrix("weights", self.weights, np.shape(self.Z), "(rows, slots)")
            batch_shape = np.broadcast_shapes(batch_shape, wide[:-2])
        super().__init__(batch_shape, shape[-2:], validate_args=validate_args)

    def _held(self) -> Array:
        return jnp.asarray(self.Z, float) * (1.0 if self.weights is None else self.weights)

    def _features(self) -> Array:
        return self.A

    def _known(self) -> Array | float:
        """What the covariates add. The templates alone set them."""
        if self.covariates is None or self.effects is None:
            return 0.0
        known = dot(self.covariates, self.effects)
        return known.mT if np.ndim(self.offset) == 2 else known  # as in factor analysis

    def _linear(self) -> Array:
        return jnp.broadcast_to(dot(self._held(), self._features()) + self.offset, self.shape())

    def predictor(self) -> Array:
        return self._linear() + self._known()

    def _cells(self, value: Array, predictor: Array) -> Array:
        raise NotImplementedError

    def _stand_in(self) -> ArrayLike:
        """A value of finite density, for the missing cells."""
        return 0

    def densified(self, value: Matrix) -> np.ndarray:
        return densified(value, self._absent)

    def _sparse_rows(self, value: Matrix) -> Array:
        """The log density of each row of a sparse matrix."""
        return self.cell_log_prob(value.toarray()).sum(-1)

    def cell_log_prob(self, value: Matrix) -> Array:
        """The log density of each cell; zero where it is missing.

        For a sparse matrix the cells of each row are summed, into one column.
        """
        value = as_data("value", value, self._absent)
        check_event_shape(self, value, "(rows, columns)")
        if sparse.issparse(value):
            if self.batch_shape:
                raise ValueError("A batch of factors needs dense data. Use jax.vmap instead.")
            return self._sparse_rows(value)[:, None]
        observed = ~jnp.isnan(value)
        # NaN must go before any arithmetic, or it would reach the gradient.
        value = jnp.where(observed, jnp.asarray(value, float), self._stand_in())
        return jnp.where(observed, self._cells(value, self.predictor()), 0)

    def terms_along(self, value: Matrix, axis: int) -> Array:
        """`cell_log_prob`, but a sparse matrix's sums keep this axis apart, if the law can."""
        return self.cell_log_prob(value)

    def log_prob(self, value: Matrix) -> Array:
        return self._log_prob(as_data("value", value, self._absent))

    @validate_sample
    def _log_prob(self, value: Matrix) -> Array:
        return self.cell_log_prob(value).sum((-2, -1))


@promote_batch_shape.register
def _(fn: Factors) -> Distribution:
    vectors = ("exposure", "row_offset")
    return with_steps(fn, {k: 2 - (k in vectors) for k in fn.gather_pytree_data_fields()})


class GaussianFactors(Factors):
    """X = (Z ⊗ weights) A + offset + Gaussian noise, as one event of shape (rows, columns).

    A NaN in the observed value is a missing cell, and adds nothing to the density.

    :param Z: (rows, slots): which rows hold which features.
    :param A: (slots, columns): the features.
    :param noise_scale: the noise's standard deviation; broadcasts to (rows, columns).
    :param weights: how much of each feature a row holds; broadcasts to (rows, slots).
    :param offset: added to every row; broadcasts to (rows, columns).

    >>> GaussianFactors([[1], [0]], [[2.0, 3.0]], 0.5, offset=1.0).mean.tolist()
    [[3.0, 4.0], [1.0, 1.0]]
    """

    arg_constraints = {"noise_scale": constraints.positive}
    reparametrized_params = ["noise_scale"]
    pytree_data_fields: tuple[str, ...] = ("noise_scale",)
    has_rsample = True

    def __init__(
        self,
        Z: ArrayLike,
        A: ArrayLike,
        noise_scale: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        offset: ArrayLike = 0.0,
        validate_args: bool | None = None,
    ) -> None:
        self.noise_scale = as_array(noise_scale)
        check_positive("noise_scale", self.noise_scale)
        super().__init__(Z, A, weights, offset, validate_args, noise_scale=self.noise_scale)

    @property
    def mean(self) -> Array:
        return self.predictor()

    @property
    def variance(self) -> Array:
        return jnp.broadcast_to(jnp.square(self.noise_scale), self.shape())

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        noise = jax.random.normal(check_key(key), self.shape(sample_shape))
        return self.mean + self.noise_scale * noise

    def _cells(self, value: Array, predictor: Array) -> Array:
        return gaussian.log_density((value - predictor) ** 2, jnp.ones(()), self.noise_scale)


class SparseFactors(GaussianFactors):
    """X = (Z ⊗ weights)(A ⊗ Yᵀ) + offset + noise, where Y says which columns hold each feature."""

    pytree_data_fields = ("Y",)

    def __init__(self, Z: Array, A: Array, noise: Array, V: Array, Y: Array, offset: Array) -> None:
        self.Y = Y
        super().__init__(Z, A, noise, weights=V, offset=offset)

    def _features(self) -> Array:
        return self.A * jnp.swapaxes(self.Y, -2, -1)
