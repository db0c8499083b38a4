"""`GaussianFactors` with no weights and one noise scale."""

from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.distributions import Distribution

from numpyro_ibp import search
from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import Seed
from numpyro_ibp.core.checks import is_traced
from numpyro_ibp.core.parts import Parts
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.distributions import GaussianFactors
from numpyro_ibp.families import base
from numpyro_ibp.families.base import Conditions, Sweep, dense, require, require_law
from numpyro_ibp.families.normal import Errors, NormalNoise
from numpyro_ibp.likelihoods import conjugate, gaussian
from numpyro_ibp.likelihoods.cells import DenseCells, from_dense
from numpyro_ibp.likelihoods.gaussian import Data, Factors, Scales
from numpyro_ibp.samplers import gaussian_gibbs, shear, split_merge, weighted_gibbs
from numpyro_ibp.search.start import Outline, Start
from numpyro_ibp.tracing.program import Trace

_prepare = jax.jit(gaussian.prepare, static_argnames=("complete", "centered"))


@jax.jit
def _statistics(X: Array) -> Data:
    return gaussian.prepare(X, complete=True, centered=False)._replace(X=X[:0])


class Prepared(NamedTuple):
    data: Data
    complete: Array | None = None  # if only the running program can tell

    def factors(self, parts: Parts[Array]) -> Factors:
        offset = 0.0 if parts.offset is None else parts.offset
        return Factors(parts.Z, parts.A, offset - self.data.center)

    def parts(self, old: Parts[Array], new: Factors) -> Parts[Array]:
        offset = None if old.offset is None else new.offset + self.data.center
        return Parts(new.Z, new.A, offset=offset)

    def scales(self, given: Conditions) -> Scales:
        loc, scale = given.priors.offset or (0.0, None)
        return Scales(given.dispersion, given.priors.A.scale, scale, loc - self.data.center)


class Gaussian(NormalNoise[Prepared]):
    has_weights = False

    def covers(self, fn: Distribution) -> bool:
        return type(fn) is GaussianFactors and fn.weights is None

    def of(self, fn: Distribution) -> "Gaussian":
        return self if fn.effects is None else _ADJUSTED

    def roles(self, trace: Trace, X: str) -> Parts[str]:
        fn = trace[X]["fn"]
        require(base.is_one_number(fn.noise_scale), f"{X!r} has more than one noise scale")
        roles = base.factor_roles(trace, X)
        require_law(trace[roles.A], conjugate.Normal)
        if roles.offset:
            require_law(trace[roles.offset], conjugate.Normal, centred=False)
            require(np.shape(fn.offset) == fn.event_shape[1:], "the offset is not a vector")
        return roles

    def prepare(self, observed: Observed, complete: bool | None = None) -> Prepared:
        X = dense(observed)
        # Shards could not agree on a centre, and `fit` has centred their data already.
        prepare = partial(_prepare, centered=observed.offset is None and complete is None)
        if is_traced(X):
            return Prepared(prepare(X.astype(float), complete=False), ~jnp.isnan(X).any())
        X = np.asarray(X, jnp.result_type(float))
        means = X.mean(0, dtype=float)  # NaN wherever a cell is
        complete = not np.isnan(means).any() if complete is None else complete
        with jax.core.eval_context():
            if complete and abs(means).max() < 1e-3 * X[:1000].std():
                # It needs no centring, and on a CPU it then needs no copy.
                X = jax.device_put(X)
                return Prepared(_statistics(X)._replace(X=X))
            return Prepared(prepare(X, complete=complete))

    def search(self, rng: np.random.Generator, observed: Observed, outline: Outline) -> Start:
        find = partial(search.linear.find, rng, offset=outline.offset, max_features=outline.slots)
        if outline.ordered and outline.offset:
            find = partial(search.series.find, rng, most=outline.slots)
        return search.covariates.around(find, dense(observed), observed.covariates)

    def extend(self, observed: Observed, start: Start) -> Start:
        X = search.covariates.removed(dense(observed), observed.covariates, start)
        if start.ordered:
            return search.series.extend(X, start)
        return start._replace(Z=search.linear.extend(X, start)[0])

    def sweep(self, seed: Seed, data: Prepared, parts: Parts[Array], given: Conditions) -> Sweep:
        plain = data.data
        seeds = rng.stream(seed)
        counts, _, _, odds, shard = given
        scales = data.scales(given)
        if odds.ordered:
            given_rows = plain, data.factors(parts), counts, scales, odds
            new, counts, error = gaussian_gibbs.ordered_step(seed, *given_rows)
            return data.parts(parts, new), counts, (error, plain.row_cells.sum())
        cells = shard.num_rows * plain.X.shape[1]
        rate = split_merge.default_rate(cells)
        state = (data.factors(parts), counts)
        state = shear.step(next(seeds), plain, state, scales, odds.logits, shard, rate)
        run = partial(gaussian_gibbs.step, next(seeds))
        rest = *state, scales, odds, shard
        if data.complete is None:
            swept = run(plain, *rest)
        else:
            whole = plain._replace(observed=None)
            swept = lax.cond(data.complete, lambda: run(whole, *rest), lambda: run(plain, *rest))
        # These moves integrate out the slots' weights, so they must come after all that uses them.
        new, counts, error = split_merge.step(next(seeds), plain, swept, scales, odds, shard, rate)
        return data.parts(parts, new), counts, (error, shard.sum(plain.row_cells.sum()))

    def summarise(self, data: Prepared, parts: Parts[Array], given: Conditions) -> Errors:
        R = given.shard.real(gaussian.residual(data.data, data.factors(parts)))
        return given.shard.sum(((R**2).sum(), data.data.row_cells.sum()))


class _Adjusted(Gaussian):
    """Under covariates: the sweep sees X less their effects, which are drawn after it."""

    def prepare(self, observed: Observed, complete: bool | None = None) -> Prepared:
        X, stored = from_dense(dense(observed), complete)
        columns, rows = (cast(Array, np.zeros(size, X.dtype)) for size in X.shape[::-1])
        return Prepared(Data(X, stored, columns, rows, rows, columns))

    def _rest(self, data: Prepared, parts: Parts[Array], shard: Shard) -> Prepared:
        X = data.data.X - base.known(parts)
        seen = data.data.observed
        X = shard.real(X if seen is None else jnp.where(seen > 0, X, jnp.nan), jnp.nan)
        return Prepared(gaussian.prepare(X, complete=seen is None, centered=False))

    def sweep(self, seed: Seed, data: Prepared, parts: Parts[Array], given: Conditions) -> Sweep:
        seeds = rng.stream(seed)
        shard = given.shard
        prior = given.priors.effects
        new, counts, _ = super().sweep(next(seeds), self._rest(data, parts, shard), parts, given)
        parts = parts._replace(Z=new.Z, A=new.A, offset=new.offset)
        assert prior and parts.effects is not None and parts.covariates is not None
        cells = DenseCells(data.data.X, data.data.observed)
        one = jnp.ones(1)
        R = weighted_gibbs.residual(cells, parts, shard)
        lines = shard.real(parts.covariates).T
        rest = prior, lines, (one / given.dispersion**2, one), shard.sum
        R, effects = weighted_gibbs.known_slots(next(seeds), cells.columns, R, parts.effects, *rest)
        return parts._replace(effects=effects), counts, weighted_gibbs.errors(cells, R, (), shard)

    def summarise(self, data: Prepared, parts: Parts[Array], given: Conditions) -> Errors:
        return super().summarise(self._rest(data, parts, given.shard), parts, given)


GAUSSIAN = Gaussian()
_ADJUSTED = _Adjusted()
