"""Pairs of priors for `ascent`, each with a start from X's leading singular vectors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from numpyro_ibp.core.axes import Matrix as Cells
from numpyro_ibp.search import sides
from numpyro_ibp.search.ascent import Ascent, centred
from numpyro_ibp.search.score import Matrix
from numpyro_ibp.search.sides import Side
from numpyro_ibp.search.spectral import leading, promax, sparse_rotation
from numpyro_ibp.search.start import Outline, Start, sample_of

# Weights and loadings, each with the slots on its first axis.
Begin = Callable[[np.random.Generator, Cells, int], tuple[Matrix, Matrix]]

_SWEEPS = 50  # of a non-negative factorisation. With half as many, parts that overlap stay mixed
_CLIMB = 15  # sweeps under the priors. Their zeros have settled by then, and more only cost time
_HELD_SWEEPS = 10  # of one side alone, from its regression on the other
_COLLINEAR = 0.05  # a singular value, over the largest, that an estimate's errors would give
MOST_DENSE = 2**24  # cells; a copy for each of a dozen parts then takes less than JAX itself
_DENSE_ABOVE = 0.05  # of the cells; a rough guess at where BLAS overtakes a sparse product


class Factorisation(NamedTuple):
    rows: type[Side]
    columns: type[Side]
    begin: Begin
    pooled: float  # as in `Ascent`
    least_columns: int  # for each feature
    by_rows: bool  # whether a feature is known by its rows, as a part is, or by its columns

    def most(self, shape: tuple[int, ...]) -> int:
        """The features that data of this shape can tell apart."""
        return max(min(shape[0] // 3, shape[1] // self.least_columns), 1)

    def at(self, X: Cells, W: Matrix, A: Matrix) -> Ascent:
        fit = Ascent(X, self.rows(W), self.columns(A), self.pooled)
        fit.fit_noise()
        return fit

    def cold(self, rng: np.random.Generator, X: Cells, rank: int, exact: bool = False) -> Ascent:
        """At most so many features or, if `exact`, just so many."""
        fit = self.at(X, *self.begin(rng, X, min(rank, *X.shape))).climbed(_CLIMB, not exact)
        return fit if exact else fit.merged()

    def from_weights(self, X: Cells, W: Matrix) -> Ascent:
        """With features fitted to these centred weights, which stay as they are."""
        W = W / (W.std(1, keepdims=True) + 1e-30)
        A = (np.linalg.pinv(W, _COLLINEAR).T @ centred(X)[0]).clip(self.columns.least)
        fit = self.at(X, W - W.min(1, keepdims=True), A)
        fit.regress_columns(_SWEEPS)
        return fit

    def from_features(self, X: Cells, A: Matrix) -> Ascent:
        """From the directions of the features, whose sizes and zeros are then fitted."""
        W = (centred(X)[0] @ np.linalg.pinv(A, _COLLINEAR)).T
        size = W.std(1, keepdims=True) + 1e-30
        fit = self.at(X, W / size, A * size)
        for _ in range(_HELD_SWEEPS):
            fit.sweep_rows()
            fit.fit_noise()
        return fit.climbed(_HELD_SWEEPS, deaths=False)

    def extend(self, X: Cells, fit: Ascent) -> Side:
        """The weights of other rows."""
        new = Ascent(X, fit.rows.fresh(X.shape[0]), fit.columns)
        new.offset = fit.offset + fit.centre - new.centre
        new.precision = fit.precision
        new.regress_rows(_HELD_SWEEPS)
        return new.rows

    def search(self, rng: np.random.Generator, X: Cells, limit: int) -> tuple[Side, Ascent]:
        """All rows' weights and the fit, with twice the slots for as long as all are used."""
        sample = sample_of(rng, X.shape)
        part = X if sample is None else X[sample]
        limit = min(limit, self.most(part.shape))
        rank = min(8, limit)

        def found(rank: int) -> Ascent:
            fit = self.cold(rng, part, rank)
            # Spare slots fade slowly where other factors, or missing cells, can follow them.
            settled = self.by_rows and not len(fit.missing[0])
            return fit if settled else fit.climbed(_SWEEPS).merged()

        fit = found(rank)
        while rank < limit and len(fit.gains) > 3 * rank // 4:
            rank = min(2 * rank, limit)
            fit = max(fit, found(rank), key=lambda x: x.value)
        return fit.rows if sample is None else self.extend(X, fit), fit


def _non_negative(rng: np.random.Generator, X: Cells, rank: int) -> tuple[Matrix, Matrix]:
    """A non-negative factorisation of X less its columns' least values.

    It starts from the larger non-negative part of each singular pair (Boutsidis and Gallopoulos
    2008). The first pair is only what all rows share, and would come to stand for the smaller side
    of the second, so that side gets a slot too.
    """
    Y = centred(X)[0]
    low = np.zeros(X.shape[1]) if sparse.issparse(Y) else Y.min(0)
    U, values, V = leading(rng, Y if sparse.issparse(Y) else Y - low, rank)
    W = np.stack([U.T, -U.T]).clip(0) * values[:, None]
    A = np.stack([V, -V]).clip(0)
    side = (np.linalg.norm(W, axis=2) * np.linalg.norm(A, axis=2)).argmax(0)
    pair = np.arange(len(V))
    if len(V) > 2:
        pair[-1] = 1
        side[-1] = 1 - side[1]
    fit = Ascent(X, Side(W[side, pair]), Side(A[side, pair]))
    fit.offset = low.astype(float)
    for _ in range(_SWEEPS):
        fit.sweep_rows()
        fit.sweep_columns()
    # The least values lie below the offset by the noise, which every weight has made up for.
    return _from_zero(fit.rows.mean, fit.columns.mean)


