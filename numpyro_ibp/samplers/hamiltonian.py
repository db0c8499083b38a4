"""A Hamiltonian step that adapts nothing, for chains whose target changes at every step."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import Fn, Pair, Seed

_LEAPFROGS = 8  # a short path, since the target moves before the next one


def step(seed: Seed, log_density: Fn, x: Array, scale: Array) -> Array:
    """`scale` is each entry's rough deviation. The step size is random, to suit a poor guess."""
    seeds = rng.stream(seed)
    size, bar = rng.uniform(next(seeds), (2,))
    # Leapfrog is stable below 2 deviations, and acceptance holds up if the step falls as d^(−1/4).
    size = 1.5 * len(x) ** -0.25 * 0.1**size * scale
    momentum = rng.normal(next(seeds), x.shape)

    def leap(carry: Pair, i: Array) -> tuple[Pair, Array]:
        y, p = carry
        value, slope = jax.value_and_grad(log_density)(y)
        p = p + jnp.where((i == 0) | (i == _LEAPFROGS), 0.5, 1) * size * slope
        return (jnp.where(i < _LEAPFROGS, y + size * p, y), p), value

    (y, p), values = lax.scan(leap, (x, momentum), jnp.arange(_LEAPFROGS + 1))
    return jnp.where(jnp.log(bar) < values[-1] - values[0] + (momentum**2 - p**2).sum() / 2, y, x)
