"""The linear-Gaussian template."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike

from numpyro_ibp.checks import check_positive, is_traced
from numpyro_ibp.data import check_data
from numpyro_ibp.distributions.arguments import as_array
from numpyro_ibp.distributions.factors import GaussianFactors
from numpyro_ibp.models.priors import Prior, sample_matrix

# The least noise, relative to the data's scale, at which float32 still resolves the residuals.
NOISE_FLOOR = 1e-4


def location_and_scale(X: Any) -> tuple[Any, Any]:
    """Each column's mean, and the standard deviation of all cells about those means.

    A wholly missing column gets the mean of the rest, and constant columns get a scale of 1.
    """
    xp: Any = jnp if is_traced(X) else np
    X = xp.asarray(X, float)
    observed = ~xp.isnan(X)
    # Working from one observed value makes a constant column exactly zero.
    anchor = xp.where(observed, X, -xp.inf).max(0)
    gaps = xp.where(observed, X - anchor, 0)
    counts = observed.sum(0)
    shift = gaps.sum(0) / xp.maximum(counts, 1)
    means = xp.where(counts > 0, anchor + shift, 0)
    location = xp.where(counts > 0, means, means.sum() / xp.maximum((counts > 0).sum(), 1))
    # Dividing by the widest gap keeps the squares from overflowing or underflowing.
    widest = -gaps.min()
    unit = xp.where(widest > 0, widest, 1)
    squares = (xp.where(observed, (gaps - shift) / unit, 0) ** 2).sum()
    return location, xp.where(widest > 0, unit * xp.sqrt(squares / xp.maximum(counts.sum(), 1)), 1)


def gaussian(
    X: ArrayLike,
    *,
    prior: Prior = "ibp",
    truncation: int = 32,
    location: ArrayLike | None = None,
    scale: ArrayLike | None = None,
) -> None:
    """X = Z A + offset + noise. NaN in X is a missing cell.

    The sites are the prior's own, `Z`, `feature_scale`, `A`, `offset`, `noise_scale` and `X`.

    :param prior: a name, or a function `(num_rows, truncation) -> distribution`.
    :param truncation: the number of slots.
    :param location: where the offset's prior is centred; by default, X's column means.
    :param scale: the unit of all the priors; by default, X's spread about its column means.
    """
    data = as_array(X)
    check_data("X", data)
    num_rows, num_columns = np.shape(data)
    unit: Any = scale
    if location is None or scale is None:
        # Inference runs a model many times, and a sample of the rows is enough to set a prior.
        means, spread = location_and_scale(data[:: 1 + num_rows // 10_000])
        location, unit = means if location is None else location, spread if scale is None else scale
    check_positive("scale", unit)

    Z = sample_matrix("Z", prior, num_rows, truncation)
    # This prior vanishes fast at zero. Features too faint to see would otherwise fit pure noise.
    feature_scale = numpyro.sample("feature_scale", dist.InverseGamma(3.0, unit))
    A = numpyro.sample(
        "A", dist.Normal(0.0, feature_scale).expand((truncation, num_columns)).to_event(2)
    )
    offset = numpyro.sample(
        "offset", dist.Normal(location, 10 * unit).expand((num_columns,)).to_event(1)
    )
    noise_scale = numpyro.sample("noise_scale", dist.Uniform(NOISE_FLOOR * unit, 3 * unit))
    numpyro.sample("X", GaussianFactors(Z, A, noise_scale, offset=offset), obs=data)
