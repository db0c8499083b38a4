"""The slice sampler of Teh, Görür and Ghahramani (2007), in its semi-ordered form.

The features in use get weights μ, and a slice level s is drawn below the least of them, μ*. Only
the finitely many unused features with μ > s can then be taken up, and they go into free slots. If
they do not fit, Z stays as it is. That is exact: no update of Z changes how many lie above s.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.nn import log_sigmoid

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import Arrays, BySlot, Numbers, Pair, Seed, T
from numpyro_ibp.process.odds import SlotOdds, ibp
from numpyro_ibp.process.special import as_floats, logit_from_log, logrel

Update = Callable[[Seed, T, Array, SlotOdds], tuple[T, Array]]


class Process(NamedTuple):
    num_rows: int
    alpha: Numbers
    beta: Numbers
    discount: Numbers


def _unused(seed: Seed, process: Process, level: Array, room: Array, size: int) -> Pair:
    """The log weights of the unused features above the level, and how many: at most room + 1.

    They are a Poisson process of intensity c μ^(−1−σ) (1 − μ)^(N+β+σ−1). Breaking sticks gives the
    process without its last factor, in decreasing order, and that factor thins it.
    """
    alpha, beta, discount = as_floats(*process[1:])
    log_ratio = lax.lgamma(1 + beta) - lax.lgamma(1 - discount) - lax.lgamma(beta + discount)
    c = alpha * jnp.exp(log_ratio)
    power = process.num_rows - 1 + beta + discount

    def extend(carry: Arrays) -> Arrays:
        i, time, _, found, count = carry
        gap, coin = jnp.log(rng.uniform(rng.fold(seed, i), (2,)))
        time = time - gap / c
        weight = -time * logrel(discount * time)
        keep = (weight > level) & (coin < power * jnp.log1p(-jnp.exp(weight)))
        return i + 1, time, weight, found.at[count].set(weight, mode="drop"), count + keep

    zero = jnp.zeros(())
    start: Arrays = (jnp.array(0), zero, zero, jnp.zeros(size), jnp.array(0))
    *_, found, count = lax.while_loop(lambda x: (x[2] > level) & (x[4] <= room), extend, start)
    return found, count


def step(
    seed: Seed, process: Process, counts: BySlot, carry: T, update: Update[T]
) -> tuple[T, Array]:
    """One sweep. Returns the carry, and whether the slots were too few for the slice.

    `update(seed, carry, k, odds)` redraws slot k given the odds of a matrix of that one slot, and
    returns the carry and the slot's count. An empty slot's parameters must follow their prior.
    """
    size = len(counts)
    used = counts > 0
    seeds = rng.stream(seed)
    logits = ibp(next(seeds), counts, *process).logits
    weights = log_sigmoid(logits)
    level = jnp.where(used, weights, 0).min() + jnp.log(rng.uniform(next(seeds)))
    room = size - used.sum()
    found, number = _unused(next(seeds), process, level, room, size)
    overflow = number > room

    # The free slots, in random order, take the new weights.
    rank = jnp.argsort(jnp.argsort(used + rng.uniform(next(seeds), (size,)) / 2))
    weights = jnp.where(used, weights, found[rank])
    logits = jnp.where(used, logits, logit_from_log(weights))
    above = used | (rank < number)
    order = jnp.argsort(~above, stable=True)

    def visit(i: Array, state: tuple[T, Array]) -> tuple[T, Array]:
        carry, used = state
        k = order[i]
        # The level has density 1 / μ*, which rises if this feature becomes the least in use.
        least = jnp.where(used.at[k].set(False), weights, 0).min()
        birth = logits[k] + jnp.maximum(least - weights[k], 0)
        odds = SlotOdds(logits[k, None], birth[None], pooled=False)
        carry, count = update(rng.fold(next(seeds), k), carry, k, odds)
        return carry, used.at[k].set(count > 0)

    carry, _ = lax.fori_loop(0, jnp.where(overflow, 0, above.sum()), visit, (carry, used))
    return carry, overflow
