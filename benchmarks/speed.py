"""The tuned sampler beside its two matrix products, and beside NumPyro's stock sampler.

Run `python -m benchmarks.speed` on an idle machine. The data is "flat": D = 100, 20 features.
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import NUTS, DiscreteHMCGibbs
from scipy import sparse

from benchmarks.timing import describe_machine, iterations, seconds, side_by_side
from numpyro_ibp import IBPGibbs, bitwise, fit, models
from tests import planted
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


def sparse_products(X: sparse.csr_array) -> Callable[[], Any]:
    """The same two products on the stored cells alone, by SciPy."""
    X, rng = X.astype(np.float32), np.random.default_rng(0)
    A, Z = (rng.random((size, SLOTS), np.float32) for size in X.shape[::-1])
    return lambda: [(X @ A, X.T @ Z) for _ in range(STEPS)]


def templates() -> None:
    """Each other template beside its floor, with about a million cells, or 10⁵ stored ones."""
    sizes = {"rows": 10_000, "columns": 100}
    data = {
        "sparse_coding": planted.sparse_coding(0, **sizes).X,
        "factor_analysis": planted.factor_analysis(0, **sizes).X,
        "binary": planted.binary(0, **sizes).X,
        "ratings": planted.ratings(0, rows=1000, columns=400).X,
        "poisson": sparse.csr_array(planted.poisson(0, rows=1000, columns=1000, level=0.07).X),
    }
    for name, X in data.items():
        floor = sparse_products(X) if sparse.issparse(X) else products(X)
        ours = iterations(IBPGibbs(getattr(models, name)), X, 3)
        low, whole = side_by_side(floor, ours, repeats=5) / (STEPS, 3) * 1e3
        print(f"{name}: products {low:.2f} ms, ours {whole:.1f} ms: {whole / low:.0f} times")


def gaussian() -> None:
    X = flat(0).X
    cold_fit = seconds(lambda: fit(X, progress_bar=False).features)  # first: nothing is compiled

    stock, tuned = side_by_side(
        iterations(DiscreteHMCGibbs(NUTS(bitwise(models.gaussian))), X, 1),
        iterations(IBPGibbs(models.gaussian), X, STEPS),
        repeats=2,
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


def main() -> None:
    parts = {"gaussian": gaussian, "templates": templates}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    print(describe_machine())
    for name in [only] if only else parts:
        parts[name]()


if __name__ == "__main__":
    main()
