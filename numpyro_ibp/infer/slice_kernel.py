"""`SliceSampler` for any model, and its form for the Gaussian template."""

import copy
from collections import namedtuple
from dataclasses import dataclass
from typing import cast

import jax.numpy as jnp
from jax import Array
from numpyro.infer import HMC

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import Pair, Seed
from numpyro_ibp.core.parts import Parts
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.distributions import IBP
from numpyro_ibp.families.base import Conditions, Sweep, law_of
from numpyro_ibp.families.gaussian import Gaussian, Prepared
from numpyro_ibp.infer.kernel import IBPGibbs
from numpyro_ibp.likelihoods import gaussian
from numpyro_ibp.likelihoods.cells import dot
from numpyro_ibp.plans.general import GeneralPlan
from numpyro_ibp.plans.state import IBPGibbsState
from numpyro_ibp.plans.tuned import OnShards, TunedPlan, in_one_piece
from numpyro_ibp.process.odds import SlotOdds
from numpyro_ibp.samplers import discrete, slice_sampler, slots
from numpyro_ibp.tracing.program import Program, Values
from numpyro_ibp.tracing.structure import DiscreteSite, Structure, analyse

# The fields of `IBPGibbsState`, and whether the slice needed more slots than there are.
SliceState = namedtuple("SliceState", [*IBPGibbsState._fields, "overflow"])  # type: ignore[misc]


def _process(fn: IBP) -> slice_sampler.Process:
    return slice_sampler.Process(fn.num_rows, *fn.buffet())


def _with_overflow(state: IBPGibbsState, overflow: Array | bool) -> IBPGibbsState:
    return cast(IBPGibbsState, SliceState._make([*state, jnp.asarray(overflow)]))


def _sweep(
    seed: Array, program: Program, values: Values, site: DiscreteSite
) -> tuple[Array, Array]:
    def update(seed: Array, Z: Array, k: Array, odds: SlotOdds) -> tuple[Array, Array]:
        def terms(slot: Array) -> Array:
            return site.terms_at(program, values, Z.at[:, k].set(slot[:, 0]))

        redraw = discrete.by_entries if site.row_axes is None else discrete.by_rows
        new = redraw(seed, Z[:, k, None], 1 - Z[:, k, None], terms, odds)[:, 0]
        return Z.at[:, k].set(new), new.sum()

    Z = values[site.name]
    fn = program.trace(values)[site.name]["fn"]
    return slice_sampler.step(seed, _process(fn), Z.sum(0), Z, update)


class _Plan(GeneralPlan):
    def __init__(self, structure: Structure, kernel: HMC, sliced: list[DiscreteSite]) -> None:
        super().__init__(structure, kernel, "")
        self.name = "slice"
        self.reason = "; ".join(site.reason for site in structure.discrete)
        # The general plan for the other sites. It shares this one's continuous kernel.
        self._sliced = sliced
        self._rest = copy.copy(self)
        others = tuple(site for site in structure.discrete if site not in sliced)
        self._rest._structure = structure._replace(discrete=others)

    def init(
        self, key: Array, num_warmup: int, program: Program, given: Values, search: bool
    ) -> IBPGibbsState:
        return _with_overflow(super().init(key, num_warmup, program, given, search), False)

    def step(self, state: IBPGibbsState, program: Program) -> IBPGibbsState:
        key, seed = rng.split(state.rng_key)
        values = dict(state.z)
        overflow = jnp.array(False)
        for i, site in enumerate(self._sliced):
            values[site.name], full = _sweep(rng.fold(seed, i), program, values, site)
            overflow |= full
        new = GeneralPlan.step(self._rest, state._replace(z=values, rng_key=key), program)
        flips = [(new.z[name] != state.z[name]).ravel() for name in self._structure.matrices]
        new = new._replace(flip_rate=jnp.concatenate(flips).mean(dtype=float))
        return _with_overflow(new, overflow)


