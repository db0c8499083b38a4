"""The linear-Gaussian model as coordinate ascent, EP and the beam search all see it."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Beliefs(NamedTuple):
    """Independent marginals. An offset is one more slot, the last, which every row holds."""

    probs: Array  # (rows, slots)
    mean: Array  # (slots, columns)
    variance: Array  # (slots, columns)
    noise: Array  # the noise's scale
    feature: Array  # the scale of the features' prior


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    X: Array  # zero in missing cells
    observed: Array  # 0.0 and 1.0
    alpha: Any
    beta: Any = 1.0
    offset_scale: Any = None  # of the offset's prior, whose mean is zero; None for no offset
    least_scale: Any = 0.0  # that may be learned
    sticks: bool = field(default=False, metadata={"static": True})  # or else the finite model

    def _replace(self, **changes: Any) -> "Problem":
        return replace(self, **changes)

    def slots_of(self, x: Array) -> Array:
        """An array whose last axis is the slots, without the offset's."""
        return x if self.offset_scale is None else x[..., :-1]

    def with_offset(self, x: Array, value: Any) -> Array:
        return x if self.offset_scale is None else jnp.append(x, value)

    def prior_variance(self, beliefs: Beliefs) -> Array:
        """(slots, 1)."""
        scales = self.slots_of(jnp.full(len(beliefs.mean), beliefs.feature))
        return self.with_offset(scales, self.offset_scale)[:, None] ** 2


def rescaled(problem: Problem, beliefs: Beliefs, error: Array, rate: Any = 1.0) -> Beliefs:
    """EM's step for the two scales, given the expected squared residual."""
    seconds = problem.slots_of((beliefs.mean**2 + beliefs.variance).T).mean()
    best = jnp.stack([error / jnp.maximum(problem.observed.sum(), 1), seconds])
    old = jnp.stack([beliefs.noise, beliefs.feature]) ** 2
    noise, feature = jnp.maximum(jnp.sqrt((1 - rate) * old + rate * best), problem.least_scale)
    return beliefs._replace(noise=noise, feature=feature)
