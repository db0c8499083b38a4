"""The tuned plan: Gibbs on sufficient statistics, for a model built on `GaussianFactors`.

Z, A and the offset have conjugate updates. Every other site is slice-sampled against the model's
own densities, so any prior on them is honoured, with the large sites reduced to sums of squares.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from numpyro_ibp import rng
from numpyro_ibp.checks import is_traced
from numpyro_ibp.infer.matrix_prior import MatrixPrior
from numpyro_ibp.infer.program import (
    Program,
    Trace,
    Values,
    latent_values,
    log_prob,
    neutral_value,
    unconstrain,
    unwrap,
)
from numpyro_ibp.infer.starts import search_slots
from numpyro_ibp.infer.state import IBPGibbsState
from numpyro_ibp.likelihoods import gaussian
from numpyro_ibp.likelihoods.gaussian import Data, Factors, Scales
from numpyro_ibp.samplers import gaussian_gibbs, shrinkage

_SETTLING_SWEEPS = 40


def _scalar(value: Any) -> Array:
    return jnp.ravel(jnp.asarray(value, float))[0]


def _no_hmc() -> tuple[Array, Array]:
    return jnp.array(False), jnp.ones(())


@dataclass(frozen=True)
class TunedPlan:
    """The sites' names, by their roles."""

    name: ClassVar[str] = "tuned"

    X: str
    Z: str
    A: str
    offset: str | None
    sliced: tuple[str, ...]

    @property
    def reason(self) -> str:
        return f"{self.X!r} is GaussianFactors, and its features {self.A!r} have a conjugate prior"

    def observations(self, trace: Trace) -> Array:
        """X, less the offset if that is fixed."""
        site = trace[self.X]
        with jax.ensure_compile_time_eval():
            return jnp.asarray(site["value"] - (0 if self.offset else site["fn"].offset), float)

    def prepare(self, trace: Trace) -> Data:
        X = self.observations(trace)
        with jax.ensure_compile_time_eval():
            complete = not is_traced(X) and not np.isnan(X).any()
            return gaussian.prepare(X, complete=complete, centered=self.offset is not None)

    def state(self, key: Array, program: Program, values: Values) -> IBPGibbsState:
        """A state at the given values, with neutral ones for the other sites."""
        trace = program.trace(values, lambda site: neutral_value(site, 0.0 * values[self.A][0, 0]))
        prior = MatrixPrior.start(trace[self.Z]["fn"], values[self.Z].sum(0))
        zero = jnp.zeros((), float)
        used = (prior.counts > 0).sum()
        return IBPGibbsState(
            latent_values(trace), key, prior.sticks, used, zero, zero, zero, *_no_hmc()
        )

    def init(
        self, key: Array, num_warmup: int, program: Program, given: Values, search: bool
    ) -> IBPGibbsState:
        key, search_key = jax.random.split(key)
        trace = program.trace(given, lambda site: neutral_value(site, jnp.zeros(())))
        values = latent_values(trace)
        if not search or self.Z in given:
            return self.state(key, program, values)
        slots = values[self.Z].shape[1]
        Z, A, offset = search_slots(search_key, self.observations(trace), slots, bool(self.offset))
        values |= {self.Z: Z.astype(int), self.A: A} | (
            {self.offset: offset} if self.offset else {}
        )
        values |= given
        free = tuple(name for name in self.sliced if name not in given)

        def settle(state: IBPGibbsState) -> IBPGibbsState:
            # A first sweep at the wrong noise scale would undo the search.
            trace = program.trace(state.z)
            data = self.prepare(trace)
            error = (gaussian.residual(data, self._factors(state.z, data)) ** 2).sum()
            key, seeds = rng.seeds(state.rng_key, _SETTLING_SWEEPS)

            def sweep(carry: tuple[Values, Any], seed: Array) -> tuple[tuple[Values, Any], None]:
                trace = program.trace(carry[0])
                prior = MatrixPrior(trace[self.Z]["fn"], carry[0][self.Z].sum(0), carry[1])
                trace, prior = self._slice(seed, program, trace, prior, error, data, free)
                return (latent_values(trace), prior.sticks), None

            (z, sticks), _ = lax.scan(sweep, (state.z, state.auxiliary), seeds)
            return state._replace(z=z, auxiliary=sticks, rng_key=key)

        return settle(self.state(key, program, values))

    def step(
        self, state: IBPGibbsState, program: Program, data: Data | None = None
    ) -> IBPGibbsState:
        """One iteration. A caller that traces X may pass its statistics, computed once."""
        key, seeds = rng.seeds(state.rng_key, gaussian_gibbs.NUM_SEEDS + 5)
        trace = program.trace(state.z)
        unknown = data is None and is_traced(self.observations(trace))
        data = self.prepare(trace) if data is None else data
        old = self._factors(state.z, data)
        prior = MatrixPrior(trace[self.Z]["fn"], old.Z.sum(0).astype(int), state.auxiliary)
        odds, scales = prior.odds(seeds[0]), self._scales(trace, data)

        def sweep(data: Data) -> tuple[Factors, Array, Array]:
            return gaussian_gibbs.step(seeds[5:], data, old, prior.counts, scales, odds)

        if unknown:
            complete = data._replace(observed=None)
            whole = (data.row_cells == data.X.shape[1]).all()
            new, counts, error = lax.cond(whole, lambda: sweep(complete), lambda: sweep(data))
        else:
            new, counts, error = sweep(data)
        flip_rate = abs(new.Z - old.Z).mean()
        prior = prior._replace(counts=counts.astype(int))
        if prior.sticks is not None:
            prior, order = prior.redraw_last_stick(seeds[1]).reorder_sticks(seeds[2])
            new = new._replace(Z=new.Z[:, order], A=new.A[order])

        values = state.z | {self.Z: new.Z.astype(state.z[self.Z].dtype), self.A: new.A}
        if self.offset:
            values[self.offset] = new.offset + data.center
        trace = program.trace(values)
        trace, prior = self._slice(seeds[3], program, trace, prior, error, data, self.sliced)
        scales, used = self._scales(trace, data), prior.counts > 0
        A = jnp.where(used[:, None], new.A, scales.feature * rng.normal(seeds[4], new.A.shape))

        log_density = (
            prior.log_density()
            + gaussian.log_density(error, data.row_cells.sum(), scales.noise)
            + gaussian.log_density((A**2).sum(), jnp.array(A.size), scales.feature)
            + self._other_sites(trace)
        )
        z = latent_values(trace) | {self.A: A}
        return IBPGibbsState(
            z, key, prior.sticks, used.sum(), log_density, flip_rate, prior.tail_mass(), *_no_hmc()
        )

    def _factors(self, values: Values, data: Data) -> Factors:
        offset = values[self.offset] - data.center if self.offset else jnp.zeros_like(data.center)
        return Factors(values[self.Z].astype(float), values[self.A], offset)

    def _scales(self, trace: Trace, data: Data) -> Scales:
        noise = _scalar(trace[self.X]["fn"].noise_scale)
        feature = _scalar(unwrap(trace[self.A]["fn"]).scale)
        if self.offset is None:
            return Scales(noise, feature, None, jnp.zeros_like(data.center))
        offset = unwrap(trace[self.offset]["fn"])
        return Scales(noise, feature, _scalar(offset.scale), offset.loc - data.center)

    def _other_sites(self, trace: Trace) -> Array:
        sites = (site for name, site in trace.items() if name not in (self.X, self.Z, self.A))
        return sum((log_prob(site) for site in sites if site["type"] == "sample"), jnp.zeros(()))

    def _slice(
        self,
        seed: Array,
        program: Program,
        trace: Trace,
        prior: MatrixPrior,
        error: Array,
        data: Data,
        names: tuple[str, ...],
    ) -> tuple[Trace, MatrixPrior]:
        """Redraw the named sites, with the features of empty slots integrated out."""
        if not names:
            return trace, prior
        values, old = latent_values(trace), self._scales(trace, data)
        used, A = prior.counts > 0, values[self.A]
        size, entries = jnp.where(used, (A**2).sum(1), 0).sum(), used.sum() * A.shape[1]
        cells = data.row_cells.sum()
        start, unravel = ravel_pytree({name: unconstrain(trace[name]) for name in names})

        def log_density(x: Array) -> Array:
            trace, jacobian = program.constrain(values, unravel(x))
            new = self._scales(trace, data)
            return (
                prior.log_kernel(trace[self.Z]["fn"])
                + gaussian.log_density_change(error, cells, old.noise, new.noise)
                + gaussian.log_density_change(size, entries, old.feature, new.feature)
                + self._other_sites(trace)
                + jacobian
            )

        trace, _ = program.constrain(values, unravel(shrinkage.sweep(seed, log_density, start)))
        return trace, prior.move_to(trace[self.Z]["fn"])
