"""Factor analysis as it is published: standardised loadings and communalities."""

import numpy as np

from numpyro_ibp.data.tables import Labelled
from numpyro_ibp.results.posterior import Posterior, Summary


def correlations(summary: Summary) -> np.ndarray:
    given = summary.parameters.correlations
    return np.eye(len(summary.existence)) if given is None else given.astype(float)


def communalities(summary: Summary) -> np.ndarray:
    """The factors' share of each column's variance. The columns are standardised already."""
    pattern = summary.held
    return ((pattern @ correlations(summary)) * pattern).sum(1).clip(0, 1)


def order(pattern: np.ndarray) -> np.ndarray:
    """The columns of X by their main factor, and then by their loading on it."""
    sizes = np.column_stack([abs(pattern), np.zeros(len(pattern))])
    return np.lexsort([-sizes.max(1), sizes.argmax(1)])


def names(posterior: Posterior) -> list:
    columns = posterior.labels.columns
    return list(range(posterior.shape[0]) if columns is None else columns)


def table(posterior: Posterior, summary: Summary, least: float) -> Labelled:
    rows = order(summary.held)
    shown = np.where(abs(summary.held) >= least, summary.held, np.nan)[rows]
    shared = communalities(summary)[rows]
    labels = names(posterior)
    columns = {"column": [labels[j] for j in rows]}
    columns |= {f"factor_{k}": list(x) for k, x in enumerate(shown.T)}
    return posterior.labels.table(
        {**columns, "communality": shared, "uniqueness": 1 - shared}, "column"
    )
