"""The linear-Gaussian model as EP and the beam search see it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from numpyro_ibp.core.axes import ByCell, ByEntry, Features, Numbers, Pair, Scalar
from numpyro_ibp.likelihoods.cells import dot


class Beliefs(NamedTuple):
    """Independent marginals. An offset is one more slot, the last, which every row holds."""

    probs: ByEntry
    mean: Features
    variance: Features
    noise: Float[Array, ""]  # the noise's scale
    feature: Float[Array, ""]  # the scale of the features' prior


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    X: ByCell  # zero in missing cells
    observed: ByCell  # 0.0 and 1.0
    alpha: Numbers
    beta: Numbers = 1.0
    offset_scale: Scalar | None = None  # of the offset's zero-mean prior; None for no offset
    least_scale: Scalar = 0.0  # that may be learned
    _replace = replace

    def slots_of(self, x: Array) -> Array:
        """An array whose last axis is the slots, without the offset's."""
        return x if self.offset_scale is None else x[..., :-1]

    def prior_variance(self, beliefs: Beliefs) -> Float[Array, "slots 1"]:
        scales = jnp.full(len(beliefs.mean), beliefs.feature)
        if self.offset_scale is not None:
            scales = jnp.append(scales[:-1], self.offset_scale)
        return scales[:, None] ** 2


def rescaled(problem: Problem, beliefs: Beliefs, error: Array) -> Beliefs:
    """EM's step for the two scales, given the expected squared residual."""
    seconds = problem.slots_of((beliefs.mean**2 + beliefs.variance).T).mean()
    best = jnp.stack([error / jnp.maximum(problem.observed.sum(), 1), seconds])
    noise, feature = jnp.maximum(jnp.sqrt(best), problem.least_scale)
    return beliefs._replace(noise=noise, feature=feature)


@jax.jit
def update_features(problem: Problem, beliefs: Beliefs) -> Beliefs:
    """Given a Z of zeros and ones: each feature in turn, and then the two scales."""
    observed = problem.observed
    counts = dot(beliefs.probs.T, observed)
    variance = 1 / (counts / beliefs.noise**2 + 1 / problem.prior_variance(beliefs))

    def visit(R: Array, slot: tuple[Array, ...]) -> Pair:
        held, old, count, variance = slot
        new = variance * (dot(held, R) + count * old) / beliefs.noise**2
        return R - observed * jnp.outer(held, new - old), new

    R = observed * (problem.X - dot(beliefs.probs, beliefs.mean))
    R, mean = lax.scan(visit, R, (beliefs.probs.T, beliefs.mean, counts, variance))
    error = (R**2).sum(1).sum() + (counts * variance).sum()
    return rescaled(problem, beliefs._replace(mean=mean, variance=variance), error)
