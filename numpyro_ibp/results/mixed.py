"""The predictions of a mixed table, in its own types and labels."""

import numpy as np

from numpyro_ibp.core.memory import chunks
from numpyro_ibp.data.joining import positions
from numpyro_ibp.data.labels import Labelled, Labels, Schema
from numpyro_ibp.data.schema import as_tables
from numpyro_ibp.families.mixed import Mixed
from numpyro_ibp.results import prediction
from numpyro_ibp.results.posterior import Posterior, Summary, spaced

_CELLS = 2**25  # over all draws. A cell's law is costly, so a large table uses fewer draws
_FEWEST_DRAWS = 12  # their mean is within a third of a posterior deviation


def _parts(posterior: Posterior) -> tuple[Schema, Mixed]:
    schema = posterior.labels.schema
    law = posterior.form.law
    assert schema and isinstance(law, Mixed)
    return schema, law


def _averages(posterior: Posterior, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """These rows' means in X's units, and the chance of each level of the graded columns."""
    law = _parts(posterior)[1]
    width = posterior.shape[1]
    draws = spaced(posterior.predictive, max(_CELLS // max(len(rows) * width, 1), _FEWEST_DRAWS))
    means = np.zeros((len(rows), width))
    above = np.zeros((len(rows), *law.layout.cuts.shape))
    for draw in draws:
        predictor, given = posterior.on_rows(rows, draw)
        for part in chunks(len(rows), width, 2**16):
            means[part] += law.mean(predictor[part], given) / len(draws)
            if above.size:
                above[part] += law.above(predictor[part], given) / len(draws)
    return posterior.in_units(means), -np.diff(above, prepend=1, append=0)


def _cells(posterior: Posterior, matrix: np.ndarray) -> np.ndarray:
    """From a matrix in X's units, with what the columns that the model leaves out have."""
    schema, law = _parts(posterior)
    cells = schema.from_matrix(matrix)
    kinds = np.array([x.kind for x in law.layout.links])
    cells[:, kinds == "constant"] = np.fmax.reduce(
        schema.cells[:, kinds == "constant"], initial=np.nan
    )
    return cells


def _drawn(posterior: Posterior, matrix: np.ndarray) -> np.ndarray:
    """The same for draws, which must be values that the columns could have."""
    cells = _cells(posterior, matrix)
    schema = _parts(posterior)[0]
    kinds = np.array([x.kind for x in schema.variables])
    cells[:, kinds == "count"] = cells[:, kinds == "count"].round()
    # The model gives a column without zeros a slight chance of one.
    least = np.fmin.reduce(schema.cells, initial=np.nan)
    return np.where((kinds == "positive") & (cells == 0) & (least > 0), least / 2, cells)


def _best(posterior: Posterior, rows: np.ndarray) -> np.ndarray:
    """Each number's mean, and each label's likeliest value."""
    means, chances = _averages(posterior, rows)
    law = _parts(posterior)[1]
    means[:, law.layout.where("binary", "ordinal")] = chances.argmax(-1)
    return _cells(posterior, means)


def impute(posterior: Posterior) -> Labelled:
    schema = _parts(posterior)[0]
    cells = schema.cells.copy()
    rows = np.flatnonzero(np.isnan(schema.cells).any(1))
    cells[rows] = np.where(np.isnan(cells[rows]), _best(posterior, rows), cells[rows])
    return as_tables(schema, cells)


def predict(posterior: Posterior, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Numbers, or objects if any of the columns has labels."""
    unique, places = np.unique(rows, return_inverse=True)
    values = _best(posterior, unique)[places, columns]
    levels = [x.levels for x in _parts(posterior)[0].variables]
    if not any(levels[j] for j in np.unique(columns)):
        return values
    pairs = zip(values.tolist(), (levels[j] for j in columns), strict=True)
    return np.fromiter((own[int(x)] if own else x for x, own in pairs), object, len(values))


def _order(label: object) -> tuple[float, str]:
    return (float(label), "") if isinstance(label, int | float) else (0, str(label))


def probabilities(posterior: Posterior, column: object, view: str | None) -> Labelled:
    schema, law = _parts(posterior)
    found = []
    for j, (own, name, variable) in enumerate(schema.columns()):
        if view in (None, own.name) and positions([column], [name]) == [0]:
            found.append((j, own.labels, variable))
    if len(found) != 1 or not found[0][2].levels:
        problem = "is in several views. Pass view too" if found[1:] else "is not one of them"
        names = [name for _, name, x in schema.columns() if x.levels]
        raise ValueError(
            f"Of X's columns {names[:12]} have labels, and column {column!r} {problem}."
        )
    j, labels, variable = found[0]
    everyone = np.arange(posterior.shape[0])
    means, chances = _averages(posterior, everyone)
    levels = variable.levels or []
    if variable.kind in ("binary", "ordinal"):
        place = np.searchsorted(law.layout.where("binary", "ordinal"), schema.starts[j])
        values = chances[:, place, : len(levels)].clip(0, 1)
    else:
        values = (
            means[:, schema.starts[j] : schema.starts[j + 1]]
            if levels[1:]
            else 1 + 0 * means[:, :1]
        )
    declared = variable.type.categories or (
        levels if variable.kind == "ordinal" else sorted(levels, key=_order)
    )
    shown = list(declared) if set(levels) <= set(declared) else levels
    values = np.column_stack([values, 0 * everyone])[
        :, [levels.index(x) if x in levels else -1 for x in shown]
    ]
    if labels.kind in (None, "pandas", "xarray"):
        return Labels(labels.rows, shown, "pandas").on(values, "row", "column")
    return Labels(None, list(map(str, shown)), labels.kind).on(values, "row", "column")


def intervals(posterior: Posterior, probability: float) -> tuple[Labelled, Labelled]:
    """A nominal column has no order, and is left missing."""
    schema = _parts(posterior)[0]
    bounds = prediction.intervals(posterior, probability)
    unordered = np.array([x.kind == "nominal" for x in schema.variables])
    low, high = (np.where(unordered, np.nan, _drawn(posterior, x)) for x in bounds)
    return as_tables(schema, low), as_tables(schema, high)


def tables(posterior: Posterior, draws: np.ndarray, new: bool, completing: bool) -> list[Labelled]:
    """Draws of the matrix as tables: whole, or in place of the missing cells alone."""
    schema = _parts(posterior)[0]
    found = (_drawn(posterior, x) for x in draws)
    if completing:
        found = (np.where(np.isnan(schema.cells), x, schema.cells) for x in found)
    return [as_tables(schema.without_rows() if new else schema, x) for x in found]


def words(posterior: Posterior, summary: Summary, top: int) -> list[str]:
    """What each feature changes most in an average row, with a weight of 1 against none."""
    schema, law = _parts(posterior)
    given = summary.parameters
    A = given.A
    starts = schema.starts
    without = given.offset + summary.held.mean(0) @ A - summary.held.mean(0)[:, None] * A
    changes = (law.mean(without + A, given) - law.mean(without, given)) * posterior.units.scale
    columns = list(schema.columns())

    def word(change: np.ndarray, j: int) -> str:
        view, name, variable = columns[j]
        own = change[starts[j] : starts[j + 1]]
        title = name if view.name is None else f"{view.name}: {name}"
        levels = variable.levels
        if not levels or variable.kind == "constant":
            return f"{title} ({own[0]:+.3g})"
        if variable.kind == "ordinal":
            return f"{title} towards {levels[-1 if own[0] > 0 else 0]} ({abs(own[0]):.2g} levels)"
        own = np.append(-own, own) if variable.kind == "binary" else own
        return f"{title} = {levels[own.argmax()]} ({100 * own.max():+.0f} points)"

    sizes = np.maximum.reduceat(abs(A), starts[:-1], axis=1)
    leading = np.argsort(-sizes, axis=1, kind="stable")[:, :top]
    return [", ".join(word(x, j) for j in own) for x, own in zip(changes, leading, strict=True)]


def explained(posterior: Posterior, summary: Summary, cells: int) -> np.ndarray:
    """(features, views): each column's share, as `explained.shares` has it, averaged over a view.

    A column's fall in deviance is divided by the features' parts in its predictor's variance.
    """
    rows, x = posterior.sample(cells)
    law = posterior.form.law
    mean = summary.parameters
    assert isinstance(law, Mixed)
    layout = law.layout
    A = mean.A
    weights = summary.held[rows] - summary.held.mean(0)
    known = law.known(posterior.observed.take(rows), mean)
    base = known.predictor(summary.held.mean(0) @ A + mean.offset + np.zeros(x.shape))
    seen = ~np.isnan(x)
    x = np.nan_to_num(x)
    change = weights @ A
    seen &= law.gross(x, base + change, mean) < 0.5
    starts = np.flatnonzero(np.diff(layout.column, prepend=-1))

    def by_column(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, starts, axis=-1)

    before, after = (
        by_column((seen * law.deviance(x, y, mean)).sum(0)) for y in (base, base + change)
    )
    parts = by_column(weights.T @ (seen * change) * A)
    shares = parts / (parts.sum(0) + 1e-300) * (before - after) / (before + 1e-300)
    member = np.eye(layout.num_views)[layout.view[starts]] * (before > 0)[:, None]
    return np.maximum(shares @ member / np.maximum(member.sum(0), 1), 0)
