"""What kind of data X is, for a fit that names no template. Columns are judged as in `kinds`."""

import numpy as np
from scipy import sparse

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.core.memory import chunks
from numpyro_ibp.data import codes, graphs, kinds
from numpyro_ibp.data.columns import Column
from numpyro_ibp.data.containers import as_matrix
from numpyro_ibp.data.joining import counts_from
from numpyro_ibp.data.labels import Labels, Type
from numpyro_ibp.data.tables import NotNumbers, Table
from numpyro_ibp.data.views import views_of

_SAMPLE = 2000, 200  # rows and columns whose kinds are looked at: `_SOME` is then 40 and 4 of them
_CHANCE = 1e-4  # below this, an empty diagonal is no accident
_LONGEST_SCALE = 10  # the top of a rating scale, as in "from 0 to 10"
_AT_THE_TOP = 0.02  # of the answers. Counts thin out, so far fewer equal the largest
_LEAST_DISPERSION = 0.8  # variance over mean; counts have 1 or more, but for the sample's error
_MOST_GROSS = 0.1  # of a column's cells: half of what robust noise can take for gross errors
_SOME = 0.02  # a share of the columns, or of a column's cells, that is more than an accident
_REPEATS = 3  # of a far value among counts, which a heavy tail would not repeat


def _is_graph(X: Matrix, labels: Labels) -> bool:
    """Square, with links between some pairs, and with rows that are its columns."""
    nodes = X.shape[0]
    if (
        nodes != X.shape[1]
        or nodes < 3
        or np.nanmin(X.data if sparse.issparse(X) else X, initial=0) < 0
    ):
        return False
    links, unknown = graphs.split(X)
    density = links.nnz / max(nodes * (nodes - 1) - unknown.nnz, 1)
    if not 0 < density < 1:
        return False
    if labels.rows is not None and labels.columns is not None:
        named = not counts_from(labels.rows, 0) and not counts_from(labels.rows, 1)
        if named and set(labels.rows) == set(labels.columns):
            return True
    hollow = not np.nan_to_num(X.diagonal()).any()
    return not graphs.is_directed(X) or (hollow and (1 - density) ** nodes < _CHANCE)


def _every_cell(X: Matrix) -> tuple[bool, float]:
    """Whether all are whole numbers from 0 up, and if so the largest."""
    values = X.data[:, None] if sparse.issparse(X) else X
    largest = 0.0
    for part in (values[rows] for rows in chunks(*values.shape)):
        if ((part < 0) | (part % 1 > 0)).any():
            return False, np.inf
        largest = np.nanmax(part, initial=largest)
    return True, largest


def _sample(X: Matrix) -> list[np.ndarray]:
    """The observed cells of evenly spaced rows, in each of some columns that vary."""
    steps = [1 + (size - 1) // most for size, most in zip(X.shape, _SAMPLE, strict=True)]
    part = (X.tocsr() if sparse.issparse(X) else X)[:: steps[0], :: steps[1]]
    columns = (x[~np.isnan(x)] for x in (part.toarray() if sparse.issparse(part) else part).T)
    return [x.astype(float) for x in columns if len(x) and np.ptp(x)]


def _are_counts(columns: list[np.ndarray]) -> bool:
    """As against answers on a scale, which vary less than counts, or pile up at its top."""
    top = max(x.max() for x in columns)
    if top <= _LONGEST_SCALE and np.mean([(x == top).mean() for x in columns]) > _AT_THE_TOP:
        return False
    dispersions = np.array([x.var() / x.mean() for x in columns if x.max() > 1] or [1])
    never_zero = [x.var() / x.mean() for x in columns if x.min() > 0]
    return np.median(dispersions) > _LEAST_DISPERSION and min(never_zero, default=1) > 0.5


def _is_coded(x: np.ndarray) -> np.ndarray:
    return np.isin(x, list(filter(codes.customary_digits, codes.far_values(x))))


def _of_numbers(X: Matrix) -> str:
    whole, largest = _every_cell(X)
    if whole and largest == 1:
        return "binary"
    if not (columns := _sample(X)):
        return "real"
    coded = list(map(_is_coded, columns))
    columns = [x[~far] for x, far in zip(columns, coded, strict=True)]
    found = np.array([kinds.guess(Column(x, None, Type("float64"))) for x in columns])
    small = np.isin(found, ("count", "binary")).mean() > 0.5
    if small and all((x % 1 == 0).all() for x in columns):
        repeated = np.mean([x.sum() >= _REPEATS for x in coded]) > _SOME
        if whole and not repeated and _are_counts(columns):
            return "counts"
        if repeated or max(map(np.ptp, columns)) <= _LONGEST_SCALE:
            return "categories"
    # One noise scale cannot suit both measurements and answers of yes or no.
    answers = np.mean([set(x) == {0, 1} and x.var() > _SOME for x in columns]) > _SOME
    return (
        "categories"
        if answers or np.mean([x.mean() > _MOST_GROSS for x in coded]) > _SOME
        else "real"
    )


def nature_of(X: Table, layer: str | None) -> str:
    """One of "graph", "views", "categories", "binary", "counts" and "real"."""
    if graphs.is_networkx(X):
        return "graph"
    if views_of(X) is not None:
        return "views"
    try:
        matrix, labels = as_matrix("X", X, layer=layer)
    except NotNumbers:
        return "categories"
    return "graph" if _is_graph(matrix, labels) else _of_numbers(matrix)
