"""What describes a matrix's numbers: its labels, its columns' kinds, and its covariates' terms.

These records hold each other, so they share a file. Other files read and write the tables.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import ArrayLike

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.core.checks import optional

if TYPE_CHECKING:
    from pandas import DataFrame, Index, Series

Labelled: TypeAlias = "np.ndarray | DataFrame | Series"  # a result, in X's kind of table if any
Names: TypeAlias = "Index | list[str] | None"
Axis = Literal["row", "column", "feature"]


class Labels(NamedTuple):
    """What a table has besides its numbers."""

    rows: Names = None
    columns: Names = None
    kind: str | None = None  # the table's package
    dims: tuple[str, str] = ("row", "column")  # xarray's names for the axes
    layer: str | None = None  # of an AnnData
    schema: "Schema | None" = None  # of a mixed table, whose hidden columns these are
    design: "Design | None" = None  # of the covariates
    weights: Matrix | None = None  # of a network's links, which the model sees as counts
    scales: list[list[object] | None] | None = None  # each column's ordered categories, if any has

    def along(self, axis: Axis) -> Names:
        return {"row": self.rows, "column": self.columns, "feature": None}[axis]

    def on(self, values: Matrix, *axes: Axis) -> Labelled:
        """A result with these axes, in the same kind of table."""
        names = [self.along(axis) for axis in axes]
        if self.kind is None:
            return values
        if self.kind == "pandas":
            import pandas

            return (pandas.Series if len(axes) == 1 else pandas.DataFrame)(values, *names)
        if self.kind == "xarray":
            return self._data_array(values, axes)
        if len(axes) == 1:
            return nw.Series.from_numpy("", values, backend=self.kind).to_native()  # type: ignore[arg-type]
        if not values.shape[1]:  # a table keeps its rows only if its last column is dropped
            blank = nw.from_numpy(np.zeros((len(values), 1)), ["none"], backend=self.kind)  # type: ignore[arg-type]
            return blank.drop("none").to_native()
        schema = names[1] or [f"feature_{k}" for k in range(values.shape[1])]
        return nw.from_numpy(values, schema, backend=self.kind).to_native()  # type: ignore[arg-type]

    def table(self, columns: dict[str, ArrayLike], index: str) -> Labelled:
        """A table of mixed columns: Polars' or Arrow's if X was, else pandas' on this index."""
        if self.kind in (None, "pandas", "xarray"):
            return optional("pandas", "pandas").DataFrame(columns).set_index(index)
        return nw.from_dict(columns, backend=self.kind).to_native()  # type: ignore[arg-type]

    def _data_array(self, values: np.ndarray, axes: tuple[Axis, ...]) -> Labelled:
        import xarray

        dims: list[str] = []
        for axis in axes:
            dim = {"row": self.dims[0], "column": self.dims[1], "feature": "feature"}[axis]
            dims.append(f"{dim}_2" if dim in dims else dim)
        names = {dim: self.along(axis) for dim, axis in zip(dims, axes, strict=True)}
        coords = {dim: np.asarray(x) for dim, x in names.items() if x is not None}
        return xarray.DataArray(values, coords, dims)


def names_of(labels: Labels, count: int) -> list[object]:
    return list(range(count) if labels.columns is None else labels.columns)


class Type(NamedTuple):
    """How a column is held, in its own package's words."""

    dtype: str
    whole: bool = False  # whether it can hold only whole numbers
    categories: Sequence[object] | None = None  # if it declares them
    ordered: bool = False


class Variable(NamedTuple):
    """A column, as the model takes it."""

    kind: str  # one of `KINDS`, or "constant" if it has fewer than two values
    levels: list[object] | None  # its labels, in the model's order
    type: Type
    codes: Sequence[object] = ()  # values that were set aside as missing

    @property
    def width(self) -> int:
        return len(self.levels or ()) if self.kind == "nominal" else 1


@dataclass(frozen=True)
class View:
    name: str | None  # None for a table that came alone
    labels: Labels
    variables: list[Variable]

    @property
    def names(self) -> list[object]:
        return names_of(self.labels, len(self.variables))

    def title(self, column: object, name: str) -> str:
        return (
            f"Column {column!r} of {'' if self.name is None else f'view {self.name!r} of '}{name}"
        )


