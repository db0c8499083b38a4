"""The template for sparse factor analysis, after Knowles and Ghahramani (2011)."""

from functools import partial

import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.core.checks import check_flag
from numpyro_ibp.data.scales import read_scales
from numpyro_ibp.data.tables import Labels, NotNumbers, Table
from numpyro_ibp.distributions import GaussianFactors
from numpyro_ibp.distributions.arguments import as_array
from numpyro_ibp.distributions.correlated import CorrelatedFactors
from numpyro_ibp.distributions.factors import Factors
from numpyro_ibp.distributions.robust import RobustFactors
from numpyro_ibp.families.robust import ROBUST
from numpyro_ibp.models import scaling
from numpyro_ibp.models.noise import is_robust, robust_noise
from numpyro_ibp.models.observing import template
from numpyro_ibp.models.priors import Prior, entries, feature_scale, sample_matrix, with_effects
from numpyro_ibp.models.template import Template, with_robust
from numpyro_ibp.tracing.program import Kwargs


@template(lambda columns, rows: (rows, columns))
def factor_analysis(
    X: Matrix,
    *,
    prior: Prior = "ibp",
    truncation: int = 32,
    correlated: bool = True,
    location: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    noise_floor: ArrayLike | None = None,
    noise: str = "plain",
    covariates: ArrayLike | None = None,
) -> None:
    """Xᵀ = (Z ⊗ V) A + offset + noise: Z has a row for each column of X. NaN is a missing cell.

    Z ⊗ V are the loadings, and A holds the rows' normal factors. Every site is in the
    units of the standardised columns, (X − location) / scale, whose transpose is the site `X`.
    The others are the prior's own, `Z`, `loading_scale`, `V`, `A`, `offset` and `noise_scale`.

    :param correlated: whether the factors have a covariance, which is integrated out. If not, they
        are standard normal.
    :param location: by default, each column's mean.
    :param scale: by default, each column's standard deviation.
    :param noise_floor: as in `sparse_coding`.
    :param noise: "plain" for Gaussian noise with a scale in each column, or "robust".
    :param covariates: (rows, covariates) of numbers, centred and of about unit size. They add the
        site `effects`.
    """
    robust = is_robust(noise)
    check_flag("correlated", correlated)
    data = scaling.dense(X)
    rows, columns = data.shape
    centre, unit = scaling.units(location, scale, data, True, robust)
    floor = scaling.rounding(data, unit) if noise_floor is None else as_array(noise_floor)
    floor = floor[:, None] if getattr(floor, "ndim", 0) else floor

    Z = sample_matrix(prior, columns, truncation)
    V = entries("V", dist.Normal(0.0, feature_scale(1.0, "loading_scale")), columns, truncation)
    if correlated:
        A = numpyro.sample("A", CorrelatedFactors(truncation, rows))
    else:
        A = entries("A", dist.Normal(), truncation, rows)
    offset = entries("offset", dist.Normal(0.0, 10.0), columns, 1)
    likelihood: Factors
    if robust:
        likelihood = RobustFactors(
            Z, A, V, offset, *robust_noise(1.0, floor, (columns, 1), (rows,))
        )
    else:
        noise_scale = entries("noise_scale", dist.Uniform(floor, 3.0), columns, 1)
        likelihood = GaussianFactors(Z, A, noise_scale, weights=V, offset=offset)
    numpyro.sample("X", with_effects(likelihood, covariates, 1.0), obs=((data - centre) / unit).T)


class _FactorAnalysis(Template):
    def defaults(self, X: Table, options: Kwargs) -> Kwargs:
        return {"correlated": True, **options}  # so that files record it

    def table(
        self, X: Table, layer: str | None, options: Kwargs, max_memory: float | None = None
    ) -> tuple[Table, Labels]:
        try:
            return super().table(X, layer, options)
        except NotNumbers:
            return read_scales("X", X)


FACTOR_ANALYSIS = with_robust(
    _FactorAnalysis(
        factor_analysis,
        "weighted",
        scaling=partial(scaling.with_floor, by_column=True),
        options=["correlated", "noise", "covariates"],
    ),
    ROBUST,
    partial(scaling.robust, by_column=True),
)
