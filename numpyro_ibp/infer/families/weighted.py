"""`GaussianFactors` with Gaussian weights, and `RatingFactors`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from numpyro_ibp import rng, search
from numpyro_ibp.checks import is_traced
from numpyro_ibp.distributions import GaussianFactors
from numpyro_ibp.distributions.ratings import RatingFactors
from numpyro_ibp.infer.families import base
from numpyro_ibp.infer.families.base import Conditions, Roles, require, require_law, site_of
from numpyro_ibp.infer.families.gaussian import GaussianNoise, observations
from numpyro_ibp.infer.program import Site, Trace, Values, unwrap
from numpyro_ibp.likelihoods import cells, conjugate
from numpyro_ibp.samplers import shrinkage, weighted_gibbs
from numpyro_ibp.search.dictionary import Shape
from numpyro_ibp.shard import Shard


def normal_roles(trace: Trace, roles: Roles) -> Roles:
    """The conditions of `weighted_gibbs` on the priors."""
    require_law(trace[roles.A], conjugate.Normal, by_column=True)
    for name in filter(None, (roles.V, roles.offset, roles.row_offset)):
        require_law(trace[name], conjugate.Normal, centred=False)
    loc = unwrap(trace[roles.V or ""]["fn"]).loc
    require(not is_traced(loc) and base.is_one_number(loc), f"{roles.V!r} has no one fixed mean")
    return roles


class Weighted(GaussianNoise):
    likelihoods = (GaussianFactors, RatingFactors)

    def covers(self, fn: Any) -> bool:
        return super().covers(fn) and fn.weights is not None

    def roles(self, trace: Trace, X: str) -> Roles:
        roles, fn = base.factor_roles(trace, X), trace[X]["fn"]
        rows, columns = fn.event_shape
        vectors = [(columns,), (rows, 1)]
        if type(fn) is RatingFactors:
            roles = roles._replace(Y=site_of(trace, fn.Y), row_offset=site_of(trace, fn.row_offset))
            require(roles.Y and roles.row_offset, f"{X!r} has a part that is not a latent site")
        elif roles.offset:
            require(np.shape(fn.offset) in vectors, "the offset is not a row or a column")
            if np.ndim(fn.offset) == 2:
                roles = roles._replace(offset=None, row_offset=roles.offset)
        if not base.is_one_number(fn.noise_scale):
            require(np.shape(fn.noise_scale) in vectors, "the noise is not a row or a column")
            roles = roles._replace(spread=site_of(trace, fn.noise_scale))
        return normal_roles(trace, roles)

    def inputs(self, site: Site, roles: Roles) -> Values:
        fn = site["fn"]
        shape = Shape(
            offset=bool(roles.offset),
            row_offset=bool(roles.row_offset),
            noise=() if base.is_one_number(fn.noise_scale) else np.shape(fn.noise_scale),
            ratings=bool(roles.Y),
        )
        fixed = None if roles.offset or roles.row_offset else fn.offset
        return {"X": site["value"], "offset": fixed, "shape": shape}

    def spread(self, fn: Any) -> Array:
        one = base.is_one_number(fn.noise_scale)
        return super().spread(fn) if one else jnp.asarray(fn.noise_scale, float)

    @staticmethod
    def _table(inputs: Values) -> Any:
        absent_is_missing = inputs["shape"].ratings and sparse.issparse(inputs["X"])
        return inputs["X"] if absent_is_missing else observations(inputs)

    def prepare(self, inputs: Values, complete: bool | None = None) -> cells.Cells:
        X = self._table(inputs)
        return cells.from_sparse(X) if sparse.issparse(X) else cells.from_dense(X, complete)

    def search(self, rng: np.random.Generator, inputs: Values, slots: int) -> Values:
        return search.dictionary.find(rng, self._table(inputs), inputs["shape"], slots)

    def extend(self, inputs: Values, start: Values) -> Values:
        return search.dictionary.extend(self._table(inputs), start)

    def sweep(
        self, seed: Array, data: cells.Cells, state: Values, counts: Array, given: Conditions
    ) -> tuple[Values, Array, Any]:
        seeds = rng.stream(seed)
        priors, noise, odds, shard = given
        state, counts, summary = weighted_gibbs.step(
            next(seeds), data, state, counts, priors, noise, odds, shard
        )
        if "spread" in state:
            state["spread"] = shrinkage.positive(
                next(seeds), priors["spread"], lambda new: self.change(summary, noise, new), noise
            )
        return state, counts, summary

    def summarise(self, data: cells.Cells, state: Values, spread: Any, shard: Shard) -> Any:
        R = data.rows.adopt(weighted_gibbs.residual(data, state, shard))
        return weighted_gibbs.errors(data, R, spread.shape, shard)
