"""A fit as the content of a file. docs/format.md describes it."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from numpyro_ibp.data import Labels
from numpyro_ibp.models.recipe import Form, Units
from numpyro_ibp.results.alignment import Alignment
from numpyro_ibp.results.export import optional
from numpyro_ibp.results.posterior import Posterior
from numpyro_ibp.runs.exact import restore_chains


class Origin(NamedTuple):
    """How `fit` made a posterior, and so how to carry on."""

    model: str
    method: str
    prior: Any  # None in a file, if it was a function
    arguments: dict[str, Any]
    fixed_truncation: bool
    thin: int
    states: list[dict[str, Any]]  # empty if the method cannot carry on


def _plain(label: Any) -> Any:
    label = label.item() if isinstance(label, np.number | np.bool_) else label
    if isinstance(label, float) and not np.isfinite(label):
        return None if label != label else str(label)
    return label if isinstance(label, str | int | float | None) else str(label)


def _index_content(index: Any) -> list[dict[str, Any]]:
    def level(values: Any) -> dict[str, Any]:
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


def _index(content: list[dict[str, Any]]) -> Any:
    pandas, levels = optional("pandas", "pandas"), []
    for level in content:
        values = pandas.Index(level["labels"], dtype=object, name=level["name"])
        # Text is never parsed, unless it was written from another type. "007" stays "007".
        with contextlib.suppress(TypeError, ValueError):
            if level["dtype"] != "str" or pandas.api.types.pandas_dtype("str").kind != "U":
                values = values.astype(level["dtype"])
        levels.append(values)
    return levels[0] if len(levels) == 1 else pandas.MultiIndex.from_arrays(levels)


def to_content(posterior: Posterior, origin: Origin | None) -> dict[str, Any]:
    content = posterior._asdict() | {
        name: getattr(posterior, name)._asdict() for name in ("form", "units", "alignment")
    }
    content["labels"] = posterior.labels and [_index_content(each) for each in posterior.labels]
    prior = origin.prior if origin and isinstance(origin.prior, str) else None
    return content | {"origin": origin and origin._replace(prior=prior)._asdict()}


def from_content(content: dict[str, Any]) -> tuple[Posterior, Origin | None]:
    origin, labels = content.pop("origin"), content["labels"]
    parts: dict[str, Any] = {
        "form": Form(**content["form"]),
        "units": Units(**content["units"]),
        "alignment": Alignment(**content["alignment"]),
        "labels": labels and Labels(*map(_index, labels)),
        "chains": restore_chains(content["chains"]),
    }
    return Posterior(**content | parts), origin and Origin(**origin)
