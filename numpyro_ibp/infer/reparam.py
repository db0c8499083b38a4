"""`IBPReparam`: a continuous relaxation, for plain NUTS and the stock autoguides."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution
from numpyro.infer.reparam import Reparam

from numpyro_ibp.core.checks import check_between, check_positive
from numpyro_ibp.infer.reparam_sites import ROLES, SHARP, is_relaxable, sample_margins
from numpyro_ibp.tracing.handlers import outer_data
from numpyro_ibp.tracing.program import Values
from numpyro_ibp.tracing.sites import unwrap

TEMPERATURE = 0.1  # docs/your_model.md has its bias; a lower one needs smaller steps


class IBPReparam(Reparam):
    """Relax a binary site to values between 0 and 1, for `numpyro.handlers.reparam`.

    The site becomes deterministic, and continuous sites named after it take its place. Rounded,
    its values have exactly the site's prior. The posterior is approximate, since the rest of the
    model sees them unrounded.

    :param temperature: positive. A lower one has less bias, and needs smaller steps.

    >>> IBPReparam.harden(jnp.array([0.03, 0.98])).tolist()
    [0, 1]
    """

    _sharpness = 1.0

    def __init__(self, temperature: float = TEMPERATURE) -> None:
        check_positive("temperature", temperature)
        if np.ndim(temperature):
            raise ValueError(
                f"temperature must be one number, but has shape {np.shape(temperature)}."
            )
        self.temperature = temperature

    def __call__(
        self, name: str, fn: Distribution, obs: Array | None
    ) -> tuple[Distribution | None, Array]:
        if obs is not None:
            return fn, obs
        if not is_relaxable(unwrap(fn)):
            raise TypeError(
                "IBPReparam relaxes IBP, StickBreakingIBP, FiniteIBP, BernoulliProcess and "
                f"Bernoulli, but the site {name!r} is {type(unwrap(fn)).__name__}. Take it out "
                "of reparam's config: StickBreaking and BetaProcess run under NUTS as they are."
            )
        _refuse_outer_condition(name)
        return None, jax.nn.sigmoid(sample_margins(name, fn, self._sharpness) / self.temperature)

    @staticmethod
    def harden(draws: Array | Values) -> Array | Values:
        """Round relaxed draws to int32 zeros and ones.

        :param draws: the draws of one relaxed site, or a dict of all sites. In a dict, each
            relaxed site is rounded and its stand-ins are dropped, so that the result suits the
            original model.
        """
        return hardened(dict(draws)) if isinstance(draws, Mapping) else rounded(draws)


class SharpGates(IBPReparam):
    """For a sampler that gives the gates `wall_masses`."""

    _sharpness = SHARP


def hardened(draws: Values) -> Values:
    relaxed = [name for name in draws if f"{name}_entries" in draws]
    if not relaxed:
        raise ValueError(
            f"draws has no relaxed site beside its stand-ins, only {list(draws)}. Pass all of "
            'get_samples(), or one site alone, as in harden(draws["Z"]).'
        )
    stand_ins = {f"{name}_{role}" for name in relaxed for role in ROLES}
    return {
        name: rounded(value) if name in relaxed else value
        for name, value in draws.items()
        if name not in stand_ins
    }


def rounded(draws: Array) -> Array:
    check_between("draws", draws, 0, 1)
    return (jnp.asarray(draws) > 0.5).astype(jnp.int32)


def _refuse_outer_condition(name: str) -> None:
    """`condition` passes over a site once it is deterministic, and says nothing."""
    for kind, data in outer_data():
        if kind != "condition" or not isinstance(data, Mapping):
            continue
        if name in data and f"{name}_entries" not in data:
            raise ValueError(
                f"condition is applied to {name!r} outside reparam, where it would be ignored. "
                "Put it inside: reparam(condition(model, data), config)."
            )
