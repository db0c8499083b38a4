"""The priors that the templates share: Z's, by name or as a function, and the features'."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

from numpyro_ibp.core.checks import check_count, is_traced
from numpyro_ibp.data.cells import refuse_cells
from numpyro_ibp.data.containers import as_data
from numpyro_ibp.distributions import IBP, BinaryMatrix, FiniteIBP, MarkovIBP, StickBreakingIBP
from numpyro_ibp.distributions.arguments import as_array
from numpyro_ibp.distributions.factors import Factors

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
    "markov": lambda rows, slots: MarkovIBP(_gamma("alpha"), num_rows=rows, truncation=slots),
}


@dataclass(frozen=True)
class Checked:
    """A `prior` argument as a function, which declares the prior's own sites and gives Z's law."""

    prior: Prior
    sequences: tuple[int, ...] | None = None  # their lengths, for a Markov prior

    def __post_init__(self) -> None:
        prior = self.prior
        function = callable(prior) and not isinstance(prior, type | dist.Distribution)
        if not function and not (isinstance(prior, str) and prior in _NAMED):
            raise (ValueError if isinstance(prior, str) else TypeError)(
                f"prior must be one of {list(_NAMED)}, or a function such as `lambda num_rows, "
                f"truncation: IBP(2.0, num_rows=num_rows, truncation=truncation)`, not {prior!r}."
            )

    def __call__(self, num_rows: int, truncation: int) -> BinaryMatrix:
        shape = (num_rows, check_count("truncation", truncation))
        fn = (_NAMED[self.prior] if isinstance(self.prior, str) else self.prior)(*shape)
        if not isinstance(fn, BinaryMatrix) or fn.shape() != shape:
            raise ValueError(
                "prior(num_rows, truncation) must return an IBP or another BinaryMatrix of shape "
                f"{shape}, but returned {fn!r}."
            )
        if self.sequences is not None:
            fn.sequences = self.sequences
        return fn


def sample_matrix(prior: Prior, num_rows: int, truncation: int) -> Array:
    return numpyro.sample("Z", Checked(prior)(num_rows, truncation))


def entries(name: str, law: dist.Distribution, *shape: int) -> Array:
    """An array of independent entries, as one event."""
    return numpyro.sample(name, law.expand(shape).to_event(len(shape)))


def feature_scale(unit: ArrayLike, name: str = "feature_scale") -> Array:
    # This prior vanishes fast at zero. Features too faint to see would otherwise fit pure noise.
    return numpyro.sample(name, dist.InverseGamma(3.0, unit))


def with_effects(likelihood: Factors, covariates: ArrayLike | None, scale: ArrayLike) -> Factors:
    """The likelihood with a site `effects` of this prior scale, if there are covariates."""
    if covariates is None:
        return likelihood
    known = as_data("covariates", covariates)
    rows, columns = likelihood.event_shape[:: -1 if np.ndim(likelihood.offset) == 2 else 1]
    # In a sharded run, Z has rows of padding that the traced stand-ins for the data lack.
    if np.ndim(known) != 2 or (known.shape[0] != rows and not is_traced(known)):
        raise ValueError(f"covariates must have {rows} rows and 2 axes, not shape {known.shape}.")
    refuse_cells("covariates", known, lambda x: ~np.isfinite(x), "{}", "They must all be known.")
    likelihood.covariates = as_array(known)
    likelihood.effects = entries("effects", dist.Normal(0.0, scale), known.shape[1], columns)
    return likelihood
