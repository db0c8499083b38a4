"""The tuned sweep for small Poisson counts, such as words or reads in single cells.

Each token, or unit of a count, goes to one slot, which makes every update conjugate and costs no
logarithm of a cell. A row cannot then drop a slot that has one of its tokens, and seldom takes up
a large one. So Z is first redrawn on the whole counts, as in `poisson_gibbs`, which gives the
births and deaths too.

A negative binomial count is a Poisson number of bursts (Zhou and Carin 2015). Given those numbers,
the same sweep serves overdispersed counts.
"""

from dataclasses import replace
from typing import cast

import jax.numpy as jnp
from jax import Array, lax
from numpyro.distributions import Distribution

from numpyro_ibp.core import rng, shrinkage
from numpyro_ibp.core.axes import Arrays, BySlot, Operand, Pair, Seed
from numpyro_ibp.core.parts import Parts
from numpyro_ibp.likelihoods import poisson
from numpyro_ibp.likelihoods.cells import Lines, for_each
from numpyro_ibp.likelihoods.conjugate import Gamma, positive
from numpyro_ibp.likelihoods.poisson import Data, Tokens
from numpyro_ibp.samplers import pairs, poisson_gibbs, rescale, slots


def split(seed: Seed, tokens: Lines, rate: Array, factors: Pair) -> Pair:
    """How many tokens each slot gets in each row, and in each column. The background is last."""
    held, features = factors

    def count_down(slots: Array, terms: Array, left: Array) -> Array:
        # Once it has run out, it holds minus the slot. XLA fuses a loop that has a single result.
        return jnp.where(left > 0, jnp.where(left > terms, left - terms, -slots), left)

    left = rng.uniform(seed, tokens.index.shape) * tokens.adopt(rate)
    left = tokens.each_held(held, features, count_down, left)
    slot = jnp.where(left > 0, len(held) - 1, -left).astype(int)
    ones = tokens.stored.astype(int)

    def totals(like: Array, line: Operand) -> Array:
        places = jnp.zeros(like.size, int).at[slot * like.shape[1] + line]
        sums = places.add(ones, mode="promise_in_bounds", wrap_negative_indices=False)
        return sums.reshape(like.shape).astype(like.dtype)

    return totals(held, tokens.owner), totals(features, tokens.index)


def _bursts(seed: Seed, side: Lines, tokens: Tokens, sizes: Array) -> tuple[Lines, Lines]:
    """The cells with their numbers of bursts, and the tokens that begin one.

    :param sizes: each cell's rate over the overdispersion.
    """
    size = tokens.lines.adopt(sizes)
    first = tokens.lines.stored * (
        rng.uniform(seed, size.shape) * (size + tokens.lines.values) <= size
    )
    bursts = tokens.lines.hand_back(first, side.values)
    return replace(side, values=bursts), replace(tokens.lines, stored=first)


def _overdispersion(
    seed: Seed, old: Array, prior: Distribution, total: Array, bursts: Array, rates: Array
) -> Array:
    """Given the sums of the counts, of the bursts and of the rates."""

    def gain(new: Array) -> Array:
        spent = rates * (poisson.zero_slope(new) - poisson.zero_slope(old))
        return (
            (total - bursts) * jnp.log(new / old)
            - total * jnp.log1p((new - old) / (1 + old))
            - spent
        )

    return shrinkage.positive(seed, prior, gain, old)


