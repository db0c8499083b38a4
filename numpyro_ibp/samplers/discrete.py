"""Gibbs updates of a discrete matrix under any likelihood, through its log density alone.

Each entry picks between its value and one other candidate. The proposal must be symmetric: b is
as likely to be proposed from a as a is from b. For a binary entry it is the flip.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.nn import softplus

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import ByEntry, ByRow, BySlot, Fn, Numbers, Pair, Seed
from numpyro_ibp.process.odds import SlotOdds
from numpyro_ibp.samplers import pairs, slots

_SUREST = 30.0  # log odds; keeps a proposal possible whatever the row analysis made of it
_ONE_ROW = 0.05  # the share of updates confined to one row: they are a safeguard, and mix slowly


def propose_integers(seed: Seed, values: Array, low: Numbers, high: Numbers | None) -> Array:
    """A symmetric proposal for integers from `low`: steps of many sizes, wrapping at `high`."""
    side, scale, step = rng.uniform(seed, (3, *values.shape))
    span = 16 if high is None else high - low + 1  # unbounded, most steps should stay small
    step = jnp.where(side < 0.5, -1, 1) * (1 + (step * span**scale).astype(values.dtype))
    if high is None:
        return jnp.where(values + step < low, values, values + step)
    return (low + (values - low + step) % span).astype(values.dtype)


def _slot_odds(odds: SlotOdds | None, counts: BySlot, k: Array) -> Pair:
    """The log odds of slot k's first row, and of each later one. Zero if `terms` has the prior."""
    if odds is None:
        return jnp.zeros(()), jnp.zeros(())
    return odds.log_birth(k, (counts == 0).sum() - (counts[k] == 0)), odds.logits[k]


def _times(count: Array, logit: Array) -> Array:
    """A product in which no rows times an infinite logit is zero."""
    return jnp.where(count == 0, 0, count * logit)


def by_rows(seed: Seed, Z: ByEntry, candidates: ByEntry, terms: Fn, odds: SlotOdds | None) -> Array:
    """Update one slot at a time, all rows at once. `terms(Z)` is the log density of each row.

    If each row touches only its own term, one evaluation scores all the candidates. The result is
    then tested by Metropolis against the whole density, so it is exact even if they do not.
    """
    rows = jnp.arange(len(Z))
    seeds = rng.stream(seed)

    def visit(k: Array, carry: tuple[ByEntry, BySlot, Array]) -> tuple[ByEntry, BySlot, Array]:
        Z, counts, current = carry
        old = Z[:, k]
        birth, logit = _slot_odds(odds, counts, k)
        narrow, pick, bar = rng.uniform(rng.fold(next(seeds), k), (3,))
        # Single rows keep the chain irreducible where a hidden coupling defeats whole slots.
        active = (narrow > _ONE_ROW) | (rows == (pick * len(Z)).astype(int))
        candidate = jnp.where(active, candidates[:, k], old)

        def gains(held: ByRow, other: ByRow, held_terms: ByRow, other_terms: ByRow) -> ByRow:
            prior = _times(other - held, jnp.where(held.sum() == 0, birth, logit))
            gain = jnp.nan_to_num(other_terms - held_terms + prior, nan=0.0)
            return jnp.where(held == other, -jnp.inf, jnp.clip(gain, -_SUREST, _SUREST))

        forward = gains(old, candidate, current, terms(Z.at[:, k].set(candidate)))
        moved = forward + rng.logistic(rng.fold(next(seeds), k), rows.shape) > 0

        def test() -> Pair:
            new, back = pair = jnp.where(
                moved, jnp.stack([candidate, old]), jnp.stack([old, candidate])
            )
            new_terms, back_terms = lax.map(lambda slot: terms(Z.at[:, k].set(slot)), pair)
            backward = gains(new, back, new_terms, back_terms)
            reverse = jnp.where(moved, backward - forward, 0)
            proposal = reverse - softplus(backward) + softplus(forward)
            m = new.sum()
            first = jnp.sign(new.sum()) - jnp.sign(counts[k])
            prior = _times(first, birth) + _times(m - counts[k] - first, logit)
            accept = jnp.log(bar) < (new_terms - current + proposal).sum() + prior
            return jnp.where(accept, new, old), jnp.where(accept, new_terms, current)

        new, current = lax.cond(moved.any(), test, lambda: (old, current))
        return Z.at[:, k].set(new), counts.at[k].set(new.sum()), current

    return lax.fori_loop(0, Z.shape[1], visit, (Z, Z.sum(0), terms(Z)))[0]


def by_paths(seed: Seed, Z: ByEntry, terms: Fn, odds: SlotOdds) -> Array:
    """`by_rows` under a Markov prior: the whole paths of two slots at a time."""
    seeds = rng.stream(seed)
    opened = slots.open_slots(next(seeds), Z.sum(0), odds, len(Z))
    chosen, live, turns = pairs.matching(next(seeds), opened)

    def visit(i: Array, carry: Pair) -> Pair:
        Z, current = carry
        pair = chosen[i]
        old = Z[:, pair] * live[i]
        on = jnp.asarray(pairs.ON.T, Z.dtype)

        def in_states(states: Array) -> Array:
            return Z.at[:, pair].add(on[states] * live[i] - old)

        gains = lax.map(lambda state: terms(in_states(state)), jnp.arange(4))
        gains = jnp.nan_to_num(gains - jnp.nanmax(gains, 0), nan=-jnp.inf)
        gains = jnp.where((live[i] >= on).all(1)[:, None], gains.clip(-_SUREST), -jnp.inf)
        states = pairs.propose(rng.fold(next(seeds), i), odds, pair, gains)
        new = in_states(states)
        proposed = terms(new)
        there, back = jnp.take_along_axis(gains, jnp.stack([states, old @ jnp.array([2, 1])]), 0)
        log_ratio = (proposed - current - there + back).sum()
        counts = Z.sum(0)
        change = (on[states] - old).sum(0)
        log_ratio += pairs.log_births(odds, counts, pair, counts[pair] + change)
        accept = jnp.log(rng.uniform(rng.fold(next(seeds), i))) < log_ratio
        return jnp.where(accept, new, Z), jnp.where(accept, proposed, current)

    return lax.fori_loop(0, turns, visit, (Z, terms(Z)))[0]


def by_entries(
    seed: Seed, Z: ByEntry, candidates: ByEntry, terms: Fn, odds: SlotOdds | None
) -> Array:
    """Update one entry at a time. `terms(Z)` is any vector that sums to the log density."""
    noise = rng.logistic(seed, Z.shape)

    def visit(i: Array, carry: tuple[ByEntry, BySlot, Array]) -> tuple[ByEntry, BySlot, Array]:
        Z, counts, current = carry
        k, n = jnp.divmod(i, len(Z))
        old = Z[n, k]
        candidate = candidates[n, k]
        birth, logit = _slot_odds(odds, counts, k)
        proposed = terms(Z.at[n, k].set(candidate))
        prior = _times(candidate - old, jnp.where(counts[k] == old, birth, logit))
        moved = (proposed - current).sum() + prior + noise[n, k] > 0
        new = jnp.where(moved, candidate, old)
        return Z.at[n, k].set(new), counts.at[k].add(new - old), jnp.where(moved, proposed, current)

    return lax.fori_loop(0, Z.size, visit, (Z, Z.sum(0), terms(Z)))[0]
