"""A table's labels as JSON, with their types."""

import contextlib
from typing import TYPE_CHECKING

import numpy as np

from numpyro_ibp.results.archive import Record
from numpyro_ibp.results.export import optional

if TYPE_CHECKING:
    from pandas import Index


def _plain(label: object) -> object:
    label = label.item() if isinstance(label, np.number | np.bool_) else label
    if isinstance(label, float) and not np.isfinite(label):
        return None if label != label else str(label)
    return label if isinstance(label, str | int | float | None) else str(label)


def write_index(index: "Index") -> list[dict[str, object]]:
    def level(values: "Index") -> dict[str, object]:
        if values.dtype.name == "category":
            values = values.astype(object)
        times = values.dtype.kind == "M" and getattr(values, "tz", None) is not None
        labels = values.tz_convert("UTC") if times else values
        pairs = zip(labels, values.isna(), strict=True)
        return {
            "name": _plain(values.name),
            "dtype": str(values.dtype),
            "labels": [None if missing else _plain(label) for label, missing in pairs],
        }

    return [level(index.get_level_values(i)) for i in range(index.nlevels)]


def read_index(content: list[Record]) -> "Index":
    pandas, levels = optional("pandas", "pandas"), []
    for level in content:
        values = pandas.Index(level["labels"], dtype=object, name=level["name"])
        # Text is never parsed, unless it was written from another type. "007" stays "007".
        with contextlib.suppress(TypeError, ValueError):
            if level["dtype"] != "str" or pandas.api.types.pandas_dtype("str").kind != "U":
                values = values.astype(level["dtype"])
        levels.append(values)
    return levels[0] if len(levels) == 1 else pandas.MultiIndex.from_arrays(levels)
