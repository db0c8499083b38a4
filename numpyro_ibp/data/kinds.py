"""Deciding each column's kind, and checking a kind that the user gives."""

import warnings
from collections.abc import Sequence

import numpy as np

from numpyro_ibp.data import codes
from numpyro_ibp.data.cells import MOST_COUNTS
from numpyro_ibp.data.columns import Column
from numpyro_ibp.data.joining import positions
from numpyro_ibp.data.labels import Variable

KINDS = ("real", "positive", "count", "binary", "ordinal", "nominal")
MOST_LEVELS = 100  # each level of a nominal column costs as much as a column
_SKEWED = 1.5  # of the 95% and 5% quantiles' distances from the median: a lognormal's at σ = ¼
_WIDE = 4  # the ratio of those two quantiles below which a logarithm is much like a line
_SMALL = 10  # among whole numbers that reach below this, the rounding and the bound at zero matter
_FEWEST_DISTINCT = 8  # cells of text; fewer may all differ by chance


def guess(column: Column) -> str:
    """By the type and, among floats, by what no change of unit alters but being whole."""
    x = column.values[~np.isnan(column.values)]
    if len(np.unique(x)) == 2:
        return "binary"
    if column.labels is not None:
        return "ordinal" if column.type.ordered else "nominal"
    if not len(x) or x.min() < 0:
        return "real"
    low, middle, high = np.quantile(x, [0.05, 0.5, 0.95])
    wide = high > _WIDE * low
    # Heights and dates are whole too, but far from zero a count is as good as a real number.
    if not (x % 1).any() and x.max() <= MOST_COUNTS and (wide or low < _SMALL):
        return "count"
    skewed = high - middle > _SKEWED * (middle - low)
    return "positive" if low == 0 or (skewed and wide) else "real"


def checked_numbers(name: str, column: Column, kind: str) -> np.ndarray:
    if (x := column.numbers()) is None:
        raise ValueError(
            f"{name} is {kind}, but holds labels such as {(column.labels or [])[:3]}. Convert it "
            'to numbers, or make its kind "nominal".'
        )
    wrong = np.zeros(len(x), bool) if kind in ("real", "constant") else x < 0
    if kind == "count":
        wrong |= (x % 1 > 0) | (x > MOST_COUNTS)
    if wrong.any():
        rule = f"a whole number from 0 to {MOST_COUNTS:,.0f}" if kind == "count" else "0 or more"
        raise ValueError(
            f"{name} is {kind}, so each cell must be {rule}, but row {wrong.argmax()} has "
            f'{x[wrong.argmax()]}. Correct it, mark it missing, or fit the column as "real".'
        )
    return x


def _places(column: Column, levels: Sequence[object]) -> tuple[np.ndarray, list[object]]:
    """Each cell's place among these levels, or -1; and the labels that have none."""
    column = column.labelled()
    labels = column.labels or []
    places = column.recoded(np.array(positions(labels, levels)))
    return places, [labels[int(i)] for i in np.unique(column.values[places < 0])]


def coded(name: str, column: Column, levels: Sequence[object]) -> np.ndarray:
    """Each cell's place among these levels."""
    places, new = _places(column, levels)
    if new:
        raise ValueError(
            f"{name} has the labels {new[:5]}, which are not among the known {list(levels)[:12]}. "
            "Change them to known ones or to missing, or fit again with rows that have them."
        )
    return places


def _levels(name: str, column: Column, kind: str) -> list[object]:
    """Those that occur. Where they have no order, the commonest and then the earliest is first."""
    numeric = column.numbers() is not None
    values, labels, held = column.labelled()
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


def _measured(name: str, column: Column, wanted: object) -> tuple[Column, list[object]]:
    """The column without its codes for missing cells, and those. Labels have none."""
    if isinstance(wanted, list | tuple) or wanted == "nominal":
        return column, []
    column, found = codes.numbers_in_text(name, column, wanted is not None)
    if (x := column.numbers()) is None or (column.labels and not column.type.ordered):
        return column, found
    far = [int(value) if value % 1 == 0 else value for value in codes.far_values(x).tolist()]
    return codes.without(column, far), found + far


def classify(name: str, column: Column, wanted: object = None) -> tuple[Variable, np.ndarray]:
    """A column's description, and its numbers or the places of its labels."""
    column, aside = _measured(name, column, wanted)
    if isinstance(wanted, list | tuple):
        column = column._replace(values=coded(name, column, wanted), labels=list(wanted))
        kind = "ordinal"
    elif wanted is None or (isinstance(wanted, str) and wanted in KINDS):
        kind = wanted or guess(column)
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
        levels = None
        values = checked_numbers(name, column, kind)
    else:
        values = coded(name, column, levels := _levels(name, column, kind))
        kind = "binary" if len(levels) == 2 else kind
    varies = np.fmax.reduce(values, initial=-np.inf) > np.fmin.reduce(values, initial=np.inf)
    return Variable(kind if varies else "constant", levels, column.type, aside), values


def _nearest(variable: Variable, label: object) -> float:
    """The place of the level that is nearest in order to a new label; NaN if there is no order."""
    levels = variable.levels or []
    declared = variable.type.categories or ()
    if variable.kind == "nominal":
        return np.nan
    if all(isinstance(x, int | float) for x in (label, *levels)):
        return float(abs(np.array(levels, float) - label).argmin())
    ranks = np.array(positions([label, *levels], declared))
    return (
        abs(ranks[1:] - ranks[0]).argmin() if variable.type.ordered and min(ranks) >= 0 else np.nan
    )


def conform(
    name: str, column: Column, variable: Variable, fitted: np.ndarray
) -> tuple[np.ndarray, list[object]]:
    """New cells of a fitted column as `classify` gives them, and the values that it could not read.

    Those are missing, or the nearest level. A cell's reading depends on no other new cell.
    """
    levels = variable.levels
    numeric = variable.kind != "nominal" and all(isinstance(x, int | float) for x in levels or ())
    unread: list[object] = []
    if numeric and column.numbers() is None:
        numbers, unread = codes.parsed(column)
        column = column if np.isnan(numbers.values).all() and len(numbers.values) > 1 else numbers
    if numeric and (x := column.numbers()) is not None:
        known = fitted if levels is None else Column(fitted, levels, variable.type).numbers()
        assert known is not None
        far = np.isin(x, [code for code in variable.codes if isinstance(code, int | float)])
        far |= np.isin(x, codes.far_from(known, x))
        far |= (x < 0) & (variable.kind in ("positive", "count"))
        unread += np.unique(x[far]).tolist()
        column = Column(np.where(far, np.nan, x), None, column.type)
    if levels is None:
        return checked_numbers(name, column, "real"), unread
    places, new = _places(column, levels)
    undeclared = min(positions(new, variable.type.categories or ()), default=0) < 0
    if (
        undeclared
        and column.labels
        and (places < 0).sum() >= _FEWEST_DISTINCT
        and not (places >= 0).any()
    ):
        coded(name, column, levels)  # no cell is known, so the whole column is spelled otherwise
    column = column.labelled()
    nearest = [_nearest(variable, x) if x in new else np.nan for x in column.labels or ()]
    return np.where(places < 0, column.recoded(np.array(nearest, float)), places), unread + new
