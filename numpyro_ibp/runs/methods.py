"""`fit`'s methods."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from numpyro_ibp.checks import check_between, check_count, is_traced
from numpyro_ibp.distributions import IBP, FiniteIBP, StickBreakingIBP
from numpyro_ibp.infer import collapsed, slice_kernel
from numpyro_ibp.infer.program import Trace, Values
from numpyro_ibp.runs import mean_field, optimised, relaxed
from numpyro_ibp.runs.draws import Chain
from numpyro_ibp.runs.ensemble import Variant
from numpyro_ibp.runs.job import Job, Schedule

# (job, truncation, packed starts, generator, schedule) -> chains
Chains = Callable[[Job, int, list[Values], np.random.Generator, Schedule], list[Chain]]


class Method(NamedTuple):
    """An exact sampler has a `variant` of the tuned plan. Any other method has `chains`."""

    num_warmup: int
    num_samples: int
    num_chains: int
    variant: Variant = lambda plan: plan
    chains: Chains | None = None
    gibbs_first: int = 0  # iterations of the tuned sampler that finish the search
    models: tuple[str, ...] | None = None  # None for all
    priors: tuple[type, ...] | None = None  # None for all
    discount: bool = True  # whether the prior may have one
    # The further keywords of `chains`, each with its check.
    options: Mapping[str, Callable[[str, Any], Any]] = MappingProxyType({})

    def given(self, options: Values) -> "Method":
        """The method with its own options checked and bound."""
        own = {k: check(k, options[k]) for k, check in self.options.items() if k in options}
        return self._replace(chains=partial(self.chains, **own)) if self.chains and own else self

    def check_prior(self, name: str, job: Job, truncation: int) -> None:
        Z = job.plan(truncation).roles.Z

        def check(trace: Trace) -> None:
            fn = trace[Z]["fn"]
            if self.priors and type(fn) not in self.priors:
                raise ValueError(
                    f"method={name!r} needs a prior among {[p.__name__ for p in self.priors]}, "
                    f'but this one is {type(fn).__name__}. Use prior="ibp", or method="gibbs".'
                )
            discount = getattr(fn, "discount", 0)
            if not self.discount and (is_traced(discount) or discount != 0):
                raise ValueError(
                    f"method={name!r} works on a finite model, which has no discount. Use a prior "
                    'without one, or method="gibbs".'
                )

        if self.priors:
            job.program(truncation).sources(check)


def _batch_size(name: str, value: Any) -> int | None:
    return None if value is None else check_count(name, value)


def _power(name: str, value: Any) -> float:
    check_between(name, value, 0.01, 1)
    return float(value)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, but got {value!r}.")
    return bool(value)


_gaussian = partial(Method, models=("gaussian",), priors=(IBP, FiniteIBP))

METHODS = {
    "gibbs": Method(300, 500, 4),
    "collapsed": _gaussian(100, 200, 2, collapsed.variant),
    "slice": _gaussian(300, 500, 4, slice_kernel.variant, priors=(IBP,)),
    "nuts": Method(50, 100, 2, chains=relaxed.chains, gibbs_first=100),
    "svi": Method(500, 100, 2, chains=mean_field.chains, gibbs_first=100),
    "variational": _gaussian(
        200,
        100,
        2,
        chains=optimised.variational,
        priors=(IBP, FiniteIBP, StickBreakingIBP),
        discount=False,
        options={"batch_size": _batch_size},
    ),
    "map": _gaussian(
        10, 100, 2, chains=optimised.most_probable, options={"beam_width": check_count}
    ),
    "ep": _gaussian(
        50,
        100,
        2,
        chains=optimised.expectation_propagation,
        discount=False,
        options={"power": _power, "nonnegative": _flag},
    ),
}
