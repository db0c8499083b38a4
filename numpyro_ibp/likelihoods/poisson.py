"""Counts with a given rate: Poisson, or negative binomial with variance rate · (1 + φ).

In both, a zero has a log probability proportional to its rate. So the zeros enter only through
sums of rates, and the work follows the cells that are not zero.
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from scipy import sparse, special

from numpyro_ibp.core.axes import ByRow, Features, Matrix, Numbers, Operand, Pair
from numpyro_ibp.core.checks import is_traced
from numpyro_ibp.core.elementary import log1p
from numpyro_ibp.likelihoods.cells import (
    Cells,
    DenseCells,
    Factor,
    Lines,
    Side,
    from_dense,
    from_sparse,
    in_tokens,
)
from numpyro_ibp.likelihoods.conjugate import positive
from numpyro_ibp.likelihoods.rate_ratios import Patterns, Ratios
from numpyro_ibp.process.special import deviance, log_rising_ratio, stirling_error


class Data(NamedTuple):
    counts: Cells  # holds every positive count
    missing: Cells | None  # stores the missing cells
    exposure: Float[Operand, " rows"]
    patterns: Patterns | None = None  # of the covariates

    def at_depths(self, depths: Operand | None) -> "Data":
        """With the rows' depths, as a column, in their exposures."""
        return self if depths is None else self._replace(exposure=self.exposure * depths[:, 0])

    def ratios(self, effects: Operand | None) -> Ratios | None:
        return None if effects is None or self.patterns is None else self.patterns.ratios(effects)

    def costs(self, other: Factor, by_rows: bool, ratios: Ratios | None = None) -> Array:
        """For each slot and line, the rate of its observed cells for a unit of its own value."""
        if ratios:
            return ratios.observed_sums(self.missing, other, by_rows)
        missing = self.missing
        return observed_sums(missing and (missing.rows if by_rows else missing.columns), other)


class Tokens(NamedTuple):
    """The counts, one unit at a time."""

    lines: Lines
    log_factorials: Float[Operand, ""]

    @classmethod
    def of(cls, side: Lines) -> "Tokens":
        total = special.gammaln(np.asarray(side.values) + 1).sum(dtype=float)
        return cls(in_tokens(side), cast(Operand, np.asarray(total, side.values.dtype)))


def split(X: Matrix) -> tuple[sparse.csr_array, sparse.csr_array]:
    """The positive counts, and ones in the missing cells."""
    counts = sparse.csr_array(X, dtype=float, copy=True)
    counts.sum_duplicates()
    missing = counts.copy()
    missing.data = 1.0 * np.isnan(counts.data)
    counts.data = np.nan_to_num(counts.data)
    counts.eliminate_zeros()
    missing.eliminate_zeros()
    return counts, missing


def prepare(
    X: Matrix, exposure: Numbers, complete: bool | None = None, allow_dense: bool = True
) -> Data:
    """Giving `complete` fixes the layout, so that it is the same for every shard."""
    xp: ModuleType = jnp if is_traced(exposure) else np
    by_row = xp.broadcast_to(xp.asarray(exposure, jnp.result_type(float)), X.shape[:1])
    if is_traced(X):
        cells = from_dense(jnp.asarray(X))
        return Data(cells, cells._replace(stored=1 - jnp.asarray(cells.stored)), by_row)
    counts, missing = split(X)
    stored = from_sparse(counts, allow_dense and complete is None)
    if not missing.nnz if complete is None else complete:
        return Data(stored, None, by_row)
    # A mask goes through matrix products, which are a hundred times faster for each cell.
    if complete is None and 50 * missing.nnz > X.shape[0] * X.shape[1]:
        zero = np.zeros((1, 1), by_row.dtype)
        mask = np.zeros(X.shape, by_row.dtype)
        mask[missing.nonzero()] = 1
        return Data(stored, DenseCells(cast(Operand, zero), cast(Operand, mask)), by_row)
    return Data(stored, from_sparse(missing, False), by_row)


def _saddle(x: Array, mean: Array) -> Array:
    # Loader's (2000) form. The plain formula is a difference of terms as large as x log x.
    return -deviance(x, mean) - stirling_error(x) - jnp.log(2 * math.pi * x) / 2


def zero_slope(overdispersion: Numbers | None) -> Array | float:
    """−log P(0) / rate."""
    return 1.0 if overdispersion is None else jnp.log1p(overdispersion) / overdispersion


