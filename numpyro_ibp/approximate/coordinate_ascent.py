"""Mean-field inference for the linear-Gaussian model (Doshi-Velez, Miller, Van Gael and Teh 2009).

q is a Beta for each weight or stick, a Gaussian for each entry of A and a Bernoulli for each entry
of Z. Every update maximises the bound in its own coordinates. On a minibatch the updates of A and
the weights become steps of the natural gradient (Hoffman, Blei, Wang and Paisley 2013).
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import digamma, entr
from jaxtyping import Float

from numpyro_ibp.approximate.problem import Beliefs, Problem, rescaled
from numpyro_ibp.core.axes import Arrays, ByCell, Pair, Scalar
from numpyro_ibp.likelihoods.cells import dot
from numpyro_ibp.process.special import log_beta

Shapes = Float[Array, "2 weights"]  # of each weight's or stick's Beta; the offset's slot has none


class State(NamedTuple):
    beliefs: Beliefs
    shapes: Shapes


@jax.jit
def init(problem: Problem, beliefs: Beliefs) -> State:
    counts = problem.slots_of(beliefs.probs).sum(0)
    rows = len(problem.X)
    shapes = jnp.ones((2, len(counts)))  # the sticks' depend on each other, so they are iterated
    shapes = lax.fori_loop(0, 20, lambda _, x: _best_shapes(problem, x, counts, rows), shapes)
    return State(beliefs, shapes)


def _stick_terms(shapes: Shapes) -> Array:
    """E log of the chance that stick i is the first to fail. A weight is a product of sticks."""
    kept, broken = digamma(shapes) - digamma(shapes.sum(0))
    return broken + kept.cumsum() - kept


def _expected_logs(problem: Problem, shapes: Shapes) -> Pair:
    """E log π and E log(1 − π); for sticks, the paper's multinomial bound on the second."""
    on, off = digamma(shapes) - digamma(shapes.sum(0))
    return (on.cumsum(), lax.cumlogsumexp(_stick_terms(shapes))) if problem.sticks else (on, off)


def _prior_shapes(problem: Problem, slots: int) -> Array:
    alpha = problem.alpha
    beta = problem.beta
    return jnp.array([alpha, 1.0] if problem.sticks else [alpha * beta / slots, beta])[:, None]


def _best_shapes(problem: Problem, shapes: Shapes, counts: Array, rows: int) -> Shapes:
    ones = counts
    zeros = jnp.maximum(rows - counts, 0)
    if problem.sticks:
        terms = _stick_terms(shapes)
        earlier = jnp.tri(len(counts), dtype=bool)
        blame = jnp.exp(jnp.where(earlier, terms - lax.cumlogsumexp(terms)[:, None], -jnp.inf))
        zeros = dot(zeros, blame)
        ones = lax.cumsum(counts + jnp.append(zeros[1:], 0), reverse=True)
    return _prior_shapes(problem, len(counts)) + jnp.stack([ones, zeros])


def _residual(problem: Problem, beliefs: Beliefs) -> ByCell:
    return problem.observed * (problem.X - dot(beliefs.probs, beliefs.mean))


def _expected_error(problem: Problem, beliefs: Beliefs) -> Array:
    probs, mean, variance = beliefs[:3]
    variances = dot(probs.T, problem.observed) * variance
    variances += dot((probs * (1 - probs)).T, problem.observed) * mean**2
    return (_residual(problem, beliefs) ** 2).sum(1).sum() + variances.sum()


@jax.jit
def update_assignments(problem: Problem, state: State) -> State:
    """Each slot in turn, all rows at once."""
    beliefs = state.beliefs
    on, off = _expected_logs(problem, state.shapes)
    mean = beliefs.mean
    observed = problem.observed
    squares = dot(mean**2, observed.T)
    seconds = dot(mean**2 + beliefs.variance, observed.T)

    def visit(R: Array, slot: Arrays) -> Pair:
        old, feature, square, second, logit = slot
        gain = dot(R, feature) + old * square - second / 2
        new = jax.nn.sigmoid(logit + gain / beliefs.noise**2)
        return R - observed * jnp.outer(new - old, feature), new

    logits = on - off if problem.offset_scale is None else jnp.append(on - off, jnp.inf)
    slots = beliefs.probs.T, mean, squares, seconds, logits
    probs = lax.scan(visit, _residual(problem, beliefs), slots)[1].T
    return state._replace(beliefs=beliefs._replace(probs=probs))


