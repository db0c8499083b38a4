"""`IBPGibbs` on hand-written models: the sweep's speed, and finding features from a cold start.

Run `python -m benchmarks.any_model speed` on an idle machine, `... spellings` or `... recovery`.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, DiscreteHMCGibbs

from benchmarks.timing import describe_machine, iterations, side_by_side
from numpyro_ibp import IBPGibbs, bitwise
from numpyro_ibp.plans.state import IBPGibbsState
from tests import cases, literature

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
    for rows, seconds in zip(sizes, side_by_side(*runs, repeats=7) / STEPS, strict=True):
        print(f"N={rows}: sweep {seconds * 1e3:.1f} ms, {seconds / rows * 1e6:.1f} µs a row")


def spellings() -> None:
    """One model as a masked matrix, in plates and as long data: its posterior, and its cost."""
    rows, columns, y, N, D = literature.planted("records", 0).args
    X, seen = np.zeros((N, D), np.float32), np.zeros((N, D), bool)
    X[rows, columns], seen[rows, columns] = y, True

    def law() -> dist.Distribution:
        mean = literature.buffet(N) @ literature.table("A", dist.Normal(), literature.K, D)
        return dist.Normal(mean, numpyro.sample("noise", dist.HalfNormal()))

    def matrix() -> None:
        numpyro.sample("X", law().mask(seen).to_event(2), obs=X)

    def plates() -> None:
        cells = law()
        with numpyro.plate("columns", D), numpyro.plate("rows", N), handlers.mask(mask=seen):
            numpyro.sample("X", cells, obs=X)

    def long() -> None:
        literature.records(rows, columns, y, N, D)

    for model in (matrix, plates, long):
        kernel = IBPGibbs(model)

        def step(state: IBPGibbsState, _: None, kernel: IBPGibbs = kernel) -> tuple:
            return kernel.sample(state, (), {}), (state.z["noise"], state.z["alpha_Z"])

        run = jax.jit(partial(jax.lax.scan, step, length=2000))
        state = jax.block_until_ready(run(kernel.init(jax.random.key(0), 500, None, (), {}))[0])
        start = time.process_time()
        noise, alpha = jax.device_get(run(state)[1])
        print(
            f"{model.__name__}: {(time.process_time() - start) / 2:.2f} ms an iteration; noise "
            f"{noise.mean():.4f} ± {noise.std():.4f}, alpha {alpha.mean():.2f} ± {alpha.std():.2f}"
        )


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
    parser.add_argument("part", choices=["speed", "spellings", "recovery"])
    parser.add_argument("--seeds", type=int, default=10)
    arguments = parser.parse_args()
    print(describe_machine())
    if arguments.part == "speed":
        speed()
    elif arguments.part == "spellings":
        spellings()
    else:
        recovery(range(arguments.seeds))


if __name__ == "__main__":
    main()
