"""`PoissonFactors` with gamma features, weights and background."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from numpyro_ibp import rng, search
from numpyro_ibp.checks import is_traced
from numpyro_ibp.data import check_counts
from numpyro_ibp.distributions import PoissonFactors
from numpyro_ibp.infer.families import base
from numpyro_ibp.infer.families.base import Conditions, Family, Roles, require, require_law
from numpyro_ibp.infer.program import Site, Trace, Values
from numpyro_ibp.likelihoods import conjugate, poisson
from numpyro_ibp.samplers import poisson_gibbs, shrinkage
from numpyro_ibp.shard import Shard

_Data = tuple[poisson.Data, Any]  # with the background, if that is fixed


def _filled(data: _Data, state: Values) -> Values:
    return {"offset": data[1]} | state


def _rows(data: _Data, state: Values, shard: Shard) -> Callable[[Any], Array]:
    rows = poisson.row_log_likelihood(
        data[0], *poisson_gibbs.factors(data[0], _filled(data, state))
    )
    return lambda spread: shard.real(rows(spread))


class Poisson(Family):
    likelihoods = (PoissonFactors,)

    def roles(self, trace: Trace, X: str) -> Roles:
        check_counts(X, trace[X]["value"])
        roles, fn = base.factor_roles(trace, X), trace[X]["fn"]
        shapes = [fn.event_shape[1:], *([] if roles.offset else [()])]
        require(np.shape(fn.offset) in shapes, "the background is not a vector over the columns")
        for name in filter(None, (roles.A, roles.V, roles.offset)):
            require_law(trace[name], conjugate.Gamma, by_column=name != roles.V)
        spread = base.site_of(trace, fn.overdispersion)
        known = spread or not is_traced(fn.overdispersion)
        require(known, "the overdispersion is neither fixed nor a latent site, passed on unchanged")
        return roles._replace(spread=spread)

    def inputs(self, site: Site, roles: Roles) -> Values:
        rest = {"exposure": site["fn"].exposure, "weighted": bool(roles.V)}
        return super().inputs(site, roles) | rest

    def spread(self, fn: Any) -> Any:
        return fn.overdispersion

    def prepare(self, inputs: Values, complete: bool | None = None) -> _Data:
        return poisson.prepare(inputs["X"], inputs["exposure"], complete), inputs["offset"]

    def search(self, rng: np.random.Generator, inputs: Values, slots: int) -> Values:
        start = search.counts.find(rng, *poisson.split(inputs["X"]), inputs["exposure"], slots)
        return start if inputs["weighted"] else search.counts.without_weights(start)

    def extend(self, inputs: Values, start: Values) -> Values:
        return search.counts.extend(*poisson.split(inputs["X"]), inputs["exposure"], start)

    def sweep(
        self, seed: Array, data: _Data, state: Values, counts: Array, given: Conditions
    ) -> tuple[Values, Array, Array]:
        seeds = rng.stream(seed)
        priors, spread, odds, shard = given
        new, counts = poisson_gibbs.step(
            next(seeds), data[0], _filled(data, state), counts, priors, spread, odds, shard
        )
        state = {role: new[role] for role in state}
        rows = _rows(data, state, shard)
        if "spread" in state:
            before = rows(spread)
            spread = state["spread"] = shrinkage.positive(
                next(seeds),
                priors["spread"],
                lambda new: shard.sum((rows(new) - before).sum()),
                spread,
                batched=False,
            )
        return state, counts, shard.sum(rows(spread).sum())

    def summarise(self, data: _Data, state: Values, spread: Any, shard: Shard) -> Array:
        return shard.sum(_rows(data, state, shard)(spread).sum())
