"""`SliceSampler` for any model, and its form for the Gaussian template."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from numpyro.infer import HMC

from numpyro_ibp import rng
from numpyro_ibp.distributions import IBP
from numpyro_ibp.infer.analysis import DiscreteSite, Structure, analyse
from numpyro_ibp.infer.collapsed import prior_of
from numpyro_ibp.infer.families.base import Conditions, law_of
from numpyro_ibp.infer.families.gaussian import Gaussian, factors_of, scales_of, state_of
from numpyro_ibp.infer.general import GeneralPlan
from numpyro_ibp.infer.kernel import IBPGibbs
from numpyro_ibp.infer.program import Program, Values
from numpyro_ibp.infer.state import IBPGibbsState
from numpyro_ibp.infer.terms import all_terms, row_terms
from numpyro_ibp.infer.tuned import Spreader, TunedPlan, in_one_piece
from numpyro_ibp.likelihoods import gaussian
from numpyro_ibp.likelihoods.cells import dot
from numpyro_ibp.samplers import discrete, slice_sampler, slots
from numpyro_ibp.samplers.slots import SlotOdds
from numpyro_ibp.shard import Shard


class SliceState(NamedTuple):
    """The fields of `IBPGibbsState`, and one more."""

    z: dict[str, Array]
    rng_key: Array
    auxiliary: Any
    num_features: Array
    log_density: Array
    log_likelihood: Array
    flip_rate: Array
    tail_mass: Array
    diverging: Array
    accept_prob: Array
    overflow: Array  # whether the slice needed more slots than there are, so that Z stayed put


def _process(fn: IBP) -> slice_sampler.Process:
    return slice_sampler.Process(fn.num_rows, fn.alpha, fn.beta, fn.discount)


def _sweep(
    seed: Array, program: Program, values: Values, site: DiscreteSite
) -> tuple[Array, Array]:
    def update(seed: Array, Z: Array, k: Array, odds: SlotOdds) -> tuple[Array, Array]:
        def terms(slot: Array) -> Array:
            trace = program.trace(values | {site.name: Z.at[:, k].set(slot[:, 0])})
            if site.row_axes is None:
                return all_terms(trace, site.terms)
            return jnp.zeros(len(Z)) + row_terms(trace, site.row_axes)

        redraw = discrete.by_entries if site.row_axes is None else discrete.by_rows
        new = redraw(seed, Z[:, k, None], 1 - Z[:, k, None], terms, odds)[:, 0]
        return Z.at[:, k].set(new), new.sum()

    Z, fn = values[site.name], program.trace(values)[site.name]["fn"]
    return slice_sampler.step(seed, _process(fn), Z.sum(0), Z, update)


class _Plan(GeneralPlan):
    def __init__(self, structure: Structure, kernel: HMC, sliced: list[DiscreteSite]) -> None:
        super().__init__(structure, kernel, "")
        self.name, self.reason = "slice", "; ".join(site.reason for site in structure.discrete)
        # The general plan for the other sites. It shares this one's continuous kernel.
        self._sliced, self._rest = sliced, copy.copy(self)
        others = tuple(site for site in structure.discrete if site not in sliced)
        self._rest._structure = structure._replace(discrete=others)

    def init(self, *args: Any, **kwargs: Any) -> Any:
        return SliceState(**super().init(*args, **kwargs)._asdict(), overflow=jnp.array(False))

    def step(self, state: Any, program: Program) -> Any:
        key, seed = rng.split(state.rng_key)
        values, overflow = dict(state.z), jnp.array(False)
        for i, site in enumerate(self._sliced):
            values[site.name], full = _sweep(rng.fold(seed, i), program, values, site)
            overflow |= full
        new = GeneralPlan.step(self._rest, state._replace(z=values, rng_key=key), program)
        flips = [(new.z[name] != state.z[name]).ravel() for name in self._structure.matrices]
        new = new._replace(flip_rate=jnp.concatenate(flips).mean(dtype=float))
        return SliceState(**new._asdict(), overflow=overflow)


class SliceSampler(IBPGibbs):
    """The stick-breaking slice sampler, for `numpyro.infer.MCMC`. It needs no conjugacy.

    Each iteration visits only the features above a random level, so the truncation is a buffer.
    The extra field `overflow` marks the iterations at which it was too small and Z stayed put. The
    chain is exact all the same; if that is more than a few in a hundred, raise the truncation.

    :param model: a NumPyro model with an `IBP` site, or a `NUTS` or `HMC` kernel on one, which
        then samples its continuous sites.
    :param search: start from the result of a search for the features.
    """

    default_fields = ("z", "diverging", "overflow")  # type: ignore[assignment]

    def _choose(self, program: Program) -> _Plan:
        structure = analyse(program)
        sliced = [s for s in structure.discrete if s.counted and prior_of(program, s.name) is IBP]
        if not sliced:
            raise ValueError(
                "SliceSampler needs a latent IBP site that is not batched, masked or scaled. The "
                "other priors have finitely many weights, so there is nothing to slice: use "
                "IBPGibbs."
            )
        return _Plan(structure, self._inner, sliced)

    def get_diagnostics_str(self, state: Any) -> str:
        return super().get_diagnostics_str(state) + ", too few slots" * bool(state.overflow)


class _FeaturesOnly(Gaussian):
    def sweep(
        self, seed: Array, data: Any, state: Values, counts: Array, given: Conditions
    ) -> tuple[Values, Array, Any]:
        plain, scales = data.data, scales_of(data.data, given)
        new = gaussian.draw_features(seed, plain, factors_of(plain, state), scales, given.shard)
        state = state_of(plain, state, new)
        return state, counts, self.summarise(data, state, given.spread, given.shard)


@dataclass(frozen=True)
class _GaussianPlan(TunedPlan):
    """Slices Z, and draws A from its conditional. An overflow counts as a tail mass of 1."""

    def step(
        self,
        state: IBPGibbsState,
        program: Program,
        data: Any = None,
        spreader: Spreader = in_one_piece,
    ) -> IBPGibbsState:
        key, seed = rng.split(state.rng_key)
        seeds = rng.stream(seed)
        roles, trace = self.roles, program.trace(state.z)
        plain = (self.family.prepare(self._inputs(trace)) if data is None else data).data
        old = factors_of(plain, self._parts(state.z))
        counts, noise = old.Z.sum(0), self._spread(trace)
        A = jnp.where(
            counts[:, None] > 0, old.A, law_of(trace[roles.A]).draw(next(seeds), old.A.shape)
        )
        seen = jnp.ones((1, A.shape[1])) if plain.observed is None else plain.observed

        def update(seed: Array, carry: Any, k: Array, odds: SlotOdds) -> tuple[Any, Array]:
            (Z, R), z = carry, carry[0][:, k]
            gains = (dot(R, A[k]) + (z - 0.5) * dot(seen, A[k] ** 2)) / noise**2
            new, count = slots.redraw(
                seed, odds, z.sum(keepdims=True), jnp.array(0), z, gains, Shard(len(z))
            )
            return (Z.at[:, k].set(new), R - seen * jnp.outer(new - z, A[k])), count[0]

        start, process = (old.Z, gaussian.residual(plain, old)), _process(trace[roles.Z]["fn"])
        (Z, _), overflow = slice_sampler.step(next(seeds), process, counts, start, update)
        values = state.z | {roles.Z: Z.astype(state.z[roles.Z].dtype), roles.A: A}
        new = super().step(state._replace(z=values, rng_key=key), program, data, spreader)
        return new._replace(tail_mass=jnp.maximum(new.tail_mass, overflow))


def variant(plan: TunedPlan) -> TunedPlan:
    return _GaussianPlan(_FeaturesOnly(), plan.roles, plan.sliced)