def _from_zero(W: Matrix, A: Matrix) -> tuple[Matrix, Matrix]:
    """With weights from 0 to 1. A feature that most rows hold is rarely told from the offset, so
    a quarter of them lack each at first."""
    W = (W - np.quantile(W, 0.25, axis=1, keepdims=True)).clip(0)
    top = W.max(1, keepdims=True) + 1e-12
    return W / top, A * top


def _leading(rng: np.random.Generator, X: Cells, rank: int) -> tuple[Matrix, Matrix, Matrix]:
    U, values, V = leading(rng, centred(X)[0], rank)
    return U.astype(float), values.astype(float), V.astype(float)


def _skewed(rng: np.random.Generator, X: Cells, rank: int) -> tuple[Matrix, Matrix]:
    """The rotation of the principal components in which few rows hold each, all on one side."""
    U, values, V = _leading(rng, X, rank)
    rotation = sparse_rotation(rng, U, 3)
    return _from_zero((U @ rotation).T, (rotation.T * values) @ V)


def _simple_structure(rng: np.random.Generator, X: Cells, rank: int) -> tuple[Matrix, Matrix]:
    """The principal axes, rotated by promax."""
    U, values, V = _leading(rng, X, rank)
    root = np.sqrt(len(U))
    loadings = V.T * values / root
    rotation = promax(loadings)
    return np.linalg.pinv(rotation) @ U.T * root, (loadings @ rotation).T


# Columns of counts or pixels that are nearly always zero would get next to no noise of their own.
PARTS = Factorisation(sides.Binary, sides.Positive, _non_negative, 0.5, 1, True)
SIGNED_PARTS = PARTS._replace(columns=sides.Signed, begin=_skewed)
# A factor of fewer than three columns cannot be told from their noise (Anderson and Rubin 1956).
FACTORS = Factorisation(sides.Correlated, sides.Signed, _simple_structure, 0.0, 3, False)
UNCORRELATED_FACTORS = FACTORS._replace(rows=sides.Uncorrelated)


def compact(X: sparse.sparray) -> Cells:
    """In the form in which products are faster, if it has room."""
    X = sparse.csr_array(X, dtype=np.float32)
    cells = X.shape[0] * X.shape[1]
    return X.toarray() if X.nnz > _DENSE_ABOVE * cells and cells <= MOST_DENSE else X


def of_factors(outline: Outline) -> Factorisation | None:
    """If the model is one of factor analysis, in which the rows of Z are the columns of X."""
    if not outline.noise[1:] or outline.weight_mean != 0 or outline.offset:
        return None
    return FACTORS if outline.correlated else UNCORRELATED_FACTORS


def _sparse_side(side: Side) -> tuple[np.ndarray, Matrix, np.ndarray]:
    """Which lines hold each slot, their values, and the slots in use, commonest first."""
    counts = (side.on > 0.5).sum(1)
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    Z = side.on[order].T > 0.5
    return Z, Z * (side.mean / np.maximum(side.on, 0.5))[order].T, order


def _size(values: Matrix) -> float:
    return float(np.sqrt((values**2).sum() / np.count_nonzero(values))) if values.any() else np.nan


def find_parts(rng: np.random.Generator, X: Cells, kind: Factorisation, limit: int) -> Start:
    """With weights about 1."""
    rows, fit = kind.search(rng, X, limit)
    Z, V, order = _sparse_side(rows)
    V = V.clip(1e-3 * V.max(0))
    unit = (Z * V).sum(0) / Z.sum(0) + 1e-12
    A = fit.columns.mean[order] * unit[:, None]
    Y = fit.columns.on[order].T > 0.5
    offset = fit.offset + fit.centre
    noise = fit.precision**-0.5
    return Start(Z, A, offset, V / unit, noise_scale=noise, feature_scale=_size(A * Y.T), Y=Y)


def find_factors(rng: np.random.Generator, X: Matrix, kind: Factorisation, limit: int) -> Start:
    """Of X's transpose, whose rows hold the loadings."""
    rows, fit = kind.search(rng, X.T, limit)
    Z, V, order = _sparse_side(fit.columns)
    unit = np.sqrt(rows.square[order].mean(1))
    A = rows.mean[order] / unit[:, None]
    noise = fit.precision[:, None] ** -0.5
    start = Start(Z, A, np.zeros(X.shape[1]), V * unit, fit.offset + fit.centre, noise)
    return start._replace(feature_scale=1.0, weight_scale=_size(V * unit))