def log_pmf(x: Numbers, rate: Array, overdispersion: Numbers | None = None) -> Array:
    # Stand-ins keep the gradient finite at a count or a rate of zero.
    count = jnp.where(x > 0, x, 1.0)
    mean = jnp.where((x > 0) & (rate > 0), rate, 1.0)
    if overdispersion is None:
        terms = _saddle(count, mean)
    else:
        size = mean / overdispersion
        both = size + count
        rest = both / (1 + overdispersion)
        terms = _saddle(size, rest) + _saddle(count, rest * overdispersion) - _saddle(both, both)
        terms += jnp.log(size / both)
    terms = jnp.where(rate > 0, terms, -jnp.inf)
    return jnp.where(x > 0, terms, -zero_slope(overdispersion) * rate)


def log_gain(x: Operand, rate: Array, step: Array, overdispersion: Numbers | None) -> Array:
    """What a cell gains when its rate takes a step, beyond what a zero would."""
    if overdispersion is None:
        return x * log1p(step / rate)
    return log_rising_ratio(rate / overdispersion, step / overdispersion, x)


def slope(x: Operand, rate: Array, overdispersion: Numbers | None) -> Array:
    """The derivative of `log_gain`. With overdispersion it is rough, and fit for proposals only."""
    if overdispersion is None:
        return x / rate
    later = log1p(jnp.maximum(x - 1, 0) / (rate / overdispersion + 0.5)) / overdispersion
    return jnp.where(x > 0, 1 / rate + later, 0)


def gamma_log_pdf(shape: Array, scaled: Array) -> Array:
    """The density of log y at y = `scaled`, for y ~ Gamma(shape, 1)."""
    return _saddle(shape, scaled) + jnp.log(shape)


def observed_sums(missing: Side | None, other: Float[Array, "slots _"]) -> Float[Array, "slots _"]:
    """For each slot and line, the sum of `other` over the cells that are not missing."""
    whole = other.sum(1, keepdims=True)
    if missing is None or missing.stored is None:
        return whole
    if not isinstance(missing, Lines):
        return missing.project(1 - missing.stored, other)
    return jnp.maximum(whole - missing.project(missing.stored, other), 0)


def factors(held: Operand, A: Operand, background: Numbers, exposure: Operand) -> Pair:
    """Both factors, with the exposure in the rows' one and the background as a last slot."""
    by_row = jnp.vstack([held.T, jnp.ones(len(held))]) * exposure
    return by_row, jnp.vstack([A, jnp.broadcast_to(background, A.shape[1:])])


def rates(
    side: Side, own: Factor, other: Factor, used: Array | None = None, ratios: Numbers = 1.0
) -> Array:
    """The rate at each positive count, and 1 in the other cells."""
    return jnp.where(side.values > 0, positive(side.product(own, other, used) * ratios), 1)


def row_rates(side: Side, held: Factor, features: Factor) -> Array:
    """`rates` on the rows' side, at a cost that follows the entries of Z that are on."""
    return jnp.where(side.values > 0, positive(side.held_product(held, features)), 1)


def row_log_likelihood(
    data: Data, held: Float[Array, "slots rows"], features: Features, ratios: Ratios | None = None
) -> Callable[[Numbers | None], ByRow]:
    """Each row's, as a function of the overdispersion."""
    side = data.counts.rows
    missing = data.missing and data.missing.rows
    rate = rates(side, held, features, ratios=ratios.cells(side, True) if ratios else 1.0)
    counted = side.values > 0
    whole = (data.costs(features, True, ratios) * held).sum(0)
    cells = observed_sums(missing, jnp.ones_like(features[:1]))[0]
    # In a row with no zeros the difference would be all rounding.
    zeros = jnp.where(side.total(1.0 * counted) < cells, whole - side.total(rate * counted), 0)

    def at(overdispersion: Numbers | None) -> ByRow:
        terms = jnp.where(counted, log_pmf(side.values, rate, overdispersion), 0)
        return side.total(terms) - zero_slope(overdispersion) * zeros

    return at


# Variance rate + variation · rate². A zero's log probability is then not linear in its rate.


def varied_log_pmf(x: Numbers, rate: Array, variation: Numbers) -> Array:
    rate = positive(rate)
    return log_pmf(x, rate, jnp.maximum(variation * rate, 1e-20))


def varied_gain(x: Operand, rate: Array, step: Array, variation: Numbers) -> Array:
    """All that a cell gains when its rate takes a step, in a form in which nothing cancels."""
    size = 1 / variation
    return x * log1p(step / rate * size / (rate + size + step)) - size * log1p(step / (rate + size))
