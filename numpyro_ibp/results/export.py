"""A fit as ArviZ's data."""

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from numpyro_ibp.core.checks import optional
from numpyro_ibp.data.labels import Names
from numpyro_ibp.families.stock import UNKNOWN
from numpyro_ibp.results import effects, through_model
from numpyro_ibp.results.posterior import Posterior

if TYPE_CHECKING:
    from xarray import Dataset, DataTree

_Variable = tuple[list[str], np.ndarray]  # its dimensions after chain and draw, and its values
_STATISTICS = {
    "log_density": "lp",
    "log_likelihood": "total_log_likelihood",
    "tail_mass": "tail_mass",
    "accept_prob": "acceptance_rate",
}


def _names(index: Names, size: int) -> np.ndarray:
    if index is None:
        return np.arange(size)
    return np.array([*map(str, index)] if getattr(index, "nlevels", 1) > 1 else index)


def _pointwise(posterior: Posterior, unit: str) -> tuple[tuple[str, ...], np.ndarray, np.ndarray]:
    """The dimensions, each draw's log likelihood, and the data."""
    cells = math.prod(posterior.shape)
    draws = posterior.draws
    needed = 40 * cells + 4 * len(draws) * (
        cells if unit == "cell" else posterior.observed.X.shape[0]
    )
    posterior.check_memory("The pointwise log likelihood", needed, 'Pass pointwise="row" or None.')
    x = posterior.cells(slice(None))
    seen = posterior.like_X(~np.isnan(x))
    jacobian = np.log(posterior.units.scale)
    whole = seen.all()
    found = []
    for draw in draws:
        terms = posterior.form.law.log_prob(np.nan_to_num(x), *posterior.at(draw, slice(None)))
        terms = posterior.like_X(terms) - jacobian
        terms = (
            np.where(seen, terms, 0).sum(1) if unit == "row" else terms if whole else terms[seen]
        )
        found.append(terms.astype(np.float32))
    dims = ("row",) if unit == "row" else ("row", "column") if whole else ("cell",)
    return dims, np.stack(found), posterior.in_units(x)


def to_arviz(posterior: Posterior, pointwise: str | None) -> "DataTree":
    if pointwise not in ("cell", "row", None):
        raise ValueError(f'pointwise must be "cell", "row" or None, but got {pointwise!r}.')
    arviz = optional("arviz", "arviz")
    xarray = optional("xarray", "arviz")
    chains = posterior.chains
    draws = posterior.draws
    members = posterior.alignment.members
    kept = [draw.iteration for draw in chains[0].draws]
    rows, columns = posterior.observed.X.shape
    labels = posterior.labels
    coords = {
        "feature": np.arange(len(members)),
        "row": _names(labels[0], rows),
        "column": _names(labels[1], columns),
    }

    def by_draw(values: ArrayLike, *dims: str) -> _Variable:
        array = np.asarray(values)
        return list(dims), array.reshape(len(chains), len(kept), *array.shape[1:])

    def dataset(variables: dict[str, _Variable]) -> "Dataset":
        values, dims = ({k: x[i] for k, x in variables.items()} for i in (1, 0))
        return arviz.dict_to_dataset(values, coords=coords, dims=dims)

    traces = {
        k: by_draw(np.concatenate([c.traces[k][kept] for c in chains])) for k in chains[0].traces
    }
    sites = {name: x for name, x in traces.items() if name not in _STATISTICS}
    if len(members):
        features = [posterior.features_in(*pair) for pair in zip(members.T, draws, strict=True)]
        sites["features"] = by_draw(features, "feature", "column")
        sites["exists"] = by_draw((members.T != 0).astype(np.int8), "feature")
    if draws[0].parameters.dispersion is not None and not posterior.form.law.counts:
        noise = [
            np.asarray(draw.parameters.dispersion).squeeze() * posterior.units.scale
            for draw in draws
        ]
        name = "noise_scale" if draws[0].parameters.outlier_rate is None else "column_noise"
        sites[name] = by_draw(noise, *["column"] * np.ndim(noise[0]))
    if draws[0].parameters.effects is not None:
        found = effects.in_units(posterior, np.array([x.parameters.effects for x in draws]))
        coords["covariate"] = _names(labels.design and labels.design.terms, found.shape[1])
        sites["effects"] = by_draw(found, "covariate", "column")
    statistics = {new: traces[old] for old, new in _STATISTICS.items() if old in traces}
    groups = {"posterior": dataset(sites), "sample_stats": dataset(statistics)}
    if pointwise and posterior.form.law is UNKNOWN:
        own = through_model.pointwise(posterior, pointwise)
        axes = {k: [f"{k}_dim_{i}" for i in range(x.ndim)] for k, (_, x) in own.items()}
        named = {
            k: ["row"] if pointwise == "row" and x.shape[1:] == (rows,) else axes[k]
            for k, (x, _) in own.items()
        }
        groups["log_likelihood"] = dataset(
            {k: by_draw(x, *named[k][: x.ndim - 1]) for k, (x, _) in own.items()}
        )
        groups["observed_data"] = xarray.Dataset({k: (axes[k], x) for k, (_, x) in own.items()})
    elif pointwise:
        dims, terms, X = _pointwise(posterior, pointwise)
        groups["log_likelihood"] = dataset({"X": by_draw(terms, *dims)})
        observed = (dims, X[~np.isnan(X)]) if dims == ("cell",) else (("row", "column"), X)
        groups["observed_data"] = xarray.Dataset(
            {"X": observed}, {k: coords[k] for k in observed[0] if k in coords}
        )
        if dims == ("cell",):
            i, j = np.nonzero(~np.isnan(X))
            where = {
                "cell_row": ("cell", coords["row"][i]),
                "cell_column": ("cell", coords["column"][j]),
            }
            for name in ("log_likelihood", "observed_data"):
                groups[name] = groups[name].assign_coords(where)
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**groups)
    return xarray.DataTree.from_dict(groups)
