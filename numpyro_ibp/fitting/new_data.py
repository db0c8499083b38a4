"""Reading new rows as a fit read its own."""

import warnings

import numpy as np

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.data import covariates, graphs
from numpyro_ibp.data.cells import nothing_observed, refuse_cells
from numpyro_ibp.data.containers import as_matrix
from numpyro_ibp.data.joining import in_columns, in_rows
from numpyro_ibp.data.observed import Observed, checked_exposure, checked_offset
from numpyro_ibp.data.scales import read_scales
from numpyro_ibp.data.schema import read_like
from numpyro_ibp.data.sequences import check_times, read_sequences
from numpyro_ibp.data.tables import Labels, Table, is_anndata
from numpyro_ibp.results.posterior import Posterior
from numpyro_ibp.search.weights import counted_like
from numpyro_ibp.tracing.program import Kwargs


def companions(posterior: Posterior, X: Matrix, labels: Labels, given: Kwargs) -> Observed:
    """New rows, with whatever the fit's own rows had beside X."""
    for name, value in given.items():
        if getattr(posterior.observed, name) is not None and value is None:
            raise ValueError(
                f"Each row of the fit had its {name}, so new rows do too. Pass {name}."
            )
    exposure = checked_exposure(in_rows("exposure", given["exposure"], labels), X.shape[0])
    offset = in_rows("offset", given["offset"], labels)
    known = given["covariates"]
    if exposure is not None and (not posterior.form.law.counts or posterior.form.law.coupled):
        raise ValueError("exposure is for counts alone. Leave it out.")
    if offset is not None and posterior.observed.offset is None:
        raise ValueError("offset is for a model with a known offset in each row. Leave it out.")
    if known is not None:
        if (fitted := posterior.observed.covariates) is None:
            raise ValueError("covariates is for a fit that had them. Leave it out.")
        design = posterior.labels.design or covariates.as_they_are(fitted.shape[1])
        known = covariates.like(known, design, labels, X.shape[0])
    return Observed(X, exposure, checked_offset(offset, X.shape), known)


def lengths(
    posterior: Posterior, sequences: "Table | None", labels: Labels, rows: int
) -> tuple[int, ...] | None:
    """Of the new rows' sequences, if the fit's rows were in order."""
    if not posterior.ordered and sequences is not None:
        raise ValueError('sequences is for a fit under prior="markov". Leave it out.')
    if not posterior.ordered or not rows:
        return None
    check_times("X_new", labels, found := read_sequences(sequences, labels, rows))
    return found


def _mixed(posterior: Posterior, X_new: Table, layer: str | None) -> tuple[Matrix, Labels]:
    fitted = posterior.labels.schema
    assert fitted
    schema = read_like("X_new", X_new, fitted, layer, posterior.max_memory)
    X = schema.matrix()
    idle = [x.kind == "constant" for x in schema.variables]
    X[:, schema.starts[:-1][idle]] = np.nan
    return X, schema.labels()


def _links(posterior: Posterior, X: Matrix) -> Matrix:
    """New nodes' weights as counts, in the unit of the fit's."""
    if (weights := posterior.labels.weights) is not None:
        return counted_like(X, weights, posterior.observed.X)
    if np.nanmax(posterior.observed.X.data) == 1:
        fix = "The fit's links had no weights, so a pair must be a whole number from 0 to 1, or NaN"
        refuse_cells("X_new", X, lambda x: (x > 1) | (x % 1 > 0), "{}", f"{fix}. Use X_new > 0.")
    return counted_like(X, posterior.observed.X, posterior.observed.X)


def read(
    posterior: Posterior, X_new: Table, layer: str | None, given: Kwargs
) -> tuple[Observed, Labels]:
    law = posterior.form.law
    fitted = posterior.labels
    if layer is None and is_anndata(X_new):
        layer = fitted.layer
    if law.coupled and graphs.is_networkx(X_new):
        X_new, own = graphs.from_networkx(X_new)
        X, labels = in_columns("X_new", as_matrix("X_new", X_new)[0], own, fitted)
    elif fitted.schema:
        X, labels = _mixed(posterior, X_new, layer)
    elif fitted.scales:
        X, labels = in_columns("X_new", *read_scales("X_new", X_new, fitted), fitted)
    else:
        X, labels = in_columns("X_new", *as_matrix("X_new", X_new, True, law.absent, layer), fitted)
    if X.shape[1] != (width := posterior.observed.X.shape[1]):
        raise ValueError(f"X_new must have the fit's {width} columns, but has {X.shape[1]}.")
    if X.shape[0] and nothing_observed(X, law.absent):
        warnings.warn("X_new has no observed cell, so every row gets the prior.", stacklevel=3)
    X = law.read("X_new", X)
    X = _links(posterior, X) if law.coupled else posterior.units.remove(X)
    return companions(posterior, X, labels, given), labels._replace(design=fitted.design)
