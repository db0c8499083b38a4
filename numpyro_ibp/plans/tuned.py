"""The tuned plan, for a model built on one of the factor likelihoods.

The likelihood's family sweeps Z and the other large sites. Every other site is slice-sampled
against the model's own densities, so any prior on them is honoured. For that step the large sites
are reduced to a few sums, with the entries that the data cannot see integrated out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from numpyro.distributions import HalfNormal

from numpyro_ibp.core import rng, shrinkage
from numpyro_ibp.core.axes import BySlot, Seed
from numpyro_ibp.core.checks import is_traced
from numpyro_ibp.core.parts import BY_ROW, SLOT_AXES, Parts, Priors, T, in_slots
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.distributions.correlated import CorrelatedFactors
from numpyro_ibp.distributions.counted import Counted
from numpyro_ibp.families.base import Conditions, Family, law_of
from numpyro_ibp.families.mixed import Mixed
from numpyro_ibp.plans.starts import on_host
from numpyro_ibp.plans.state import IBPGibbsState
from numpyro_ibp.search.start import Outline
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import Program, Trace, Values
from numpyro_ibp.tracing.sites import latent_values
from numpyro_ibp.tracing.terms import site_terms

_SETTLING_SWEEPS = 40  # each can move a scale by a factor of a few, and data has any units
_ANY_PRIOR = ("dispersion", "tails", "outlier_rate")  # the parts whose prior need not be conjugate


class _Sums(NamedTuple):
    """All that the sliced sites need to know of the large ones."""

    counts: BySlot
    likelihood: object
    laws: dict[str, tuple[Array, ...]]  # for A, V and the row factors


Swept = tuple[Parts[Array], _Sums]
# (data, parts, what all shards share, the shard) -> the new parts, and sums over all shards. It
# must close over no traced value: JAX cannot index one inside a shard.
ShardStep = Callable[[object, Parts[Array], tuple, Shard], Swept]
OnShards = Callable[[ShardStep, object, Parts[Array], tuple], Swept]


def in_one_piece(step: ShardStep, data: object, parts: Parts[Array], shared: tuple) -> Swept:
    return step(data, parts, shared, Shard(len(parts.Z)))


def _active(parts: Parts[Array], counts: BySlot) -> dict[str, Array]:
    """The entries of A, V and a network's affinities that reach the data."""
    features = (counts > 0)[:, None] & (True if parts.Y is None else parts.Y.T > 0)
    active = {"A": features} | ({} if parts.V is None else {"V": parts.Z > 0})
    if parts.between is not None:
        active["between"] = features & features.T & ~np.eye(len(counts), dtype=bool)
    return active


def _as_swept(part: str, *arrays: Array) -> list[Array]:
    """The sweeps hold V as slots by rows, and XLA would transpose it for each use of the other."""
    return [x.T if part == "V" else x for x in arrays]


def _sums(parts: Parts[Array], counts: BySlot, summary: object, given: Conditions) -> _Sums:
    active = _active(parts, counts).items()
    laws = {
        k: getattr(given.priors, k).sums(*_as_swept(k, getattr(parts, k), on)) for k, on in active
    }
    if (factors := parts.row_factor) is not None and given.priors.row_factor:
        real = given.shard.real(jnp.ones(factors.shape, bool), False)
        laws["row_factor"] = given.priors.row_factor.sums(factors, real)
    return _Sums(
        counts, summary, {k: given.shard.sum(x) if k in BY_ROW else x for k, x in laws.items()}
    )


