"""The template for beta-process factor analysis, or dictionary learning."""

import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.distributions import GaussianFactors
from numpyro_ibp.distributions.factors import Factors
from numpyro_ibp.distributions.robust import RobustFactors
from numpyro_ibp.families.normal import NOISE_FLOOR
from numpyro_ibp.families.robust import ROBUST
from numpyro_ibp.models import scaling
from numpyro_ibp.models.noise import is_robust, robust_noise
from numpyro_ibp.models.observing import template
from numpyro_ibp.models.priors import Prior, entries, feature_scale, sample_matrix, with_effects
from numpyro_ibp.models.template import Template, with_robust


@template()
def sparse_coding(
    X: Matrix,
    *,
    prior: Prior = "ibp",
    truncation: int = 32,
    noise: str = "plain",
    location: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    noise_floor: ArrayLike | None = None,
    covariates: ArrayLike | None = None,
) -> None:
    """X = (Z ⊗ V) A + offset + noise, with standard normal V. NaN in X is a missing cell.

    The sites are those of `gaussian`, and `V`. So are the arguments, and:

    :param noise: "plain" for a noise scale in each column, "shared" for one, or "robust".
    :param noise_floor: the least noise in each column, as a share of `scale`. By default it is the
        noise of rounding to that column's finest step, and at most 0.1.
    """
    robust = is_robust(noise, "shared")
    data = scaling.dense(X)
    rows, columns = data.shape
    centre, unit = scaling.units(location, scale, data, robust=robust)
    floor = scaling.rounding(data, unit) if noise_floor is None else noise_floor

    Z = sample_matrix(prior, rows, truncation)
    V = entries("V", dist.Normal(), rows, truncation)
    A = entries("A", dist.Normal(0.0, feature_scale(unit)), truncation, columns)
    offset = entries("offset", dist.Normal(centre, 10 * unit), columns)
    if robust:
        sites = robust_noise(unit, floor, (columns,), (rows, 1))
        likelihood: Factors = RobustFactors(Z, A, V, offset, *sites)
    else:
        if noise == "shared":
            noise_scale = numpyro.sample("noise_scale", dist.Uniform(NOISE_FLOOR * unit, 3 * unit))
        else:
            # One column may have all the variance.
            law = dist.Uniform(floor * unit, (2 + columns**0.5) * unit)
            noise_scale = entries("noise_scale", law, columns)
        likelihood = GaussianFactors(Z, A, noise_scale, weights=V, offset=offset)
    numpyro.sample("X", with_effects(likelihood, covariates, 3 * unit), obs=data)


SPARSE_CODING = with_robust(
    Template(
        sparse_coding, "weighted", scaling=scaling.with_floor, options=["noise", "covariates"]
    ),
    ROBUST,
    scaling.robust,
)
