"""All of `fit`'s methods side by side. Run `python -m benchmarks.methods PART`.

table     time, features found, hidden-cell error and mixing on blocks, flat and digits
recovery  on how many of ten seeds each method finds every feature of blocks and of flat
growth    the time of one collapsed sweep as the rows grow tenfold
errors    EP's marginals, from near mean field to a power of 1, against the enumerated ones
traps     how many of 100 chains leave a wrong start, without and with the moves on whole slots
"""

import argparse
import time
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

from benchmarks.timing import describe_machine, side_by_side
from numpyro_ibp.fitting.methods import METHODS
from numpyro_ibp.likelihoods.gaussian import Factors, Scales
from numpyro_ibp.process.odds import ibp
from numpyro_ibp.samplers import collapsed_gibbs
from tests import cases
from tests.fits import quiet
from tests.linear_gaussian import marginal_errors
from tests.samplers.test_split_merge import RATE, TRAPS, escapes

SAMPLERS = ("gibbs", "collapsed", "slice", "nuts")
DIGITS = {"truncation": 32, "num_chains": 1}  # left to grow, every method would take minutes


def data_sets() -> Iterator[tuple[str, np.ndarray, cases.Case | None, dict[str, int]]]:
    for make in (cases.blocks, cases.flat):
        yield make.__name__, make(0).X, make(0), {}
    yield "digits", load_digits().data, None, DIGITS


def table(methods: list[str]) -> None:
    print(
        "| Data | Method | Seconds | Features | Found | Hidden-cell RMSE | ESS/s, fit | ESS/s, K₊ |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for name, X, case, options in data_sets():
        seen, hidden = cases.hide(X)
        for method in methods:
            jax.clear_caches()  # so that every time includes compiling
            start = time.perf_counter()
            result = quiet(seen, "gaussian", method, **options)
            seconds = time.perf_counter() - start
            found = "" if case is None else f"{case.found(result.features).sum()} of {len(case.A)}"
            error = np.sqrt(((result.impute() - X)[hidden] ** 2).mean())
            # A count that never moves has no effective sample size.
            mixing = [
                f"{result.diagnostics().ess[trace] / seconds:.3g}"
                if method in SAMPLERS and np.ptp(result.traces[trace])
                else ""
                for trace in ("log_likelihood", "num_features")
            ]
            cells = name, f"`{method}`", f"{seconds:.0f}", result.num_features, found
            print("|", " | ".join(map(str, [*cells, f"{error:.3f}", *mixing])), "|", flush=True)


def recovery(methods: list[str]) -> None:
    for method in methods:
        for make in (cases.blocks, cases.flat):
            found = [
                case.found(quiet(case.X, method=method, seed=seed).features)
                for seed, case in enumerate(map(make, range(10)))
            ]
            print(
                f"{method}, {make.__name__}: every feature on {np.all(found, 1).sum()} of 10 "
                f"seeds, {np.sum(found)} of {np.size(found)} in all",
                flush=True,
            )


def growth(_: list[str]) -> None:
    @jax.jit
    def sweep(X: jax.Array, factors: Factors) -> Factors:
        seed, scales = jnp.ones(2, jnp.uint32), Scales(cases.NOISE, 1.0, None, 0.0)
        odds = ibp(seed, factors.Z.sum(0), len(X), 2.0, 1.0, 0.0)
        return collapsed_gibbs.step(seed, X, None, factors, scales, odds)

    sizes, runs = (1000, 3000, 10_000), []
    for case in (cases.flat(0, rows=rows) for rows in sizes):
        arrays = case.X, np.pad(case.Z, ((0, 0), (0, 12))), np.zeros((32, 100)), np.zeros(100)
        X, *factors = (jnp.asarray(x, float) for x in arrays)
        runs.append(partial(sweep, X, Factors(*factors)))
    times = side_by_side(*runs, repeats=7)
    for rows, seconds in zip(sizes, times, strict=True):
        print(f"N = {rows}: {1e3 * seconds:.0f} ms a sweep, {1e6 * seconds / rows:.1f} µs a row")
    print(f"Ten times the rows take {times[-1] / times[0]:.1f} times as long.")


def errors(_: list[str]) -> None:
    for power in (0.01, 0.1, 0.5, 1.0):
        found = marginal_errors(power, range(20))
        print(
            f"EP at power {power}: errors in Z Zᵀ and Z A",
            found.mean(0).round(2),
            "at worst",
            found.max(0).round(2),
        )


def traps(_: list[str]) -> None:
    for trap in TRAPS:
        print(trap, *(escapes(trap, rate, seeds=100) for rate in (0.0, RATE)))


def main() -> None:
    parts = {part.__name__: part for part in (table, recovery, growth, errors, traps)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    arguments = parser.parse_args()
    print(describe_machine(), end="\n\n")
    parts[arguments.part](arguments.methods)


if __name__ == "__main__":
    main()
