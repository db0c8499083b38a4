"""Redrawing the effects of covariates on the log rate of negative binomial counts."""

import jax.numpy as jnp
from jax import Array, lax

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import Pair, Seed
from numpyro_ibp.core.parts import Parts
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.likelihoods import poisson
from numpyro_ibp.likelihoods.cells import Side, masked
from numpyro_ibp.likelihoods.conjugate import Normal, positive


def step(
    seed: Seed, side: Side, rate: Array, parts: Parts[Array], prior: Normal, shard: Shard
) -> Array:
    """A Metropolis step for each covariate in turn, in all columns at once.

    The proposal goes a random part of the way of Fisher scoring (Gamerman 1997): the whole way
    draws afresh near the mode, and a short way still moves from far off.
    """
    seeds, x, variation = rng.stream(seed), side.values, parts.dispersion
    assert parts.effects is not None and parts.covariates is not None and variation is not None

    def total(cells: Array) -> Array:
        return shard.sum(shard.real(masked(side, cells)).sum(0))

    def visit(rate: Array, term: tuple[Array, Array, Array]) -> Pair:
        p, old, c = term[0], term[1], term[2][:, None]
        reach, bar = rng.uniform(rng.fold(next(seeds), p), (2, *old.shape))

        def proposal(rate: Array, effect: Array) -> Pair:
            trust = c / (1 + variation * rate)
            slope = total(trust * (x - rate)) - effect / prior.scale**2
            information = total(trust * c * rate) + prior.scale**-2
            return effect + reach * slope / information, reach * (2 - reach) / information

        mean, variance = proposal(rate, old)
        new = mean + jnp.sqrt(variance) * rng.normal(rng.fold(next(seeds), p), old.shape)
        change = rate * jnp.expm1(c * (new - old))
        moved = positive(rate * jnp.exp(c * (new - old)))
        back, spread = proposal(moved, new)
        log_ratio = (
            (old**2 - new**2) / prior.scale**2
            + (new - mean) ** 2 / variance
            - (old - back) ** 2 / spread
            + jnp.log(variance / spread)
        ) / 2
        accept = jnp.log(bar) < log_ratio + total(poisson.varied_gain(x, rate, change, variation))
        return jnp.where(accept, moved, rate), jnp.where(accept, new, old)

    terms = jnp.arange(len(parts.effects)), parts.effects, parts.covariates.T
    return lax.scan(visit, positive(rate), terms)[1]
