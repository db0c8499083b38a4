"""A table as typed columns, and back: numbers, truth values, text and categories."""

import contextlib
from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from numpyro_ibp.data.containers import as_matrix, unmasked
from numpyro_ibp.data.labels import Labelled, Labels, Type, names_of
from numpyro_ibp.data.tables import Table, as_narwhals, check_names, is_anndata, labels_of

if TYPE_CHECKING:
    from pandas import Series


def fractional(held: Type) -> Type:
    """The type of floats in the same package."""
    return Type("Float64" if held.dtype[0].isupper() else "float64")


class Column(NamedTuple):
    values: np.ndarray  # numbers, or places among the labels; NaN where missing
    labels: list[object] | None
    type: Type

    @property
    def is_text(self) -> bool:
        """Whether it holds text that its type does not declare to be labels."""
        declared = self.type.categories is not None or self.type.dtype == "Categorical"
        return not declared and any(isinstance(x, str) for x in self.labels or ())

    def labelled(self) -> "Column":
        """With its numbers as labels, in their order."""
        if self.labels is not None:
            return self
        labels = np.unique(self.values[~np.isnan(self.values)])
        places = np.where(np.isnan(self.values), np.nan, np.searchsorted(labels, self.values))
        own = labels.tolist()
        return Column(places, [int(x) if x % 1 == 0 else x for x in own], self.type)

    def numbers(self) -> np.ndarray | None:
        """None if its labels are not numbers."""
        if self.labels is None:
            return self.values
        if not all(isinstance(label, Real | Decimal) for label in self.labels):
            return None
        return self.recoded(np.array(self.labels, float))

    def recoded(self, new: np.ndarray) -> np.ndarray:
        """`new[i]` for label i."""
        return np.append(new, np.nan)[np.nan_to_num(self.values, nan=-1).astype(int)]


def _from_objects(name: str, values: Sequence[object], held: Type) -> Column:
    places: dict[object, int] = {}
    try:
        found = [
            np.nan if x is None or x != x else places.setdefault(x, len(places)) for x in values
        ]
    except (TypeError, ValueError):
        raise TypeError(f"{name} holds lists or other containers. Drop it, or split it.") from None
    labels = [x.item() if isinstance(x, np.generic) else x for x in places]
    column = Column(np.array(found, float), labels, held)
    if held.categories is not None:
        order = {label: i for i, label in enumerate(held.categories)}
        return Column(column.recoded(np.array([order[x] for x in labels])), list(order), held)
    if (numbers := column.numbers()) is not None:
        truth = labels and all(isinstance(x, bool) for x in labels)
        return Column(numbers, [False, True] if truth else None, held)
    if odd := {type(x).__name__ for x in labels if not isinstance(x, str | Real | Decimal)}:
        raise TypeError(
            f"{name} holds {sorted(odd)} and not only numbers or only text. Convert it to one of "
            "those, with NaN or None where it is missing, or drop it."
        )
    return column


def _refuse(name: str, dtype: object) -> TypeError:
    return TypeError(
        f"{name} has the type {dtype}. Convert it to numbers, text or categories, or drop it."
    )


def _from_pandas(name: str, x: "Series") -> Column:
    x = x.sparse.to_dense() if hasattr(x.dtype, "fill_value") else x
    dtype = str(x.dtype)
    kind = x.dtype.kind
    if dtype == "category":
        held = Type(dtype, False, x.cat.categories.tolist(), bool(x.cat.ordered))
        codes = x.cat.codes.to_numpy()
        return Column(np.where(codes < 0, np.nan, codes), list(held.categories or ()), held)
    if kind in "biuf":
        values = x.to_numpy(np.float64, na_value=np.nan)
        return Column(values, [False, True] if kind == "b" else None, Type(dtype, kind != "f"))
    if kind in "cmM":
        raise _refuse(name, dtype)
    plain = "object" if dtype.startswith(("decimal", "dictionary", "null")) else dtype
    return _from_objects(name, x.astype(object).where(x.notna(), None).tolist(), Type(plain))


def _from_narwhals(name: str, x: nw.Series) -> Column:
    dtype = type(x.dtype).__name__
    if x.null_count() == len(x) and x.dtype not in (nw.String, nw.Categorical, nw.Enum):
        return Column(np.full(len(x), np.nan), None, Type("Float64"))
    if x.dtype.is_numeric() or x.dtype == nw.Boolean:
        held = Type("Float64" if x.dtype == nw.Decimal else dtype, x.dtype.is_integer())
        values = np.array(x.cast(nw.Float64).to_numpy(), float)
        return Column(values, [False, True] if x.dtype == nw.Boolean else None, held)
    if x.dtype not in (nw.String, nw.Categorical, nw.Enum):
        raise _refuse(name, x.dtype)
    ordered = nw.is_ordered_categorical(x)
    if x.implementation.is_pyarrow() and x.dtype == nw.Categorical:
        # Narwhals would list only the categories that the first chunk has.
        categories = x.to_native().combine_chunks().dictionary.to_pylist()
    else:
        categories = x.cat.get_categories().to_list() if ordered else None
    return _from_objects(name, x.to_list(), Type(dtype, False, categories, ordered))


