"""A nominal cell shows which of its levels has the largest hidden value (McCulloch and Rossi 1994).

Every level has a hidden value of its own, so their order does not matter. Arrays are levels by
rows, and `groups` gives each level's column. With e the winner's noise and d a loser's shortfall
in the predictor, the cell's probability is the integral of φ(e) ∏ Φ(e + d).
"""

from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import AnyArray, Arrays, Seed, Size, T
from numpyro_ibp.likelihoods.intervals import draw_below, log_cdf, log_pdf

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(6)
_ASIDE = 50.0  # a shortfall at which a level counts for nothing, as the winner itself must


def total(x: AnyArray, groups: np.ndarray, xp: ModuleType = jnp) -> AnyArray:
    if xp is np:
        return np.add.reduceat(x, np.flatnonzero(np.diff(groups, prepend=-1)))
    return jax.ops.segment_sum(x, groups, groups[-1] + 1, indices_are_sorted=True)


def _repeat(count: int, step: Callable[..., T], carry: T, xp: ModuleType) -> T:
    if xp is jnp:
        return lax.fori_loop(0, count, step, carry)
    for turn in range(count):
        carry = step(turn, carry)
    return carry


def _shortfalls(x: AnyArray, predictor: AnyArray, groups: np.ndarray, xp: ModuleType) -> AnyArray:
    """A missing cell has no winner, and all its levels are set aside."""
    loses = (x == 0) & (total(x, groups, xp)[groups] > 0)
    return xp.where(loses, total(x * predictor, groups, xp)[groups] - predictor, _ASIDE)


def _hazard(z: AnyArray, xp: ModuleType) -> AnyArray:
    """φ / Φ, roughly: to within 3% or 0.003."""
    near = xp.exp(log_pdf(z)) * (1 + xp.exp(-1.65 * xp.maximum(z, -1)))
    return xp.where(z > -1, near, (xp.sqrt(z**2 + 7) - 3 * z) / 4 + 0.05 / (1 + z**2))


def _mode(gaps: AnyArray, groups: np.ndarray, xp: ModuleType) -> tuple[AnyArray, AnyArray]:
    """Of the integrand, roughly, and the curvature of its log."""

    def step(_: object, carry: tuple[AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray]:
        z = carry[0][groups] + gaps
        hazard = _hazard(z, xp)
        curvature = 1 + total(xp.clip(hazard * (hazard + z), 0, 1), groups, xp)
        return carry[0] + (total(hazard, groups, xp) - carry[0]) / curvature, curvature

    zero = xp.zeros((groups[-1] + 1, *gaps.shape[1:]), gaps.dtype)
    # Newton's steps. More levels move the mode further out.
    return _repeat(max(int(np.bincount(groups).max()).bit_length(), 2), step, (zero, zero), xp)


def log_prob(
    x: AnyArray, predictor: AnyArray, groups: np.ndarray, xp: ModuleType = jnp
) -> AnyArray:
    """(columns, rows), by Gauss–Hermite quadrature about the mode. It is zero where missing."""
    gaps = _shortfalls(x, predictor, groups, xp)
    mode, curvature = _mode(gaps if xp is np else lax.stop_gradient(gaps), groups, xp)
    nodes = xp.asarray(_NODES)
    logs = xp.asarray(np.log(_WEIGHTS) + _NODES**2 / 2)

    def add(i: Size, found: AnyArray) -> AnyArray:
        noise = mode + nodes[i] / xp.sqrt(curvature)
        losers = total(log_cdf(noise[groups] + gaps, xp), groups, xp)
        return xp.logaddexp(found, logs[i] + log_pdf(noise) + losers)

    return _repeat(len(_NODES), add, 0 * mode - 1e30, xp) - xp.log(curvature) / 2


def probabilities(predictor: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Of every level, by the trapezoid rule over the largest hidden value."""
    top = np.maximum.reduceat(predictor, np.flatnonzero(np.diff(groups, prepend=-1)))[groups]
    found = np.zeros(predictor.shape)
    for largest in np.arange(-3.5, 5, 0.6):
        below = log_cdf(z := top + largest - predictor, np)
        found += np.exp(total(below, groups, np)[groups] - below + log_pdf(z))
    return found / total(found, groups, np)[groups]


def draw(seed: Seed, x: Array, predictor: Array, groups: np.ndarray) -> Array:
    """The hidden values, exactly.

    The log of ∏ Φ(e + d) is concave, so its tangent bounds it, and e is drawn by rejection.
    """
    seeds = rng.stream(seed)
    gaps = _shortfalls(x, predictor, groups, jnp)
    mode = _mode(gaps, groups, jnp)[0]
    below = log_cdf(z := mode[groups] + gaps)
    height = total(below, groups)
    slope = total(jnp.exp(log_pdf(z) - below), groups)

    def attempt(carry: Arrays) -> Arrays:
        i, noise, done = carry
        new = slope + rng.normal(rng.fold(next(seeds), i), slope.shape)
        excess = total(log_cdf(new[groups] + gaps), groups) - height - slope * (new - mode)
        refused = jnp.log(rng.uniform(rng.fold(next(seeds), i), slope.shape)) > excess
        return i + 1, jnp.where(done | refused, noise, new), done | ~refused

    # The bound on the rounds is met only by predictors so vast that rounding spoils the tangent.
    start: Arrays = jnp.array(0), jnp.asarray(mode), jnp.zeros(mode.shape, bool)
    noise = lax.while_loop(lambda x: ~x[2].all() & (x[0] < 1000), attempt, start)[1][groups]
    logs = jnp.log(rng.uniform(next(seeds), x.shape))
    losers = draw_below(logs, noise + gaps, log_cdf(noise + gaps), jnp)
    return predictor + jnp.where(x > 0, noise, losers)
