"""`compare`: choosing a template by its density on held-out cells."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse, special

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.core.checks import check_count
from numpyro_ibp.data.containers import as_matrix
from numpyro_ibp.data.covariates import read_by_row, read_design
from numpyro_ibp.data.joining import in_rows
from numpyro_ibp.data.tables import Labelled, Table
from numpyro_ibp.families.probit import Bernoulli
from numpyro_ibp.fitting.fit import fit
from numpyro_ibp.models import template_of
from numpyro_ibp.models.template import Template
from numpyro_ibp.results import prediction
from numpyro_ibp.tracing.program import Kwargs

_SHARE, _MOST_CELLS = 0.1, 50_000  # that are hidden
_POINTS = 16  # over which a density is averaged, to give the probability of a whole number


def _hide(
    rng: np.random.Generator, X: Matrix, absent: float
) -> tuple[Matrix, np.ndarray, np.ndarray, np.ndarray]:
    """X with NaN in some cells, and their rows, columns and values."""
    stored = sparse.issparse(X) and np.isnan(absent)
    size = X.nnz if stored else X.shape[0] * X.shape[1]
    places = np.sort(rng.choice(size, min(int(_SHARE * size) + 1, _MOST_CELLS), replace=False))
    i, j = (x[places] for x in X.coords) if stored else np.divmod(places, X.shape[1])
    if sparse.issparse(X):
        values = X.tocsr()[i, j]
        kept = ~np.isin(
            np.ravel_multi_index(X.coords, X.shape), np.ravel_multi_index((i, j), X.shape)
        )
        cells = tuple(np.append(x[kept], more) for x, more in zip(X.coords, (i, j), strict=True))
        X = sparse.coo_array((np.append(X.data[kept], np.full(len(i), np.nan)), cells), X.shape)
    else:
        X, values = X.copy(), X[i, j].astype(float)
        X[i, j] = np.nan
    seen = ~np.isnan(values)
    return X, i[seen], j[seen], values[seen]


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
    probability of a value that rounds to the cell's.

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
    templates = [template_of(call["model"]) for call in calls.values()]
    if own := [x.name for x in templates if not x.reads_matrix]:
        raise ValueError(
            f"compare does not take {own}, whose cells are not a matrix's. Leave it out."
        )
    families = [x.family for x in templates]
    X, labels = as_matrix("X", X, absent=families[0].absent, layer=layer)
    if sparse.issparse(X) and len({np.isnan(family.absent) for family in families}) > 1:
        raise ValueError(
            'A cell that the sparse X lacks is missing to "ratings", and zero to the other models. '
            "Make X dense, with NaN where it is missing."
        )
    for family in families:  # so that no fit is run before another is refused
        family.read("X", X)
    discrete = [family.counts or isinstance(family, Bernoulli) for family in families]
    rng = np.random.default_rng(check_count("seed", seed, minimum=0))
    X, i, j, values = _hide(rng, X, families[0].absent)
    if len(values) < 2:
        raise ValueError("X has too few observed cells to hide a tenth of them. It needs about 20.")

    scores = []
    stable = []
    for (name, call), whole in zip(calls.items(), discrete, strict=True):
        if "exposure" in call:
            call["exposure"] = in_rows("exposure", call["exposure"], labels)
        if (groups := call.get("groups")) is not None:
            call["groups"] = read_by_row("groups", groups, labels, X.shape[0])[0][0].values
        if (known := call.get("covariates")) is not None:
            counts = template_of(call["model"]).family.counts
            call["covariates"] = read_design(known, labels, X.shape[0], X, counts)[0]
        with warnings.catch_warnings(record=True) as caught:
            result = fit(X, **{"seed": seed, **call})
        for warning in caught:
            warnings.warn(f"{name}: {warning.message}", warning.category, stacklevel=2)
        rounded = any(discrete) and not whole
        steps = (np.arange(_POINTS) + 0.5) / _POINTS - 0.5 if rounded else np.zeros(1)
        found = prediction.log_densities_at(result._posterior, i, j, values + steps[:, None])
        found = special.logsumexp(found, axis=0) - np.log(len(steps))
        scores.append(np.minimum(found, 0) if rounded else found)
        stable.append(result.stable().num_features)

    order = np.argsort([-x.mean() for x in scores], kind="stable")
    table = np.array(scores)[order]
    root = np.sqrt(len(values))
    columns = {
        "model": np.array(list(calls))[order],
        "log_density": table.mean(1),
        "standard_error": table.std(1, ddof=1) / root,
        "difference": (table - table[0]).mean(1),
        "difference_error": (table - table[0]).std(1, ddof=1) / root,
        "stable_features": np.array(stable)[order],
    }
    return labels.table(columns, "model")
