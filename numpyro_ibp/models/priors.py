"""The templates' `prior` argument: a name, or a function that returns a matrix distribution."""

from collections.abc import Callable

import numpyro
import numpyro.distributions as dist
from jax import Array

from numpyro_ibp.checks import check_count
from numpyro_ibp.distributions import IBP, BinaryMatrix, FiniteIBP, StickBreakingIBP

PriorFn = Callable[[int, int], dist.Distribution]
Prior = str | PriorFn


def _gamma(name: str) -> Array:
    return numpyro.sample(name, dist.Gamma(1.0, 1.0))


def _three_parameter(rows: int, slots: int) -> IBP:
    discount = numpyro.sample("discount", dist.Uniform(0.0, 1.0))
    return IBP(_gamma("alpha"), _gamma("beta"), discount=discount, num_rows=rows, truncation=slots)


_NAMED: dict[str, PriorFn] = {
    "ibp": lambda rows, slots: IBP(_gamma("alpha"), num_rows=rows, truncation=slots),
    "two_parameter": lambda rows, slots: IBP(
        _gamma("alpha"), _gamma("beta"), num_rows=rows, truncation=slots
    ),
    "three_parameter": _three_parameter,
    "stick_breaking": lambda rows, slots: StickBreakingIBP(
        _gamma("alpha"), num_rows=rows, truncation=slots
    ),
    "finite": lambda rows, slots: FiniteIBP(_gamma("alpha"), num_rows=rows, truncation=slots),
}


def resolve(prior: Prior) -> PriorFn:
    if isinstance(prior, str) and prior in _NAMED:
        return _NAMED[prior]
    if callable(prior) and not isinstance(prior, type | dist.Distribution):
        return prior
    raise (ValueError if isinstance(prior, str) else TypeError)(
        f"prior must be one of {list(_NAMED)}, or a function such as `lambda num_rows, truncation: "
        f"IBP(2.0, num_rows=num_rows, truncation=truncation)`, but got {prior!r}."
    )


def sample_matrix(name: str, prior: Prior, num_rows: int, truncation: int) -> Array:
    """Declare the prior's own sites, and then the matrix site."""
    shape = (num_rows, check_count("truncation", truncation))
    fn = resolve(prior)(*shape)
    if not isinstance(fn, BinaryMatrix) or fn.shape() != shape:
        raise ValueError(
            "prior(num_rows, truncation) must return an IBP, StickBreakingIBP, FiniteIBP or "
            f"BernoulliProcess of shape {shape}, but returned {fn!r}."
        )
    return numpyro.sample(name, fn)
