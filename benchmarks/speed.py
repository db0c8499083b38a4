"""The tuned samplers beside their two matrix products, and beside NumPyro's stock sampler.

Run `python -m benchmarks.speed` on an idle machine. The Gaussian data is "flat": D = 100, with 20
features.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import NUTS, DiscreteHMCGibbs
from scipy import sparse

from benchmarks.timing import describe_machine, effective, iterations, seconds, side_by_side
from numpyro_ibp import IBPGibbs, bitwise, fit, models
from numpyro_ibp.likelihoods.cells import dot
from tests import planted
from tests.cases import flat, hide

SLOTS = 32
STEPS = 20
# About a million cells each, or 10⁵ stored ones.
SIZES = {name: {"rows": 10_000, "columns": 100} for name in planted.TEMPLATES} | {
    "ratings": {"rows": 1000, "columns": 400},
    "poisson": {"rows": 1000, "columns": 1000, "level": 0.07},
}


def products(X: np.ndarray) -> Callable[[], Any]:
    """XAᵀ and ZᵀX, `STEPS` times."""
    rng = np.random.default_rng(0)
    A = rng.standard_normal((SLOTS, X.shape[1]))
    Z = rng.random((len(X), SLOTS)) < 0.2
    arrays = [jnp.asarray(x, float) for x in (X, A, Z)]
    both = jax.jit(lambda X, A, Z: (dot(X, A.T), dot(Z.T, X))).lower(*arrays).compile()

    def run() -> None:
        for _ in range(STEPS):
            jax.block_until_ready(both(*arrays))

    return run


def sparse_products(X: sparse.csr_array) -> Callable[[], Any]:
    """The same two products on the stored cells alone, by SciPy and so always on the CPU."""
    X, rng = X.astype(np.float32), np.random.default_rng(0)
    A, Z = (rng.random((size, SLOTS), np.float32) for size in X.shape[::-1])
    return lambda: [(X @ A, X.T @ Z) for _ in range(STEPS)]


def _mixing(run: Callable[[], Any], milliseconds: float) -> str:
    """Of the log likelihood, over 400 more iterations."""
    trace = np.concatenate([run()[1] for _ in range(400 // STEPS)])
    return (
        f"{effective(trace[None]) / len(trace) / milliseconds * 1e3:.1f} effective samples a second"
    )


def template(name: str) -> None:
    X = planted.TEMPLATES[name](0, **SIZES[name]).X
    X = sparse.csr_array(X) if name == "poisson" else X
    floor = sparse_products(X) if sparse.issparse(X) else products(X)
    ours = iterations(IBPGibbs(getattr(models, name)), X, STEPS)
    low, whole = side_by_side(floor, ours, repeats=5) / STEPS * 1e3
    print(f"{name}: products {low:.2f} ms, ours {whole:.1f} ms: {whole / low:.1f} times")
    print(f"  {_mixing(ours, whole)}")


def gaussian(rows: int) -> None:
    X = flat(0, rows=rows).X
    kernels = [iterations(IBPGibbs(models.gaussian), x, STEPS) for x in (X, hide(X)[0])]
    floor, whole, missing = side_by_side(products(X), *kernels, repeats=7) / STEPS * 1e3
    print(f"N={rows}: products {floor:.2f} ms, ours {whole:.2f} ms: {whole / floor:.2f} times")
    print(f"  {_mixing(kernels[0], whole)}")
    print(f"  with 20% missing {missing:.1f} ms: {missing / whole:.1f} times the complete one")


def stock() -> None:
    X = flat(0).X
    cold_fit = seconds(lambda: fit(X, progress_bar=False).features)  # first: nothing is compiled
    theirs, ours = side_by_side(
        iterations(DiscreteHMCGibbs(NUTS(bitwise(models.gaussian))), X, 1),
        iterations(IBPGibbs(models.gaussian), X, STEPS),
        repeats=2,
    ) / (1, STEPS)
    print(
        f"N=1000: stock {theirs:.2f} s, ours {ours * 1e3:.2f} ms: {theirs / ours:.0f} times faster"
    )
    print(
        f"default fit, with compilation: {cold_fit:.1f} s, {cold_fit / theirs:.2f} stock iterations"
    )


def counts() -> None:
    """The same planted features, with counts near 10 and near a million."""
    data = [planted.poisson(0, rows=1000, level=level).X for level in (10, 1e6)]
    small, large = side_by_side(*(iterations(IBPGibbs(models.poisson), X, STEPS) for X in data))
    print(f"poisson: counts near a million cost {large / small:.2f} times what those near 10 do")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["stock", "gaussian", *planted.TEMPLATES, "counts"]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--rows", nargs="+", type=int, default=[10**4, 10**5], help="for gaussian")
    arguments = parser.parse_args()
    print(describe_machine())
    for name in arguments.only:
        if name == "gaussian":
            for rows in arguments.rows:
                gaussian(rows)
        else:
            {"stock": stock, "counts": counts}.get(name, partial(template, name))()


if __name__ == "__main__":
    main()
