"""Answers on a scale: ordered categories, as evenly spaced numbers."""

import numpy as np

from numpyro_ibp.data.columns import Column, read_columns
from numpyro_ibp.data.labels import Labels, names_of
from numpyro_ibp.data.tables import NotNumbers, Table


def _levels(title: str, column: Column) -> list[object] | None:
    if column.numbers() is not None:
        return None
    if not column.type.ordered:
        raise NotNumbers(
            f"{title} holds labels with no order. If they are answers on a scale, make them "
            'ordered categories. Else drop it, or use the template "mixed".'
        )
    return column.labels


def _scores(title: str, column: Column, levels: list[object] | None) -> np.ndarray:
    if (numbers := column.numbers()) is not None:
        return numbers
    places = {label: place for place, label in enumerate(levels or (), 1)}
    scores = column.recoded(np.array([places.get(x, np.nan) for x in column.labels or ()]))
    if (np.isnan(scores) > np.isnan(column.values)).any():
        raise ValueError(f"{title} has labels other than the fit's, {levels}. Recode them.")
    return scores


def read_scales(name: str, X: Table, fitted: Labels | None = None) -> tuple[np.ndarray, Labels]:
    """Labels that are numbers stay as they are, and others count from 1.

    :param fitted: those of a fit, whose scales new rows share.
    """
    columns, labels = read_columns(name, X)
    names = names_of(labels, len(columns))
    titles = [f"Column {x!r} of {name}" for x in names]
    if fitted is None or fitted.scales is None:
        scales = list(map(_levels, titles, columns))
    else:
        known = dict(zip(names_of(fitted, len(fitted.scales)), fitted.scales, strict=True))
        scales = [known.get(x) for x in names]
    values = np.column_stack(list(map(_scores, titles, columns, scales)))
    return values, labels._replace(scales=scales)
