"""The Markov Indian buffet process (Van Gael, Teh and Ghahramani 2008).

In the finite model each of K slots is a two-state chain, which is off before each sequence. It
switches on with chance a ~ Beta(α / K, 1), and stays on with chance b ~ Beta(γ, δ). If a path goes
cᵢⱼ times from state i to state j, then with a and b integrated out its probability is

    (α / K) B(α / K + c₀₁, c₀₀ + 1) · B(γ + c₁₁, δ + c₁₀) / B(γ, δ).

As K grows, the paths that are ever on become a Poisson process in which each has the rate

    w = α B(c₀₁, c₀₀ + 1) · B(γ + c₁₁, δ + c₁₀) / B(γ, δ).

Those that are first on in row n have the rate α / n in all, so their number is that of the IBP.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Shaped

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import AnyArray, Num, Seed, Shape
from numpyro_ibp.process import density
from numpyro_ibp.process.draws import draw_beta_logits, draw_occupied
from numpyro_ibp.process.odds import SlotOdds, beta_logits
from numpyro_ibp.process.special import as_floats, log_beta

Transitions = Shaped[AnyArray, "*#batch slots 2 2"]  # from the first state to the second


def starts_of(lengths: Sequence[int]) -> np.ndarray:
    """Whether each row is the first of its sequence."""
    starts = np.zeros(sum(lengths), bool)
    starts[np.cumsum(lengths) - lengths] = True
    return starts


def transitions(Z: AnyArray, lengths: Sequence[int]) -> Transitions:
    """Of (..., rows, slots) paths. For probabilities, as if the rows were independent."""
    xp = Z.__array_namespace__()
    lasts = np.cumsum(lengths) - 1
    on = Z.sum(-2)
    kept = (Z[..., :-1, :] * Z[..., 1:, :]).sum(-2)
    kept -= (Z[..., lasts[:-1], :] * Z[..., lasts[:-1] + 1, :]).sum(-2)
    left = on - kept - Z[..., lasts, :].sum(-2)
    counts = xp.stack([sum(lengths) - on - left, on - kept, left, kept], axis=-1)
    return counts.reshape(*on.shape, 2, 2)


def _per_slot(*parameters: Num) -> list[Array]:
    return [x[..., None] for x in as_floats(*parameters)]


def log_staying(counts: Transitions, gamma: Num, delta: Num) -> Array:
    """For each slot, the factor of w that comes from the rows after one in which it is on."""
    gamma, delta = _per_slot(gamma, delta)
    return log_beta(gamma + counts[..., 1, 1], delta + counts[..., 1, 0]) - log_beta(gamma, delta)


def log_rate_kernel(counts: Transitions, num_rows: int, alpha: Num) -> Array:
    """The terms of `log_prob` that involve α."""
    used = (counts[..., 0, 1] > 0).sum(-1)
    normaliser = density.log_normaliser(num_rows, counts.shape[-3], alpha, 1.0, 0.0)
    return used * jnp.log(alpha) - normaliser


@partial(jax.jit, static_argnames="num_rows")
def log_prob(counts: Transitions, num_rows: int, alpha: Num, gamma: Num, delta: Num) -> Array:
    """log P(Z), given at most K features, placed in the K slots at random."""
    onsets, waits = as_floats(counts[..., 0, 1], counts[..., 0, 0])
    switching = jnp.where(onsets > 0, log_beta(jnp.maximum(onsets, 1), waits + 1), 0)
    paths = (switching + log_staying(counts, gamma, delta)).sum(-1)
    return paths + log_rate_kernel(counts, num_rows, alpha) - density.log_placements(onsets)


def slot_odds(
    seed: Seed, counts: Transitions, lengths: Sequence[int], alpha: Num, gamma: Num, delta: Num
) -> SlotOdds:
    """An empty slot gets the chances that it would have if only its last row were on."""
    num_rows = sum(lengths)
    onsets = counts[:, 0, 1]
    on = jnp.stack([jnp.maximum(onsets, 1), gamma + counts[:, 1, 1]])
    off = jnp.stack([counts[:, 0, 0] + (onsets > 0), delta + counts[:, 1, 0]])
    logits, stays = beta_logits(seed, *as_floats(on, off))
    birth = jnp.full(len(counts), jnp.log(alpha / num_rows))
    starts = jnp.zeros(num_rows, bool).at[np.cumsum(lengths) - lengths].set(True)
    return SlotOdds(logits, birth, True, stays=stays, starts=starts)


def entry_odds(Z: Array, lengths: Sequence[int], alpha: Num, gamma: Num, delta: Num) -> Array:
    """The log odds of each entry given the others: of its two steps, given the slot's others."""
    alpha, gamma, delta = (x[..., None] for x in _per_slot(alpha, gamma, delta))
    starts = starts_of(lengths)[:, None]
    followed = ~np.roll(starts, -1, 0)
    before = jnp.roll(Z, 1, -2) * ~starts
    after = jnp.roll(Z, -1, -2)
    counts = transitions(Z, lengths)[..., None, :, :, :]
    empty = counts[..., 0, 1] == 0
    first_onset = alpha / (empty.sum(-1, keepdims=True) + ~empty)

    def step(old: Array | int, new: Array | int) -> Array:
        return jax.nn.one_hot(old, 2)[..., None] * jax.nn.one_hot(new, 2)[..., None, :]

    def log_chance(taken: Array, seen: Array) -> Array:
        off = seen[..., 0, 0] + 1, jnp.where(seen[..., 0, 1] > 0, seen[..., 0, 1], first_onset)
        on = seen[..., 1, 0] + delta, seen[..., 1, 1] + gamma
        totals = off[0] + seen[..., 0, 1], on[0] + on[1]
        terms = (
            taken[..., i, j] * jnp.log(row[j] / totals[i])
            for i, row in enumerate((off, on))
            for j in range(2)
        )
        return sum(terms, jnp.zeros(()))

    def onward(value: Array | int) -> Array:
        return followed[..., None, None] * step(value, after)

    others = counts - step(before, Z) - onward(Z)

    def log_weight(value: int) -> Array:
        into = step(before, value)
        return log_chance(into, others) + log_chance(onward(value), others + into)

    return log_weight(1) - log_weight(0)


@partial(jax.jit, static_argnames=("lengths", "truncation", "shape"))
def draw(
    key: Array,
    lengths: tuple[int, ...],
    truncation: int,
    alpha: Num,
    gamma: Num,
    delta: Num,
    shape: Shape,
) -> Array:
    """A feature that is first on in row n has the chance Beta(1, n) of switching on again."""
    keys = jax.random.split(key, 5)
    chance_key, row_key = keys[3:]
    num_rows = sum(lengths)
    occupied, first = draw_occupied(keys[:3], num_rows, truncation, alpha, 1.0, 0.0, shape)
    gamma, delta, _ = jnp.broadcast_arrays(*_per_slot(gamma, delta), first)
    on = jnp.stack([jnp.ones(first.shape), gamma])
    logits = draw_beta_logits(chance_key, on, jnp.stack([first, delta]), on.shape)

    def step(last: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        n, start = row
        noise = rng.logistic(rng.seed_of(jax.random.fold_in(row_key, n)), first.shape)
        later = jnp.where(last & ~start, logits[1], logits[0]) + noise > 0
        new = occupied & jnp.where(n > first, later, n == first)
        return new, new

    rows = jnp.arange(1, num_rows + 1), jnp.asarray(starts_of(lengths))
    paths = lax.scan(step, jnp.zeros(first.shape, bool), rows)[1]
    return jnp.moveaxis(paths, 0, -2).astype(jnp.int32)
