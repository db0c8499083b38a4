"""`GaussianFactors` with no weights and one noise scale."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from numpyro_ibp import rng, search
from numpyro_ibp.checks import is_traced
from numpyro_ibp.distributions import GaussianFactors
from numpyro_ibp.infer.families import base
from numpyro_ibp.infer.families.base import Conditions, Family, Roles, require, require_law
from numpyro_ibp.infer.program import Trace, Values
from numpyro_ibp.likelihoods import conjugate, gaussian
from numpyro_ibp.likelihoods.gaussian import Data, Factors, Scales
from numpyro_ibp.samplers import gaussian_gibbs, split_merge
from numpyro_ibp.shard import Shard

_prepare = jax.jit(gaussian.prepare, static_argnames=("complete", "centered"))


@jax.jit
def _statistics(X: Array) -> Data:
    return gaussian.prepare(X, complete=True, centered=False)._replace(X=X[:0])


class _Prepared(NamedTuple):
    data: Data
    complete: Array | None  # if only the running program can tell


def observations(inputs: Values) -> Any:
    """X as a dense matrix, less the offset if that is fixed."""
    X = inputs["X"].toarray() if sparse.issparse(inputs["X"]) else inputs["X"]
    xp: Any = jnp if is_traced(inputs) else np
    return (
        xp.asarray(X) if inputs["offset"] is None else xp.asarray(X) - xp.asarray(inputs["offset"])
    )


class GaussianNoise(Family):
    """A summary is the squared residuals and the numbers of cells."""

    def spread(self, fn: Any) -> Array:
        return base.reduced(fn.noise_scale)

    def log_likelihood(self, summary: Any, spread: Any) -> Array:
        error, cells = summary
        return gaussian.log_density(error, cells, spread).sum()

    def change(self, summary: Any, old: Any, new: Any) -> Array:
        error, cells = summary
        return gaussian.log_density_change(error, cells, old, new)


def factors_of(data: Data, state: Values) -> Factors:
    return Factors(state["Z"], state["A"], state.get("offset", 0.0) - data.center)


def state_of(data: Data, old: Values, new: Factors) -> Values:
    offset = {"offset": new.offset + data.center} if "offset" in old else {}
    return {"Z": new.Z, "A": new.A} | offset


def scales_of(data: Data, given: Conditions) -> Scales:
    loc, scale = given.priors.get("offset", (0.0, None))
    return Scales(given.spread, given.priors["A"].scale, scale, loc - data.center)


class Gaussian(GaussianNoise):
    likelihoods = (GaussianFactors,)

    def covers(self, fn: Any) -> bool:
        return super().covers(fn) and fn.weights is None

    def roles(self, trace: Trace, X: str) -> Roles:
        one = base.is_one_number(trace[X]["fn"].noise_scale)
        require(one, f"{X!r} has more than one noise scale")
        roles, fn = base.factor_roles(trace, X), trace[X]["fn"]
        require_law(trace[roles.A], conjugate.Normal)
        if roles.offset:
            require_law(trace[roles.offset], conjugate.Normal, centred=False)
            require(np.shape(fn.offset) == fn.event_shape[1:], "the offset is not a vector")
        return roles

    def prepare(self, inputs: Values, complete: bool | None = None) -> _Prepared:
        X = observations(inputs)
        # Shards could not agree on a centre, and `fit` has centred their data already.
        prepare = partial(_prepare, centered=inputs["offset"] is None and complete is None)
        if is_traced(X):
            return _Prepared(prepare(X.astype(float), complete=False), ~jnp.isnan(X).any())
        X = np.asarray(X, jnp.result_type(float))
        means = X.mean(0, dtype=float)  # NaN wherever a cell is
        complete = not np.isnan(means).any() if complete is None else complete
        with jax.core.eval_context():
            if complete and abs(means).max() < 1e-3 * X[:1000].std():
                # It needs no centring, and on a CPU it then needs no copy.
                X = jax.device_put(X)
                return _Prepared(_statistics(X)._replace(X=X), None)
            return _Prepared(prepare(X, complete=complete), None)

    def search(self, rng: np.random.Generator, inputs: Values, slots: int) -> Values:
        offset = inputs["offset"] is None
        return search.linear.find(rng, observations(inputs), offset, slots)._asdict()

    def extend(self, inputs: Values, start: Values) -> Values:
        return {"Z": search.linear.extend(observations(inputs), search.linear.Start(**start))[0]}

    def sweep(
        self, seed: Array, data: _Prepared, state: Values, counts: Array, given: Conditions
    ) -> tuple[Values, Array, Any]:
        seeds = rng.stream(seed)
        plain, shard = data.data, given.shard
        factors, scales = factors_of(plain, state), scales_of(plain, given)
        own = next(seeds)

        def run(data: Data) -> tuple[Factors, Array, Array]:
            return gaussian_gibbs.step(own, data, factors, counts, scales, given.odds, shard)

        if data.complete is None:
            swept = run(plain)
        else:
            branches = partial(run, plain._replace(observed=None)), partial(run, plain)
            swept = lax.cond(data.complete, *branches)
        # These moves integrate out the slots' weights, so they must come after all that uses them.
        rate = split_merge.default_rate(shard.num_rows * plain.X.shape[1])
        new, counts, error = split_merge.step(
            next(seeds), plain, swept, scales, given.odds, shard, rate
        )
        return state_of(plain, state, new), counts, (error, shard.sum(plain.row_cells.sum()))

    def summarise(self, data: _Prepared, state: Values, spread: Any, shard: Shard) -> Any:
        R = shard.real(gaussian.residual(data.data, factors_of(data.data, state)))
        return shard.sum(((R**2).sum(), data.data.row_cells.sum()))
