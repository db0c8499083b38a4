"""`IBPGibbs` on hand-written models: the sweep's speed, and finding features from a cold start.

Run `python -m benchmarks.any_model speed` on an idle machine, or `... recovery`.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, DiscreteHMCGibbs

from benchmarks.timing import describe_machine, iterations, side_by_side
from numpyro_ibp import IBPGibbs, bitwise
from tests import cases

STEPS = 5


def sweep_alone(X: np.ndarray) -> Callable[..., Any]:
    """The textbook model with its continuous sites held at their true values."""
    A = np.random.default_rng(1).standard_normal((32, X.shape[1]))
    A[:20] = cases.flat(0, rows=len(X)).A
    return handlers.condition(cases.textbook, {"alpha": 2.5, "A": A, "sigma": cases.NOISE})


def speed() -> None:
    X = cases.flat(0).X
    whole = iterations(IBPGibbs(cases.textbook), X, STEPS, num_warmup=20 * STEPS)
    for _ in range(20):
        whole()
    stock, ours, whole = side_by_side(
        iterations(DiscreteHMCGibbs(NUTS(bitwise(sweep_alone(X)))), X, 1),
        iterations(IBPGibbs(sweep_alone(X), search=False), X, STEPS),
        whole,
        repeats=3,
    ) / (1, STEPS, STEPS)
    print(f"N=1000: stock sweep {stock:.2f} s, ours {ours * 1e3:.1f} ms: {stock / ours:.0f} times")
    print(f"  an adapted iteration with NUTS on A, alpha and sigma: {whole * 1e3:.1f} ms")

    sizes = (1000, 3000, 10_000)
    data = [cases.flat(0, rows=rows).X for rows in sizes]
    runs = (iterations(IBPGibbs(sweep_alone(X), search=False), X, STEPS) for X in data)
    for rows, time in zip(sizes, side_by_side(*runs, repeats=7) / STEPS, strict=True):
        print(f"N={rows}: sweep {time * 1e3:.1f} ms, {time / rows * 1e6:.1f} µs a row")


def recovery(seeds: range) -> None:
    for label, noise in (("Gaussian", dist.Normal), ("Student-t", partial(dist.StudentT, 4.0))):
        for make in (cases.blocks, cases.flat):
            solved, counts = 0, []
            for seed in seeds:
                case = make(seed)
                kernel = IBPGibbs(partial(cases.textbook, noise=noise))
                mcmc = MCMC(kernel, num_warmup=200, num_samples=100, progress_bar=False)
                mcmc.run(jax.random.key(seed), case.X)
                draws = mcmc.get_samples()
                solved += case.found(draws["A"].mean(0)).all()
                counts.append(int(np.median(draws["Z"].any(1).sum(1))))
                jax.clear_caches()
            print(
                f"{label}, {make.__name__}: every feature found on {solved} of {len(seeds)} seeds; "
                f"median slots in use {counts}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "recovery"])
    parser.add_argument("--seeds", type=int, default=10)
    arguments = parser.parse_args()
    print(describe_machine())
    if arguments.part == "speed":
        speed()
    else:
        recovery(range(arguments.seeds))


if __name__ == "__main__":
    main()
