"""A mixed table, or several views, as one matrix with a column for each hidden one, and back."""

import math
import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from numpyro_ibp.core.memory import check_memory
from numpyro_ibp.data.cells import doubts
from numpyro_ibp.data.columns import Column, fractional, read_columns, write_columns
from numpyro_ibp.data.joining import in_columns
from numpyro_ibp.data.kinds import classify, conform
from numpyro_ibp.data.labels import Labelled, Labels, Schema, View, names_of
from numpyro_ibp.data.tables import Table
from numpyro_ibp.data.views import Read, read_views, views_of

_CELL_BYTES = 100.0  # a rough peak over the copies that reading and fitting make


def as_tables(schema: Schema, cells: np.ndarray) -> Labelled:
    """Cells like the schema's own, in the containers and types that X came in."""
    values = iter(cells.T)
    found = {}
    for view in schema.views:
        columns = [Column(next(values), x.levels, x.type) for x in view.variables]
        found[view.name] = write_columns(columns, view.labels)
    return found if schema.several else found[None]


def _read(
    name: str, X: Table, layer: str | Mapping[str, str | None] | None, max_memory: float | None
) -> Mapping[str | None, Read]:
    views = views_of(X)
    shapes = (getattr(x, "shape", None) or (0,) for x in ([X] if views is None else views.values()))
    fix = 'Keep fewer rows or columns, or use "poisson", which keeps counts sparse.'
    check_memory(f"{name} as a table", _CELL_BYTES * sum(map(math.prod, shapes)), fix, max_memory)
    if views is not None:
        return dict(read_views(name, views, layer).items())
    assert not isinstance(layer, Mapping)
    return {None: read_columns(name, X, layer)}


def _wanted(kinds: object, names: dict[str | None, list[object]]) -> list[list[object]]:
    """The kind asked of each column. A column's own entry comes before its view's."""
    if kinds is None or isinstance(kinds, str):
        return [[kinds] * len(columns) for columns in names.values()]
    if not isinstance(kinds, Mapping):
        raise TypeError(f'kinds must be a dict such as {{"age": "real"}}, but got {kinds!r}.')
    flat: dict[object, object] = {}
    for key, kind in kinds.items():
        nested = key in names and isinstance(kind, Mapping)
        flat |= {(key, column): x for column, x in kind.items()} if nested else {key: kind}
    pairs = {(view, column) for view, columns in names.items() for column in columns}
    if unknown := [key for key in flat if key not in {*pairs, *(x for y in pairs for x in y)}]:
        raise ValueError(
            f"kinds names {unknown}, but X has no such column or view. Its columns begin "
            f"{next(iter(names.values()))[:5]}."
        )
    return [
        [flat.get((view, k), flat.get(view if k in names else k, flat.get(view))) for k in columns]
        for view, columns in names.items()
    ]


def _listed(schema: Schema, values: Sequence[Sequence[object]]) -> str:
    """Some values of each column that has any, in words."""
    found = [f"{list(x[:5])} in {k!r}" for k, x in zip(schema.names, values, strict=True) if x]
    return ", ".join(found[:10]) + f", and more in {len(found) - 10} columns" * (len(found) > 10)


def _warn(schema: Schema) -> None:
    names = schema.names
    if codes := _listed(schema, [x.codes for x in schema.variables]):
        warnings.warn(
            "X has values that are far from all others in their column, or are text among "
            f"numbers: {codes}. These {schema.set_aside.shape[1]} cells are taken for codes, and "
            "set aside as missing. If they are measurements, take the column's logarithm, or list "
            "its values in order as its kind.",
            stacklevel=2,
        )
    idle = np.array([x.kind == "constant" for x in schema.variables])
    empty = np.isnan(schema.cells).all(0)
    if idle.all():
        raise ValueError("Every column of X is constant or missing, so there is nothing to fit.")
    for found, words in (
        (idle & ~empty, "are constant. No feature changes them, and impute repeats their value"),
        (empty, "have no observed cell, and impute leaves them missing"),
    ):
        if listed := [names[j] for j in np.flatnonzero(found)]:
            more = f" and {len(listed) - 10} more" * (len(listed) > 10)
            warnings.warn(f"The columns {listed[:10]}{more} of X {words}. Drop them.", stacklevel=2)
    counts = [j for j, x in enumerate(schema.variables) if x.kind in ("count", "real")]
    for doubt in doubts(schema.cells[:, counts], [names[j] for j in counts]):
        warnings.warn(doubt, stacklevel=2)


