"""Matching rows and columns by their labels, where somebody chose those labels."""

from collections.abc import Iterable, Sequence

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import ArrayLike

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.data.labels import Labelled, Labels, Names
from numpyro_ibp.data.tables import is_data_array, labels_of


def positions(wanted: Iterable[object], held: Iterable[object]) -> list[int]:
    """Where each wanted label is held, or -1. One that became text, as in Polars, still matches."""
    places = {label: j for j, label in enumerate(held)}
    texts = {str(label): j for label, j in places.items()}
    return [places[x] if x in places else texts.get(str(x), -1) for x in wanted]


def in_columns(name: str, X: Matrix, given: Labels, fitted: Labels) -> tuple[Matrix, Labels]:
    """X with the fitted columns in their order: by name if both have names, else by position."""
    if given.kind == fitted.kind == "xarray" and given.dims == fitted.dims[::-1]:
        X = X.T
        given = Labels(given.columns, given.rows, "xarray", fitted.dims)
    if given.columns is None or fitted.columns is None:
        return X, given
    order = positions(fitted.columns, given.columns)
    lacking = [x for x, j in zip(fitted.columns, order, strict=True) if j < 0]
    used = set(order)
    unknown = [x for j, x in enumerate(given.columns) if j not in used]
    if lacking or unknown:
        raise ValueError(
            f"{name} must have the columns that were fitted, but it lacks {lacking} and has the "
            f"unknown {unknown}. Rename them, or drop the unknown ones and add the lacking ones as "
            f"missing: in pandas, {name}.reindex(columns=fit.columns)."
        )
    X = X.take(order, axis=1) if isinstance(X, np.ndarray) else X.tocsc()[:, order].tocoo()
    return X, given._replace(columns=fitted.columns)


def in_rows(name: str, value: "ArrayLike | Labelled | None", labels: Labels) -> Labelled:
    """What has an entry for each row of X, in X's order: by label if both have labels."""
    if nw.dependencies.is_pandas_series(value) or nw.dependencies.is_pandas_dataframe(value):
        own = Labels(value.index, value.columns if value.ndim == 2 else None)
    elif is_data_array(value) and value.ndim:
        own = labels_of(value)._replace(rows=value.indexes.get(value.dims[0]))
    else:
        return value
    values = np.asarray(value)
    if values.ndim == 2 and values.shape[1] > 1:
        values = in_columns(name, values, own, labels)[0]
    return values[row_order(name, own.rows, labels.rows)]


def counts_from(labels: Sequence[object], first: int) -> bool:
    """Whether they only number their rows, as pandas, R and AnnData do when given no labels."""
    if getattr(labels, "name", None) is not None:
        return False
    return all(label in (i, str(i)) for i, label in enumerate(labels, first))


def check_joinable(indexes: dict[str, Sequence[object]], fix: str) -> None:
    """A default index says which row is which only to a table that was cut out of its own."""
    for name, own in indexes.items():
        if not counts_from(own, 0):
            continue
        for other, labels in indexes.items():
            if len(labels) == len(own) and counts_from(labels, 0):
                continue
            numbered = counts_from(labels, 0) or counts_from(labels, 1)
            if len(labels) and (numbered or min(positions(labels, own)) < 0):
                raise ValueError(
                    f"{name} has the default index, 0 to {len(own) - 1}, and {other} has "
                    f"{len(labels)} rows labelled {list(labels[:3])} and so on, so nothing says "
                    f"which rows are the same. Index both by a named column of identifiers. {fix}"
                )


def row_order(name: str, own: Names, wanted: Names) -> np.ndarray | slice:
    """What puts rows with their own labels in the order of X's."""
    if own is None or wanted is None or list(own) == list(wanted):
        return slice(None)
    order = np.array(positions(wanted, own), int)
    if (order < 0).all() and counts_from(own, 0):
        return slice(None)
    fix = f"Or pass {name}.to_numpy() to match by position."
    if (order < 0).any() or len(set(own)) < len(own):
        lacking = [x for x, j in zip(wanted, order, strict=True) if j < 0]
        problem = f"lacks the rows {lacking[:5]}" if lacking else "repeats a label"
        raise ValueError(
            f"{name} is matched to X's rows by label, but it {problem}. Give it X's labels. {fix}"
        )
    check_joinable({name: own, "X": wanted}, fix)
    return order


def _along(name: str, index: np.ndarray, labels: Names, size: int, by: str | None) -> np.ndarray:
    whole = index.dtype.kind in "iu" or not index.size
    placed = whole and bool(((index >= 0) & (index < size)).all())
    default = (getattr(labels, "start", None), getattr(labels, "step", None)) == (0, 1)
    if by == "position" or labels is None or default:
        if not placed:
            raise ValueError(f"{name} must be positions: integers from 0 to {size - 1}.")
        return index.astype(int)
    numbered = all(isinstance(x, int | float | np.number) for x in labels)
    if by is None and whole and not numbered:
        return _along(name, index, None, size, by)
    found = np.array(positions(index.ravel().tolist(), labels), int).reshape(index.shape)
    if (found < 0).any():
        if by is None and placed:
            return index.astype(int)
        raise ValueError(
            f"{name} has {index[found < 0].tolist()[:5]}, which X's labels lack. Give labels of "
            f'X, or positions from 0 to {size - 1} with by="position".'
        )
    if by is None and placed and (found != index).any():
        raise ValueError(
            f"{name} may be positions or labels, since X's labels are integers too, and those are "
            'other cells. Pass by="label" or by="position".'
        )
    if len(set(labels)) < size and not (by is None and placed):
        raise ValueError(f'X repeats a label of its {name}. Give positions, with by="position".')
    return found


def cells_at(
    rows: ArrayLike,
    columns: ArrayLike,
    labels: Labels,
    shape: tuple[int, ...],
    by: str | None,
    nodes: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """The positions of cells that a user names.

    :param nodes: whether X is a network, in which an integer that could name a node does.
    """
    if by not in (None, "label", "position"):
        raise ValueError(f'by must be "label", "position" or None, but got {by!r}.')
    if nodes and by is None and labels.columns is not None:
        by = "label" if any(isinstance(x, int | np.integer) for x in labels.columns) else None

    def array(index: ArrayLike, names: Names) -> np.ndarray:
        if names is not None and any(isinstance(x, tuple) for x in names):  # as a grid's nodes are
            each = index if isinstance(index, list) else [index]
            if all(isinstance(x, tuple) for x in each):
                return np.fromiter(each, object).reshape((-1,) if each is index else ())
        text = np.asarray(index).dtype.kind in "UM"  # NumPy would change the labels' types
        plain = np.array(index, object) if text else np.asarray(index)
        whole = plain.dtype == object and all(isinstance(x, int | np.integer) for x in plain.flat)
        return plain.astype(int) if whole else plain

    i = _along("rows", array(rows, labels.rows), labels.rows, shape[0], by)
    j = _along("columns", array(columns, labels.columns), labels.columns, shape[1], by)
    i, j = np.broadcast_arrays(i, j)
    return i, j
