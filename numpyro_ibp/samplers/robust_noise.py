"""Redrawing robust noise given the residuals: its tails, each cell's precision, and its scales.

The cells' precisions are auxiliary. They are drawn afresh here, and last for one sweep.
"""

import jax.numpy as jnp
from jax import Array

from numpyro_ibp.core import rng, shrinkage
from numpyro_ibp.core.axes import ByCell, Seed
from numpyro_ibp.core.parts import Parts
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.likelihoods import gaussian, robust
from numpyro_ibp.likelihoods.conjugate import Gamma
from numpyro_ibp.samplers.slots import Conditions


def _noise(parts: Parts[Array]) -> tuple[Array, Array, Array, Array]:
    scale = parts.dispersion
    factor = parts.row_factor
    tails = parts.tails
    rate = parts.outlier_rate
    assert scale is not None and factor is not None and tails is not None and rate is not None
    return scale, factor, tails, rate


def _cells(R: ByCell, scale: Array, factor: Array, tails: Array, rate: Array) -> Array:
    root = jnp.sqrt(factor) / scale
    return robust.log_density(R * root, tails, rate) + jnp.log(factor) / 2 - jnp.log(scale)


def _total(cells: Array, seen: ByCell, shard: Shard) -> Array:
    return shard.sum(jnp.where(seen > 0, cells, 0).sum(1).sum())


def log_likelihood(R: ByCell, seen: ByCell, parts: Parts[Array], shard: Shard) -> Array:
    return _total(_cells(R, *_noise(parts)), seen, shard)


def _tails(
    seed: Seed, R: ByCell, seen: ByCell, parts: Parts[Array], given: Conditions[Gamma]
) -> tuple[Array, Array]:
    """A Metropolis step with the precisions integrated out: given them, the tails hardly move.

    The scales follow so as to keep scale · (1 + tails), of which the data tells independently.
    """
    scale, factor, tails, rate = _noise(parts)
    seeds = rng.stream(seed)
    assert given.priors.tails and given.priors.dispersion
    reach, bar = rng.uniform(next(seeds), (2,))
    # The posterior's width is about one over the root of the cells. A few steps are far longer.
    width = jnp.minimum(2 * 30 ** (reach**4) / (given.shard.num_rows * R.shape[1]) ** 0.5, 0.2)
    new = tails + width * rng.normal(next(seeds))
    log_ratio = shrinkage.prior_change(given.priors.tails, tails, new)
    new = jnp.where(jnp.isfinite(log_ratio), new, tails)
    ratio = (1 + tails) / (1 + new)
    change = _cells(R, scale * ratio, factor, new, rate) - _cells(R, scale, factor, tails, rate)
    log_ratio += _total(change, seen, given.shard) + scale.size * jnp.log(ratio)
    accept = jnp.log(bar) < log_ratio + shrinkage.prior_change(
        given.priors.dispersion, scale, scale * ratio
    )
    return jnp.where(accept, scale * ratio, scale), jnp.where(accept, new, tails)


def step(
    seed: Seed, R: ByCell, seen: ByCell, parts: Parts[Array], given: Conditions[Gamma]
) -> tuple[Parts[Array], ByCell]:
    """Returns the parts, and each cell's whole precision, which is zero where `seen` is."""
    scale, factor, _, rate = _noise(parts)
    seeds = rng.stream(seed)
    priors = given.priors
    shard = given.shard
    assert priors.dispersion and priors.row_factor and priors.outlier_rate
    # A search knows nothing of the least noise that the model allows.
    least = getattr(priors.dispersion.support, "lower_bound", 0)
    parts = parts._replace(dispersion=jnp.where(scale > least, scale, 1.5 * least))
    scale, tails = _tails(next(seeds), R, seen, parts, given)

    noise = R * jnp.sqrt(factor) / scale
    weights, gross = robust.draw_precisions(shard.own(next(seeds)), noise, tails, rate)
    weights, errors = weights * seen, weights * seen * robust.squares(noise)
    wrong = _total(1.0 * gross, seen, shard)
    cells = _total(seen, seen, shard)

    def rate_gain(x: Array) -> Array:
        return wrong * jnp.log(x / rate) + (cells - wrong) * (jnp.log1p(-x) - jnp.log1p(-rate))

    def by(like: Array, cells: Array) -> Array:
        return cells.sum(0) if like.ndim == 1 else cells.sum(1, keepdims=True)

    squares, counts = shard.sum((by(scale, errors) * scale**2, by(scale, seen)))
    new_scale = shrinkage.positive(
        next(seeds),
        priors.dispersion,
        lambda x: gaussian.log_density_change(squares, counts, scale, x),
        scale,
    )
    law = Gamma(
        priors.row_factor.shape + by(factor, seen) / 2,
        priors.row_factor.rate + by(factor, errors * (scale / new_scale) ** 2) / (2 * factor),
    )
    parts = parts._replace(
        dispersion=new_scale,
        row_factor=(new_factor := law.draw(shard.own(next(seeds)), factor.shape)),
        tails=tails,
        outlier_rate=shrinkage.positive(next(seeds), priors.outlier_rate, rate_gain, rate),
    )
    return parts, weights * new_factor / new_scale**2
