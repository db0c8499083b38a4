"""`compare`: choosing a template by its density on held-out cells."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.core.checks import check_count
from numpyro_ibp.data import graphs
from numpyro_ibp.data.containers import as_matrix
from numpyro_ibp.data.covariates import read_by_row, read_design
from numpyro_ibp.data.joining import in_rows
from numpyro_ibp.data.labels import Labelled, Labels, Schema
from numpyro_ibp.data.observed import Units
from numpyro_ibp.data.schema import as_tables, read_like, read_schema
from numpyro_ibp.data.tables import Table
from numpyro_ibp.families.mixed import Mixed
from numpyro_ibp.families.probit import Bernoulli
from numpyro_ibp.fitting.fit import fit
from numpyro_ibp.models import template_of
from numpyro_ibp.models.template import Template
from numpyro_ibp.results import prediction
from numpyro_ibp.results.posterior import Posterior, spaced
from numpyro_ibp.search.weights import counted_like
from numpyro_ibp.tracing.program import Kwargs

_SHARE = 0.1  # of the cells are hidden, as in one fold of ten
_MOST_CELLS = 50_000  # the standard error is then under a two-hundredth of a cell's deviation
_ROUNDING = (np.arange(16) + 0.5) / 16 - 0.5  # a density's mean here is a whole number's chance
_TABLE_DRAWS = 40  # a mixed table's law is costly, and is asked for whole rows


class _Hidden(NamedTuple):
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray


def _hide(
    rng: np.random.Generator, X: Matrix, absent: float, paired: bool
) -> tuple[Matrix, _Hidden]:
    """X with NaN in some cells, and those. If `paired`, a cell's mirror image goes with it."""
    stored = sparse.issparse(X) and np.isnan(absent)
    size = X.nnz if stored else X.shape[0] * X.shape[1]
    places = np.sort(rng.choice(size, min(int(_SHARE * size) + 1, _MOST_CELLS), replace=False))
    i, j = (x[places] for x in X.coords) if stored else np.divmod(places, X.shape[1])
    i, j = (x[i < j] for x in (i, j)) if paired else (i, j)
    values = (X.tocsr() if sparse.issparse(X) else X)[i, j].astype(float)
    gone = (np.append(i, j), np.append(j, i)) if paired else (i, j)
    if sparse.issparse(X):
        kept = ~np.isin(
            np.ravel_multi_index(X.coords, X.shape), np.ravel_multi_index(gone, X.shape)
        )
        cells = tuple(np.append(x[kept], more) for x, more in zip(X.coords, gone, strict=True))
        blanks = np.full(len(gone[0]), np.nan)
        X = sparse.coo_array((np.append(X.data[kept], blanks), cells), X.shape)
    else:
        X = X.copy()
        X[gone] = np.nan
    return X, _Hidden(*(x[~np.isnan(values)] for x in (i, j, values)))


