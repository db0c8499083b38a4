"""The template for beta-process factor analysis, or dictionary learning."""

import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.distributions import GaussianFactors
from numpyro_ibp.families.normal import NOISE_FLOOR
from numpyro_ibp.models import scaling
from numpyro_ibp.models.priors import Prior, entries, feature_scale, sample_matrix
from numpyro_ibp.models.template import Template


def sparse_coding(
    X: Matrix,
    *,
    prior: Prior = "ibp",
    truncation: int = 32,
    noise: str = "column",
    location: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    noise_floor: ArrayLike | None = None,
) -> None:
    """X = (Z ⊗ V) A + offset + noise, with standard normal V. NaN in X is a missing cell.

    The sites are those of `gaussian`, and `V`. So are the arguments, and:

    :param noise: "column" for a noise scale in each column, or "shared" for one.
    :param noise_floor: the least noise in each column, as a share of `scale`. By default it is the
        noise of rounding to that column's finest step, and at most 0.1.
    """
    if noise not in ("column", "shared"):
        raise ValueError(f'noise must be "column" or "shared", but got {noise!r}.')
    data = scaling.dense(X)
    rows, columns = data.shape
    centre, unit = scaling.units(location, scale, data)

    Z = sample_matrix(prior, rows, truncation)
    V = entries("V", dist.Normal(), rows, truncation)
    A = entries("A", dist.Normal(0.0, feature_scale(unit)), truncation, columns)
    offset = entries("offset", dist.Normal(centre, 10 * unit), columns)
    if noise == "shared":
        law = dist.Uniform(NOISE_FLOOR * unit, 3 * unit)
        noise_scale = numpyro.sample("noise_scale", law)
    else:
        floor = scaling.rounding(data, unit) if noise_floor is None else noise_floor
        # One column may have all the variance.
        law = dist.Uniform(floor * unit, (2 + columns**0.5) * unit)
        noise_scale = entries("noise_scale", law, columns)
    numpyro.sample("X", GaussianFactors(Z, A, noise_scale, weights=V, offset=offset), obs=data)


SPARSE_CODING = Template(sparse_coding, "weighted", scaling=scaling.with_floor, options=["noise"])
