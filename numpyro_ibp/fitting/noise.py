"""`fit`'s `noise="auto"`: plain noise where the data allows it, and robust noise elsewhere."""

import math

import numpy as np
from scipy import sparse

from numpyro_ibp import search
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.families.poisson import exposure_of
from numpyro_ibp.fitting.placement import Placement
from numpyro_ibp.likelihoods.poisson import split
from numpyro_ibp.models.template import Template, variant
from numpyro_ibp.search.start import Outline
from numpyro_ibp.tracing.program import Kwargs

_ROWS = 1000  # the test sees a sample of so many
_CELLS = 2**17  # or of so many cells, if that is more. Of counts it sees at most twice those
_SLOTS = 128  # for the test's own search, whatever the fit's truncation
_FEW_SLOTS = 32  # for that of depths; with more features than that, their weights show no depth
# Robust counts visit every cell, which costs a few times the stored ones if this share is stored.
_LEAST_DENSITY = 0.15


def _sample(observed: Observed, placement: Placement) -> Observed:
    """Of all processes' rows. It has each column's extremes, which is where gross errors lie."""
    X = observed.X
    share = max(_ROWS, _CELLS / observed.X.shape[1]) / placement.num_rows
    rows = np.random.default_rng(0).permutation(X.shape[0])[: math.ceil(share * X.shape[0])]
    if len(rows) < X.shape[0] and not sparse.issparse(X):
        low, high = np.fmin.reduce(X[rows]), np.fmax.reduce(X[rows])
        beyond = ((2 * low - high > X) | (2 * high - low < X)).any(1)
        rows = np.union1d(rows, np.flatnonzero(beyond)[: 1 + len(rows) // 100])
    return observed.joined(placement.gather(observed.take(np.sort(rows))))


def choose_noise(
    template: Template,
    arguments: Kwargs,
    method: str,
    observed: Observed,
    placement: Placement,
) -> tuple[Template, Kwargs]:
    """The template to run, and its arguments, which name the noise unless it is plain."""
    if template.robust is None:
        return template, arguments
    noise = arguments.get("noise", "auto")
    others = {k: x for k, x in arguments.items() if k != "noise"}
    if isinstance(noise, str) and noise == "auto":
        if template.family.counts:
            noise, found = _of_counts(template, others, method, observed, placement)
            others = found | others
        else:
            robust = method == "gibbs" and needs_robust(template, observed, placement)
            noise = "robust" if robust else "plain"
    plain = isinstance(noise, str) and noise == "plain"
    return variant(template, noise), others if plain else others | {"noise": noise}


def _of_counts(
    template: Template, given: Kwargs, method: str, observed: Observed, placement: Placement
) -> tuple[str, dict[str, bool]]:
    """The noise, and what plain noise needs besides. They depend on no size of X."""
    X = observed.X
    stored = sum(placement.gather((X.data > 0).sum()))
    dense = stored >= _LEAST_DENSITY * placement.num_rows * X.shape[1]
    free = method == "gibbs" and not given.keys() & {"depths", "overdispersed"}
    if (
        free
        and dense
        and (observed.covariates is not None or needs_robust(template, observed, placement))
    ):
        return "robust", {}
    if "depths" in given:
        return "plain", {}
    rng = np.random.default_rng(0)
    sample = _sample(observed, placement)
    counts, missing = split(sample.X)
    exposure = exposure_of(sample)
    with search.one_blas_thread():
        depths, excess = search.depths.differ(rng, counts, missing, exposure, _FEW_SLOTS)
    found = {"depths": depths or observed.covariates is not None}
    if free and not dense and excess > search.misfit.OVERDISPERSED and observed.covariates is None:
        found["overdispersed"] = needs_robust(template, observed, placement)
    return "plain", {name: True for name, needed in placement.gather(found)[0].items() if needed}


def needs_robust(template: Template, observed: Observed, placement: Placement) -> bool:
    """The same for every seed, and in every process."""
    assert template.robust
    rng = np.random.default_rng(0)
    sample = _sample(observed, placement)
    with search.one_blas_thread():
        if template.family.counts:
            X = sparse.csr_array(sample.X)
            most = 2 * _CELLS // sample.X.shape[0] + 1
            X = X[:, np.sort(rng.permutation(X.shape[1])[:most])] if most < X.shape[1] else X
            found = search.misfit.of_counts(rng, *split(X), exposure_of(sample), _SLOTS)
        else:
            X = np.asarray(template.robust.scaling(sample, lambda x: [x])[0], float)
            if (C := sample.covariates) is not None:
                X = X - C @ search.covariates.effects(X, C)
            found = search.misfit.of_reals(rng, X, outline_of(template, X.shape[1]))
    return placement.gather(bool(found))[0]


def outline_of(template: Template, columns: int) -> Outline:
    if template.name == "factor_analysis":
        return Outline(
            _SLOTS, row_offset=True, noise=(columns, 1), weight_mean=0.0, correlated=True
        )
    if template.family.has_weights:
        return Outline(_SLOTS, offset=True, noise=(columns,), weight_mean=0.0)
    return Outline(_SLOTS, offset=True)
