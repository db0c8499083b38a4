"""Known covariates, as the matrix that a model sees: centred, uncorrelated, and of unit size.

So no result depends on their units, or on which level of a category is the reference.
"""

import itertools
import warnings

import narwhals.stable.v2 as nw
import numpy as np
from scipy import linalg, sparse

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.data.codes import numbers_in_text
from numpyro_ibp.data.columns import Column, read_columns
from numpyro_ibp.data.joining import in_columns, row_order
from numpyro_ibp.data.kinds import MOST_LEVELS, checked_numbers, coded
from numpyro_ibp.data.labels import Design, Labels, contrasts, names_of
from numpyro_ibp.data.tables import Table, is_data_array

_COLLINEAR = 1e-9  # an eigenvalue of the correlations, within the rounding of float32 data
_BATCH_ROWS = 5  # for each whole number that may be a label: the usual least count of a cell
_MOST_BATCHES = 50  # each is a term, and a finer grid of whole numbers is an amount, such as an age
_PERMUTATIONS = 199  # so that a true slope is taken for labels once in 200 times
_SAMPLE = 2000, 200  # rows and columns that this test sees: 40 rows for each of the most batches


def read_by_row(name: str, covariates: Table, X: Labels, rows: int) -> tuple[list[Column], Labels]:
    """Known columns, in the order of X's rows."""
    placed = is_data_array(covariates) and not set(covariates.dims[:1]) & set(covariates.indexes)
    if is_data_array(covariates):
        covariates = covariates.to_pandas()
    elif nw.dependencies.is_pandas_index(covariates):
        covariates = covariates.to_numpy()
    if nw.dependencies.is_pandas_series(covariates):
        covariates = covariates.to_frame()
    elif hasattr(covariates, "categories"):  # pandas' Categorical
        covariates = nw.dependencies.get_pandas().DataFrame({0: covariates})
    elif isinstance(
        series := nw.from_native(covariates, series_only=True, pass_through=True), nw.Series
    ):
        covariates = series.to_frame().to_native()
    elif not hasattr(covariates, "columns"):
        array = np.array(covariates, object) if isinstance(covariates, list | tuple) else covariates
        if np.ndim(array) not in (1, 2):
            raise TypeError(
                f"{name} must be an array or a table with a row for each row of X, such as "
                f'adata.obs[["batch"]], but got {covariates!r:.60}.'
            )
        covariates = np.asanyarray(array)[:, None] if np.ndim(array) == 1 else array
    columns, labels = read_columns(name, covariates)
    order = row_order(name, None if placed else labels.rows, X.rows)
    columns = [x._replace(values=x.values[order]) for x in columns]
    if (length := len(columns[0].values)) != rows:
        raise ValueError(f"{name} must have a row for each of the {rows} rows, not {length}.")
    for label, column in zip(names_of(labels, len(columns)), columns, strict=True):
        if (missing := np.flatnonzero(np.isnan(column.values))).size:
            raise ValueError(
                f"Column {label!r} of {name} is missing in {missing.size} rows, first in row "
                f"{missing[0]}. They must be known: fill them in, give the missing ones a "
                "label of their own, or drop those rows."
            )
    return columns, labels._replace(rows=None)


def _read(covariates: Table, X: Labels, rows: int) -> tuple[list[Column], Labels]:
    columns, labels = read_by_row("covariates", covariates, X, rows)
    for j, name in enumerate(names_of(labels, len(columns))):
        title = f"Column {name!r} of covariates"
        columns[j], others = numbers_in_text(title, columns[j], False)
        if others:
            raise ValueError(
                f"{title} holds {others[:5]} among numbers. Covariates must be known: give those "
                "cells numbers, drop their rows, or make the column categorical."
            )
    return columns, labels


def _terms(columns: list[Column], design: Design) -> np.ndarray:
    found = []
    names = names_of(design.labels, len(columns))
    for name, column, levels in zip(names, columns, design.levels, strict=True):
        title = f"Column {name!r} of covariates"
        if levels is None:
            found.append(checked_numbers(title, column, "real"))
        else:
            found.append(coded(title, column, levels)[:, None] == contrasts(range(len(levels))))
    return np.column_stack(found).astype(float)


