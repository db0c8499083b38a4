"""The `network` template at its defaults: planted communities, hidden links, and a large graph.

Run `python -m benchmarks.networks PART`. The part `links` needs `--tasks FOLDER`, which holds the
task's definition `networks.py`, with its data in `FOLDER/../data`.
"""

import argparse
import importlib
import resource
import sys
import time
from pathlib import Path
from types import ModuleType

import numpy as np

from benchmarks.studies import row
from benchmarks.timing import describe_machine
from tests import networks
from tests.fits import quiet

PLANTED = {
    "even": {},
    "heavy": {"heavy": True},
    "across": {"across": True, "directed": True},
    "random": {"heavy": True},
}


def planted(names: list[str], seeds: range) -> None:
    row("Planted", "Solved", "Features", "Stable")
    for name in names:
        solved, counts, stable = 0, [], []
        for seed in seeds:
            case = networks.binary(networks.communities(100 + seed, **PLANTED[name]))
            X = networks.rewired(case, seed) if name == "random" else case.X
            result = quiet(X, "network", seed=seed)
            counts.append(result.num_features)
            stable.append((result := result.stable()).num_features)
            solved += not result.num_features if name == "random" else case.solved(result)
        row(name, f"{solved} of {len(seeds)}", counts, stable)


def links(task: ModuleType, masks: range) -> None:
    row("Network", "Area under ROC", "Average precision", "On each mask", "Features")
    for name in task.NAMES:
        fits = [quiet(task.load(name, mask)[1], "network") for mask in masks]
        scores = np.array([task.score(name, x.impute(), mask) for mask, x in enumerate(fits)])
        row(name, *scores.mean(0), scores.T.round(3).tolist(), [x.num_features for x in fits])


def scale(nodes: int) -> None:
    row("Nodes", "Links", "Solved", "Seconds", "Peak GB")
    case = networks.binary(networks.communities(0, nodes, degree=20))
    start, result = time.perf_counter(), quiet(case.X, "network")
    spent, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    row(nodes, case.X.nnz // 2, case.solved(result.stable()), round(spent), peak / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["planted", "links", "scale"])
    parser.add_argument("--tasks", type=Path)
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--only", nargs="+", choices=PLANTED, default=list(PLANTED))
    parser.add_argument("--nodes", type=int, default=50_500)
    given = parser.parse_args()
    print(describe_machine())
    if given.part == "planted":
        planted(given.only, range(given.seeds or 10))
    elif given.part == "scale":
        scale(given.nodes)
    elif given.tasks:
        sys.path.insert(0, str(given.tasks))
        links(importlib.import_module("networks"), range(given.seeds or 5))
    else:
        parser.error("links needs --tasks")


if __name__ == "__main__":
    main()