class SliceSampler(IBPGibbs):
    """The stick-breaking slice sampler, for `numpyro.infer.MCMC`. It needs no conjugacy.

    Each iteration visits only the features above a random level, so the truncation is a buffer.
    The extra field `overflow` marks the iterations at which it was too small and Z stayed put. The
    chain is exact all the same; if that is more than a few in a hundred, raise the truncation.

    :param model: a NumPyro model with an `IBP` site, or a `NUTS` or `HMC` kernel on one, which
        then samples its continuous sites.
    :param search: start from the result of a search for the features.

    >>> from numpyro_ibp import models
    >>> SliceSampler(models.gaussian).explain(jnp.eye(3), truncation=2).name
    'slice'
    """

    default_fields = ("z", "diverging", "overflow")  # type: ignore[assignment]

    def _choose(self, program: Program) -> _Plan:
        structure = analyse(program)
        counted = [site for site in structure.discrete if site.counted]
        sliced = program.read(lambda trace: [s for s in counted if trace[s.name]["fn"].is_infinite])
        if not sliced:
            raise ValueError(
                "SliceSampler needs a latent IBP site that is not batched, masked or scaled. The "
                "other priors have finitely many weights, so there is nothing to slice: use "
                "IBPGibbs."
            )
        return _Plan(structure, self._inner, sliced)

    def get_diagnostics_str(self, state: IBPGibbsState) -> str:
        return super().get_diagnostics_str(state) + ", too few slots" * bool(state[-1])


class _FeaturesOnly(Gaussian):
    def sweep(self, seed: Seed, data: Prepared, parts: Parts[Array], given: Conditions) -> Sweep:
        old = data.factors(parts)
        scales = data.scales(given)
        parts = data.parts(parts, gaussian.draw_features(seed, data.data, old, scales, given.shard))
        return parts, given.counts, self.summarise(data, parts, given)


_FEATURES_ONLY = _FeaturesOnly()


@dataclass(frozen=True)
class _GaussianPlan(TunedPlan):
    """Slices Z, and draws A from its conditional. An overflow counts as a tail mass of 1."""

    def step(
        self,
        state: IBPGibbsState,
        program: Program,
        data: object = None,
        on_shards: OnShards = in_one_piece,
    ) -> IBPGibbsState:
        key, seed = rng.split(state.rng_key)
        roles = self.roles
        trace = program.trace(state.z)
        prepared = data if isinstance(data, Prepared) else self.family.prepare(self.observed(trace))
        plain = prepared.data
        old = prepared.factors(self.parts(state.z))
        seeds = rng.stream(seed)
        counts = old.Z.sum(0)
        noise = self.dispersion(trace)
        fresh = law_of(trace[roles.A]).draw(next(seeds), old.A.shape)
        A = jnp.where(counts[:, None] > 0, old.A, fresh)
        seen = jnp.ones((1, A.shape[1])) if plain.observed is None else plain.observed

        def update(seed: Array, carry: Pair, k: Array, odds: SlotOdds) -> tuple[Pair, Array]:
            Z, R = carry
            z = carry[0][:, k]
            gains = (dot(R, A[k]) + (z - 0.5) * dot(seen, A[k] ** 2)) / noise**2
            new, count = slots.redraw(
                seed, odds, z.sum(keepdims=True), jnp.array(0), z, gains, Shard(len(z))
            )
            return (Z.at[:, k].set(new), R - seen * jnp.outer(new - z, A[k])), count[0]

        start = (old.Z, gaussian.residual(plain, old))
        process = _process(trace[roles.Z]["fn"])
        (Z, _), overflow = slice_sampler.step(next(seeds), process, counts, start, update)
        values = state.z | {roles.Z: Z.astype(state.z[roles.Z].dtype), roles.A: A}
        new = super().step(state._replace(z=values, rng_key=key), program, data, on_shards)
        return new._replace(tail_mass=jnp.maximum(new.tail_mass, overflow))


def variant(plan: TunedPlan) -> TunedPlan:
    return _GaussianPlan(_FEATURES_ONLY, plan.X, plan.roles, plan.sliced, plan.transposed, False)
