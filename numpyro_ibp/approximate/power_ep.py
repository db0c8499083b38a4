"""Power expectation propagation for the finite linear-Gaussian model.

Each observed cell is a factor, with a Bernoulli site for each entry of its row of Z and a Gaussian
site for each entry of its column of A. To update one slot's sites, the other slots' sum is taken
as Gaussian with their cavity moments. A power of 1 is EP, and the limit at 0 is mean field.
Non-negative features, as in Ding, Qi, Xiang, Molloy and Li (2010), add a step function on each
entry of A, whose site matches the moments of a truncated Gaussian.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtr
from jax.scipy.stats import norm
from jaxtyping import Float

from numpyro_ibp.approximate.problem import Beliefs, Problem, rescaled
from numpyro_ibp.core.axes import Arrays, ByColumn, ByRow, Numbers, Pair, Scalar
from numpyro_ibp.likelihoods.cells import dot

_DAMPING = 0.5  # a slot's sites all move at once, and whole steps could overshoot


class Sites(NamedTuple):
    """Natural parameters, of one slot or of all along a first axis."""

    logit: Float[Array, "... rows columns"]
    precision: Float[Array, "... rows columns"]
    shift: Float[Array, "... rows columns"]


class State(NamedTuple):
    beliefs: Beliefs
    sites: Sites


@jax.jit
def init(problem: Problem, beliefs: Beliefs) -> State:
    """The sites that mean field would give these beliefs."""
    probs = beliefs.probs.T[..., None]
    mean, variance = (x[:, None] for x in beliefs[1:3])
    target = problem.X - dot(beliefs.probs, beliefs.mean) + probs * mean
    weight = problem.observed / beliefs.noise**2
    logit = weight * (target * mean - (mean**2 + variance) / 2)
    return State(beliefs, Sites(logit, weight * probs, weight * probs * target))


def positive_moments(mean: Numbers, variance: Numbers) -> Pair:
    """The mean and variance of a Gaussian given that it is positive."""
    t = lax.rsqrt(variance) * mean
    near = jnp.maximum(t, -2)
    far = jnp.maximum(-t, 2)
    hazard = norm.pdf(near) / ndtr(near)
    # Below −2 both formulas cancel. Laplace's continued fraction does not, and 40 terms settle it.
    rest = lax.fori_loop(0, 40, lambda i, rest: (41 - i) / (far + rest), jnp.zeros_like(t))
    gap = 1 / (far + rest)
    first = jnp.where(t > -2, near + hazard, gap)
    second = jnp.where(t > -2, 1 - hazard * (near + hazard), gap * (rest - gap))
    return first * jnp.sqrt(variance), second * variance


@partial(jax.jit, static_argnames=("nonnegative", "learn"), donate_argnames="state")
def step(
    problem: Problem, state: State, power: Scalar, nonnegative: bool = False, learn: bool = False
) -> State:
    """Each slot in turn, all its sites at once."""
    beliefs, sites = state
    X = problem.X
    observed = problem.observed
    slots = problem.slots_of(beliefs.probs).shape[1]
    a = problem.alpha * problem.beta / slots
    b = problem.beta
    prior_precision = 1 / problem.prior_variance(beliefs)
    noise = beliefs.noise**2 / power

    def marginals(k: Array, own: Sites) -> tuple[ByRow, ByColumn, ByColumn]:
        # The weight's sites are the other rows' expected counts.
        probs = beliefs.probs[:, k]
        others = jnp.clip(probs.sum() - probs, 0, len(X) - 1)
        logit = jnp.log((a + others) / (b + (len(X) - 1 - others))) + own.logit.sum(1)
        variance = 1 / (prior_precision[k] + own.precision.sum(0))
        moments = own.shift.sum(0) * variance, variance
        if nonnegative:
            moments = lax.cond(k < slots, positive_moments, lambda *same: same, *moments)
        return jnp.where(k < slots, logit, jnp.inf), *moments

    def cavity(k: Array, sites: Sites) -> tuple[Sites, Arrays, Pair]:
        """Slot k's sites, its cavity, and the mean and variance that it adds to each cell."""
        own = Sites(*(x[k] for x in sites))
        logit, mean, variance = marginals(k, own)
        logit = logit[:, None] - power * own.logit
        variance = 1 / jnp.maximum(1 / variance - power * own.precision, prior_precision[k])
        mean = mean + variance * power * (own.precision * mean - own.shift)
        on = jax.nn.sigmoid(logit)
        return own, (logit, mean, variance), (on * mean, on * (variance + (1 - on) * mean**2))

    def add(k: Array, totals: Pair, sites: Sites) -> Pair:
        return jax.tree.map(jnp.add, totals, cavity(k, sites)[2])

    def visit(k: Array, carry: tuple[Sites, Pair]) -> tuple[Sites, Pair]:
        sites, totals = carry
        own, (logit, mean, variance), part = cavity(k, sites)
        rest = totals[0] - part[0], jnp.maximum(totals[1] - part[1], 0)
        y = X - rest[0]
        off = noise + rest[1]
        on = off + variance
        gain = (y**2 / off - (y - mean) ** 2 / on - jnp.log1p(variance / off)) / 2
        held = jax.nn.sigmoid(logit + gain)
        slope = (y - mean) / on
        # A site of negative precision could make q improper, so it matches the mean alone.
        curvature = held * jnp.maximum(1 / on - (1 - held) * slope**2, 0)
        left = jnp.maximum(1 - variance * curvature, off / on)
        new = gain, curvature / left, (held * slope + mean * curvature) / left
        moved = (x + _DAMPING * (observed * y / power - x) for x, y in zip(own, new, strict=True))
        sites = jax.tree.map(lambda every, x: every.at[k].set(x), sites, Sites(*moved))
        return sites, add(k, rest, sites)

    size = len(beliefs.mean)
    zero = jnp.zeros_like(X)
    totals = lax.fori_loop(0, size, partial(add, sites=sites), (zero, zero))
    sites, (fitted, fitted_variance) = lax.fori_loop(0, size, visit, (sites, totals))
    logits, mean, variance = lax.map(lambda x: marginals(*x), (jnp.arange(size), sites))
    beliefs = beliefs._replace(probs=jax.nn.sigmoid(logits.T), mean=mean, variance=variance)
    if learn:
        share = noise / (noise + fitted_variance)
        error = observed * ((share * (X - fitted)) ** 2 + share * fitted_variance)
        beliefs = rescaled(problem, beliefs, error.sum(1).sum())
    return State(beliefs, sites)