def step(
    seed: Seed, data: Data, tokens: Tokens, parts: Parts[Array], given: slots.Conditions[Gamma]
) -> tuple[Parts[Array], BySlot, Array]:
    """Returns the parts, the slots' counts and the log likelihood without overdispersion."""
    counts, priors, excess, odds, shard = given
    held, features = poisson_gibbs.factors(data, parts)
    seeds = rng.stream(seed)
    side = cast(Lines, data.counts.rows)
    lines = tokens.lines
    per_rate = poisson.zero_slope(excess)
    exposure = data.at_depths(parts.row_factor).exposure
    opened = slots.open_slots(next(seeds), counts, odds, shard.num_rows)
    weights = priors.V and Gamma(priors.V.shape, priors.V.rate / exposure)

    def fresh(k: Array, features: Array) -> Array:
        return features.at[k].set(priors.A.draw(rng.fold(next(seeds), k), features.shape[1:]))

    features = for_each(opened & (counts == 0), fresh, features)
    costs = per_rate * data.costs(features, True)
    rate = poisson.row_rates(side, held, features)
    if excess is not None:
        side, lines = _bursts(next(seeds), side, tokens, rate / excess)

    def slot(k: Array) -> poisson_gibbs.Slot:
        return poisson_gibbs.Slot(side, side.other(features[k]), costs[k], None, shard)

    def on_whole_counts(k: Array, carry: Arrays) -> Arrays:
        rate, held, counts = carry
        old = carry[1][k] > 0
        spare = weights.draw(rng.fold(next(seeds), k), old.shape) if weights else exposure
        change = jnp.where(old, -held[k], spare)
        gain = jnp.sign(change) * slot(k).gain(rate, change)
        on, counts = slots.redraw(
            rng.fold(next(seeds), k), odds, counts, k, old, gain, shard, opened
        )
        change *= on != old

        def update(turn: Array, rate: Array) -> Array:
            # The turn is 0. It keeps XLA from storing the feature's cells before it needs them.
            return rate + slot(k + turn).step(rate, change)

        rate = lax.fori_loop(0, 1 * (on != old).any(), update, rate)
        return rate, held.at[k].add(change), counts

    start: Arrays = rate, held, counts
    rate, held, counts = for_each(opened, on_whole_counts, start)
    if odds.ordered:

        def spare(seed: Seed) -> Array:
            return weights.draw(seed, (2, len(exposure))) if weights else jnp.asarray(exposure)

        rest = held[:-1] > 0, held[:-1], features[:-1], odds, spare
        rate, _, amounts = pairs.trade(next(seeds), poisson_gibbs.in_pairs(slot, rate), *rest)
        held = held.at[:-1].set(amounts)
    by_row, by_column = split(next(seeds), lines, rate, (held, features))

    def on_tokens(k: Array, held: Array) -> Array:
        """With the weights integrated out. The slot stays in use."""
        gain = -costs[k] * exposure
        weight = exposure
        if weights:
            gain = -weights.shape * jnp.log1p(costs[k] / weights.rate)
            law = Gamma(weights.shape + by_row[k], weights.rate + costs[k])
            weight = law.draw(rng.fold(next(seeds), k), exposure.shape)
        on = slots.holders(
            rng.fold(next(seeds), k), odds, k, jnp.where(by_row[k] > 0, jnp.inf, gain)
        )
        return held.at[k].set(jnp.where(on.any(), on, held[k] > 0) * weight)

    held = for_each(counts > 0, on_tokens, held)
    if weights and (law := priors.row_factor) and parts.row_factor is not None:
        # With its amounts of the features held, a row's depth is only the background's weight.
        change = rescale.step(
            next(seeds),
            law.shape + by_row[-1] - weights.shape * (held[:-1] > 0).sum(0),
            {
                1: law.rate * parts.row_factor[:, 0] + exposure * costs[-1],
                -1: weights.rate * held[:-1].sum(0),
            },
        )
        exposure = exposure * change
        held = held.at[-1].set(exposure)
        parts = parts._replace(row_factor=parts.row_factor * change[:, None])
    Z = held[:-1] > 0
    costs = data.costs(held, False)
    counts = Z.sum(1, dtype=counts.dtype)

    def feature(k: Array | int, new: Array, prior: Gamma = priors.A) -> Array:
        law = Gamma(prior.shape + by_column[k], prior.rate + per_rate * costs[k])
        return new.at[k].set(law.renew(rng.fold(next(seeds), k), features[k]))

    new = for_each(counts > 0, feature, features)
    features = feature(len(counts), new, priors.offset) if priors.offset else new
    rate = poisson.row_rates(side, held, features)
    total = (side.values * jnp.log(rate)).sum() - (features * costs).sum() - tokens.log_factorials

    if priors.dispersion:
        sums = tokens.lines.stored.sum(), lines.stored.sum(), (features * costs).sum()
        parts = parts._replace(
            dispersion=_overdispersion(
                next(seeds), excess, priors.dispersion, *map(jnp.asarray, sums)
            )
        )
    parts = parts._replace(Z=Z.T, A=features[:-1], offset=features[-1])
    if priors.V:
        V = positive(held[:-1] / exposure)
        parts = poisson_gibbs.rescaled(next(seeds), parts, V, counts, given)
    return parts, counts, total