def _from_array(name: str, X: Table, layer: str | None) -> list[Column]:
    if isinstance(X, list | tuple) and not any(map(np.ma.isMaskedArray, X)):
        X = np.array(X, object)
    dtype = np.dtype(getattr(X.X if is_anndata(X) and layer is None else X, "dtype", float))
    if dtype.kind in "OU" and np.ndim(X) == 2:
        each = enumerate(np.asarray(unmasked(X)).T.tolist())
        return [_from_objects(f"Column {j} of {name}", x, Type("object")) for j, x in each]
    matrix = as_matrix(name, X, True, layer=layer)[0]
    if sparse.issparse(matrix):
        matrix = matrix.toarray()
    held = Type(str(dtype), dtype.kind in "iub")
    return [Column(x, [False, True] if dtype.kind == "b" else None, held) for x in 1.0 * matrix.T]


def read_columns(name: str, X: Table, layer: str | None = None) -> tuple[list[Column], Labels]:
    """Each column of a table or an array, and their labels."""
    labels = labels_of(X)
    table = as_narwhals(X)
    if not isinstance(labels.columns, list | None):
        check_names(name, labels.columns)
    if layer is None and nw.dependencies.is_pandas_dataframe(X):
        columns = [_from_pandas(f"Column {k!r} of {name}", x) for k, x in X.items()]
    elif layer is None and table is not None:
        columns = [
            _from_narwhals(f"Column {k!r} of {name}", table.get_column(k)) for k in table.columns
        ]
    else:
        columns = _from_array(name, X, layer)
    if not columns:
        raise ValueError(f"{name} has no column. It needs a row and a column.")
    for label, column in zip(names_of(labels, len(columns)), columns, strict=True):
        if np.isinf(column.values).any():
            raise ValueError(
                f"Column {label!r} of {name} is infinite in row {np.isinf(column.values).argmax()}."
                " Replace infinite cells with finite values, or with NaN to mark them missing."
            )
    columns = [x._replace(values=np.asarray(x.values, float)) for x in columns]
    return columns, labels._replace(layer=layer)


def _plain(column: Column) -> np.ndarray:
    """As numbers, or as objects with None where missing."""
    values, labels, held = column
    if labels is not None:
        objects = np.fromiter([*labels, None], object, len(labels) + 1)
        return objects[np.nan_to_num(values, nan=-1).astype(int)]
    if not held.whole:
        return values
    limits = np.iinfo(held.dtype.lower().removesuffix("[pyarrow]").replace("bool", "uint8"))
    return values.round().clip(limits.min, limits.max)


def _to_pandas(column: Column) -> "Series":
    import pandas

    series = pandas.Series(values := _plain(column), dtype=values.dtype)
    held = column.type
    if held.categories is not None and column.labels is not None:
        return series.astype(pandas.CategoricalDtype(held.categories, held.ordered))
    if held.dtype == "category" or (held.dtype == "bool" and series.isna().any()):
        return series
    with contextlib.suppress(TypeError, ValueError):  # NumPy's integers cannot be missing
        return series.astype(held.dtype)
    return series


def _to_narwhals(name: str, column: Column, backend: str) -> nw.Series:
    values = _plain(column)
    held = column.type
    if backend == "pyarrow" and held.dtype == "Categorical":  # Narwhals knows only unordered text
        import pyarrow

        categories = held.categories or column.labels or []
        places = {label: i for i, label in enumerate(categories)}
        indices = pyarrow.array([places.get(x) for x in values.tolist()], pyarrow.int32())
        array = pyarrow.DictionaryArray.from_arrays(indices, categories, ordered=held.ordered)
        return nw.from_native(pyarrow.chunked_array([array]), series_only=True).alias(name)
    if column.labels is None:
        series = nw.Series.from_numpy(name, values, backend=backend).fill_nan(None)  # type: ignore[arg-type]
    else:
        series = nw.new_series(name, values.tolist(), backend=backend)  # type: ignore[arg-type]
    if held.dtype == "Enum":
        return series.cast(nw.Enum(held.categories or ()))  # type: ignore[arg-type]
    return series.cast(getattr(nw, held.dtype))


def write_columns(columns: list[Column], labels: Labels) -> Labelled:
    """A table of the kind that `labels` names, in the columns' own types."""
    if labels.kind == "pandas":
        import pandas

        table = pandas.DataFrame(dict(enumerate(map(_to_pandas, columns))))
        table.columns = labels.columns
        return table if labels.rows is None else table.set_axis(labels.rows)
    if labels.kind not in (None, "xarray"):
        names = list(map(str, names_of(labels, len(columns))))
        each = {k: _to_narwhals(k, x, labels.kind) for k, x in zip(names, columns, strict=True)}
        return nw.from_dict(each).to_native()
    matrix = np.column_stack(list(map(_plain, columns)))
    dtype = (
        "object" if matrix.dtype == object and columns[0].labels is None else columns[0].type.dtype
    )
    missing = dtype != "object" and any(np.isnan(x.values).any() for x in columns)
    return labels.on(matrix.astype(float if missing else dtype), "row", "column")