def _levels(name: object, column: Column) -> list[object] | None:
    if column.labels is None:
        return None
    levels = [column.labels[int(i)] for i in np.unique(column.values)]
    if len(levels) > min(MOST_LEVELS, max(len(column.values) // 2, 2)):
        raise ValueError(
            f"Column {name!r} of covariates has {len(levels)} labels in {len(column.values)} rows. "
            f"It may have at most {MOST_LEVELS} or half the rows. Drop or merge some."
        )
    return levels if column.type.categories is not None else sorted(levels, key=str)


def _null(matrix: np.ndarray, terms: list[str]) -> list[str]:
    """The terms that take part in a linear dependence."""
    unit = matrix / (np.linalg.norm(matrix, axis=0) + 1e-300)
    values, vectors = np.linalg.eigh(unit.T @ unit)
    return [terms[j] for j in np.flatnonzero((abs(vectors[:, values < _COLLINEAR]) > 1e-3).any(1))]


def _is_labels(x: np.ndarray, C: np.ndarray, X: Matrix, counts: bool) -> bool:
    """Whether whole numbers among the terms C must be labels, since no slope explains X's means.

    It is a permutation test of the lack of fit (Freedman and Lane 1983).
    """
    rng = np.random.default_rng(0)
    rows, columns = (rng.permutation(n)[:most] for n, most in zip(X.shape, _SAMPLE, strict=True))
    values = np.unique(x)
    if (x % 1).any() or not 2 < len(values) <= min(_MOST_BATCHES, len(x) / _BATCH_ROWS):
        return False
    cells = (
        X.tocsr()[rows][:, columns].toarray() if sparse.issparse(X) else X[np.ix_(rows, columns)]
    )
    cells = (
        np.ma.masked_invalid(np.log1p(cells) if counts else cells.astype(float)).anom(0).filled(0)
    )
    known = linalg.orth(
        np.column_stack([np.ones(len(rows)), linalg.orth(C[rows] - C[rows].mean(0))])
    )
    levels = 1.0 * (x[rows, None] == values)
    levels = linalg.orth(levels - known @ (known.T @ levels), 1e-8)
    rest = cells - known @ (known.T @ cells)
    rest /= rest.std(0) + 1e-300
    found = ((levels.T @ rest) ** 2).sum()
    shuffled = (rng.permutation(levels) for _ in range(_PERMUTATIONS))
    return all(((other.T @ rest) ** 2).sum() < found for other in shuffled)


def read_design(
    covariates: Table, labelled: Labels, rows: int, X: Matrix | None = None, counts: bool = False
) -> tuple[np.ndarray, Design]:
    """The whitened terms, and how they were made.

    :param X: by which to tell whether whole numbers are amounts or labels.
    :param counts: whether the effects are on the log of X's mean.
    """
    columns, labels = _read(covariates, labelled, rows)
    levels = list(map(_levels, names_of(labels, len(columns)), columns))
    design = Design(labels, levels, np.zeros(0), np.zeros(0))
    for j, column in enumerate(columns):
        if (
            X is not None
            and levels[j] is None
            and _is_labels(column.values, _terms(columns, design), X, counts)
        ):
            levels[j] = column.labelled().labels
    C = _terms(columns, design)
    if C.shape[1] >= rows - 1:
        raise ValueError(
            f"covariates has {C.shape[1]} terms for {rows} rows, which leaves nothing for the "
            "features. Use fewer."
        )
    varies = np.ptp(C, axis=0) > 0
    mean = np.where(varies, C.mean(0), C[0])
    if tied := _null(C - mean, design.terms):
        if _null(C[:, varies], list(itertools.compress(design.terms, varies))):
            raise ValueError(
                f"The covariates {tied} are collinear: one is fixed by the others, so their "
                "effects cannot be told apart. Drop one."
            )
        warnings.warn(
            f"The covariates {tied} are collinear with the offset, which every model has: they are "
            "constant, or add up to a constant. The features are sound, but read only the "
            "differences between their effects, or drop one.",
            stacklevel=2,
        )
    scale = np.where(C.std(0) > 0, (C - mean).std(0), 0) + (np.ptp(C, axis=0) == 0)
    unit = (C - mean) / scale
    values, vectors = np.linalg.eigh(unit.T @ unit / rows)
    roots = (values > _COLLINEAR) / np.sqrt(np.maximum(values, _COLLINEAR))
    design = design._replace(mean=mean, whitener=(vectors * roots) @ vectors.T / scale[:, None])
    return (C - mean) @ design.whitener, design


def as_they_are(count: int) -> Design:
    """For numbers that went straight to a model."""
    return Design(Labels(), [None] * count, np.zeros(count), np.eye(count))


def like(covariates: Table, design: Design, X: Labels, rows: int) -> np.ndarray:
    """Those of new rows."""
    columns, labels = _read(covariates, X, rows)
    order = np.arange(len(columns))[None]
    if len(columns) > 1 or len(design.levels) > 1:
        order = in_columns("covariates", order, labels, design.labels)[0]
    if order.size != (width := len(design.levels)):
        raise ValueError(f"covariates must have the fit's {width} columns, but has {order.size}.")
    return (_terms([columns[j] for j in order[0]], design) - design.mean) @ design.whitener
