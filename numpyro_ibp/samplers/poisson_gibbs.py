"""The tuned sweep for counts with rate exposure · ((Z ⊗ V) A + background), and gamma V and A.

Splitting each count among the slots would make every update conjugate, but at a cost that grows
with the counts; `count_splitting` does so where they are small. Here the counts stay whole: Z is
drawn from its exact conditional, and each positive value by a Metropolis step whose proposal is
what the conjugate update would be at the expected split.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import Arrays, BySlot, Pair, Seed
from numpyro_ibp.core.parts import Parts
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.likelihoods import poisson
from numpyro_ibp.likelihoods.cells import Side, for_each, masked
from numpyro_ibp.likelihoods.conjugate import Gamma, positive
from numpyro_ibp.likelihoods.poisson import Data
from numpyro_ibp.samplers import pairs, rescale, slots


class Slot(NamedTuple):
    """One slot's likelihood on one side."""

    side: Side
    other: Array  # the other factor, cell by cell
    cost: Array  # each line's −log P(all zeros), for a unit of its own value
    overdispersion: Array | None
    shard: Shard  # over which a line's cells lie
    varied: bool = False  # whether the overdispersion is a variation, under which all cells count

    def step(self, rate: Array, change: Array) -> Array:
        # Rounding must not take a rate to zero when the one slot that explains a cell leaves it.
        floor = (8 * jnp.finfo(rate.dtype).eps - 1) * rate
        return jnp.maximum(self.side.own(change) * self.other, floor)

    def gain(self, rate: Array, change: Array) -> Array:
        """Each line's, from a change in its value."""
        x = self.side.values
        step = self.step(rate, change)
        excess = self.overdispersion
        if self.varied and excess is not None:
            return self._total(masked(self.side, poisson.varied_gain(x, rate, step, excess)))
        return self._total(poisson.log_gain(x, rate, step, excess)) - change * self.cost

    def split(self, rate: Array) -> Pair:
        """For a unit of each line's value: its share of the counts, and its cost."""
        x = self.side.values
        excess = self.overdispersion
        if self.varied and excess is not None:
            weight = masked(self.side, self.other / (1 + excess * rate))
            return self._total(weight * x / rate), self._total(weight)
        return self._total(poisson.slope(x, rate, excess) * self.other), self.cost

    def _total(self, cells: Array) -> Array:
        return self.shard.sum(self.side.total(cells))


def _move(seed: Seed, slot: Slot, rate: Array, old: Array, prior: Gamma) -> Array:
    """A Metropolis step for each line's value.

    The counts that a split would give it are about Poisson. The proposal mixes the conjugate law
    for none with that for their mean given some, which matters when the prior's shape is small.
    """
    seeds = rng.stream(seed)

    def mixture(value: Array, rate: Array) -> tuple[Array, Array, Array]:
        share, cost = slot.split(rate)
        share = jnp.maximum(value * share, 1e-20)
        return share, prior.shape - share / jnp.expm1(-share), prior.rate + cost

    def log_proposal(share: Array, shape: Array, total_rate: Array, x: Array) -> Array:
        none = poisson.gamma_log_pdf(prior.shape, total_rate * x) - share
        some = poisson.gamma_log_pdf(shape, total_rate * x) + jnp.log(-jnp.expm1(-share))
        return jnp.logaddexp(none, some)

    share, shape, total_rate = mixture(old, rate)
    coin, bar = jnp.log(rng.uniform(next(seeds), (2, *old.shape)))
    proposal = Gamma(jnp.where(coin < -share, prior.shape, shape), total_rate)
    new = proposal.draw(next(seeds), old.shape)
    log_ratio = (
        slot.gain(rate, new - old)
        + prior.shape * (jnp.log(new) - jnp.log(old))
        - prior.rate * (new - old)
        + log_proposal(*mixture(new, rate + slot.step(rate, new - old)), old)
        - log_proposal(share, shape, total_rate, new)
    )
    return jnp.where(bar < log_ratio, new, old)


def _depths(
    seed: Seed, slot: Slot, rate: Array, old: Array, held: Pair, priors: tuple[Gamma, Gamma]
) -> Array:
    """Redraw each row's exposure times its depth, with its amounts of the features held.

    It is then only the background's weight. A second test allows for the weights' prior.
    """
    seeds = rng.stream(seed)
    count, amount = held
    own, weights = priors
    new = _move(next(seeds), slot, rate, old, own)
    log_ratio = -count * weights.shape * jnp.log(new / old)
    log_ratio -= weights.rate * amount * (1 / new - 1 / old)
    return jnp.where(jnp.log(rng.uniform(next(seeds), old.shape)) < log_ratio, new, old)


def factors(data: Data, parts: Parts[Array]) -> tuple[Array, Array]:
    assert parts.offset is not None
    held = parts.Z if parts.V is None else parts.Z * parts.V
    return poisson.factors(held, parts.A, parts.offset, data.at_depths(parts.row_factor).exposure)


def in_pairs(slot: Callable[[Array], Slot], rate: Array) -> pairs.Cells[Array]:
    """For `pairs.trade`, given each slot's likelihood on the side of the rows."""

    def gains(rate: Array, pair: Array, changes: Array) -> Arrays:
        first, second = map(slot, pair)
        alone = first.gain(rate, changes[0])
        after = second.gain(rate + first.step(rate, changes[0]), changes[1])
        return second.gain(rate, changes[1]), alone, alone + after

    def moved(rate: Array, pair: Array, changes: Array) -> Array:
        for k, change in zip(pair, changes, strict=True):
            rate += slot(k).step(rate, change)
        return rate

    return pairs.Cells(rate, gains, moved)


