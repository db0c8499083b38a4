"""A positive value with a truncated normal prior, under a quadratic log likelihood."""

from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike

from numpyro_ibp.core.axes import AnyArray
from numpyro_ibp.likelihoods import intervals
from numpyro_ibp.likelihoods.intervals import FAR


class Truncated(NamedTuple):
    """The positive part of a normal whose centre is z deviations above zero."""

    gain: AnyArray  # in log likelihood over zero, with the value integrated out
    z: AnyArray
    deviation: AnyArray
    ratio: AnyArray  # the log of the standard normal's cdf over its density, at z
    xp: ModuleType

    @property
    def mean(self) -> AnyArray:
        xp = self.xp
        far = -1 / xp.minimum(self.z, -FAR)
        near = self.z + xp.exp(-self.ratio)
        return self.deviation * xp.where(self.z < -FAR, far * (1 - 2 * far**2), near)

    def draw(self, uniform: AnyArray) -> AnyArray:
        xp = self.xp
        z = xp.maximum(self.z, -FAR)
        logs = xp.log(uniform)
        near = z - intervals.draw_below(logs, z, intervals.log_cdf(z, xp), xp)
        far = -2 * logs / (xp.sqrt(self.z**2 - 2 * logs) + abs(self.z))
        return self.deviation * xp.maximum(xp.where(self.z < -FAR, far, near), 1e-12)


def slab(
    slope: AnyArray, curvature: AnyArray, loc: ArrayLike, scale: ArrayLike, xp: ModuleType = jnp
) -> Truncated:
    """Far below zero, the normal's gain and the log of its cdf would cancel, so neither is made."""
    scale = xp.asarray(scale)
    start = xp.atleast_1d(loc / scale)
    deviation = (curvature + scale**-2) ** -0.5
    z = (slope + loc / scale**2) * deviation
    near = xp.maximum(z, -FAR)
    far = -1 / xp.minimum(z, -FAR)
    series = xp.log(far * (1 - far**2 + 3 * far**4))
    ratio = xp.where(z < -FAR, series, intervals.log_cdf(near, xp) - intervals.log_pdf(near))
    before = intervals.log_cdf(start, xp) - intervals.log_pdf(start)
    return Truncated(ratio - before + xp.log(deviation / scale), z, deviation, ratio, xp)
