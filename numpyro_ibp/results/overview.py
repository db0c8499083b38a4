"""The table of a fit's features: what each is, and whether it is stable."""

from collections.abc import Iterator

import numpy as np

from numpyro_ibp.data.tables import Labelled
from numpyro_ibp.results import explained, mixed
from numpyro_ibp.results.posterior import Posterior, Summary
from numpyro_ibp.results.support import FEW_ROWS, STABLE, Found

Columns = dict[str, np.ndarray]


def views(posterior: Posterior) -> list[str] | None:
    schema = posterior.labels.schema
    return [x.name or "" for x in schema.views] if schema and schema.several else None


def shares(posterior: Posterior, summary: Summary) -> np.ndarray:
    """(features, views), where X alone is one view."""
    return np.atleast_2d(explained.shares(posterior, summary).T).T


def _durations(summary: Summary) -> Columns:
    """Under a Markov prior, the mean number of rows for which each feature stays on."""
    if (counts := summary.parameters.transitions) is None:
        return {}
    runs = np.maximum(counts[:, 0, 1], counts[:, 1, 0])  # an end of the series may hide either
    return {"mean_duration": counts[..., 1].sum(1) / np.maximum(runs, 1)}


def _described(posterior: Posterior, summary: Summary, support: np.ndarray, top: int) -> Columns:
    """Of the first features, for which there is a support."""
    if posterior.labels.schema:
        words = mixed.words(posterior, summary, top)
    else:
        features = Found.of(posterior.form, summary.parameters.A, summary.held).features
        words = explained.leading(features * posterior.units.scale, posterior.labels.columns, top)
    found = shares(posterior, summary)
    by_view = zip(views(posterior) or (), found.T, strict=False)
    holders = summary.assignments.sum(0).round().astype(int)
    stable = support > STABLE
    rare = (holders[: len(support)] < FEW_ROWS) & (not posterior.form.transposed)
    reasons = [stable, np.isnan(support), rare]
    columns = {
        "feature": np.arange(len(support)),
        "columns" if posterior.form.transposed else "rows": holders,
        **_durations(summary),
        "variance_explained": found.mean(1),
        **{f"explained_in_{view}": x for view, x in by_view},
        "support": support,
        "status": np.select(reasons, ["stable", "not tested", "too rare"], "not found again"),
        "stable_feature": np.where(stable, stable.cumsum() - 1, -1),
        "leading_columns": np.array(words, str),
    }
    return {name: x[: len(support)] for name, x in columns.items()}


def _parts(
    posterior: Posterior, summary: Summary, support: np.ndarray, top: int
) -> Iterator[Columns]:
    own = _described(posterior, summary, support, top)
    coarse = posterior.coarse
    if coarse is not None and coarse.counterparts is not None:
        split = (coarse.counterparts >= 0) & (support <= STABLE)
        own["status"] = np.where(split, "split", own["status"])
        own["stable_feature"] = coarse.counterparts
        others = _described(posterior, coarse.summary, coarse.support, top)
        whole = coarse.counterparts[support > STABLE]
        new = np.setdiff1d(np.flatnonzero(coarse.support > STABLE), whole)
        yield {k: x[new] for k, x in others.items()} | {
            "feature": len(support) + np.arange(len(new))
        }
    yield own


def table(posterior: Posterior, summary: Summary, support: np.ndarray, top: int) -> Labelled:
    """The stable features first. One that the fit has only in pieces gets a row of its own."""
    parts = list(_parts(posterior, summary, support, top))
    columns = {name: np.concatenate([x[name] for x in parts]) for name in parts[0]}
    stable = columns["status"] == "stable"
    order = np.lexsort([stable * columns["stable_feature"], ~stable])
    return posterior.labels.table({name: x[order] for name, x in columns.items()}, "feature")
