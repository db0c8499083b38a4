"""The linear-Gaussian template."""

import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.core.shard import Gather
from numpyro_ibp.data.observed import Observed, Units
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
def gaussian(
    X: Matrix,
    *,
    prior: Prior = "ibp",
    truncation: int = 32,
    location: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    noise: str = "plain",
    noise_floor: ArrayLike | None = None,
    covariates: ArrayLike | None = None,
) -> None:
    """X = Z A + offset + noise. NaN in X is a missing cell.

    The sites are the prior's own, `Z`, `feature_scale`, `A`, `offset`, `noise_scale` and `X`.

    :param prior: a name, or a function `(num_rows, truncation) -> distribution`.
    :param truncation: the number of slots.
    :param location: where the offset's prior is centred; by default, X's column means.
    :param scale: the unit of all the priors; by default, X's deviation about its column means.
    :param noise: "plain" for Gaussian noise of one scale; or "robust", with the sites of
        `models.noise.robust_noise` in place of `noise_scale`.
    :param noise_floor: for robust noise, as in `sparse_coding`.
    :param covariates: (rows, covariates) of numbers, centred and of about unit size. They add the
        site `effects`.
    """
    robust = is_robust(noise)
    data = scaling.dense(X)
    rows, columns = data.shape
    centre, unit = scaling.units(location, scale, data, robust=robust)

    Z = sample_matrix(prior, rows, truncation)
    A = entries("A", dist.Normal(0.0, feature_scale(unit)), truncation, columns)
    offset = entries("offset", dist.Normal(centre, 10 * unit), columns)
    if robust:
        floor = scaling.rounding(data, unit) if noise_floor is None else noise_floor
        sites = robust_noise(unit, floor, (columns,), (rows, 1))
        likelihood: Factors = RobustFactors(Z, A, None, offset, *sites)
    else:
        noise_scale = numpyro.sample("noise_scale", dist.Uniform(NOISE_FLOOR * unit, 3 * unit))
        likelihood = GaussianFactors(Z, A, noise_scale, offset=offset)
    numpyro.sample("X", with_effects(likelihood, covariates, 3 * unit), obs=data)


def _scaling(observed: Observed, gather: Gather) -> tuple[Matrix, Units, scaling.Arguments]:
    return *scaling.standard(observed, gather)[:2], scaling.AT_UNIT_SCALE


GAUSSIAN = with_robust(
    Template(gaussian, "gaussian", scaling=_scaling, options=["noise", "covariates"]),
    ROBUST,
    scaling.robust,
)
