"""`LatentGaussian`: any law whose cell shows part of a hidden Gaussian value.

Given those values the model is the weighted Gaussian one, so a subclass writes no sampler.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from numpyro_ibp import search
from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import Matrix, Seed
from numpyro_ibp.core.parts import Parts
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.data.cells import refuse_cells
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.distributions.arguments import check_key
from numpyro_ibp.distributions.factors import Factors
from numpyro_ibp.families import base
from numpyro_ibp.families.base import Conditions, Family, Sweep, dense, require
from numpyro_ibp.families.law import Parameters
from numpyro_ibp.families.weighted import WEIGHTED
from numpyro_ibp.likelihoods.cells import DenseCells, dot, from_dense
from numpyro_ibp.samplers import slots
from numpyro_ibp.search.births import whitened
from numpyro_ibp.search.start import Outline, Start
from numpyro_ibp.tracing.program import Trace

_ROUNDS = 6  # of guessing the hidden values and searching them; each guess has the last one's fit


class LatentGaussian(Family[DenseCells, Array]):
    """A likelihood of your own. A subclass supplies `cell` and `latent`, both cell by cell.

    An instance is compiled into the sampler, so do not change it after its first use.

    >>> import numpyro.distributions as dist
    >>> class Positive(LatentGaussian):
    ...     def cell(self, predictor, scale):
    ...         return dist.LogNormal(predictor, scale)
    ...     def latent(self, uniform, x, predictor, scale):
    ...         return jnp.log(x)
    >>> Positive().likelihood([[1]], [[2.0]], weights=0.5, offset=-1.5).mean.tolist()
    [[1.0]]
    """

    linear = False
    roomy = True

    def cell(self, predictor: Array, scale: ArrayLike) -> Distribution:
        """The law of a cell whose hidden value is Normal(predictor, scale)."""
        raise NotImplementedError

    def latent(self, uniform: Array, x: Array, predictor: Array, scale: ArrayLike) -> Array:
        """A draw of the hidden value given the cell x, made from a uniform number."""
        raise NotImplementedError

    def likelihood(
        self, Z: Array, A: Array, *, weights: Array, offset: Array, scale: Array | None = None
    ) -> Factors:
        """The law of X given (Z ⊗ weights) A + offset. The scale is 1 unless it is given."""
        return _Factors(self, Z, A, weights, offset, scale)

    def _cell(self, predictor: Array, scale: Array | None) -> Distribution:
        return self.cell(predictor, 1.0 if scale is None else scale)

    @partial(jax.jit, static_argnums=(0, 1))
    def _answer(self, name: str, predictor: Array, scale: Array | None, *args: Array) -> Array:
        found = getattr(self._cell(predictor, scale), name)
        return jnp.asarray(found(*args) if args else found, float)

    def _ask(
        self, name: str, predictor: np.ndarray, given: Parameters, *args: Matrix
    ) -> np.ndarray:
        try:
            with jax.enable_x64():
                predictor = np.asarray(predictor, float)
                return np.asarray(self._answer(name, predictor, given.dispersion, *args))
        except NotImplementedError as cause:
            raise ValueError(f"This needs the {name} of the law from `cell`. Define it.") from cause

    def read(self, name: str, X: Matrix) -> Matrix:
        X = super().read(name, X)
        support = self._cell(jnp.zeros(()), None).support
        fix = f"The law's support is {support}. Recode such cells, or mark them missing with NaN."
        refuse_cells(name, X, lambda x: ~np.asarray(support(x)) & (x == x), "{}", fix)
        return X

    def mean(self, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        return self._ask("mean", predictor, given)

    def variance(self, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        return self._ask("variance", predictor, given)

    def log_prob(self, x: np.ndarray, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        return self._ask("log_prob", predictor, given, x)

    def sample(
        self, rng: np.random.Generator, predictor: np.ndarray, given: Parameters
    ) -> np.ndarray:
        return self._ask("sample", predictor, given, jax.random.key(rng.integers(2**31)))

    def covers(self, fn: Distribution) -> bool:
        return type(fn) is _Factors and fn.family is self

    def roles(self, trace: Trace, X: str) -> Parts[str]:
        with jax.core.eval_context():
            self.read(X, trace[X]["value"])
        roles = base.factor_roles(trace, X)
        fn = trace[X]["fn"]
        require(roles.V and roles.offset, "the weights or the offset are not a latent site")
        require(np.shape(fn.offset) == fn.event_shape[1:], "the offset is not a vector")
        require(np.shape(fn.scale) in ((), fn.event_shape[1:]), "the scale varies over the rows")
        dispersion = base.swept_dispersion(trace, fn.scale, "scale")
        return base.normal_roles(trace, roles._replace(dispersion=dispersion))

    def dispersion(self, fn: Distribution) -> Array:
        return fn.scale

    def prepare(self, observed: Observed, complete: bool | None = None) -> DenseCells:
        return from_dense(dense(observed), complete)

    def _guess(self, rng: np.random.Generator, X: Matrix, start: Start | None) -> np.ndarray:
        """Hidden values under a search's fit or, at first, under a standard normal."""
        predictor = np.zeros(X.shape) if start is None else start.held @ start.A + start.offset
        scale = 1.0 if start is None else start.noise_scale
        values = self.latent(
            *map(jnp.asarray, (rng.uniform(1e-6, 1 - 1e-6, X.shape), X, predictor, scale))
        )
        return np.where(np.isnan(X), np.nan, values)

    def search(self, rng: np.random.Generator, observed: Observed, outline: Outline) -> Start:
        X = dense(observed)
        start = None
        for _ in range(_ROUNDS):
            hidden = Observed(self._guess(rng, X, start))
            if not (mean := outline.weight_mean):
                start = WEIGHTED.search(rng, hidden, outline)
                continue
            start = search.linear.find(rng, hidden.X, True, outline.slots)
            start = start._replace(A=start.A / mean, V=mean * start.Z)
        assert start is not None
        return start

    def extend(self, observed: Observed, start: Start) -> Start:
        X = dense(observed)
        rng = np.random.default_rng(0)
        found = None
        for _ in range(_ROUNDS):
            found = WEIGHTED.extend(Observed(self._guess(rng, X, found)), start)
        assert found is not None
        return found

    def residuals(self, rng: np.random.Generator, observed: Observed, start: Start) -> Matrix:
        return whitened(self._guess(rng, dense(observed), start), start)

    def sweep(self, seed: Seed, data: DenseCells, parts: Parts[Array], given: Conditions) -> Sweep:
        seeds = rng.stream(seed)
        fixed = given.dispersion is None
        given = given._replace(dispersion=jnp.asarray(1.0 if fixed else given.dispersion, float))
        uniform = rng.uniform(given.shard.own(next(seeds)), data.values.shape)
        values = self.latent(uniform, data.values, _predictor(parts), given.dispersion)
        hidden = data._replace(values=_seen(data, values, given.shard))
        parts, counts, _ = WEIGHTED.sweep(next(seeds), hidden, parts, given)
        return self._redraw_slot(next(seeds), data, parts, given._replace(counts=counts))

    def _redraw_slot(
        self, seed: Seed, data: DenseCells, parts: Parts[Array], given: Conditions
    ) -> Sweep:
        """The holders of one slot in use, with the hidden values integrated out.

        Those were drawn to suit the present Z, and say far more for it than the cells do.
        """
        counts, priors, _, odds, shard = given
        assert parts.V is not None and priors.V
        seeds = rng.stream(seed)
        k = jnp.argmax(rng.uniform(next(seeds), counts.shape) * (counts > 0))
        old = parts.Z[:, k] > 0
        weights = jnp.where(old, parts.V[:, k], priors.V.draw(shard.own(next(seeds)), old.shape))
        sign = jnp.where(old, -1, 1)
        predictor = _predictor(parts)
        now = self._by_row(data, predictor, parts, given)
        flipped = self._by_row(
            data, predictor + jnp.outer(sign * weights, parts.A[k]), parts, given
        )
        new, after = slots.redraw(next(seeds), odds, counts, k, old, sign * (flipped - now), shard)
        # An empty slot is never chosen, so none may be emptied.
        allowed = (counts[k] > 0) & (after[k] > 0)
        new = jnp.where(allowed, new, old)
        Z = parts.Z.at[:, k].set(new.astype(parts.Z.dtype))
        total = shard.sum(jnp.where(new == old, now, flipped).sum())
        parts = parts._replace(Z=Z, V=parts.V.at[:, k].set(new * weights))
        return parts, jnp.where(allowed, after, counts), total

    def _by_row(
        self, data: DenseCells, predictor: Array, parts: Parts[Array], given: Conditions
    ) -> Array:
        scale = given.dispersion if parts.dispersion is None else parts.dispersion
        return _seen(data, self._cell(predictor, scale).log_prob(data.values), given.shard).sum(1)

    def summarise(self, data: DenseCells, parts: Parts[Array], given: Conditions) -> Array:
        return given.shard.sum(self._by_row(data, _predictor(parts), parts, given).sum())


