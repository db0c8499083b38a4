"""A table's labels as JSON, with their types."""

import contextlib
import datetime
import decimal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from numpyro_ibp.core.checks import optional
from numpyro_ibp.data.tables import Labels
from numpyro_ibp.results.archive import Record

if TYPE_CHECKING:
    from pandas import Index

_MICROSECOND = datetime.timedelta(microseconds=1)


def _plain(label: object) -> object:
    label = label.item() if isinstance(label, np.number | np.bool_) else label
    if isinstance(label, float) and not np.isfinite(label):
        return None if label != label else str(label)
    return label if isinstance(label, str | int | float | None) else str(label)


def _typed(label: object) -> object:
    """A label among objects, where no dtype says how to read its text."""
    if isinstance(label, tuple):
        return {"tuple": list(map(_typed, label))}
    if isinstance(label, datetime.date):
        return {"time" if isinstance(label, datetime.datetime) else "date": label.isoformat()}
    if isinstance(label, datetime.time):
        return {"time of day": label.isoformat()}
    if isinstance(label, datetime.timedelta):
        return {"duration": [label // _MICROSECOND, getattr(label, "nanoseconds", 0)]}
    if isinstance(label, decimal.Decimal):
        return {"decimal": str(label)}
    if isinstance(label, bytes):
        return {"bytes": label.hex()}
    if (pandas := sys.modules.get("pandas")) and isinstance(label, pandas.Interval):
        return {"interval": [_typed(label.left), _typed(label.right), label.closed]}
    if pandas and isinstance(label, pandas.Period):
        return {"period": [label.ordinal, label.freqstr]}
    return _plain(label)


def _untyped(label: object) -> object:
    if not isinstance(label, dict):
        return label
    if "tuple" in label:
        return tuple(map(_untyped, label["tuple"]))
    if "date" in label:
        return datetime.date.fromisoformat(label["date"])
    if "time of day" in label:
        return datetime.time.fromisoformat(label["time of day"])
    if "decimal" in label:
        return decimal.Decimal(label["decimal"])
    if "bytes" in label:
        return bytes.fromhex(label["bytes"])
    pandas = optional("pandas", "pandas")
    if "duration" in label:
        microseconds, nanoseconds = label["duration"]
        return pandas.Timedelta(microseconds=microseconds, nanoseconds=nanoseconds)
    if "period" in label:
        return pandas.Period(ordinal=label["period"][0], freq=label["period"][1])
    if "time" in label:
        return pandas.Timestamp(label["time"])
    return pandas.Interval(*map(_untyped, label["interval"]))


def write_values(labels: Sequence[object] | None) -> list[object] | None:
    return None if labels is None else list(map(_typed, labels))


def read_values(labels: list[object] | None) -> list[object] | None:
    return None if labels is None else list(map(_untyped, labels))


def write_index(index: "Index") -> list[dict]:
    def level(values: "Index") -> dict[str, object]:
        if values.dtype.name == "category":
            values = values.astype(object)
        times = values.dtype.kind == "M" and getattr(values, "tz", None) is not None
        labels = values.tz_convert("UTC") if times else values
        pairs = zip(labels, values.isna(), strict=True)
        write = _typed if values.dtype.kind == "O" else _plain
        return {
            "name": _plain(values.name),
            "dtype": str(values.dtype),
            "labels": [None if missing else write(label) for label, missing in pairs],
        }

    return [level(index.get_level_values(i)) for i in range(index.nlevels)]


def read_index(content: list[Record]) -> "Index":
    pandas = optional("pandas", "pandas")
    levels = []
    for level in content:
        labels = list(map(_untyped, level["labels"]))
        values = pandas.Index(labels, dtype=object, name=level["name"], tupleize_cols=False)
        # Text is never parsed, unless it was written from another type. "007" stays "007".
        with contextlib.suppress(TypeError, ValueError):
            if level["dtype"] != "str" or pandas.api.types.pandas_dtype("str").kind != "U":
                values = values.astype(level["dtype"])
        levels.append(values)
    return levels[0] if len(levels) == 1 else pandas.MultiIndex.from_arrays(levels)


def write_labels(labels: Labels) -> dict[str, object]:
    """The keys of a fit that hold them."""
    indexes = [None if isinstance(x, list | None) else write_index(x) for x in labels[:2]]
    scales = {"scales": list(map(write_values, labels.scales))} if labels.scales else {}
    if labels.kind not in (None, "pandas"):
        axes = [index or names for index, names in zip(indexes, labels[:2], strict=True)]
        return {"labels": axes, "table": labels.kind, "dims": labels.dims, **scales}
    layer = {} if labels.layer is None else {"layer": labels.layer}
    return {"labels": labels.kind and indexes, **layer, **scales}


def read_labels(content: Record) -> Labels:
    if not content["labels"]:
        return Labels()
    kind = content.get("table", "pandas")
    first, second = content.get("dims", Labels().dims)
    indexed = kind in ("pandas", "xarray")
    rows, columns = (read_index(x) if x and indexed else x for x in content["labels"])
    scales = list(map(read_values, content.get("scales", ()))) or None
    return Labels(rows, columns, kind, (first, second), content.get("layer"), scales=scales)
