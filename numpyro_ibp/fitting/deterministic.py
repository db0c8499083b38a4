"""`fit`'s deterministic methods for the Gaussian template: "map" and "ep".

Each refines a search's start into independent marginals, from which the chain is then drawn. The
scales and the prior's own sites are point estimates.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from scipy import optimize

from numpyro_ibp.approximate import beam_search, power_ep
from numpyro_ibp.approximate.power_ep import State
from numpyro_ibp.approximate.problem import Beliefs, Problem, update_features
from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import AnyArray
from numpyro_ibp.core.memory import check_memory
from numpyro_ibp.distributions import BinaryMatrix
from numpyro_ibp.distributions.counted import Counted
from numpyro_ibp.families.base import law_of
from numpyro_ibp.families.normal import NOISE_FLOOR
from numpyro_ibp.fitting import approximate
from numpyro_ibp.fitting.approximate import Record, Shared, Task
from numpyro_ibp.likelihoods.cells import dot
from numpyro_ibp.likelihoods.conjugate import Normal
from numpyro_ibp.likelihoods.gaussian import Scales
from numpyro_ibp.process.odds import SlotOdds
from numpyro_ibp.results.draws import Chain
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import Values

# The template's sites that the methods themselves estimate.
_OWN = ("Z", "A", "offset", "noise_scale", "feature_scale")
_TOLERANCE = 1e-4  # at unit scale, and so as fine as the least noise

# (problem, start, Z's prior) -> the result
Refine = Callable[[Problem, Beliefs, BinaryMatrix], Beliefs]


class _Template(Shared):
    """What the methods ask of the Gaussian template itself."""

    @partial(jax.jit, static_argnums=0)
    def _origin(self, X: Array, values: Values) -> Values:
        zero = 0 * values["noise_scale"]
        trace = self.program(X).trace(values, lambda site: sites.neutral_value(site, zero))
        return {k: sites.unconstrain(trace[k]) for k in sites.latent_values(trace) if k not in _OWN}

    @partial(jax.jit, static_argnums=0)
    @partial(jax.value_and_grad, argnums=1, has_aux=True)
    def _energy(
        self, free: Values, X: Array, values: Values
    ) -> tuple[Array, tuple[Values, BinaryMatrix, Array]]:
        trace, total = self.program(X).constrain(values, free)
        prior = Counted(trace["Z"]["fn"], values["Z"].sum(0))
        total += prior.log_kernel(prior.fn) + sum(sites.log_prob(trace[name]) for name in free)
        others = {name: trace[name]["value"] for name in free}
        return -total, (others, trace["Z"]["fn"], cast(Normal, law_of(trace["offset"])).scale)

    def best_prior(
        self, X: Array, values: Mapping[str, AnyArray]
    ) -> tuple[Values, BinaryMatrix, Array]:
        """The prior's own sites at their mode given Z, Z's law there, and the offset's scale."""
        point, unravel = ravel_pytree(self._origin(X, values))

        def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
            (value, _), slopes = self._energy(unravel(jnp.asarray(x, point.dtype)), X, values)
            return float(value), np.asarray(ravel_pytree(slopes)[0], float)

        if point.size:
            best = optimize.minimize(objective, point, jac=True, bounds=[(-12, 12)] * point.size)
            point = best.x.astype(point.dtype)
        return self._energy(unravel(point), X, values)[0][1]

    @partial(jax.jit, static_argnums=(0, 1))
    def draw(
        self, nonnegative: bool, seed: Array, X: Array, beliefs: Beliefs, others: Values
    ) -> Record:
        probs, mean, variance, noise, feature = beliefs
        program = self.program(X)
        seeds = rng.stream(seed)
        Z = (rng.uniform(next(seeds), probs.shape) < probs)[:, :-1].astype(int)
        A = mean + jnp.sqrt(variance) * rng.normal(next(seeds), mean.shape)
        if nonnegative:  # a gamma law has the same two moments, and keeps the sign
            logs = rng.log_gamma(next(seeds), mean[:-1] ** 2 / variance[:-1])
            A = A.at[:-1].set(jnp.exp(logs) * variance[:-1] / mean[:-1])
        scales = {
            "noise_scale": jnp.clip(noise, 1.01 * NOISE_FLOOR, 2.99),
            "feature_scale": feature,
        }
        values = others | scales | {"Z": Z, "A": A[:-1], "offset": A[-1]}
        numbers, rest = approximate.record(self.plan, program, values)
        numbers["tail_mass"] = Counted(program.trace(values)["Z"]["fn"], Z.sum(0)).tail_mass()
        return {name: x for name, x in numbers.items() if name not in values}, rest


