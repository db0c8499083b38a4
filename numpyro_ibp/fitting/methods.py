"""`fit`'s methods."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

from numpyro_ibp.core.checks import check_between, check_count, check_flag, is_traced
from numpyro_ibp.distributions import BinaryMatrix
from numpyro_ibp.fitting import deterministic, nuts, svi, variational
from numpyro_ibp.fitting.ensemble import Variant
from numpyro_ibp.infer import collapsed, slice_kernel
from numpyro_ibp.results.draws import Chain


class Method(NamedTuple):
    """An exact sampler has a `variant` of the tuned plan. Any other method has `chains`."""

    num_warmup: int
    num_samples: int
    num_chains: int
    variant: Variant = lambda plan: plan
    chains: Callable[..., list[Chain]] | None = None  # of a `Task` and the options
    gibbs_first: int = 0  # iterations of the tuned sampler that finish the search
    templates: tuple[str, ...] = ()  # that it covers under plain noise, unless it covers all
    # If it needs more of a prior than its odds.
    needs: Callable[[BinaryMatrix], bool] | None = None
    priors: str = ""  # those that have it
    discount: bool = True  # whether the prior may have one
    options: Mapping[str, Callable[..., object]] = MappingProxyType({})  # each with its check

    def check_prior(self, name: str, fn: BinaryMatrix) -> None:
        if self.needs and not self.needs(fn):
            raise ValueError(
                f"method={name!r} needs a prior among {self.priors}, but this one is "
                f'{type(fn).__name__}. Use prior="ibp", or method="gibbs".'
            )
        discount = getattr(fn, "discount", 0)
        if not self.discount and (is_traced(discount) or discount != 0):
            raise ValueError(
                f"method={name!r} works on a finite model, which has no discount. Use a prior "
                'without one, or method="gibbs".'
            )


def _batch_size(name: str, value: object) -> int | None:
    return None if value is None else check_count(name, value)


def _power(name: str, value: float) -> float:
    check_between(name, value, 0.01, 1)
    return float(value)


_gaussian = partial(
    Method,
    templates=("gaussian",),
    needs=lambda fn: fn.has_beta_weights,
    priors="IBP and FiniteIBP",
)

METHODS = {
    "gibbs": Method(300, 500, 4),
    "collapsed": _gaussian(100, 200, 2, collapsed.variant),
    "slice": _gaussian(
        300, 500, 4, slice_kernel.variant, needs=lambda fn: fn.is_infinite, priors="IBP"
    ),
    "nuts": Method(50, 100, 2, chains=nuts.chains, gibbs_first=100),
    "svi": Method(500, 100, 2, chains=svi.chains, gibbs_first=100),
    "variational": _gaussian(
        200,
        100,
        2,
        chains=variational.chains,
        templates=("gaussian", "sparse_coding", "factor_analysis", "parts"),
        needs=lambda fn: fn.has_beta_weights or fn.holds_sticks,
        priors="IBP, FiniteIBP and StickBreakingIBP",
        discount=False,
        options={"batch_size": _batch_size},
    ),
    "map": _gaussian(
        10, 100, 2, chains=deterministic.most_probable, options={"beam_width": check_count}
    ),
    "ep": _gaussian(
        50,
        100,
        2,
        chains=deterministic.expectation_propagation,
        discount=False,
        options={"power": _power, "nonnegative": check_flag},
    ),
}
