"""Tables in and out: pandas, xarray, AnnData, and what Narwhals reads, such as Polars and Arrow."""

import sys
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, TypeAlias, TypeGuard

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.data.labels import Axis as Axis
from numpyro_ibp.data.labels import Labelled as Labelled
from numpyro_ibp.data.labels import Labels
from numpyro_ibp.data.labels import Names as Names

if TYPE_CHECKING:
    from anndata import AnnData
    from mudata import MuData
    from pandas import DataFrame, Index, Series
    from xarray import DataArray

Table: TypeAlias = "ArrayLike | Matrix | DataFrame | DataArray | AnnData | nw.DataFrame"
_CONVERT = (
    'Use fit(X, "mixed"), which takes text and categories. Or else convert or drop them, or keep a '
    "column of labels apart, as in pandas' set_index."
)


class NotNumbers(TypeError):
    """A table holds text or categories, where numbers were needed."""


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
        raise NotNumbers(f"These columns of {name} do not hold real numbers: {wrong}. {_CONVERT}")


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


def _with_index(X: Table) -> tuple[nw.DataFrame | None, list[str]]:
    """A table, and the columns in which pandas stored its index on the way to Arrow or Parquet."""
    stored: list[object] = []
    if hasattr(X, "__arrow_c_stream__") and hasattr(X, "num_columns"):  # Arrow's record batch too
        table = nw.from_arrow(X, backend="pyarrow")
        stored = (table.to_native().schema.pandas_metadata or {}).get("index_columns", [])
    elif not isinstance(
        table := nw.from_native(X, eager_only=True, pass_through=True), nw.DataFrame
    ):
        return None, []
    return table, [k for k in table.columns if k in stored or str(k).startswith("__index_level_")]


def as_narwhals(X: Table) -> nw.DataFrame | None:
    table, index = _with_index(X)
    return table.drop(index) if table is not None and index else table


def stored_index(X: Table) -> list[tuple] | None:
    table, index = _with_index(X)
    return table.select(index).rows() if table is not None and index else None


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