def _predictor(parts: Parts[Array]) -> Array:
    assert parts.V is not None and parts.offset is not None
    return dot(parts.Z * parts.V, parts.A) + parts.offset + base.known(parts)


def _seen(data: DenseCells, cells: Array, shard: Shard) -> Array:
    """Zero in missing cells and padding, whose stand-in may lie outside the law's support."""
    return shard.real(cells if data.stored is None else jnp.where(data.stored > 0, cells, 0))


class _Factors(Factors):
    pytree_data_fields = ("scale",)
    pytree_aux_fields = ("family",)

    def __init__(
        self,
        family: LatentGaussian,
        Z: Array,
        A: Array,
        V: Array,
        offset: Array,
        scale: Array | None,
    ) -> None:
        self.family = family
        self.scale = scale
        super().__init__(Z, A, V, offset, None, scale=1.0 if scale is None else scale)

    @property
    def mean(self) -> Array:
        return self.family._cell(self.predictor(), self.scale).mean

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.family._cell(self.predictor(), self.scale).sample(check_key(key), sample_shape)

    def _stand_in(self) -> Array:
        return self.family._cell(jnp.zeros(()), None).support.feasible_like(jnp.zeros(()))

    def _cells(self, value: Array, predictor: Array) -> Array:
        return self.family._cell(predictor, self.scale).log_prob(value)