@dataclass(frozen=True)
class TunedPlan:
    name: ClassVar[str] = "tuned"

    family: Family
    X: str
    roles: Parts[str]
    sliced: tuple[str, ...]
    transposed: bool  # whether the rows of Z are what a user calls columns, with noise of their own
    ordered: bool  # whether its prior is a Markov one

    @property
    def reason(self) -> str:
        X = self.X
        A = self.roles.A
        return f"{X!r} is a factor likelihood, and its features {A!r} have a conjugate prior"

    @property
    def _search_gives_noise(self) -> bool:
        return bool(self.roles.row_factor) or isinstance(self.family, Mixed)

    # Reading a trace

    def observed(self, trace: Trace) -> Observed:
        """The data and its fixed companions, as concrete as the model's arguments are."""
        X = trace[self.X]["value"]
        fn = trace[self.X]["fn"]
        roles = self.roles
        given = fn.offset, getattr(fn, "exposure", np.ones(()))
        offset, exposure = (x if is_traced(x) else np.asarray(x) for x in given)
        latent = roles.offset or roles.row_offset
        plain = not is_traced(exposure)
        offset = None if latent else offset.reshape((1, 1, *offset.shape)[-2:])
        known = fn.covariates
        known = known if known is None or is_traced(known) else np.asarray(known)
        plain = plain and not exposure.ndim and exposure == 1
        return Observed(X, None if plain else exposure * np.ones(X.shape[0]), offset, known)

    def prepare(self, observed: Observed, complete: bool | None = None) -> object:
        """The family's data, paired with any covariates."""
        data = self.family.prepare(observed, complete)
        known = observed.covariates
        return data if known is None else (data, known.astype(jnp.result_type(float)))

    def _lent(self, data: object, parts: Parts[Array]) -> tuple[object, Parts[Array]]:
        if not self.roles.effects:
            return data, parts
        assert isinstance(data, tuple)
        return data[0], parts._replace(covariates=data[1])

    def known(self, trace: Trace) -> Observed:
        """The same as a user holds it, with only the companions that differ between its rows."""
        X, exposure, offset, known = self.observed(trace)
        if self.transposed:
            X = X.T
            offset = None if offset is None else offset.T
        return Observed(X, **Observed(X, exposure, offset, known).companions())

    def outline(self, trace: Trace) -> Outline:
        Z, A, V, Y, offset, row_offset, *_ = self.roles
        weights = V and sites.unwrap(trace[V]["fn"])
        features = sites.unwrap(trace[A]["fn"])
        return Outline(
            trace[Z]["fn"].truncation,
            bool(offset),
            bool(row_offset),
            np.shape(self.dispersion(trace)),
            ratings=bool(Y and row_offset),
            weight_mean=float(np.mean(np.asarray(getattr(weights, "loc", 1)))) if V else None,
            row_factor=bool(self.roles.row_factor),
            positive=isinstance(features, HalfNormal),
            correlated=isinstance(features, CorrelatedFactors),
            ordered=self.ordered,
        )

    def dispersion(self, trace: Trace) -> Array:
        return self.family.dispersion(trace[self.X]["fn"])

    def parts(self, values: Values) -> Parts[Array]:
        return self.roles.map(lambda _, name: values[name].astype(float))

    def named(self, parts: Parts[T]) -> dict[str, T]:
        """The parts that the model has, under their sites' names."""
        return {
            name: x for name, x in zip(self.roles, parts, strict=True) if name and x is not None
        }

    def priors(self, trace: Trace) -> Priors:
        special = {"Y": lambda site: site["fn"].logits}
        special |= dict.fromkeys(_ANY_PRIOR, lambda site: sites.unwrap(site["fn"]))
        return Priors(**{k: special.get(k, law_of)(trace[x]) for k, x in self.roles.items()[1:]})

    # Starting

    def state(self, key: Array, program: Program, values: Values) -> IBPGibbsState:
        """A state at the given values, with neutral ones for the other sites."""
        zero = 0.0 * values[self.roles.A][0, 0]
        trace = program.trace(values, lambda site: sites.neutral_value(site, zero))
        prior = Counted.start(trace[self.roles.Z]["fn"], values[self.roles.Z])
        return _state(latent_values(trace), key, prior, zero, zero, zero)

    def init(
        self, key: Array, num_warmup: int, program: Program, given: Values, search: bool
    ) -> IBPGibbsState:
        key, search_key = jax.random.split(key)
        trace = program.trace(given, lambda site: sites.neutral_value(site, jnp.zeros(())))
        values = latent_values(trace)
        outline = program.read(self.outline)
        if not search or self.roles.Z in given:
            return self.state(key, program, values)

        def find(generator: np.random.Generator, observed: Observed) -> Parts[np.ndarray]:
            return in_slots(self.family.search(generator, observed, outline).parts(), outline.slots)

        roles = self.roles if self._search_gives_noise else self.roles._replace(dispersion=None)
        like = roles.map(lambda _, name: values[name])
        found = self.named(on_host(search_key, find, self.observed(trace), like))
        return self._settle(self.state(key, program, values | found | given), program, given)

    def _settle(self, state: IBPGibbsState, program: Program, given: Values) -> IBPGibbsState:
        """Fit the small sites to the search. A first sweep at the wrong noise would undo it."""
        trace = program.trace(state.z)
        parts = self.parts(state.z)
        key, seed = rng.split(state.rng_key)
        fn = trace[self.roles.Z]["fn"]
        counts = state.z[self.roles.Z].sum(0)
        seeds = rng.stream(seed)
        counted = Counted.at(fn, state.z[self.roles.Z], state.auxiliary)
        odds = counted.odds(seed)
        fixed = Conditions(
            counts, self.priors(trace), self.dispersion(trace), odds, Shard(fn.num_rows)
        )
        summary = self.family.summarise(
            *self._lent(self.prepare(self.observed(trace)), parts), fixed
        )
        sums = _sums(parts, counts, summary, fixed)
        noise = self.roles.dispersion
        free = tuple(name for name in self.sliced if name not in given)

        def sweep(i: Array, carry: tuple[Values, Array | None]) -> tuple[Values, Array | None]:
            values = dict(carry[0])
            trace = program.trace(carry[0])
            if noise and noise not in given and not self._search_gives_noise:
                gain = partial(self.family.change, summary, old := values[noise])
                law = self.priors(trace).dispersion
                values[noise] = shrinkage.positive(rng.fold(next(seeds), i), law, gain, old)
            prior = counted._replace(fn=trace[self.roles.Z]["fn"], sticks=carry[1])
            seed = next(seeds)
            trace, prior = self._slice(rng.fold(seed, i), program, values, prior, sums, free)
            return latent_values(trace), prior.sticks

        z, sticks = lax.fori_loop(0, _SETTLING_SWEEPS, sweep, (state.z, state.auxiliary))
        z = z | self.fill(next(seeds), program.trace(z), counts)[0] | given
        return state._replace(z=z, auxiliary=sticks, rng_key=key)

    # An iteration

    def step(
        self,
        state: IBPGibbsState,
        program: Program,
        data: object = None,
        on_shards: OnShards = in_one_piece,
    ) -> IBPGibbsState:
        """A caller that passes the prepared `data` owns the state.

        The entries that the data cannot see are then left stale, and out of the log density, and
        no flip rate is computed.
        """
        key, seed = rng.split(state.rng_key)
        trace = program.trace(state.z)
        Z = self.roles.Z
        seeds = rng.stream(seed)
        whole = data is None
        data = self.prepare(self.observed(trace)) if whole else data
        prior = Counted.at(trace[Z]["fn"], state.z[Z], state.auxiliary)
        fixed = self.priors(trace), self.dispersion(trace), prior.odds(next(seeds))

        def sweep(data: object, parts: Parts[Array], shared: tuple, shard: Shard) -> Swept:
            seed, counts, (priors, dispersion, odds) = shared
            given = Conditions(counts, priors, dispersion, odds, shard)
            parts, counts, summary = self.family.sweep(seed, *self._lent(data, parts), given)
            return parts._replace(covariates=None), _sums(parts, counts, summary, given)

        parts, sums = on_shards(
            sweep, data, self.parts(state.z), (next(seeds), prior.counts, fixed)
        )
        flips = (state.z[Z] != parts.Z).sum(0) if whole else jnp.zeros(1)
        flip_rate = flips.mean(dtype=float) / len(parts.Z)
        prior = prior._replace(counts=sums.counts.astype(int))
        if prior.fn.is_ordered:
            prior = prior._replace(transitions=prior.fn.count(parts.Z))
        if prior.sticks is not None:
            prior, order = prior.redraw_last_stick(next(seeds)).redraw_sticks(next(seeds))
            parts = parts.map(
                lambda k, x: reduce(lambda y, a: y.take(order, a), SLOT_AXES.get(k, ()), x)
            )

        values = state.z | {k: x.astype(state.z[k].dtype) for k, x in self.named(parts).items()}
        trace, prior = self._slice(next(seeds), program, values, prior, sums, self.sliced)
        values = latent_values(trace)
        laws = sums.laws
        if whole:
            filled, of_all = self.fill(next(seeds), trace, prior.counts)
            values = values | filled
            laws = laws | of_all

        priors = self.priors(trace)
        likelihood = self.family.log_likelihood(sums.likelihood, self.dispersion(trace))
        log_density = (
            likelihood
            + prior.log_density()
            + sum(getattr(priors, part).log_density(*each) for part, each in laws.items())
            + sum(terms.sum() for terms in self._other_terms(trace))
        )
        return _state(values, key, prior, log_density, likelihood, flip_rate)

    def fill(
        self, seed: Seed, trace: Trace, counts: BySlot
    ) -> tuple[Values, dict[str, tuple[Array, ...]]]:
        """A and V with their unseen entries drawn from the prior, and the sums of all entries."""
        parts = self.parts(latent_values(trace))
        values = {}
        sums = {}
        for (part, on), own in zip(_active(parts, counts).items(), rng.stream(seed), strict=False):
            name = getattr(self.roles, part)
            old = getattr(parts, part)
            law = law_of(trace[name])
            on, old = _as_swept(part, on, old)
            new = law.fill(own, old, on)
            (values[name],) = _as_swept(part, new)
            sums[part] = law.sums(new, jnp.array(True))
        return values, sums

    def _other_terms(self, trace: Trace) -> list[Array]:
        roles = self.roles
        summed = self.X, roles.Z, roles.A, roles.V, roles.row_factor, roles.between
        return [site_terms(s) for k, s in sites.sample_sites(trace).items() if k not in summed]

    def _slice(
        self,
        seed: Seed,
        program: Program,
        values: Values,
        prior: Counted,
        sums: _Sums,
        names: tuple[str, ...],
    ) -> tuple[Trace, Counted]:
        """Redraw the named sites. The density is taken relative to its present value."""
        trace = program.trace(values)
        if not names:
            return trace, prior
        dispersion = self.dispersion(trace)
        priors = self.priors(trace)
        terms = self._other_terms(trace)
        start, unravel = ravel_pytree({name: sites.unconstrain(trace[name]) for name in names})
        # A value that has rounded onto the edge of its support would freeze all the sites.
        edge = -np.log(jnp.finfo(start.dtype).eps)
        start = jnp.nan_to_num(start, nan=np.nan, posinf=edge, neginf=-edge)

        def log_density(x: Array) -> Array:
            trace, total = program.constrain(values, unravel(x))
            total += prior.log_kernel(trace[self.roles.Z]["fn"])
            total += self.family.change(sums.likelihood, dispersion, self.dispersion(trace)).sum()
            for part, each in sums.laws.items():
                law = law_of(trace[getattr(self.roles, part)])
                total += law.change(getattr(priors, part), *each)
            pairs = zip(self._other_terms(trace), terms, strict=True)
            # A start outside a site's support must not bar the way in.
            return total + sum((a - jnp.where(jnp.isfinite(b), b, 0)).sum() for a, b in pairs)

        trace, _ = program.constrain(values, unravel(shrinkage.sweep(seed, log_density, start)))
        return trace, prior.move_to(trace[self.roles.Z]["fn"])


def _state(values: Values, key: Array, prior: Counted, *fields: Array) -> IBPGibbsState:
    used = (prior.counts > 0).sum()
    no_hmc = (jnp.array(False), jnp.ones(()))
    density, likelihood, flips, tail = (jnp.asarray(x, float) for x in (*fields, prior.tail_mass()))
    return IBPGibbsState(values, key, prior.sticks, used, density, likelihood, flips, tail, *no_hmc)
