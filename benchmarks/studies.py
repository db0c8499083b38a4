"""Mixed tables, views and covariates at the defaults: real tasks, planted ones, and a large table.

Run `python -m benchmarks.studies PART`. The parts `tables`, `views` and `groups` need
`--tasks FOLDER`, which holds the tasks' definitions `mixed.py` and `views.py`, with their data in
`FOLDER/../data`. `views --mofa` needs mofapy2.
"""

import argparse
import importlib
import resource
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.timing import describe_machine, seconds
from tests import tables as planted
from tests.fits import quiet


def row(*cells: object) -> None:
    print(
        "", *(f"{x:.3f}" if isinstance(x, float) else x for x in cells), "", sep=" | ", flush=True
    )


def tables(task: ModuleType, seeds: range) -> None:
    row(
        "Table",
        "Seed",
        "Numeric error",
        "Wrong labels",
        "90% intervals cover",
        "Features",
        "Stable",
    )
    for name in task.NAMES:
        truth, seen, kinds, scored = task.load(name)
        numeric = [column for column, x in kinds.items() if "levels" not in x]
        kinds = {k: x["levels"] if x["kind"] == "ordinal" else x["kind"] for k, x in kinds.items()}
        for seed in seeds:
            result = quiet(seen, "mixed", kinds=kinds, seed=seed)
            low, high = (x[numeric] for x in result.impute_interval())
            inside = ((low <= truth[numeric]) & (truth[numeric] <= high)).to_numpy()[
                scored[numeric]
            ]
            errors = task.score(name, result.impute()).values()
            row(
                name,
                seed,
                *errors,
                inside.mean(),
                result.num_features,
                result.stable().num_features,
            )


def views(task: ModuleType, mofa: bool) -> None:
    row("Data", "Hidden", "RMSE", "90% intervals cover", "Features", "Seconds", "MOFA+'s")
    for name in ("nutrimouse", "breast_tcga"):
        for hidden in ("cells", "view"):
            X, seen, view = task.load(name, hidden)
            run = partial(
                quiet, {f"view {v}": seen[:, view == v] for v in np.unique(view)}, "mixed"
            )
            result, times = run(), []
            if mofa and hidden == "cells":
                importlib.import_module("mofapy2.run.entry_point")
                unit = (seen - np.nanmean(seen, 0)) / np.nanstd(seen, 0)
                rival = sum(seconds(partial(task.mofa, unit, view, count)) for count in (15, 30))
                times = [f"{seconds(run):.1f}", f"{rival:.1f}"]
            low, high, means = (
                np.hstack([*x.values()]) for x in (*result.impute_interval(), result.impute())
            )
            inside = ((low <= X) & (high >= X))[np.isnan(seen)].mean()
            row(
                name,
                hidden,
                task.score(name, hidden, means)[0],
                inside,
                result.num_features,
                *times,
            )


def groups(folder: Path, seeds: range) -> None:
    row("Data", "Seed", "Stable features", "Best area under ROC", "That of a stable feature")
    for name, label, group in (
        ("nutrimouse", "genotype", "wt"),
        ("breast_tcga", "subtype", "Basal"),
    ):
        data = np.load(folder / f"{name}.npz")
        for seed in seeds:
            result = quiet({view: data[view] for view in data["views"]}, "mixed", seed=seed)
            stable = result.stable()
            areas = (
                [abs(roc_auc_score(data[label] == group, x) - 0.5) + 0.5 for x in each.weights.T]
                for each in (result, stable)
            )
            row(name, seed, stable.num_features, *(max(x, default=0.5) for x in areas))


PLANTED = {
    "table": (planted.planted_table, "mixed"),
    "views": (planted.planted_views, "mixed"),
    "graded views": (partial(planted.planted_views, graded=True), "mixed"),
    **{
        f"batches, {model}": (partial(planted.planted_batches, model=model), model)
        for model in ("mixed", "gaussian", "sparse_coding", "binary", "poisson")
    },
}


def recovery(names: list[str], seeds: range) -> None:
    row("Planted", "Solved", "Features", "90% intervals of the effects cover")
    for name in names:
        (make, model), solved, counts, inside = PLANTED[name], 0, [], []
        for seed in seeds:
            case = make(100 + seed)  # the tests use those from 0
            result = quiet(case.X, model, covariates=case.batch, seed=seed)
            solved += case.solved(result.stable())
            counts.append(result.num_features)
            if case.batch is not None:
                low, high = map(np.asarray, result.effect_interval())
                inside.append(((low < case.effects) & (case.effects < high)).mean())
        row(name, f"{solved} of {len(seeds)}", counts, np.mean(inside) if inside else "")


def scale(rows: list[int]) -> None:
    row("Rows", "Solved", "Seconds", "Iterations kept", "Peak GB so far", "Features")
    for count in rows:
        case, start = planted.planted_table(0, count, 50), time.perf_counter()
        result = quiet(case.X, "mixed")
        spent, peak = (
            time.perf_counter() - start,
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        )
        kept = result.traces["alpha"].shape[1]
        row(
            count, case.solved(result.stable()), round(spent), kept, peak / 1e6, result.num_features
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["tables", "views", "groups", "planted", "scale"])
    parser.add_argument("--tasks", type=Path)
    parser.add_argument("--mofa", action="store_true")
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--only", nargs="+", choices=PLANTED, default=list(PLANTED))
    parser.add_argument("--rows", nargs="+", type=int, default=[25_000, 100_000])
    given = parser.parse_args()
    if given.part not in ("planted", "scale") and not given.tasks:
        parser.error(f"{given.part} needs --tasks")
    sys.path.append(str(given.tasks))
    warnings.simplefilter("ignore", UserWarning)
    print(describe_machine())
    seeds = range(given.seeds or (10 if given.part == "planted" else 3))
    parts = {
        "tables": lambda: tables(importlib.import_module("mixed"), seeds),
        "views": lambda: views(importlib.import_module("views"), given.mofa),
        "groups": lambda: groups(given.tasks.parent / "data", seeds),
        "planted": lambda: recovery(given.only, seeds),
        "scale": lambda: scale(given.rows),
    }
    parts[given.part]()


if __name__ == "__main__":
    main()