def _in_table(
    posterior: Posterior, whole: Schema, hidden: _Hidden, steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A mixed table's log densities, with real cells moved by each step; and which are masses."""
    fitted = posterior.labels.schema
    law = posterior.form.law
    assert fitted and isinstance(law, Mixed)
    with warnings.catch_warnings(action="ignore"):  # of labels that only hidden cells have
        truth = read_like("X", as_tables(whole, whole.cells), fitted, None)
    rows, i = np.unique(hidden.rows, return_inverse=True)
    j = hidden.columns
    starts = fitted.starts[:-1]
    kinds = law.layout.kind[starts][j]
    cells = truth.cells[hidden.rows, j]
    real = law.layout.kind == "real"
    X = truth.matrix()[rows]
    moved = [np.nan_to_num(posterior.units.remove(X + step * real)) for step in steps]
    draws = spaced(posterior.predictive, _TABLE_DRAWS)
    total = np.full((len(steps), len(i)), -np.inf)
    for draw in draws:
        at = posterior.on_rows(rows, draw)
        terms = [np.add.reduceat(law.log_prob(x, *at), starts, axis=1)[i, j] for x in moved]
        total = np.logaddexp(total, terms)
    zero = (kinds == "positive") & (cells == 0)
    scale = np.where(zero, 1, np.asarray(posterior.units.scale)[starts][j])
    total[:, np.isnan(cells) | (kinds == "constant")] = np.nan
    return total - np.log(len(draws) * scale), zero | ~np.isin(kinds, ("real", "positive"))


def _scores(
    posterior: Posterior, whole: Schema | None, hidden: _Hidden, steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each hidden cell's log density, averaged over these steps; and whether it is a mass."""
    law = posterior.form.law
    rows, columns, values = hidden
    if whole:
        found, masses = _in_table(posterior, whole, hidden, steps)
    else:
        masses = np.full(len(values), law.counts or isinstance(law, Bernoulli))
        if (weights := posterior.labels.weights) is not None:  # a network sees them as counts
            links = sparse.csr_array(values[None])
            values = counted_like(links, weights, posterior.observed.X).toarray()[0]
            posterior = posterior._replace(units=Units())
        found = prediction.log_densities_at(posterior, rows, columns, values + steps[:, None])
    return special.logsumexp(found, axis=0) - np.log(len(steps)), masses


def _read(X: Table, layer: str | None, calls: list[dict]) -> tuple[Matrix, Labels, list]:
    """X's cells and labels, and its schema under each call that takes it for a mixed table."""
    templates = [template_of(call["model"]) for call in calls]
    families = [x.family for x in templates]
    labels = None
    for template, call in zip(templates, calls, strict=True):
        call |= template.defaults(X, call)
    if networks := [i for i, family in enumerate(families) if family.coupled]:
        X, labels = templates[networks[0]].table(X, layer, calls[networks[0]])
        layer = None
        if labels.weights is not None and len(networks) < len(calls):
            raise ValueError(
                '"network" takes weights as counts in a unit of its own, so their probabilities '
                "are not another template's. Compare on X > 0, or compare only networks."
            )
    schemas = [
        read_schema(X, call.get("kinds"), layer) if isinstance(family, Mixed) else None
        for family, call in zip(families, calls, strict=True)
    ]
    if all(schemas) and (first := schemas[0]):
        return first.cells, first.labels(), schemas
    X, own = as_matrix("X", X, absent=families[0].absent, layer=layer)
    if sparse.issparse(X) and len({np.isnan(family.absent) for family in families}) > 1:
        raise ValueError(
            'A cell that the sparse X lacks is missing to "ratings", and zero to the other models. '
            "Make X dense, with NaN where it is missing."
        )
    for family in families:  # so that no fit is run before another is refused
        family.read("X", X)
    return X, labels or own, schemas


def compare(
    X: Table,
    models: Sequence[str | Template] | Mapping[str, Kwargs],
    *,
    seed: int = 0,
    layer: str | None = None,
    **options: Any,
) -> Labelled:
    """Fit each model with a tenth of the cells hidden, and rank them by those cells' log density.

    The table has a row for each `model`, best first, with the mean `log_density` of a cell and its
    `standard_error`; the `difference` from the best and its own `difference_error`; and the number
    of `stable_features`. If a model is of counts or of 0 and 1, the others are scored by their
    probability of a value that rounds to the cell's. A cell that some model cannot score in that
    way, such as a label that no other cell has, is left out. A network's cell is a pair of nodes.

    :param models: names or templates; or, for each name in the table, further arguments of `fit`.
    :param seed: for the cells to hide, and for the fits.
    :param layer: of an AnnData, in place of its `X`.
    :param options: arguments of `fit` for all the models.

    >>> rng = np.random.default_rng(0)
    >>> X = (rng.random((100, 2)) < 0.3) @ rng.normal(size=(2, 36)) + rng.normal(0, 0.3, (100, 36))
    >>> models = {"one slot": {"truncation": 1}, "default": {}}
    >>> list(compare(X, models, num_samples=50, progress_bar=False).index)
    ['default', 'one slot']
    """
    if isinstance(models, str | Template) or not len(models):
        raise ValueError(
            f'models must be a list, such as ["gaussian", "sparse_coding"], not {models!r}.'
        )
    if not isinstance(models, Mapping):
        named = {template_of(x).name: {"model": x} for x in models}
        if len(named) < len(models):
            raise ValueError(
                "Two of models have one name. Pass a dict from names to arguments of fit."
            )
        models = named
    calls = {str(name): {"model": "gaussian", **options, **own} for name, own in models.items()}
    families = [template_of(call["model"]).family for call in calls.values()]
    X, labels, schemas = _read(X, layer, list(calls.values()))
    rng = np.random.default_rng(check_count("seed", seed, minimum=0))
    paired = any(family.coupled for family in families) and not graphs.is_directed(X)
    X, hidden = _hide(rng, X, families[0].absent, paired)
    if len(hidden.values) < 2:
        raise ValueError("X has too few observed cells to hide a tenth of them. It needs about 20.")

    posteriors = []
    stable = []
    for (name, call), family, whole in zip(calls.items(), families, schemas, strict=True):
        if "exposure" in call:
            call["exposure"] = in_rows("exposure", call["exposure"], labels)
        if (groups := call.get("groups")) is not None:
            call["groups"] = read_by_row("groups", groups, labels, X.shape[0])[0][0].values
        if (known := call.get("covariates")) is not None and not whole:
            call["covariates"] = read_design(known, labels, X.shape[0], X, family.counts)[0]
        shown = X
        if whole:
            cells = whole.cells.copy()
            cells[hidden.rows, hidden.columns] = np.nan
            if paired:
                cells[hidden.columns, hidden.rows] = np.nan
            shown = as_tables(whole, cells)
        with warnings.catch_warnings(record=True) as caught:
            result = fit(shown, **{"seed": seed, **call})
        for warning in caught:
            warnings.warn(f"{name}: {warning.message}", warning.category, stacklevel=2)
        posteriors.append(result._posterior)
        stable.append(result.stable().num_features)

    fits = list(zip(posteriors, schemas, strict=True))
    scores, masses = map(
        np.array, zip(*(_scores(*x, hidden, np.zeros(1)) for x in fits), strict=True)
    )
    for own, (score, mass) in zip(fits, zip(scores, masses, strict=True), strict=True):
        if (rounded := masses.any(0) & ~mass).any():
            score[rounded] = np.minimum(_scores(*own, hidden, _ROUNDING)[0], 0)[rounded]
    # A probability and a density have no common scale, unless the column holds whole numbers.
    fractional = np.isin(hidden.columns, hidden.columns[hidden.values % 1 > 0])
    scores = scores[:, ~np.isnan(scores).any(0) & ~(fractional & masses.any(0) & ~masses.all(0))]

    order = np.argsort([-x.mean() for x in scores], kind="stable")
    table = scores[order]
    root = np.sqrt(table.shape[1])
    columns = {
        "model": np.array(list(calls))[order],
        "log_density": table.mean(1),
        "standard_error": table.std(1, ddof=1) / root,
        "difference": (table - table[0]).mean(1),
        "difference_error": (table - table[0]).std(1, ddof=1) / root,
        "stable_features": np.array(stable)[order],
    }
    return labels.table(columns, "model")
