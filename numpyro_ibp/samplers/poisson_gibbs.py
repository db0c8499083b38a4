"""The tuned sweep for counts with rate exposure · ((Z ⊗ V) A + background), and gamma V and A.

Splitting each count among the slots would make every update conjugate, but at a cost that grows
with the counts, and Z could then change only where a slot's share was zero. So the counts stay
whole: Z is drawn from its exact conditional, and each positive value by a Metropolis step whose
proposal is what the conjugate update would be at the expected split.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import BySlot, Pair, Seed
from numpyro_ibp.core.parts import Parts
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.likelihoods import poisson
from numpyro_ibp.likelihoods.cells import Side
from numpyro_ibp.likelihoods.conjugate import Gamma, positive
from numpyro_ibp.likelihoods.poisson import Data
from numpyro_ibp.samplers import rescale, slots


class _Slot(NamedTuple):
    """One slot's likelihood on one side."""

    side: Side
    other: Array  # the other factor, cell by cell
    cost: Array  # each line's −log P(all zeros), for a unit of its own value
    overdispersion: Array | None
    shard: Shard  # over which a line's cells lie

    def step(self, rate: Array, change: Array) -> Array:
        # Rounding must not take a rate to zero when the one slot that explains a cell leaves it.
        floor = (8 * jnp.finfo(rate.dtype).eps - 1) * rate
        return jnp.maximum(self.side.own(change) * self.other, floor)

    def evaluate(self, rate: Array, change: Array) -> tuple[Array, Array]:
        """Each line's gain from a change, and its share of the counts for a unit afterwards."""
        x, step = self.side.values, self.step(rate, change)
        gain = self.side.total(poisson.log_gain(x, rate, step, self.overdispersion))
        gain, share = self.shard.sum((gain, self._shares(rate + step)))
        return gain - change * self.cost, share

    def share(self, rate: Array) -> Array:
        return self.shard.sum(self._shares(rate))

    def _shares(self, rate: Array) -> Array:
        slope = poisson.slope(self.side.values, rate, self.overdispersion)
        return self.side.total(slope * self.other)


def _move(seed: Seed, slot: _Slot, rate: Array, old: Array, prior: Gamma) -> Array:
    """A Metropolis step for each line's value.

    The counts that a split would give it are about Poisson. The proposal mixes the conjugate law
    for none with that for their mean given some, which matters when the prior's shape is small.
    """
    total_rate, seeds = prior.rate + slot.cost, rng.stream(seed)

    def mixture(share: Array) -> tuple[Array, Array]:
        share = jnp.maximum(share, 1e-20)
        return share, prior.shape - share / jnp.expm1(-share)

    def log_proposal(share: Array, shape: Array, x: Array) -> Array:
        none = poisson.gamma_log_pdf(prior.shape, total_rate * x) - share
        some = poisson.gamma_log_pdf(shape, total_rate * x) + jnp.log(-jnp.expm1(-share))
        return jnp.logaddexp(none, some)

    share, shape = mixture(old * slot.share(rate))
    coin, bar = jnp.log(rng.uniform(next(seeds), (2, *old.shape)))
    proposal = Gamma(jnp.where(coin < -share, prior.shape, shape), total_rate)
    new = proposal.draw(next(seeds), old.shape)
    gain, unit_share = slot.evaluate(rate, new - old)
    log_ratio = (
        gain
        + prior.shape * (jnp.log(new) - jnp.log(old))
        - prior.rate * (new - old)
        + log_proposal(*mixture(new * unit_share), old)
        - log_proposal(share, shape, new)
    )
    return jnp.where(bar < log_ratio, new, old)


def factors(data: Data, parts: Parts[Array]) -> tuple[Array, Array]:
    assert parts.offset is not None
    held = parts.Z if parts.V is None else parts.Z * parts.V
    return poisson.factors(held, parts.A, parts.offset, data.exposure)


def step(
    seed: Seed, data: Data, parts: Parts[Array], given: slots.Conditions[Gamma]
) -> tuple[Parts[Array], BySlot]:
    """Returns the parts and the slots' counts. The background is fixed unless it has a prior."""
    counts, priors, overdispersion, odds, shard = given
    (held, features), seeds = factors(data, parts), rng.stream(seed)
    held, num_slots = shard.real(held.T).T, len(counts)
    per_rate, missing = poisson.zero_slope(overdispersion), data.missing

    side = data.counts.columns
    costs = per_rate * shard.sum(poisson.observed_sums(missing and missing.columns, held))

    def visit_feature(rate: Array, k: Array) -> tuple[Array, Array]:
        pair = priors.A, priors.offset or priors.A
        prior = Gamma(*(jnp.where(k < num_slots, *each) for each in zip(*pair, strict=True)))
        slot = _Slot(side, side.other(held[k]), costs[k], overdispersion, shard)
        # An empty slot's old value is stale. No count falls to it, so its move is a prior draw.
        new = _move(rng.fold(next(seeds), k), slot, rate, positive(features[k]), prior)
        return rate + slot.step(rate, new - features[k]), new

    visited = jnp.arange(num_slots + bool(priors.offset))
    rate, new = lax.scan(visit_feature, poisson.rates(side, features, held), visited)
    features = features.at[: len(new)].set(new)

    side = data.counts.rows
    costs = per_rate * poisson.observed_sums(missing and missing.rows, features[:-1])
    old, weights = parts.Z.T > 0, jnp.broadcast_to(data.exposure, held[:-1].shape)
    if priors.V:
        prior = Gamma(priors.V.shape, priors.V.rate / data.exposure)
        weights = jnp.where(old, held[:-1], prior.draw(shard.own(next(seeds)), weights.shape))

    def visit_rows(carry: Pair, k: Array) -> tuple[Pair, Pair]:
        (rate, counts), weight = carry, weights[k]
        slot = _Slot(side, side.other(features[k]), costs[k], overdispersion, Shard(len(weight)))
        sign = jnp.where(old[k], -1, 1)
        gain = sign * slot.evaluate(rate, sign * weight)[0]
        on, counts = slots.redraw(rng.fold(next(seeds), k), odds, counts, k, old[k], gain, shard)
        rate += slot.step(rate, jnp.where(on == old[k], 0, sign * weight))
        if priors.V:
            new = _move(shard.own(rng.fold(next(seeds), k)), slot, rate, weight, prior)
            rate, weight = rate + slot.step(rate, on * (new - weight)), jnp.where(on, new, weight)
        return (rate, counts), (on, weight)

    start: Pair = jnp.where(side.values > 0, side.adopt(rate), 1), counts
    (_, counts), drawn = lax.scan(visit_rows, start, jnp.arange(num_slots))
    Z, weights = drawn
    parts = parts._replace(Z=Z.T, A=features[:-1], offset=features[-1])
    if priors.V:
        V, A = weights / data.exposure, parts.A
        factor = rescale.step(
            next(seeds),
            counts * priors.V.shape - jnp.broadcast_to(priors.A.shape, A.shape).sum(1),
            {1: shard.sum((Z * V).sum(1)) * priors.V.rate, -1: (A * priors.A.rate).sum(1)},
        )[:, None]
        parts = parts._replace(V=positive(V * factor).T, A=positive(A / factor))
    return parts, counts