def _chains(task: Task, refine: Refine, nonnegative: bool = False) -> list[Chain]:
    job = task.job
    generator = task.generator
    template = _Template.of(job, task.truncation)[0]
    X = jnp.asarray(job.X)
    cells = jnp.asarray(np.nan_to_num(job.X))
    observed = jnp.asarray(~np.isnan(job.X), float)

    def run(values: dict[str, np.ndarray]) -> Chain:
        values["noise_scale"] = np.clip(values["noise_scale"], 2 * NOISE_FLOOR, 2.99)
        _, fn, offset_scale = template.best_prior(X, values)
        alpha = fn.alpha
        beta = getattr(fn, "beta", 1.0)
        problem = Problem(cells, observed, alpha, beta, offset_scale, NOISE_FLOOR)
        beliefs = refine(problem, _start(problem, values, nonnegative), fn)
        held = np.asarray(beliefs.probs[:, :-1] > 0.5, values["Z"].dtype)
        others = template.best_prior(X, values | {"Z": held})[0]
        seeds = generator.integers(2**32, size=(task.num_samples, 2), dtype=np.uint32)
        draws = (template.draw(nonnegative, seed, X, beliefs, others) for seed in seeds)
        return task.collect(draws)

    return list(map(run, task.starts()))


def _start(problem: Problem, values: dict[str, np.ndarray], nonnegative: bool) -> Beliefs:
    used = np.count_nonzero(values["Z"], axis=0) > 0
    Z = values["Z"].astype(bool)
    A = values["A"] * used[:, None]
    offset = values["offset"]
    if nonnegative:
        flip = A.sum(1) < 0
        Z = Z ^ flip
        offset = offset + flip @ A
        A = np.where(flip[:, None], -A, A)
    noise = values["noise_scale"]
    feature = np.maximum(values["feature_scale"], NOISE_FLOOR)
    probs = jnp.asarray(np.column_stack([Z, np.ones(len(Z))]), float)
    mean = jnp.asarray(np.vstack([A, offset]), float)
    beliefs = Beliefs(probs, mean, mean, jnp.asarray(noise), jnp.asarray(feature))
    precision = dot(probs.T, problem.observed) / noise**2 + 1 / problem.prior_variance(beliefs)
    return beliefs._replace(variance=1 / precision)


def _iterate(step: Callable[[State], State], state: State, task: Task) -> State:
    """Until the beliefs settle, or for as many steps as the warm-up has."""
    for done in range(task.num_warmup):
        old = [np.array(x) for x in state.beliefs]
        state = step(state)
        pairs = zip(old, state.beliefs, strict=True)
        if max(abs(x - np.asarray(y)).max() for x, y in pairs) < _TOLERANCE:
            task.progress(task.num_warmup - done)
            break
        task.progress(1)
    return state


def expectation_propagation(
    task: Task, power: float = 0.5, nonnegative: bool = False
) -> list[Chain]:
    check_memory(
        f'method="ep" on X of shape {task.job.X.shape} with {task.truncation} slots',
        6 * task.job.X.nbytes * task.truncation,
        'It keeps three numbers for each cell and slot. Use method="variational".',
        task.job.max_memory,
    )

    def refine(problem: Problem, beliefs: Beliefs, _: BinaryMatrix) -> Beliefs:
        step = partial(power_ep.step, problem, power=power, nonnegative=nonnegative, learn=True)
        return _iterate(step, step(power_ep.init(problem, beliefs)), task).beliefs

    return _chains(task, refine, nonnegative)


def most_probable(task: Task, beam_width: int = 10) -> list[Chain]:
    def refine(problem: Problem, beliefs: Beliefs, fn: BinaryMatrix) -> Beliefs:
        odds = _odds(fn, jnp.zeros(task.truncation))
        for done in range(task.num_warmup):
            X = jnp.where(problem.observed > 0, problem.X, dot(beliefs.probs, beliefs.mean))
            scales = Scales(beliefs.noise, beliefs.feature, problem.offset_scale, jnp.zeros(()))
            Z, gain = beam_search.step(
                X, problem.observed, beliefs.probs[:, :-1], scales, odds, beam_width
            )
            beliefs = beliefs._replace(probs=beliefs.probs.at[:, :-1].set(Z))
            for _ in range(20):
                beliefs = update_features(problem, beliefs)
            if gain < 0.01:
                task.progress(task.num_warmup - done)
                break
            task.progress(1)
        return beliefs

    return _chains(task, refine)


@jax.jit
def _odds(fn: BinaryMatrix, counts: Array) -> SlotOdds:
    odds = Counted(fn, counts).odds(jnp.zeros(2, jnp.uint32))
    return odds._replace(logits=counts)  # the search integrates the weights out
