"""Writing a fit into an AnnData, where scanpy looks for an embedding."""

from typing import TYPE_CHECKING

import numpy as np

from numpyro_ibp.core.checks import optional
from numpyro_ibp.data.joining import positions
from numpyro_ibp.data.tables import Names, is_anndata, is_mudata
from numpyro_ibp.results.posterior import Posterior

if TYPE_CHECKING:
    from anndata import AnnData
    from pandas import Index


def _order(what: str, wanted: "Index", fitted: Names, size: int) -> np.ndarray:
    """The fit's place for each of the AnnData's rows or columns, or -1."""
    if fitted is None and len(wanted) != size:
        raise ValueError(
            f"The fit has {size} {what} without labels, but adata has {len(wanted)}. Fit the "
            "AnnData itself, so that they can be matched by name."
        )
    if fitted is None or list(wanted) == list(fitted):
        return np.arange(size)
    if len(set(fitted)) < size:
        raise ValueError(f"The fit's {what} repeat a label. Pass adata in its fitted order.")
    order = np.array(positions(wanted, fitted), int)
    lacking = [label for label, j in zip(wanted, order, strict=True) if j < 0]
    if len(lacking) == len(order) or (lacking and what == "rows"):
        raise ValueError(
            f"adata has {what} that were not fitted, such as {lacking[:5]}. Pass the AnnData that "
            "was fitted, or use transform for new rows."
        )
    return order


def _variables(adata: "AnnData") -> "Index":
    """Those of a MuData as a fit of views names them: each with its modality."""
    if not is_mudata(adata):
        return adata.var_names
    pairs: list[object] = [None] * adata.n_vars
    for view, table in adata.mod.items():
        places = adata.varmap[view].ravel()  # from 1, with 0 for another modality's
        for j in np.flatnonzero(places):
            pairs[j] = view, table.var_names[places[j] - 1]
    return pairs


def write(
    posterior: Posterior,
    adata: "AnnData | None",
    key: str,
    weights: np.ndarray,
    loadings: np.ndarray,
    assignments: np.ndarray,
    figures: dict[str, np.ndarray],
) -> "AnnData":
    """Columns that were not fitted get zeros, as they do in scanpy's PCA."""
    labels = posterior.labels
    shape = (len(weights), len(loadings))
    if not isinstance(key, str) or not key:
        raise TypeError(f'key must be a name, such as "ibp", but got {key!r}.')
    if adata is None:
        names = (range(n) if x is None else x for x, n in zip(labels[:2], shape, strict=True))
        obs, var = (optional("pandas", "anndata").DataFrame(index=[*map(str, x)]) for x in names)
        adata = optional("anndata", "anndata").AnnData(obs=obs, var=var)
    if not is_anndata(adata) and not is_mudata(adata):
        kind = type(adata).__name__
        raise TypeError(f"adata must be an AnnData, a MuData or None, but got a {kind}.")
    rows = _order("rows", adata.obs_names, labels.rows, shape[0])
    columns = _order("columns", _variables(adata), labels.columns, shape[1])

    def by_column(values: np.ndarray) -> np.ndarray:
        return np.where(columns[:, None] < 0, 0, values[columns])

    adata.obsm[f"X_{key}"] = weights[rows]
    adata.varm[key] = by_column(loadings)
    if posterior.form.transposed:
        adata.varm[f"{key}_assignments"] = by_column(assignments)
    else:
        adata.obsm[f"{key}_assignments"] = assignments[rows]
    adata.uns[key] = {name: np.array(x) for name, x in figures.items()}
    return adata
