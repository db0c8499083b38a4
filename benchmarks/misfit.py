"""How often `fit` at its defaults gives just the planted features, on data that breaks its model.

Run `python -m benchmarks.misfit`. With `--data`, a folder that holds signatures.npz, "counts" is
made of catalogued signatures.
"""

import argparse
import inspect
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import describe_machine
from tests import cases
from tests.fits import quiet
from tests.misfits import MISFITS, counts

CLEAN = {make.__name__: (make, "gaussian") for make in (cases.blocks, cases.buffet)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--only", nargs="+", choices=MISFITS | CLEAN, default=list(MISFITS))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=100, help="the tests use those from 0")
    parser.add_argument("--times", type=int, default=1, help="so many times the rows")
    arguments = parser.parse_args()
    every = MISFITS | CLEAN
    if arguments.data:
        known = np.load(arguments.data / "signatures.npz")["known"]
        every["counts"] = partial(counts, known=known), "poisson"

    print(describe_machine())
    print("| Case | Solved | Planted but not stable | Stable | Features | Warned | Seconds |")
    for name in arguments.only:
        (make, model), rows = every[name], {}
        if arguments.times > 1:
            rows["rows"] = arguments.times * inspect.signature(make).parameters["rows"].default
        found, start = [], time.perf_counter()
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
            case = make(seed, **rows)
            result = quiet(case.X, model, seed=seed)
            stable, planted = result.stable(), len(case.A)
            missed = int((~case.found(stable.features)).sum())
            solved = not missed and stable.num_features <= planted + bool(planted)
            warned = [problem.split(":")[0] for problem in result.diagnostics().problems]
            found.append((solved, missed, stable.num_features, result.num_features, warned))
        solved, missed, stable, features, warned = map(list, zip(*found, strict=True))
        seconds = f"{(time.perf_counter() - start) / len(found):.0f}"
        cells = name, f"{sum(solved)} of {len(found)}", missed, stable, features
        warnings = dict(Counter(problem for each in warned for problem in each))
        print("", *cells, warnings, seconds, "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
