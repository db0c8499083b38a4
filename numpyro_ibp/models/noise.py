"""The `noise` option of the templates, and the sites of robust noise for real cells."""

import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints
from numpyro.distributions.transforms import AffineTransform

from numpyro_ibp.core.axes import Shape
from numpyro_ibp.models.priors import entries


def is_robust(noise: str, *others: str) -> bool:
    if not isinstance(noise, str) or noise not in ("plain", "robust", *others):
        options = ["plain", "robust", *others]
        raise ValueError(f'noise must be one of {options}, or in fit "auto", but got {noise!r}.')
    return noise == "robust"


def row_factors(name: str, least_shape: float, *shape: int) -> Array:
    """Of mean 1. At the greatest shape they vary by a tenth, which is as good as not at all."""
    concentration = numpyro.sample(f"{name}_shape", dist.LogUniform(least_shape, 100.0))
    return entries(name, dist.Gamma(concentration, concentration), *shape)


def robust_noise(
    unit: ArrayLike, floor: ArrayLike, columns: Shape, rows: Shape
) -> tuple[Array, Array, Array, Array]:
    """The last four arguments of `RobustFactors`."""
    level = numpyro.sample("noise_level", dist.Normal(0.0, 3.0))
    spread = numpyro.sample("noise_spread", dist.Uniform(0.05, 5.0))
    shift = AffineTransform(floor * unit, unit, constraints.positive)
    law = dist.TransformedDistribution(dist.LogNormal(level, spread), shift)
    # These two bounds, on the rows' shape and on the degrees of freedom, keep the variance finite.
    return (
        entries("column_noise", law, *columns),
        row_factors("row_precision", 1.5, *rows),
        numpyro.sample("tails", dist.Uniform(0.005, 0.4)),
        numpyro.sample("outlier_rate", dist.Uniform(0.0, 0.2)),
    )
