"""The template for data that is a sum of parts: expression, spectra and images."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.distributions import BernoulliProcess
from numpyro_ibp.distributions.factors import SparseFactors
from numpyro_ibp.families.parts import PARTS
from numpyro_ibp.models import scaling
from numpyro_ibp.models.observing import template
from numpyro_ibp.models.priors import Prior, entries, feature_scale, sample_matrix, with_effects
from numpyro_ibp.models.template import Template


@template()
def parts(
    X: Matrix,
    *,
    prior: Prior = "ibp",
    truncation: int = 32,
    loadings: str = "positive",
    location: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    noise_floor: ArrayLike | None = None,
    covariates: ArrayLike | None = None,
) -> None:
    """X = (Z ⊗ V)(A ⊗ Yᵀ) + offset + noise, where V is positive. NaN in X is a missing cell.

    A feature reaches only the columns that hold it (Y), and each column has its own noise. The
    sites are the prior's own, `Z`, `weight_scale`, `V`, `loading_share`, `Y`, `feature_scale`, `A`,
    `offset`, `noise_scale` and `X`. The arguments are those of `sparse_coding`, and:

    :param loadings: "positive" for features that only add, or "signed" for ones that also lower.
    """
    if not isinstance(loadings, str) or loadings not in ("positive", "signed"):
        raise ValueError(f'loadings must be "positive" or "signed", but got {loadings!r}.')
    data = scaling.dense(X)
    rows, columns = data.shape
    centre, unit = scaling.units(location, scale, data)
    floor = scaling.rounding(data, unit) if noise_floor is None else noise_floor
    Z = sample_matrix(prior, rows, truncation)
    spread = numpyro.sample("weight_scale", dist.Uniform(0.1, 3.0))
    V = entries("V", dist.TruncatedNormal(1.0, spread, low=0.0), rows, truncation)
    share = numpyro.sample("loading_share", dist.Uniform(0.001, 0.999))
    Y = numpyro.sample("Y", BernoulliProcess(jnp.full(truncation, share), num_rows=columns))
    size = feature_scale(unit)
    law = dist.HalfNormal(size) if loadings == "positive" else dist.Normal(0.0, size)
    A = entries("A", law, truncation, columns)
    offset = entries("offset", dist.Normal(centre, 10 * unit), columns)
    noise = entries("noise_scale", dist.Uniform(floor * unit, (2 + columns**0.5) * unit), columns)
    likelihood = SparseFactors(Z, A, noise, V, Y, offset)
    numpyro.sample("X", with_effects(likelihood, covariates, 3 * unit), obs=data)


PARTS_TEMPLATE = Template(
    parts, PARTS, scaling=scaling.with_floor, options=["loadings", "covariates"]
)
