"""The template for counts."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike
from scipy import sparse

from numpyro_ibp.core.axes import AnyArray, Matrix
from numpyro_ibp.core.checks import check_flag, check_positive, is_traced
from numpyro_ibp.core.shard import Gather
from numpyro_ibp.data.cells import check_counts, check_data
from numpyro_ibp.data.containers import as_data
from numpyro_ibp.data.joining import in_rows
from numpyro_ibp.data.observed import Observed, Units, checked_exposure
from numpyro_ibp.data.tables import labels_of
from numpyro_ibp.distributions import PoissonFactors
from numpyro_ibp.distributions.arguments import as_array
from numpyro_ibp.distributions.factors import Factors
from numpyro_ibp.distributions.robust import VariedCounts
from numpyro_ibp.families.varied_counts import VARIED
from numpyro_ibp.likelihoods.poisson import split
from numpyro_ibp.models import scaling
from numpyro_ibp.models.noise import is_robust, row_factors
from numpyro_ibp.models.observing import template
from numpyro_ibp.models.priors import Prior, entries, feature_scale, sample_matrix, with_effects
from numpyro_ibp.models.template import Template, with_robust


def _column_totals(X: Matrix, exposure: AnyArray | None) -> AnyArray:
    """Each column's count, and the exposure behind it."""
    exposure = np.ones(X.shape[0]) if exposure is None else exposure
    if is_traced(X, exposure) and not sparse.issparse(X):
        return jnp.stack([jnp.nansum(X, 0), exposure @ ~jnp.isnan(X)])
    counts, missing = split(X)
    return np.stack([counts.sum(0), np.maximum(exposure.sum() - exposure @ missing, 0)])


def _rates(counts: AnyArray, exposure: AnyArray) -> AnyArray:
    # Half a count at the overall rate keeps an empty or missing column's rate positive.
    return (counts + 0.5) / (exposure + 0.5 * (exposure.sum() + 1e-30) / (counts.sum() + 0.5))


@template(column_rates=1.0)
def poisson(
    X: Matrix,
    *,
    prior: Prior = "ibp",
    truncation: int = 32,
    exposure: ArrayLike | None = None,
    overdispersed: bool = False,
    depths: bool = False,
    column_rates: ArrayLike | None = None,
    noise: str = "plain",
    covariates: ArrayLike | None = None,
) -> None:
    """Counts with rate exposure · ((Z ⊗ V) A + background), where V, A and background are gamma.

    X may be a SciPy sparse matrix, whose absent cells are zeros. NaN is a missing cell. The sites
    are the prior's own, `Z`, `weight_shape`, `V`, `feature_shape`, `feature_scale`, `A`,
    `background_scale`, `background`, the sites of any depths or overdispersion, and `X`.

    :param exposure: a known positive factor for each row, such as its length or area.
    :param overdispersed: make the counts negative binomial, with variance rate · (1 + φ).
    :param depths: multiply each row's rates by an unknown `depth`.
    :param column_rates: the unit of each column's priors; by default its mean rate in X.
    :param noise: "robust" gives each row a `depth`, and makes the counts negative binomial with
        variance rate + `variation` · rate². Its cost follows all the cells, zeros included.
    :param covariates: as in `gaussian`. Their effects are on the rate's log.
    """
    check_flag("overdispersed", overdispersed)
    check_flag("depths", depths)
    if (robust := is_robust(noise)) and overdispersed:
        raise ValueError(
            'noise="robust" has an overdispersion of its own. Leave overdispersed out.'
        )
    data = as_data("X", X)
    check_data("X", data)
    check_counts("X", data)
    rows, columns = data.shape
    known = checked_exposure(in_rows("exposure", exposure, labels_of(X)), rows)
    if column_rates is None:
        column_rates = _rates(*_column_totals(data, known))
    unit = as_array(column_rates)
    check_positive("column_rates", unit)

    def shape(name: str) -> AnyArray:
        # Below this, too many gamma values would be less than the least float32.
        return numpyro.sample(name, dist.LogUniform(0.15, 20.0))

    Z = sample_matrix(prior, rows, truncation)
    weight_shape = shape("weight_shape")
    V = entries("V", dist.Gamma(weight_shape, weight_shape), rows, truncation)
    feature_shape = shape("feature_shape")
    law = dist.Gamma(feature_shape, feature_shape / (feature_scale(0.5) * unit))
    A = entries("A", law, truncation, columns)
    share = numpyro.sample("background_scale", dist.LogUniform(1e-4, 10.0))
    # Under depths a feature can stand in for the background, and would if its prior were tighter.
    tight = (
        numpyro.sample("background_shape", dist.LogUniform(1.0, 100.0))
        if depths and not robust
        else 1.0
    )
    background = entries("background", dist.Gamma(tight, tight / (share * unit)), columns)
    excess = numpyro.sample("overdispersion", dist.LogNormal(0.0, 3.0)) if overdispersed else None
    factor = 1.0 if known is None else known
    depth = row_factors("depth", 0.5, rows, 1) if robust or depths else None
    if depth is not None and robust:
        variation = numpyro.sample("variation", dist.LogUniform(1e-5, 10.0))
        likelihood: Factors = VariedCounts(Z, A, V, background, factor, depth, variation)
    else:
        likelihood = PoissonFactors(
            Z, A, background, weights=V, exposure=factor, overdispersion=excess
        )
        likelihood.row_factor = depth
    numpyro.sample("X", with_effects(likelihood, covariates, 1.0), obs=data)


def _scaling(observed: Observed, gather: Gather) -> tuple[Matrix, Units, scaling.Arguments]:
    totals = np.sum(gather(_column_totals(observed.X, observed.exposure)), axis=0)
    return observed.X, Units(), {"column_rates": _rates(*totals)}


POISSON = with_robust(
    Template(
        poisson,
        "poisson",
        scaling=_scaling,
        options=["exposure", "overdispersed", "depths", "noise", "covariates"],
    ),
    VARIED,
    _scaling,
)
