"""The steps on the cells of a mixed table: hidden values and noise before the weighted sweep, and
the links after it. Hidden values are auxiliary: they are drawn afresh, and last for one sweep."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_ibp.core import rng, shrinkage
from numpyro_ibp.core.axes import AnyArray, Pair, Seed
from numpyro_ibp.core.layout import Layout
from numpyro_ibp.core.parts import Parts
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.likelihoods import gaussian, intervals, mixed, nominal
from numpyro_ibp.likelihoods.cells import DenseCells, dot
from numpyro_ibp.likelihoods.conjugate import Normal
from numpyro_ibp.likelihoods.mixed import SIZES, Blocks, Curve, Law, take
from numpyro_ibp.samplers.slots import Conditions

_CACHED = 2**14  # cells


class Block(NamedTuple):
    """Columns by rows."""

    values: AnyArray  # zero where missing
    stored: AnyArray | None  # None if every cell is


Data = Blocks[Block]


def _law(layout: Layout, parts: Parts[Array]) -> Law:
    assert parts.dispersion is not None
    return Law(layout, parts.dispersion, parts.tails, parts.links)


def _predictor(parts: Parts[Array], columns: np.ndarray) -> Array:
    """Columns by rows."""
    assert parts.V is not None and parts.offset is not None
    predictor = dot(take(parts.A, columns).T, (parts.Z * parts.V).T)
    predictor += take(parts.offset, columns)[:, None]
    if parts.effects is None or parts.covariates is None:
        return predictor
    return predictor + dot(take(parts.effects, columns).T, parts.covariates.T)


def _seen(cells: Block, shard: Shard) -> Array:
    real = shard.real(jnp.ones(cells.values.shape[1]))
    return real * (jnp.ones_like(cells.values) if cells.stored is None else cells.stored)


def _in_cache(
    function: Callable[[Seed, Array, Array], Array], seed: Seed, x: AnyArray, predictor: Array
) -> Array:
    """A function of cells that makes many passes, on a block of rows at a time."""
    if (length := x.shape[1]) <= 2 * (size := max(_CACHED // len(x), 256)):
        return function(seed, jnp.asarray(x), predictor)

    def visit(i: Array, found: Array) -> Array:
        first = jnp.minimum(i * size, length - size)
        cells = (lax.dynamic_slice_in_dim(each, first, size, 1) for each in (x, predictor))
        return lax.dynamic_update_slice_in_dim(found, function(rng.fold(seed, i), *cells), first, 1)

    return lax.fori_loop(0, -(-length // size), visit, predictor)


def _sizes(scale: Array, shares: Array, noise: Array, uniform: Array) -> Array:
    """Which size the noise has in each cell of a real column."""
    terms = mixed.size_terms(noise / scale, shares)
    odds = [jnp.exp(jnp.minimum(x - terms[-1], 85)) for x in terms[:-1]]
    level = uniform * (1 + sum(odds))
    return sum((1 * (level > sum(odds[: i + 1])) for i in range(len(odds))), jnp.array(0))


def hidden(
    seed: Seed, layout: Layout, data: Data, parts: Parts[Array], given: Conditions[Normal]
) -> tuple[Parts[Array], DenseCells]:
    """The parts with new noise, and the hidden values with their precisions."""
    seeds = rng.stream(seed)
    shard = given.shard
    priors = given.priors
    old = parts.dispersion
    assert priors.dispersion and old is not None
    # A search knows nothing of the least noise that the model allows.
    old = jnp.clip(old, 1.001 * priors.dispersion.low, 0.999 * priors.dispersion.high)
    law = _law(layout, parts._replace(dispersion=old))
    found = {}

    def within(scale: Array, own: Curve | Array, x: AnyArray, mean: Array, uniform: Array) -> Array:
        low, high = ((end - mean) / scale for end in law.bounds(own, x))
        return mean + scale * intervals.draw(uniform, low, high)

    for block, columns in mixed.blocks(layout)._asdict().items():
        if (cells := getattr(data, block)) is None:
            continue
        x = cells.values
        seen = _seen(cells, shard)
        own = shard.own(next(seeds))
        predictor = _predictor(parts, columns)
        uniform = rng.uniform(own, x.shape)
        weights = seen
        if block == "real":
            values = x
            sizes = law.by_column(block, _sizes, x - predictor, uniform)
            weights = seen * jnp.asarray(SIZES**-2)[sizes]
            counts = jnp.stack([(seen * (sizes == i)).sum(1) for i in range(len(SIZES))], axis=1)
            counts = dot(np.eye(layout.num_views)[:, layout.view[columns]], shard.sum(counts))
            assert priors.tails
            gammas = jnp.exp(rng.log_gamma(next(seeds), priors.tails.concentration + counts))
            parts = parts._replace(tails=(gammas + 1e-20) / gammas.sum(1, keepdims=True))
        elif block == "nominal":
            values = _in_cache(partial(nominal.draw, groups=layout.groups), own, x, predictor)
        else:
            values = law.by_column(block, within, x, predictor, uniform)
        errors = (weights * (values - predictor) ** 2).sum(1)
        found[block] = values.T, weights.T, errors, seen.sum(1)

    values, weights, squares, counts = (
        jnp.asarray(mixed.joined(layout, Blocks(**{k: x[i] for k, x in found.items()})))
        for i in range(4)
    )
    learned = ~np.isin(layout.kind, ("binary", "nominal"))
    squares, counts = shard.sum((squares * learned, counts * learned))
    scale = shrinkage.positive(
        next(seeds),
        priors.dispersion,
        lambda x: gaussian.log_density_change(squares, counts, old, x),
        old,
    )
    precisions = weights / mixed.noise_scales(layout, scale) ** 2
    return parts._replace(dispersion=scale), DenseCells(values, precisions)


def _by_column(
    moved: Array | None, law: Law, block: str, cells: Block, predictor: Array, shard: Shard
) -> Array:
    law = law._replace(moved=moved)
    unused = jnp.zeros(2, jnp.uint32)
    terms = _in_cache(
        lambda _, *x: jnp.asarray(law.block_log_prob(block, *x)), unused, cells.values, predictor
    )
    return shard.sum(jnp.where(_seen(cells, shard) > 0, terms, 0).sum(1))


def log_likelihood(layout: Layout, data: Data, parts: Parts[Array], shard: Shard) -> Array:
    law = _law(layout, parts)
    total = jnp.zeros(())
    for block, columns in mixed.blocks(layout)._asdict().items():
        if (cells := getattr(data, block)) is not None:
            total += _by_column(
                parts.links, law, block, cells, _predictor(parts, columns), shard
            ).sum()
    return total


def links(seed: Seed, layout: Layout, data: Data, parts: Parts[Array], shard: Shard) -> Pair:
    """A Metropolis step for each column's bend or cuts, with the hidden values integrated out.

    Returns them, and the log likelihood.
    """
    seeds = rng.stream(seed)
    owners = layout.owners
    law = _law(layout, parts)
    old = parts.links
    assert old is not None
    size = len(layout.column)
    moving = ("curved", "graded")[: 1 + layout.gaps.any()]
    reach, bar = rng.uniform(next(seeds), (2, size))
    # The posterior's width is at least a few over the root of the rows, and at most the prior's.
    width = (3 / jnp.sqrt(9.0 + shard.num_rows * np.bincount(owners, minlength=size))) ** reach
    new = old + width[owners] * rng.normal(next(seeds), old.shape)
    sums = jnp.zeros((2, size))
    for block in (block for block in moving if getattr(data, block) is not None):
        columns = getattr(mixed.blocks(layout), block)
        cells = getattr(data, block)
        predictor = _predictor(parts, columns)
        at = partial(
            _by_column, law=law, block=block, cells=cells, predictor=predictor, shard=shard
        )
        sums = sums.at[:, columns].set(lax.map(at, jnp.stack([old, new])))
    accept = jnp.log(bar) < (sums[1] - sums[0]).at[owners].add((old**2 - new**2) / 2)
    others = log_likelihood(layout, data._replace(**dict.fromkeys(moving)), parts, shard)
    return jnp.where(accept[owners], new, old), others + jnp.where(accept, sums[1], sums[0]).sum()