@dataclass(frozen=True, eq=False)
class Schema:
    views: list[View]
    cells: np.ndarray  # (rows, columns of all views): numbers, or places among the levels
    # (2, count): the rows and columns of the cells that held codes, and are missing above
    set_aside: np.ndarray = field(default_factory=lambda: np.zeros((2, 0), int))

    @property
    def several(self) -> bool:
        """Whether X was a dict of views, even of one."""
        return self.views[0].name is not None

    def columns(self) -> Iterator[tuple[View, object, Variable]]:
        return ((x, *pair) for x in self.views for pair in zip(x.names, x.variables, strict=True))

    @property
    def names(self) -> list[object]:
        """Of the columns: with views, pairs of a view and a column."""
        return [k if view.name is None else (view.name, k) for view, k, _ in self.columns()]

    @property
    def variables(self) -> list[Variable]:
        return [variable for view in self.views for variable in view.variables]

    @property
    def kinds(self) -> dict:
        found = {
            view.name: {k: x.kind for k, x in zip(view.names, view.variables, strict=True)}
            for view in self.views
        }
        return found if self.several else found[None]

    @property
    def starts(self) -> np.ndarray:
        """Each column's first hidden one, and then the number of those."""
        return np.cumsum([0, *(x.width for x in self.variables)])

    def matrix(self) -> np.ndarray:
        """With 1 under a nominal cell's level, and 0 under its others."""
        widths = np.diff(self.starts)
        X = np.repeat(self.cells, widths, axis=1)
        wide = np.repeat(widths > 1, widths)
        level = np.arange(widths.sum()) - np.repeat(self.starts[:-1], widths)
        X[:, wide] = np.where(np.isnan(X[:, wide]), np.nan, X[:, wide] == level[wide])
        counts = np.repeat([x.kind == "count" for x in self.variables], widths)
        X[:, counts] = X[:, counts].round()  # a new row's need not be whole
        return X

    def from_matrix(self, X: np.ndarray) -> np.ndarray:
        """The reverse. A nominal cell gets the level with the largest entry."""
        starts = self.starts
        cells = X[:, self.starts[:-1]]
        for j in np.flatnonzero(np.diff(starts) > 1):
            cells[:, j] = X[:, starts[j] : starts[j + 1]].argmax(1)
        return cells

    def without_rows(self) -> "Schema":
        """For other rows, which have no labels."""
        return replace(
            self, views=[replace(x, labels=x.labels._replace(rows=None)) for x in self.views]
        )

    def labels(self) -> Labels:
        """Of the matrix. With views its columns are pairs in pandas, and else joined by a colon."""
        first = self.views[0].labels
        kinds = {view.labels.kind for view in self.views}
        rows = next((x.labels.rows for x in self.views if x.labels.rows is not None), None)
        if kinds == {None} or not (self.several or self.starts[-1] > len(self.variables)):
            return first._replace(schema=self)
        pairs = [
            (view.name, f"{name}={level}" if x.kind == "nominal" else name)
            for view, name, x in self.columns()
            for level in (x.levels or () if x.kind == "nominal" else [None])
        ]
        if len(kinds) == 1 and rows is None and first.kind != "xarray":
            texts = [str(name) if view is None else f"{view}: {name}" for view, name in pairs]
            return Labels(None, texts, first.kind, schema=self)
        import pandas

        names = pandas.MultiIndex.from_tuples(pairs, names=["view", "column"])
        columns = names if self.several else pandas.Index([name for _, name in pairs])
        return Labels(rows, columns, "pandas", schema=self)


def contrasts(levels: Sequence[object]) -> Sequence[object]:
    return levels[1:] or levels


class Design(NamedTuple):
    """A number is one term. A category has a term for each level but its first, the reference.

    A constant is one term, whose effect is zero.
    """

    labels: Labels  # of the covariates' columns
    levels: list[list[object] | None]
    mean: np.ndarray  # (terms,)
    whitener: np.ndarray  # (terms, terms)

    @property
    def terms(self) -> list[str]:
        pairs = zip(names_of(self.labels, len(self.levels)), self.levels, strict=True)
        return [
            str(name) if levels is None else f"{name}={level}"
            for name, levels in pairs
            for level in contrasts(levels or [None])
        ]