def rescaled(
    seed: Seed, parts: Parts[Array], V: Array, counts: BySlot, given: slots.Conditions[Gamma]
) -> Parts[Array]:
    """With these weights, which are slots by rows, once each slot has traded size with them."""
    A = parts.A
    features = given.priors.A
    weights = given.priors.V
    assert weights
    held = given.shard.sum((parts.Z.T * V).sum(1))
    surplus = counts * weights.shape - jnp.broadcast_to(features.shape, A.shape).sum(1)
    costs = {1: held * weights.rate, -1: (A * features.rate).sum(1)}
    factor = rescale.step(seed, surplus, costs)[:, None]
    return parts._replace(V=positive(V * factor).T, A=positive(A / factor))


def step(
    seed: Seed,
    data: Data,
    parts: Parts[Array],
    given: slots.Conditions[Gamma],
    varied: bool = False,
) -> tuple[Parts[Array], BySlot]:
    """Returns the parts and the slots' counts. The background is fixed unless it has a prior.

    :param varied: whether the dispersion is a variation, and the counts hold every cell.
    """
    counts, priors, overdispersion, odds, shard = given
    held, features = factors(data, parts)
    seeds = rng.stream(seed)
    known = data.exposure
    data = data.at_depths(parts.row_factor)
    held = shard.real(held.T).T
    num_slots = len(counts)
    per_rate = poisson.zero_slope(overdispersion)
    ratios = data.ratios(parts.effects)

    side = data.counts.columns
    of_cells = ratios.cells(side, False) if ratios else 1.0
    costs = per_rate * shard.sum(data.costs(held, False, ratios))

    def visit_feature(k: Array, carry: Pair) -> Pair:
        rate, features = carry
        pair = (priors.A, priors.offset or priors.A)
        prior = Gamma(*(jnp.where(k < num_slots, *each) for each in zip(*pair, strict=True)))
        slot = Slot(side, side.other(held[k]) * of_cells, costs[k], overdispersion, shard, varied)
        new = _move(rng.fold(next(seeds), k), slot, rate, positive(features[k]), prior)
        return rate + slot.step(rate, new - features[k]), features.at[k].set(new)

    # No count falls to an empty slot, so its feature is a draw from the prior.
    used = jnp.append(counts > 0, bool(priors.offset))
    fresh = priors.A.draw(next(seeds), parts.A.shape)
    features = features.at[:-1].set(jnp.where(used[:-1, None], features[:-1], fresh))
    rate = (
        positive(side.product(features, held) * of_cells)
        if varied
        else poisson.rates(side, features, held, jnp.append(counts > 0, True), of_cells)
    )
    rate, features = for_each(used, visit_feature, (rate, features))

    side = data.counts.rows
    of_cells = ratios.cells(side, True) if ratios else 1.0
    costs = per_rate * data.costs(features, True, ratios)
    old = parts.Z.T > 0
    weights = jnp.broadcast_to(data.exposure, held[:-1].shape)
    if priors.V:
        prior = Gamma(priors.V.shape, priors.V.rate / data.exposure)
        weights = jnp.where(old, held[:-1], prior.draw(shard.own(next(seeds)), weights.shape))

    def in_rows(k: Array | int) -> Slot:
        own = Shard(len(known))
        return Slot(side, side.other(features[k]) * of_cells, costs[k], overdispersion, own, varied)

    opened = slots.open_slots(next(seeds), counts, odds, shard.num_rows)

    def visit_rows(k: Array, carry: Arrays) -> Arrays:
        rate, counts, Z, weights = carry
        weight = weights[k]
        slot = in_rows(k)
        sign = jnp.where(old[k], -1, 1)
        gain = sign * slot.gain(rate, sign * weight)
        on, counts = slots.redraw(
            rng.fold(next(seeds), k), odds, counts, k, old[k], gain, shard, opened
        )

        def update(_: Array, carry: Pair) -> Pair:
            rate, weight = carry
            rate += slot.step(rate, jnp.where(on == old[k], 0, sign * weight))
            if not priors.V:
                return rate, weight
            new = _move(shard.own(rng.fold(next(seeds), k)), slot, rate, weight, prior)
            return rate + slot.step(rate, on * (new - weight)), jnp.where(on, new, weight)

        # Most empty slots stay so. Unlike a branch not taken, a loop of no turns is free.
        rate, weight = for_each((used[k] | (counts[k] > 0))[None], update, (rate, weight))
        return rate, counts, Z.at[k].set(on), weights.at[k].set(weight)

    rate = rate if varied else jnp.where(side.values > 0, side.adopt(rate), 1)
    start: Arrays = rate, counts, old, weights
    rate, counts, Z, weights = for_each(opened, visit_rows, start)
    if odds.ordered:

        def spare(seed: Seed) -> Array:
            return prior.draw(seed, (2, Z.shape[1])) if priors.V else jnp.asarray(data.exposure)

        rest = Z, Z * weights, features[:-1], odds, spare
        rate, Z, amounts = pairs.trade(next(seeds), in_pairs(in_rows, rate), *rest)
        weights = jnp.where(Z, amounts, weights)
        counts = Z.sum(1, dtype=counts.dtype)
    parts = parts._replace(Z=Z.T, A=features[:-1], offset=features[-1])
    exposure = data.exposure
    if priors.V and (law := priors.row_factor):
        totals = (Z.sum(0), (Z * weights).sum(0))
        laws = (law._replace(rate=law.rate / known), priors.V)
        exposure = _depths(shard.own(next(seeds)), in_rows(-1), rate, exposure, totals, laws)
        parts = parts._replace(row_factor=(exposure / known)[:, None])
    if priors.V:
        parts = rescaled(next(seeds), parts, weights / exposure, counts, given)
    return parts, counts
