"""`bitwise`: the matrix distributions under NumPyro's own discrete kernels."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.primitives import Messenger

from numpyro_ibp.distributions import BinaryMatrix
from numpyro_ibp.tracing.program import Model, Site
from numpyro_ibp.tracing.sites import unwrap


class _Entries(Distribution):
    """The same law, reporting the values of one entry as if they were its whole support."""

    pytree_data_fields = ("base_dist",)
    has_enumerate_support = True

    def __init__(self, base_dist: Distribution) -> None:
        self.base_dist = base_dist
        super().__init__(base_dist.batch_shape, base_dist.event_shape)

    @property
    def support(self) -> constraints.Constraint:
        return self.base_dist.support

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> ArrayLike:
        return self.base_dist.sample(key, sample_shape)

    def log_prob(self, value: ArrayLike) -> ArrayLike:
        return self.base_dist.log_prob(value)

    def enumerate_support(self, expand: bool = True) -> Array:
        if expand:
            raise NotImplementedError("A matrix has too many values to enumerate.")
        return jnp.arange(2)


class _Bitwise(Messenger):
    def process_message(self, msg: Site) -> None:
        if msg["type"] == "sample" and isinstance(unwrap(msg["fn"]), BinaryMatrix):
            msg["fn"] = _Entries(msg["fn"])


def bitwise(model: Model) -> Model:
    """The same model, in a form that `DiscreteHMCGibbs` and `MixedHMC` can run.

    They run the whole model for each entry of Z, so this is for checks on small problems.

    >>> from numpyro.infer import NUTS, DiscreteHMCGibbs
    >>> from numpyro_ibp import models
    >>> kernel = DiscreteHMCGibbs(NUTS(bitwise(models.gaussian)))
    """
    return _Bitwise(model)
