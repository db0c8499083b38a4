"""Draws of a model whose predictor is no plain product, in the form that alignment needs.

X is every observed site that Z feeds, side by side. For each, the features are the one site that
has a value for each slot and column. Failing that, they are the regression of the data on Z ⊗ V.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from numpyro_ibp.data.observed import Observed
from numpyro_ibp.families.law import Description
from numpyro_ibp.families.stock import UNKNOWN
from numpyro_ibp.results.alignment import Form
from numpyro_ibp.results.draws import Draw, describe_prior
from numpyro_ibp.results.sites import Run
from numpyro_ibp.search.linear import column_means
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import Site, Values
from numpyro_ibp.tracing.terms import observed_values, parents


def _cells(run: Run, site: Site) -> np.ndarray:
    if sparse.issparse(value := site["value"]):
        return run.cells(site["name"], value.toarray().astype(float))  # type: ignore[attr-defined]
    return run.cells(site["name"], np.asarray(observed_values(site), float))


def reader(run: Run) -> tuple[Form, Observed, Callable[[Values, int], Draw]]:
    program = run.program
    last = run.draws[-1]
    trace = program.trace(last)
    sources = parents(program)
    rows, slots = last[run.matrix].shape
    blocks = {name: _cells(run, trace[name]) for name in run.outputs}
    own = [k for k, x in run.axes.items() if not x.by_entry and k not in sources[run.matrix]]

    def site_of(name: str) -> str | None:
        fits = [
            k for k in own if k in sources[name] and last[k].size == slots * blocks[name].shape[1]
        ]
        return fits[0] if len(fits) == 1 else None

    features = {name: site_of(name) for name in blocks}
    if not blocks:  # the likelihood is a factor, or Z feeds only other latent sites
        width = last[own[0]].size // slots if own else 1
        blocks = {"": np.full((rows, width), np.nan)}
        features = {"": own[0] if own else None}
    centred = {k: np.nan_to_num(X - column_means(X)) for k, X in blocks.items() if not features[k]}
    transposed = [(np.ndim(trace[k]["value"]), x) for k, x in run.outputs.items()] == [(2, 1)]

    @jax.jit
    def read(values: Values) -> dict[str, Array]:
        trace = program.trace(values)
        found = describe_prior(sites.unmask(trace[run.matrix]["fn"]), values[run.matrix])
        laws = [sites.unmask(trace[name]["fn"]) for name in run.outputs]
        if (
            len(laws) == 1
            and hasattr(laws[0], "loc")
            and np.size(getattr(laws[0], "scale", ())) == 1
        ):
            found["dispersion"] = jnp.reshape(laws[0].scale, ())
        return found

    def pack(values: Values, iteration: int) -> Draw:
        Z = values[run.matrix]
        V = values.get(run.weights or "")
        held = Z * (1.0 if V is None else V)

        def block(name: str) -> np.ndarray:
            if site := features[name]:
                return np.moveaxis(np.asarray(values[site]), run.axes[site].axis, 0).reshape(
                    slots, -1
                )
            if not run.outputs:
                return np.ones((slots, 1))
            return np.linalg.lstsq(held - held.mean(0), centred[name])[0]

        A = np.hstack(list(map(block, blocks))).astype(float)
        more = {"A": A, "offset": np.zeros(A.shape[1]), "A_prior": np.array([0.0, 1.0])}
        if V is not None:
            more["V_prior"] = empirical_prior(np.asarray(V[Z > 0]), False)
        if transposed:
            more["row_offset"] = np.zeros(rows)
        return Draw.pack(Z, V, Description(**read(values), **more), iteration)

    X = np.hstack(list(blocks.values()))
    return Form(UNKNOWN, transposed=transposed), Observed(X.T if transposed else X), pack


def empirical_prior(values: np.ndarray, gamma: bool) -> np.ndarray:
    values = values if values.size > 1 else np.array([0.5, 1.5])
    if gamma:
        return np.array([values.mean(), 1]) * values.mean() / (values.var() + 1e-12)
    # A mean within the noise of zero is taken as zero, which frees the features' signs.
    loc = values.mean() * (abs(values.mean()) > values.std())
    return np.array([loc, np.sqrt(((values - loc) ** 2).mean()) + 1e-6])