@partial(jax.jit, static_argnames="learn")
def update_features(
    problem: Problem, beliefs: Beliefs, learn: bool, copies: Scalar = 1.0, rate: Scalar = 1.0
) -> Beliefs:
    """Each feature in turn, and then the two scales if they are learned.

    Each row stands for `copies` rows, and the natural parameters move by the share `rate`.
    """
    observed = problem.observed
    weight = copies / beliefs.noise**2
    held = weight * dot(beliefs.probs.T, observed)
    best = held + problem.prior_variance(beliefs) ** -1
    precision = (1 - rate) / beliefs.variance + rate * best
    # What the residual's own product adds, at the old mean, to the slope of the bound.
    pull = (weight * dot((beliefs.probs**2).T, observed) - best) * beliefs.mean

    def visit(carry: Arrays, slot: Arrays) -> tuple[Arrays, Array]:
        R = carry[0] - observed * jnp.outer(carry[1], carry[2])  # the last slot's change
        probs, pull, precision = slot
        step = rate * (weight * dot(probs, R) + pull) / precision
        return (R, probs, step), step

    start: Arrays = _residual(problem, beliefs), beliefs.probs[:, 0], 0 * pull[0]
    steps = lax.scan(visit, start, (beliefs.probs.T, pull, precision))[1]
    new = beliefs._replace(mean=beliefs.mean + steps, variance=1 / precision)
    return rescaled(problem, new, _expected_error(problem, new), rate) if learn else new


@partial(jax.jit, static_argnames="learn")
def step(problem: Problem, state: State, learn: bool = False) -> State:
    """One pass over all the rows, which cannot lower the bound."""
    state = state._replace(beliefs=update_features(problem, state.beliefs, learn))
    beliefs, shapes = update_assignments(problem, state)
    counts = problem.slots_of(beliefs.probs).sum(0)
    return State(beliefs, _best_shapes(problem, shapes, counts, len(problem.X)))


@partial(jax.jit, static_argnames="learn", donate_argnames="state")
def minibatch_step(
    problem: Problem, state: State, rows: Array, rate: Scalar, learn: bool = False
) -> State:
    """A step on some distinct rows, whose cost does not depend on how many others there are."""
    batch = problem._replace(X=problem.X[rows], observed=problem.observed[rows])
    local = state._replace(beliefs=state.beliefs._replace(probs=state.beliefs.probs[rows]))
    copies = len(problem.X) / len(rows)
    beliefs = update_features(batch, update_assignments(batch, local).beliefs, learn, copies, rate)
    counts = copies * problem.slots_of(beliefs.probs).sum(0)
    best = _best_shapes(problem, state.shapes, counts, len(problem.X))
    beliefs = beliefs._replace(probs=state.beliefs.probs.at[rows].set(beliefs.probs))
    return State(beliefs, state.shapes + rate * (best - state.shapes))


@jax.jit
def bound(problem: Problem, state: State) -> Array:
    """The lower bound on the log evidence of the finite or the truncated stick-breaking model."""
    beliefs, shapes = state
    probs = problem.slots_of(state.beliefs.probs)
    on, off = _expected_logs(problem, shapes)
    assignments = (probs * on + (1 - probs) * off + entr(probs) + entr(1 - probs)).sum()

    prior = _prior_shapes(problem, len(on))
    logs = digamma(shapes) - digamma(shapes.sum(0))
    weights = (log_beta(*shapes) - log_beta(*prior) + ((prior - shapes) * logs).sum(0)).sum()

    variance = problem.prior_variance(beliefs)
    ratio = beliefs.variance / variance
    features = (1 + jnp.log(ratio) - ratio - beliefs.mean**2 / variance).sum() / 2

    constant = problem.observed.sum() * jnp.log(math.sqrt(2 * math.pi) * beliefs.noise)
    fit = -constant - _expected_error(problem, beliefs) / (2 * beliefs.noise**2)
    return fit + assignments + weights + features
