"""An exact move that adds one feature to another, or subtracts it, and redraws who holds what.

Three slots can stand for two features, as A + B, A and −A do, and no change to one entry of Z or to
two whole slots then helps. So this move sums over each row's eight ways to hold three slots.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import logsumexp

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import BySlot, Features, Scalar, Seed
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.likelihoods.cells import dot
from numpyro_ibp.likelihoods.gaussian import Data, Factors, Scales
from numpyro_ibp.samplers import blocks

_WAYS = (np.arange(8)[:, None] >> np.arange(3)) & 1
State = tuple[Factors, BySlot]  # with the slots' counts


def likeness(counts: BySlot, A: Features) -> Array:
    """A weight for each pair of slots in use. Alike features are likeliest to belong together."""
    unit = A * lax.rsqrt((A**2).sum(1, keepdims=True) + 1e-30)
    used = counts > 0
    # The floor lets any pair be tried, once in 500 times as often as twins.
    return jnp.where(
        used & used[:, None] & ~np.eye(len(A), dtype=bool), dot(unit, unit.T) ** 4 + 0.002, 0
    )


def _chances(pairs: Array, j: Array, k: Array) -> tuple[Array, Array]:
    """Of the pair (j, k), and of each third slot after it, given `likeness`."""
    third = (pairs[j] + pairs[k]) * (pairs[j] * pairs[k] > 0)
    return pairs[j, k] / pairs.sum(), third / third.sum()


def step(
    seed: Seed, data: Data, state: State, scales: Scales, logits: BySlot, shard: Shard, rate: Scalar
) -> State:
    """Try `rate` moves on average, given the slots' weights. Deaths are another step."""

    def visit(i: Array, state: State) -> State:
        return _move(rng.fold(seed, i), data, state, scales, logits, shard)

    turns = (rate + rng.uniform(seed)).astype(int)
    return lax.fori_loop(0, turns, visit, state) if len(logits) > 2 else state


def _move(
    seed: Seed, data: Data, state: State, scales: Scales, logits: BySlot, shard: Shard
) -> State:
    (Z, A, offset), counts = state
    seeds = rng.stream(seed)
    draws = rng.uniform(next(seeds), (len(A) + 2, len(A)))
    pairs = likeness(counts, A)
    races = -jnp.log(draws[1:])
    coin, bar = draws[0, :2]
    j, k = jnp.divmod((pairs / races[1:]).argmax(), len(A))
    pair, thirds = _chances(pairs, j, k)
    slots = jnp.stack([j, k, (thirds / races[0]).argmax()])
    sign = 1.0 * (coin > 2 / 3) - (coin < 1 / 3)
    new_A = A.at[j].add(sign * A[k])
    three = A[slots]
    old = Z[:, slots]
    # Each way's amounts of the present features, before the change and after it.
    ways = jnp.asarray(_WAYS, A.dtype)
    amounts = jnp.stack([ways, ways.at[:, 1].add(sign * ways[:, 0])])
    products = (three[:, None] * three).reshape(9, -1).T

    def project(X: Array, Z: Array, seen: Array | None) -> Array:
        return dot((X - dot(Z, A) - offset) * (1 if seen is None else seen), three.T)

    slopes = blocks.row_by_row(project, data.X, Z, data.observed)
    gram = products.sum(0) if data.observed is None else dot(data.observed, products)
    # With the rows last and the short sums spelled out, XLA makes one fast loop of all this.
    gram = gram.reshape(-1, 3, 3)
    steps = [amounts[..., i, None] - old[:, i] for i in range(3)]  # the present way gains exactly 0
    pulls = [slopes[:, i] - sum(steps[m] * gram[:, i, m] for m in range(3)) / 2 for i in range(3)]
    gains = sum(step * pull for step, pull in zip(steps, pulls, strict=True))
    scores = gains / scales.noise**2 + (ways * logits[slots]).sum(1, keepdims=True)
    new = shard.real(ways[rng.categorical(shard.own(next(seeds)), scores[1].T)])
    before, after = logsumexp(scores, axis=1)
    gain, held = shard.sum((shard.real(after - before).sum(), new.sum(0)))

    new_pair, new_thirds = _chances(likeness(counts, new_A), j, k)
    back = new_pair * new_thirds[slots[2]] / (pair * thirds[slots[2]])
    prior = (A[j] ** 2 - new_A[j] ** 2).sum() / (2 * scales.feature**2)
    # With fewer than three slots in use the ratio is NaN.
    accept = (jnp.log(bar) < gain + prior + jnp.log(back)) & (held > 0).all()

    Z = Z.at[:, slots].set(jnp.where(accept, new, old))
    A = jnp.where(accept, new_A, A)
    counts = counts.at[slots].set(jnp.where(accept, held.astype(counts.dtype), counts[slots]))
    return Factors(Z, A, offset), counts
