"""How often `fit` at its defaults gives just the planted features, on data that breaks its model.

Run `python -m benchmarks.misfit`. With `--data`, a folder that holds signatures.npz, "counts" is
made of catalogued signatures. `--cost` instead times what the guards add to a fit of clean data.
"""

import argparse
import inspect
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.timing import describe_machine, seconds
from numpyro_ibp.fitting import fit as fitting
from tests import cases, planted
from tests.fits import quiet
from tests.misfits import MISFITS, counts, scaled_rows

CLEAN = {make.__name__: (make, "gaussian") for make in (cases.blocks, cases.buffet)}
HARD = {"common_depths": (partial(scaled_rows, share=0.6), "poisson")}


def cost() -> None:
    """The first fit of each case, with the time in the two guards taken apart."""
    spent = {}

    def timed(function: Callable) -> Callable:
        def run(*args: Any) -> Any:
            start, result = time.perf_counter(), function(*args)
            spent[function.__name__] = time.perf_counter() - start
            return result

        return run

    print("| Case | Seconds without the guards | Choosing the noise | Support |")
    guards = {name: timed(getattr(fitting, name)) for name in ("choose_noise", "with_support")}
    clean = {make.__name__: make for make in (cases.blocks, cases.flat, cases.buffet)}
    with mock.patch.multiple(fitting, **guards):
        for name, make in (clean | planted.TEMPLATES).items():
            whole = seconds(partial(quiet, make(100).X, "gaussian" if name in clean else name))
            rest = whole - sum(spent.values())
            shares = (f"+{x / rest:.0%}" for x in spent.values())
            print("", name, f"{rest:.1f}", *shares, "", sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument(
        "--only", nargs="+", choices=MISFITS | HARD | CLEAN, default=[*MISFITS, *HARD]
    )
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=100, help="the tests use those from 0")
    parser.add_argument("--times", type=int, default=1, help="so many times the rows")
    parser.add_argument("--cost", action="store_true")
    arguments = parser.parse_args()
    every = MISFITS | HARD | CLEAN
    if arguments.data:
        known = np.load(arguments.data / "signatures.npz")["known"]
        every["counts"] = partial(counts, known=known), "poisson"

    print(describe_machine())
    if arguments.cost:
        return cost()
    print("| Case | Solved | Planted but not stable | Stable | Features | Warned | Seconds |")
    for name in arguments.only:
        (make, model), rows = every[name], {}
        if arguments.times > 1:
            rows["rows"] = arguments.times * inspect.signature(make).parameters["rows"].default
        found, start = [], time.perf_counter()
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
            case = make(seed, **rows)
            result = quiet(case.X, model, seed=seed)
            stable, count = result.stable(), len(case.A)
            missed = int((~case.found(stable.features)).sum())
            solved = not missed and stable.num_features <= count + bool(count)
            warned = [problem.split(":")[0] for problem in result.diagnostics().problems]
            found.append((solved, missed, stable.num_features, result.num_features, warned))
        solved, missed, stable, features, warned = map(list, zip(*found, strict=True))
        each_took = f"{(time.perf_counter() - start) / len(found):.0f}"
        cells = name, f"{sum(solved)} of {len(found)}", missed, stable, features
        warnings = dict(Counter(problem for each in warned for problem in each))
        print("", *cells, warnings, each_took, "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
