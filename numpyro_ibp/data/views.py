"""Several tables of the same rows, joined by their labels."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

import numpy as np
from scipy import sparse

from numpyro_ibp.data.columns import Column, read_columns
from numpyro_ibp.data.joining import check_joinable
from numpyro_ibp.data.labels import Labels
from numpyro_ibp.data.tables import Table, is_anndata, is_mudata, stored_index

if TYPE_CHECKING:
    from pandas import Index

Read = tuple[list[Column], Labels]


def views_of(X: Table) -> Mapping[str, Table] | None:
    """The views of a dict or a MuData. Anything else has none."""
    if is_mudata(X):
        if X.axis == 1:
            raise ValueError(
                "X is a MuData with axis=1, so its modalities are different samples of the same "
                "variables, and not views of the same rows. Stack them with anndata.concat, and "
                "pass each row's modality as covariates."
            )
        return dict(X.mod)
    return X if isinstance(X, Mapping) and not sparse.issparse(X) else None


def _joined_rows(name: str, rows: dict[str, "Index | None"]) -> "Index":
    """The first view's rows, and then those that each later one adds."""
    if not (labelled := [x for x in rows.values() if x is not None]):
        return None
    first, *others = labelled
    if all(list(x) == list(first) for x in others):
        return first
    if len(labelled) < len(rows):
        raise ValueError(
            f"The views {[k for k, x in rows.items() if x is None]} of {name} have no row labels, "
            "and the others' rows differ, so they cannot be joined. Give every view an index."
        )
    indexes = dict(zip(rows, labelled, strict=True))
    for view, own in indexes.items():
        if not own.is_unique:
            raise ValueError(
                f"View {view!r} of {name} repeats the row labels "
                f"{own[own.duplicated()].tolist()[:5]}, so it cannot be joined. Make them unique."
            )
        if len(own) and not any(own.isin(x).any() for x in labelled if x is not own):
            raise ValueError(
                f"View {view!r} of {name} shares no row label with any other: it has "
                f"{own[:3].tolist()}. Give all views the same labels, of the same type."
            )
        first = first.append(own[~own.isin(first)]).set_names(first.names)
    titled = {f"View {view!r} of {name}": own for view, own in indexes.items()}
    check_joinable(titled, "Or, if they have the same rows in the same order, reset each index.")
    return first


def _layers(name: str, views: Mapping[str, Table], layer: str | None) -> dict[str, str | None]:
    """The layer of each view that has it. The others give their X."""
    layers = {view: list(x.layers) for view, x in views.items() if is_anndata(x)}
    if layer is not None and not layers:
        raise TypeError(f"layer is for an AnnData, but no view of {name} is one. Drop it.")
    if layer is not None and not any(layer in own for own in layers.values()):
        raise ValueError(f"No view of {name} has a layer {layer!r}. Their layers are {layers}.")
    return {view: layer for view, own in layers.items() if layer in own}


def read_views(
    name: str, views: Mapping[str, Table], layer: str | Mapping[str, str | None] | None
) -> dict[str, Read]:
    """Each view with all the rows, missing where it lacks them.

    :param layer: of all views that have it, or of each.
    """
    if not views:
        raise ValueError(f"{name} has no view. Give it at least one table.")
    layers = layer if isinstance(layer, Mapping) else _layers(name, views, layer)
    stored = [index for index in map(stored_index, views.values()) if index is not None]
    if any(index != stored[0] for index in stored):
        raise ValueError(
            f"The views of {name} hold pandas indexes that differ, but tables of Arrow or Polars "
            "are joined by position. Pass them as pandas tables."
        )
    for view, table in views.items():
        if len(shape := getattr(table, "shape", None) or np.shape(table)) != 2:
            raise ValueError(
                f"View {view!r} of {name} must be a table or a 2-D matrix, but has shape {shape}. "
                "A dict holds views. To give columns, make a DataFrame of it."
            )
    found = {
        view: read_columns(
            f"view {view!r} of {name}", x, layers.get(view) if is_anndata(x) else None
        )
        for view, x in views.items()
    }
    rows = _joined_rows(name, {view: labels.rows for view, (_, labels) in found.items()})

    def aligned(columns: list[Column], labels: Labels) -> Read:
        if labels.rows is None or list(labels.rows) == list(rows):
            return columns, labels
        places = cast("Index", labels.rows).get_indexer(rows)
        columns = [x._replace(values=np.append(x.values, np.nan)[places]) for x in columns]
        return columns, labels._replace(rows=rows)

    found = {view: aligned(*each) for view, each in found.items()}
    lengths = {view: len(columns[0].values) for view, (columns, _) in found.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"The views of {name} have {lengths} rows, and not all have labels to join them by. "
            "Give each an index, or a row of NaN for each sample that it lacks."
        )
    return found
