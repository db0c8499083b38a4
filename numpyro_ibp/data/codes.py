"""Cells that hold no measurement: a code such as 99 for "no answer", or text among numbers."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from numpyro_ibp.data.columns import Column, fractional

_MOST_CODES = 4  # at each end of a column, as 96 to 99 are in surveys
_CUSTOMARY = re.compile(r"9*[6-9]|7+|8+")  # the digits of such codes
_SPANS = 2.5  # of the other values, by which one that is no such code must lie beyond them
_FAR = 20  # times the widest gap among the other values; doses often step by a factor of ten
_SURPRISE = 9.0  # nats, or a chance of one in 10,000 under a tail like that of the other values
_FEWEST_CELLS = 10  # a tenth of the cells make the tail
_MOST_TEXT = 0.1  # of a column's cells. More could hardly be missing at random
_FEW_LABELS = 10  # as many as a rating scale has, so little is lost if they stay labels
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.I)  # "007" is a label
_LIKE_A_NUMBER = re.compile(r"(?!0\d)[^\w\s]{0,2}\s*\d[\d.,\s]*[^\w\s]?")


def customary_digits(value: float) -> int:
    """How many digits it has if it is such a code as −1, 9, 98 or 999.9; else 0."""
    digits = f"{abs(value):f}".rstrip("0").replace(".", "")
    return len(digits) * (value == -1 or bool(_CUSTOMARY.fullmatch(digits)))


def _lie_apart(rest: np.ndarray, cells: np.ndarray, sign: int) -> bool:
    """Whether some cells above the rest, or below it if the sign is −1, are no part of its tail."""
    digits = min(map(customary_digits, np.unique(cells)))
    impossible = cells.max() < 0 <= rest.min()
    rest = np.sort(sign * rest)
    nearest = (sign * cells).min()
    steps = np.diff(np.unique(rest))
    if digits:
        least = max(0 if impossible else np.ptp(rest), 3 * steps.max())
    elif np.ptp(cells):  # several odd values that lie together are a group of real ones
        return False
    else:
        doses = len(steps) < _FEW_LABELS or len(cells) == 1
        least = max(_SPANS * np.ptp(rest), doses * _FAR * steps.max())
    if nearest - rest[-1] < least:
        return False
    # Hill's (1975) estimate of a power-law tail, which is as heavy as data's tails get.
    origin = rest[0] - steps.min()
    threshold = min(np.quantile(rest, 0.9, method="lower"), rest[-1] - steps[-1])
    index = np.log((rest[rest > threshold] - origin) / (threshold - origin)).mean()
    surprise = len(cells) * np.log((nearest - origin) / (rest[-1] - origin)) / index
    return bool(surprise + digits * np.log(10) > _SURPRISE)


def far_values(x: np.ndarray) -> np.ndarray:
    """The few values at the ends of a column that lie far from all its others."""
    x = np.sort(x[~np.isnan(x)])
    values = np.unique(x)
    if len(values) < 3 or len(x) < _FEWEST_CELLS:
        return values[:0]
    gaps = np.diff(values)
    wide = gaps >= 3 * gaps[_MOST_CODES:-_MOST_CODES].max(initial=gaps.min())
    below = 1 + np.flatnonzero(wide[:_MOST_CODES])
    above = 1 + np.flatnonzero(wide[::-1][:_MOST_CODES])
    # Where either of two groups could be the codes, they are the one farther from zero.
    cuts = sorted(
        (
            (low, len(values) - high)
            for low, high in itertools.product([0, *below], [0, *above])
            if 0 < low + high <= len(values) - 2
        ),
        key=lambda cut: (abs(values[slice(*cut)]).max(), cut[1] - cut[0]),
    )
    for first, end in cuts:
        least = values[first]
        most = values[end - 1]
        rest = x[(least <= x) & (x <= most)]
        ends = (x[x < least], -1), (x[x > most], 1)
        if all(_lie_apart(rest, cells, sign) for cells, sign in ends if len(cells)):
            return np.delete(values, slice(first, end))
    return values[:0]


def far_from(known: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Those of some new values that lie far from a fitted column, each judged alone."""
    known = known[~np.isnan(known)]
    least = known.min(initial=np.inf)
    most = known.max(initial=-np.inf)
    outside = np.unique(x[(x < least) | (x >= 2 * most - least)])
    return np.array([value for value in outside if value in far_values(np.append(known, value))])


def without(column: Column, labels: Sequence[object]) -> Column:
    """With these numbers or labels missing."""
    if column.labels is None:
        return column._replace(
            values=np.where(np.isin(column.values, labels), np.nan, column.values)  # type: ignore[arg-type]
        )
    places = [np.nan if x in labels else i for i, x in enumerate(column.labels)]
    return column._replace(values=column.recoded(np.array(places)))


def parsed(column: Column) -> tuple[Column, list[object]]:
    """A column of text as numbers, and the labels that are none, which are then missing."""
    labels = column.labels or []
    texts = [str(x).strip() for x in labels]
    numbers = np.array([float(x) if _NUMBER.fullmatch(x) else np.nan for x in texts])
    others = [x for x, number in zip(labels, numbers, strict=True) if np.isnan(number)]
    return Column(column.recoded(numbers), None, fractional(column.type)), others


def numbers_in_text(name: str, column: Column, wanted: bool) -> tuple[Column, list[object]]:
    """`parsed`, where the text is a column of numbers; else the column itself.

    :param wanted: whether the user has said that it holds numbers.
    """
    if not column.is_text:
        return column, []
    labels = column.labels or []
    numbers, others = parsed(column)
    seen = ~np.isnan(column.values)
    x = numbers.values[~np.isnan(numbers.values)]
    mostly = len(x) >= (1 - _MOST_TEXT) * seen.sum() and 2 * len(others) < len(labels)
    # Whole numbers that were all stored as text may well be the names of sites or batches.
    if mostly and (wanted or others or (x % 1).any()):
        return numbers, others
    alike = sum(bool(_LIKE_A_NUMBER.fullmatch(str(label).strip())) for label in labels)
    if alike > max(_FEW_LABELS, len(labels) / 2) or not all(isinstance(y, str) for y in labels):
        raise ValueError(
            f"{name} holds numbers as or among text, such as {(others or labels)[:3]}, so it may "
            "be measurements or labels. Convert it to numbers, with NaN where it has none, or to "
            "a categorical type."
        )
    return column, []
