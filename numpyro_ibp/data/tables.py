"""Tables in and out: pandas, xarray, AnnData, and what Narwhals reads, such as Polars and Arrow."""

import sys
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias, TypeGuard

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.core.checks import optional

if TYPE_CHECKING:
    from anndata import AnnData
    from mudata import MuData
    from pandas import DataFrame, Index, Series
    from xarray import DataArray

    from numpyro_ibp.data.covariates import Design
    from numpyro_ibp.data.schema import Schema

Table: TypeAlias = "ArrayLike | Matrix | DataFrame | DataArray | AnnData | nw.DataFrame"
Labelled: TypeAlias = "np.ndarray | DataFrame | Series"  # a result, in X's kind of table if any
Names: TypeAlias = "Index | list[str] | None"
Axis = Literal["row", "column", "feature"]
_CONVERT = (
    'Use fit(X, "mixed"), which takes text and categories. Or else convert or drop them, or keep a '
    "column of labels apart, as in pandas' set_index."
)


class Labels(NamedTuple):
    """What a table has besides its numbers."""

    rows: Names = None
    columns: Names = None
    kind: str | None = None  # the table's package
    dims: tuple[str, str] = ("row", "column")  # xarray's names for the axes
    layer: str | None = None  # of an AnnData
    schema: "Schema | None" = None  # of a mixed table, whose hidden columns these are
    design: "Design | None" = None  # of the covariates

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


def is_data_array(X: object) -> TypeGuard["DataArray"]:
    return "xarray" in sys.modules and isinstance(X, sys.modules["xarray"].DataArray)


def is_anndata(X: object) -> TypeGuard["AnnData"]:
    return "anndata" in sys.modules and isinstance(X, sys.modules["anndata"].AnnData)


def is_mudata(X: object) -> TypeGuard["MuData"]:
    return "mudata" in sys.modules and isinstance(X, sys.modules["mudata"].MuData)


def has_text(values: Iterable[object]) -> bool:
    return any(isinstance(value, str | bytes) for value in values)


def check_names(name: str, columns: "Index") -> None:
    if not columns.is_unique:
        twice = columns[columns.duplicated()].unique().tolist()
        raise ValueError(f"{name} has more than one column named {twice}. Rename or drop them.")
    if unnamed := np.flatnonzero(columns.to_flat_index().isna()).tolist():
        raise ValueError(f"{name} has no name for its columns at positions {unnamed}. Name them.")


def _refuse_columns(name: str, wrong: dict[object, str]) -> None:
    if wrong:
        raise TypeError(f"These columns of {name} do not hold real numbers: {wrong}. {_CONVERT}")


def _from_pandas(name: str, X: "DataFrame", absent: float) -> Matrix:
    """Narwhals does not look inside columns of objects, or sparse ones."""

    def is_real(column: "Series") -> bool:
        if column.dtype == object:
            return not has_text(column)
        return column.dtype.kind in "biuf" or column.dtype.type is Decimal or column.isna().all()

    _refuse_columns(name, {k: str(x.dtype) for k, x in X.items() if not is_real(x)})
    fills = np.array([getattr(dtype, "fill_value", np.inf) for dtype in X.dtypes], object)
    zero = np.array([isinstance(x, int | float | np.number | np.bool_) and x == 0 for x in fills])
    if zero.size and zero.all():
        return X.sparse.to_coo()
    if zero.any() and np.isnan(absent):
        raise ValueError(
            f"Only some columns of {name} are sparse, so their zeros may be values or missing. "
            "Make all of them sparse, or none."
        )
    if odd := [k for k, dtype in X.dtypes.items() if dtype.kind not in "biuf"]:
        X = X.astype(dict.fromkeys(odd, object))
        X = X.where(X.notna(), np.nan)
    values = X.to_numpy(np.float64, na_value=np.nan)
    if absent == 0 and all(isinstance(x, float) and np.isnan(x) for x in fills):
        stored = values[~np.isnan(values)]
        # pandas 3 fills a matrix of floats from SciPy with NaN.
        if 0 < stored.size < values.size and (stored > 0).all() and not (stored % 1).any():
            raise ValueError(
                f"{name} is sparse and filled with NaN, and holds counts with no zero. Pass "
                f"{name}.fillna(0) if absent cells are zeros, or else {name}.sparse.to_dense()."
            )
    return values