def read_schema(
    X: Table, kinds: object = None, layer: str | None = None, max_memory: float | None = None
) -> Schema:
    found = _read("X", X, layer, max_memory)
    names = {view: names_of(labels, len(columns)) for view, (columns, labels) in found.items()}
    views = []
    cells = []
    aside = []
    for (name, (columns, labels)), wanted in zip(found.items(), _wanted(kinds, names), strict=True):
        views.append(view := View(name, labels, []))
        for label, column, kind in zip(names[name], columns, wanted, strict=True):
            variable, values = classify(view.title(label, "X"), column, kind)
            view.variables.append(variable)
            cells.append(values)
            aside.append(np.isnan(values) & ~np.isnan(column.values))
    if not len(cells[0]):
        raise ValueError("X is empty. It needs a row and a column.")
    schema = Schema(views, np.column_stack(cells), np.argwhere(np.column_stack(aside)).T)
    _warn(schema)
    return schema


def _in_view(name: str, view: View, columns: list[Column], labels: Labels) -> list[Column]:
    """In the fitted order."""
    whole = name if view.name is None else f"View {view.name!r} of {name}"
    order = in_columns(whole, np.arange(len(columns))[None], labels, view.labels)[0][0]
    if len(order) != (width := len(view.variables)):
        raise ValueError(f"{whole} must have the fit's {width} columns, but has {len(order)}.")
    return [columns[j] for j in order]


def read_like(
    name: str, X: Table, fitted: Schema, layer: str | None, max_memory: float | None = None
) -> Schema:
    """New rows of the fitted columns. They may lack whole views."""
    known = [view.name for view in fitted.views]
    if fitted.several != (views_of(X) is not None):
        form = f"a dict with some of the views {known}" if fitted.several else "one table"
        raise TypeError(f"{name} must be {form}, as X was, but it is a {type(X).__name__}.")
    layers = {x.name: x.labels.layer for x in fitted.views if x.name is not None}
    found = _read(name, X, layers if layer is None and fitted.several else layer, max_memory)
    if unknown := [view for view in found if view not in known]:
        raise ValueError(f"{name} has the views {unknown}, but the fit's are {known}. Rename them.")
    length = len(next(iter(found.values()))[0][0].values)
    rows = next((labels.rows for _, labels in found.values() if labels.rows is not None), None)
    views: list[View] = []
    cells = []
    unread = []
    aside = []
    old = iter(fitted.cells.T)
    for view in fitted.views:
        columns = [Column(np.full(length, np.nan), None, x.type) for x in view.variables]
        columns = _in_view(name, view, *found[view.name]) if view.name in found else columns
        variables = []
        for label, column, x in zip(view.names, columns, view.variables, strict=True):
            values, others = conform(view.title(label, name), column, x, next(old))
            cells.append(values)
            unread.append(others)
            aside.append(np.isnan(values) & ~np.isnan(column.values))
            widened = x.type.whole and (values % 1 > 0).any()
            variables.append(x._replace(type=fractional(x.type)) if widened else x)
        labelled = view.labels.kind in ("pandas", "xarray")
        labels = view.labels._replace(rows=rows if labelled else None)
        views.append(View(view.name, labels, variables))
    schema = Schema(views, np.column_stack(cells), np.argwhere(np.column_stack(aside)).T)
    if listed := _listed(schema, unread):
        warnings.warn(
            f"{name} has values that the fit never saw, or set aside as codes: {listed}. One that "
            "has a place in its column's order is read as the nearest known level, and any other "
            "as missing. To learn what they mean, fit again with rows that have them.",
            stacklevel=2,
        )
    return schema
