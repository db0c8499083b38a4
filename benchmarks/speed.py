"""The tuned sampler beside its two matrix products, and beside NumPyro's stock sampler.

Run `python -m benchmarks.speed` on an idle machine. The data is "flat": D = 100, 20 features.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import NUTS, DiscreteHMCGibbs

from benchmarks.timing import describe_machine, iterations, seconds, side_by_side
from numpyro_ibp import IBPGibbs, bitwise, fit, models
from tests.cases import flat, hide

SLOTS = 32
STEPS = 20


def products(X: np.ndarray) -> Callable[[], Any]:
    """XAᵀ and ZᵀX, `STEPS` times."""
    rng = np.random.default_rng(0)
    A = rng.standard_normal((SLOTS, X.shape[1]))
    Z = rng.random((len(X), SLOTS)) < 0.2
    arrays = [jnp.asarray(x, float) for x in (X, A, Z)]
    both = jax.jit(lambda X, A, Z: (X @ A.T, Z.T @ X))

    def run() -> None:
        for _ in range(STEPS):
            jax.block_until_ready(both(*arrays))

    return run


def main() -> None:
    print(describe_machine())
    X = flat(0).X
    cold_fit = seconds(lambda: fit(X, progress_bar=False).features)  # first: nothing is compiled

    stock, tuned = side_by_side(
        iterations(DiscreteHMCGibbs(NUTS(bitwise(models.gaussian))), X, 1),
        iterations(IBPGibbs(models.gaussian), X, STEPS),
        repeats=3,
    ) / (1, STEPS)
    print(
        f"N=1000: stock {stock:.2f} s, tuned {tuned * 1e3:.2f} ms: {stock / tuned:.0f} times faster"
    )
    print(
        f"default fit, with compilation: {cold_fit:.1f} s = {cold_fit / stock:.2f} stock iterations"
    )

    for rows in (10**4, 10**5):
        X = flat(0, rows=rows).X
        kernels = (iterations(IBPGibbs(models.gaussian), x, STEPS) for x in (X, hide(X)[0]))
        floor, whole, missing = side_by_side(products(X), *kernels, repeats=7) / STEPS * 1e3
        print(f"N={rows}: products {floor:.2f} ms, ours {whole:.2f} ms: {whole / floor:.2f} times")
        print(f"  with 20% missing {missing:.1f} ms: {missing / whole:.1f} times the complete one")


if __name__ == "__main__":
    main()