def _from_narwhals(name: str, X: nw.DataFrame) -> np.ndarray:
    empty = [x.name for x in X.iter_columns() if x.null_count() == len(X)]
    real = [k for k, x in X.schema.items() if x.is_numeric() or x == nw.Boolean]
    _refuse_columns(name, {k: str(x) for k, x in X.schema.items() if k not in {*real, *empty}})
    values = np.full(X.shape, np.nan)
    for j, column in enumerate(X.iter_columns()):
        if column.null_count() < len(X):
            values[:, j] = column.cast(nw.Float64).to_numpy()
    return values


def _from_anndata(name: str, X: "AnnData", layer: str | None) -> Table:
    layers = [key for key in X.layers if key is not None]
    if layer is None and X.X is None:
        raise ValueError(f"{name}.X is None. Pass layer, one of {layers}.")
    if layer is not None and layer not in layers:
        raise ValueError(f"{name} has no layer {layer!r}. Its layers are {layers}.")
    values = X.X if layer is None else X.layers[layer]
    return values[:] if X.isbacked else values


def as_narwhals(X: Table) -> nw.DataFrame | None:
    if hasattr(X, "__arrow_c_stream__") and hasattr(X, "num_columns"):  # Arrow's record batch too
        return nw.from_arrow(X, backend="pyarrow")
    table = nw.from_native(X, eager_only=True, pass_through=True)
    return table if isinstance(table, nw.DataFrame) else None


def labels_of(X: Table) -> Labels:
    if nw.dependencies.is_pandas_dataframe(X):
        return Labels(X.index, X.columns, "pandas")
    if is_anndata(X):
        return Labels(X.obs_names, X.var_names, "pandas")
    if is_data_array(X) and X.ndim == 2:
        rows, columns = (X.indexes.get(dim) for dim in X.dims)
        return Labels(rows, columns, "xarray", (str(X.dims[0]), str(X.dims[1])))
    table = as_narwhals(X)
    return Labels() if table is None else Labels(None, table.columns, str(table.implementation))


def read_table(
    name: str, X: Table, absent: float = 0.0, layer: str | None = None
) -> tuple[Table, Labels]:
    """A table's numbers and its labels. Anything else passes through.

    :param absent: what a cell that a sparse table lacks will be taken for.
    """
    if is_mudata(X) or (isinstance(X, Mapping) and not sparse.issparse(X)):  # DOK is a dict
        raise TypeError(f'{name} holds views, which only the template "mixed" takes. Use that.')
    labels = labels_of(X)
    if not isinstance(labels.columns, list | None):
        check_names(name, labels.columns)
    if is_anndata(X):
        return _from_anndata(name, X, layer), labels._replace(layer=layer)
    if layer is not None:
        raise TypeError(f"layer is for an AnnData, but {name} is a {type(X).__name__}. Drop it.")
    if labels.kind == "pandas":
        return _from_pandas(name, X, absent), labels
    table = as_narwhals(X)
    return X if table is None else _from_narwhals(name, table), labels


def positions(wanted: Iterable[object], held: Iterable[object]) -> list[int]:
    """Where each wanted label is held, or -1. One that became text, as in Polars, still matches."""
    places = {label: j for j, label in enumerate(held)}
    texts = {str(label): j for label, j in places.items()}
    return [places[x] if x in places else texts.get(str(x), -1) for x in wanted]


def in_columns(name: str, X: Matrix, given: Labels, fitted: Labels) -> tuple[Matrix, Labels]:
    """X with the fitted columns in their order: by name if both have names, else by position."""
    if given.kind == fitted.kind == "xarray" and given.dims == fitted.dims[::-1]:
        X, given = X.T, Labels(given.columns, given.rows, "xarray", fitted.dims)
    if given.columns is None or fitted.columns is None:
        return X, given
    order = positions(fitted.columns, given.columns)
    lacking, used = [x for x, j in zip(fitted.columns, order, strict=True) if j < 0], set(order)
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


def row_order(name: str, own: Names, wanted: Names) -> np.ndarray | slice:
    """What puts rows with their own labels in the order of X's."""
    if own is None or wanted is None or list(own) == list(wanted):
        return slice(None)
    order = np.array(positions(wanted, own))
    if (order < 0).all() and list(own) == list(range(len(order))):  # pandas' default index
        return slice(None)
    if (order < 0).any() or len(set(own)) < len(own):
        lacking = [x for x, j in zip(wanted, order, strict=True) if j < 0]
        problem = f"lacks the rows {lacking[:5]}" if lacking else "repeats a label"
        raise ValueError(
            f"{name} is matched to X's rows by label, but it {problem}. Give it X's labels, or "
            f"pass {name}.to_numpy() to match by position."
        )
    return order
