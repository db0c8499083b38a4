"""Deciding each column's kind, and checking a kind that the user gives."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numpyro_ibp.data.columns import Column, Type

KINDS = ("real", "positive", "count", "binary", "ordinal", "nominal")
MOST_LEVELS = 100  # each level of a nominal column costs as much as a column
_MOST_COUNTS = 1e9
_SKEWED = 1.5  # times as far from the median to the 95% quantile as to the 5% one
_FEWEST_DISTINCT = 8  # cells of text; fewer may all differ by chance


class Variable(NamedTuple):
    """A column, as the model takes it."""

    kind: str  # one of `KINDS`, or "constant" if it has fewer than two values
    levels: list[object] | None  # its labels, in the model's order
    type: Type

    @property
    def width(self) -> int:
        return len(self.levels or ()) if self.kind == "nominal" else 1


def _guess(column: Column) -> str:
    """By the type and, among floats, by what no change of unit alters but being whole."""
    x = column.values[~np.isnan(column.values)]
    if len(np.unique(x)) == 2:
        return "binary"
    if column.labels is not None:
        return "ordinal" if column.type.ordered else "nominal"
    if not len(x) or x.min() < 0:
        return "real"
    if not (x % 1).any() and x.max() <= _MOST_COUNTS:
        return "count"
    low, middle, high = np.quantile(x, [0.05, 0.5, 0.95])
    # Over a narrower range, a logarithm would mend little of the skew.
    skewed = high - middle > _SKEWED * (middle - low) and high > 4 * low
    return "positive" if low == 0 or skewed else "real"


def checked_numbers(name: str, column: Column, kind: str) -> np.ndarray:
    if (x := column.numbers()) is None:
        raise ValueError(
            f"{name} is {kind}, but holds labels such as {(column.labels or [])[:3]}. Convert it "
            'to numbers, or make its kind "nominal".'
        )
    wrong = np.zeros(len(x), bool) if kind in ("real", "constant") else x < 0
    if kind == "count":
        wrong |= (x % 1 > 0) | (x > _MOST_COUNTS)
    if wrong.any():
        rule = f"a whole number from 0 to {_MOST_COUNTS:,.0f}" if kind == "count" else "0 or more"
        raise ValueError(
            f"{name} is {kind}, so each cell must be {rule}, but row {wrong.argmax()} has "
            f'{x[wrong.argmax()]}. Correct it, mark it missing, or fit the column as "real".'
        )
    return x


def coded(name: str, column: Column, levels: Sequence[object]) -> np.ndarray:
    """Each cell's place among these levels."""
    column, places = column.labelled(), {label: i for i, label in enumerate(levels)}
    labels = column.labels or []
    codes = column.recoded(np.array([places.get(label, -1) for label in labels]))
    if (codes < 0).any():
        new = [labels[int(i)] for i in np.unique(column.values[codes < 0])]
        raise ValueError(
            f"{name} has the labels {new[:5]}, which are not among the known {list(levels)[:12]}. "
            "Change them to known ones or to missing, or fit again with rows that have them."
        )
    return codes


def _levels(name: str, column: Column, kind: str) -> list[object]:
    """Those that occur. Where they have no order, the commonest and then the earliest is first."""
    numeric, (values, labels, held) = column.numbers() is not None, column.labelled()
    found, first, counts = np.unique(values[~np.isnan(values)], True, return_counts=True)
    if not numeric and held.categories is None and len(found) == counts.sum() >= _FEWEST_DISTINCT:
        raise ValueError(
            f"{name} has different text in every row, as an identifier or free text does, so no "
            "feature can be learned from it. Drop it, or move it into the index."
        )
    if len(found) > (most := 2 if kind == "binary" else MOST_LEVELS):
        fix = 'Make it "nominal"' if most == 2 else "Merge its rare labels, or drop it"
        raise ValueError(f"{name} is {kind}, but has {len(found)} values, more than {most}. {fix}.")
    if kind == "nominal" or (kind == "binary" and not numeric and not held.ordered):
        found = found[np.lexsort((first, -counts))]
    return [(labels or [])[int(i)] for i in found]


def classify(name: str, column: Column, wanted: object = None) -> tuple[Variable, np.ndarray]:
    """A column's description, and its numbers or the places of its labels."""
    if isinstance(wanted, list | tuple):
        column = column._replace(values=coded(name, column, wanted), labels=list(wanted))
        kind = "ordinal"
    elif wanted is None or (isinstance(wanted, str) and wanted in KINDS):
        kind = wanted or _guess(column)
        if kind == "ordinal" and column.numbers() is None and column.type.categories is None:
            warnings.warn(
                f"{name} is text, which has no order, so it is taken as nominal. To make it "
                "ordinal, give its labels in order as its kind, or make it an ordered category.",
                stacklevel=2,
            )
            kind = "nominal"
    else:
        raise ValueError(
            f"kinds gives {wanted!r} for {name[0].lower()}{name[1:]}. A kind is one of "
            f"{list(KINDS)}, or a list of an ordinal column's labels in order."
        )
    if kind in KINDS[:3]:
        levels, values = None, checked_numbers(name, column, kind)
    else:
        values = coded(name, column, levels := _levels(name, column, kind))
        kind = "binary" if len(levels) == 2 else kind
    varies = np.fmax.reduce(values, initial=-np.inf) > np.fmin.reduce(values, initial=np.inf)
    return Variable(kind if varies else "constant", levels, column.type), values
