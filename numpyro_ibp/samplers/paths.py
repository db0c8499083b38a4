"""The whole path of one slot or of a pair, by forward filtering and backward sampling."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Shaped

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import ByRow, Pair, Seed
from numpyro_ibp.process import filtering

ByState = Float[Array, "states rows"]
Moves = Float[Array, "states states"]


def moves_of(logit: Array, stay: Array) -> Float[Array, "2 2"]:
    """One slot's chance of each transition, from the log odds of switching on and of staying on."""
    return jax.nn.sigmoid(jnp.stack([logit, stay])[:, None] * jnp.array([-1, 1]))


def _filter_in_turn(likelihoods: ByState, moves: Moves, starts: ByRow) -> ByState:
    def step(last: Array, row: Pair) -> Pair:
        likelihood, start = row
        onward = sum(x * move for x, move in zip(last, moves, strict=True))
        new = jnp.where(start, moves[0], onward) * likelihood
        new /= sum(new)
        return new, new

    return lax.scan(step, moves[0], (likelihoods.T, starts))[1].T


def _filter_at_once(likelihoods: ByState, moves: Moves, starts: ByRow) -> ByState:
    steps = filtering.steps(likelihoods, moves, starts)
    return lax.associative_scan(filtering.product, steps, axis=2)[0]


def _follow_in_turn(choices: Shaped[Array, "states rows"]) -> ByRow:
    def step(following: Array, row: Array) -> Pair:
        return row[following], row[following]

    return lax.scan(step, choices[0, -1], choices.T, reverse=True)[1]


def _follow_at_once(choices: Shaped[Array, "states rows"]) -> ByRow:
    def compose(later: Array, earlier: Array) -> Array:
        return jnp.take_along_axis(earlier, later, axis=0)

    return lax.associative_scan(compose, choices, reverse=True, axis=1)[0]


def draw(seed: Seed, gains: ByState, moves: Moves, starts: ByRow) -> ByRow:
    """The state in each row, given each state's log likelihood there.

    A CPU runs a loop over the rows as one kernel, in a fraction of an associative scan's time.
    """
    likelihoods = filtering.emissions(gains)
    filtered = lax.platform_dependent(
        likelihoods, moves, starts, cpu=_filter_in_turn, default=_filter_at_once
    )
    # What each row would choose, for each state of the next. The first row starts a sequence.
    weights = filtered[:, None] * jnp.where(jnp.roll(starts, -1), 1, moves[..., None])
    level = rng.uniform(seed, starts.shape) * sum(weights)
    choices = sum(1 * (sum(weights[:i]) < level) for i in range(1, len(moves)))
    return lax.platform_dependent(choices, cpu=_follow_in_turn, default=_follow_at_once)
