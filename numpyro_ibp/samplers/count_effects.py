"""Redrawing the effects of covariates on the log rate of counts.

Each covariate in turn gets a Metropolis step, in all columns at once. The proposal goes a random
part of the way of Fisher scoring (Gamerman 1997): the whole way draws afresh near the mode, and a
short way still moves from far off.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import Arrays, Pair, Seed
from numpyro_ibp.core.parts import Parts
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.likelihoods import poisson
from numpyro_ibp.likelihoods.cells import Side, masked
from numpyro_ibp.likelihoods.conjugate import Normal, positive


def _step(
    seed: Seed,
    effects: Array,
    prior: Normal,
    rates: Arrays,
    scoring: Callable[[Arrays, Array], Pair],
    moved: Callable[[Arrays, Array, Array], tuple[Array, Arrays]],
) -> Array:
    """The rates are whatever arrays move with the effects.

    :param scoring: for the rates and a covariate, each column's slope and information.
    :param moved: for those and a change in the effect, each column's gain, and the new rates.
    """
    seeds = rng.stream(seed)

    def visit(rates: Arrays, term: Pair) -> tuple[Arrays, Array]:
        p, old = term
        reach, bar = rng.uniform(rng.fold(next(seeds), p), (2, *old.shape))

        def proposal(rates: Arrays, effect: Array) -> Pair:
            slope, information = scoring(rates, p)
            slope -= effect / prior.scale**2
            information += prior.scale**-2
            return effect + reach * slope / information, reach * (2 - reach) / information

        mean, variance = proposal(rates, old)
        new = mean + jnp.sqrt(variance) * rng.normal(rng.fold(next(seeds), p), old.shape)
        gain, there = moved(rates, p, new - old)
        back, spread = proposal(there, new)
        log_ratio = (
            (old**2 - new**2) / prior.scale**2
            + (new - mean) ** 2 / variance
            - (old - back) ** 2 / spread
            + jnp.log(variance / spread)
        ) / 2
        new = jnp.where(jnp.log(bar) < log_ratio + gain, new, old)
        return moved(rates, p, new - old)[1], new

    return lax.scan(visit, rates, (jnp.arange(len(effects)), effects))[1]


def on_every_cell(
    seed: Seed, side: Side, rate: Array, parts: Parts[Array], prior: Normal, shard: Shard
) -> Array:
    """Under a variance of rate + variation · rate²."""
    x = side.values
    variation = parts.dispersion
    assert parts.effects is not None and parts.covariates is not None and variation is not None
    covariates = jnp.asarray(parts.covariates)

    def total(cells: Array) -> Array:
        return shard.sum(shard.real(masked(side, cells)).sum(0))

    def scoring(rates: Arrays, p: Array) -> Pair:
        (rate,) = rates
        c = covariates[:, p, None]
        trust = c / (1 + variation * rate)
        return total(trust * (x - rate)), total(trust * c * rate)

    def moved(rates: Arrays, p: Array, change: Array) -> tuple[Array, Arrays]:
        (rate,) = rates
        logs = covariates[:, p, None] * change
        gain = total(poisson.varied_gain(x, rate, rate * jnp.expm1(logs), variation))
        return gain, (positive(rate * jnp.exp(logs)),)

    return _step(seed, parts.effects, prior, (positive(rate),), scoring, moved)


def on_stored_cells(
    seed: Seed,
    data: poisson.Data,
    factors: Pair,
    effects: Array,
    prior: Normal,
    overdispersion: Array | None,
    shard: Shard,
) -> Array:
    """Under a variance in proportion to the rate, where zeros enter only through sums of rates."""
    side = data.counts.columns
    held = shard.real(factors[0].T).T
    assert data.patterns is not None
    values, of_row = map(jnp.asarray, data.patterns)
    ratios = data.patterns.ratios(effects)
    per_rate = poisson.zero_slope(overdispersion)

    def moved(rates: Arrays, p: Array, change: Array) -> tuple[Array, Arrays]:
        rate, sums = rates
        logs = side.other(values[of_row, p]) * side.own(change)
        gains = poisson.log_gain(side.values, rate, rate * jnp.expm1(logs), overdispersion)
        by_pattern = values[:, p, None] * change
        gain = side.total(gains) - per_rate * (sums * jnp.expm1(by_pattern)).sum(0)
        return shard.sum(gain), (positive(rate * jnp.exp(logs)), sums * jnp.exp(by_pattern))

    def scoring(rates: Arrays, p: Array) -> Pair:
        zeros = jnp.zeros_like(effects[0])
        slope = jax.jvp(lambda change: moved(rates, p, change)[0], (zeros,), (zeros + 1,))[1]
        information = shard.sum((values[:, p, None] ** 2 * rates[1]).sum(0))
        return slope, information * (1 if overdispersion is None else 1 / (1 + overdispersion))

    rate = poisson.rates(side, factors[1], held, ratios=ratios.cells(side, False))
    sums = ratios.observed_rates(data.missing, held, factors[1])
    return _step(seed, effects, prior, (rate, sums), scoring, moved)
