"""What a user waits for: whole default fits, beside another commit's and beside NMF.

Run `python -m benchmarks.waiting PART` on an idle machine. The part `against` needs `--data`, as
`benchmarks.real_data` does, and `--other`, a checkout of the commit to compare with.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import numpy as np
from numpyro.infer import SVI
from numpyro.optim import Adam
from scipy import sparse
from sklearn.decomposition import NMF

from benchmarks.scale import peak_gigabytes
from benchmarks.studies import row
from benchmarks.timing import describe_machine, effective, seconds, side_by_side
from numpyro_ibp import IBP_ELBO, AutoIBP, Fit, models
from tests.cases import Case, flat
from tests.fits import CASES, quiet

# It runs in either checkout, and so uses only what both have.
_ONE_FIT = """
import json, pathlib, sys, time, warnings
import numpy as np
from numpyro_ibp import fit
from benchmarks import real_data
warnings.simplefilter("ignore")
if (name := sys.argv[1]) == "readme":
    rng = np.random.default_rng(0)
    X = (rng.random((200, 3)) < 0.3) @ rng.normal(size=(3, 30)) + rng.normal(0, 0.5, (200, 30))
    start, value, result = time.perf_counter(), np.nan, fit(X, progress_bar=False)
else:
    (run, model, measure), X = real_data.ROWS[name], real_data.load(name, pathlib.Path(sys.argv[2]))
    start, (value, result) = time.perf_counter(), run(X, model, measure)
spent = time.perf_counter() - start
print(json.dumps([spent, float(value), result.traces["log_likelihood"].tolist()]))
"""
NAMES = "readme", "reuters", "movielens", "digits"


def against(other: Path, data: Path, names: list[str]) -> None:
    row("Data", "Checkout", "Seconds", "Held-out figure", "Effective samples a second")
    for name in names:
        for label, folder in (("other", other.resolve()), ("this", Path.cwd())):
            command = [sys.executable, "-c", _ONE_FIT, name, str(data.resolve())]
            variables = os.environ | {"PYTHONPATH": str(folder)}
            output = subprocess.check_output(command, cwd=folder, env=variables)
            spent, value, traces = json.loads(output.splitlines()[-1])
            row(name, label, f"{spent:.1f}", f"{value:.4f}", effective(np.array(traces)) / spent)


def sparse_counts(rows: int, columns: int, features: int = 10, each: float = 55) -> Case:
    """A row holds a fifth of the features, each with so many counts, and a little background."""
    rng = np.random.default_rng(0)
    Z, A = rng.random((rows, features)) < 0.2, rng.dirichlet(np.full(columns, 0.1), features)
    amounts = np.column_stack([Z * rng.gamma(3, each / 3, Z.shape), np.full(rows, each / 10)])
    X = sparse.csr_array((rows, columns), dtype=np.float32)
    for amount, chances in zip(amounts.T, [*A, None], strict=True):
        i = np.repeat(np.arange(rows, dtype=np.int32), rng.poisson(amount))
        j = rng.choice(columns, len(i), p=chances).astype(np.int32)
        X += sparse.csr_array((np.ones(len(i), np.float32), (i, j)), X.shape)
    return Case(X, Z, A, 0.9)


def _ours(case: Case) -> None:
    start, result = time.perf_counter(), quiet(case.X, "poisson")
    stable, spent = result.stable(), time.perf_counter() - start
    found = f"{case.found(stable.features).sum()} of {len(case.A)}, among {stable.num_features}"
    rate = effective(result.traces["log_likelihood"]) / spent
    row("Fit", "Non-zeros", "Found", "Seconds", "Effective samples a second", "Peak GB")
    row("poisson", case.X.nnz, found, round(spent), rate, peak_gigabytes())


def nmf() -> None:
    """NMF is credited with its best run, as if its user could tell which that is."""
    _ours(case := sparse_counts(20_000, 2000))
    start, found = time.perf_counter(), 0
    options = {"beta_loss": "kullback-leibler", "solver": "mu", "init": "random"}
    for rank in (5, 10, 15, 20):
        for seed in range(5):
            features = NMF(rank, random_state=seed, **options).fit(case.X).components_
            found = max(found, case.found(features).sum())
    row("KL-NMF", case.X.nnz, f"{found} of {len(case.A)}", round(time.perf_counter() - start))


def _svi_steps(name: str, size: int, stored: int = 80_000) -> Callable[[], object]:
    rng, model = np.random.default_rng(0), getattr(models, name)
    cells = np.divmod(rng.choice(size**2, stored, replace=False), size)
    X = sparse.csr_array((rng.integers(1, 4, stored).astype(float), cells), (size, size))
    method = SVI(model, AutoIBP(model), Adam(0.01), IBP_ELBO())
    state = method.init(jax.random.key(0), X, truncation=16)
    return partial(jax.jit(lambda state: method.update(state, X, truncation=16)), state)


def svi() -> None:
    """The same number of stored cells, in a matrix of 16 times the cells."""
    row("Template", "A step on 1000², in ms", "On 4000²", "Ratio")
    for name in ("ratings", "poisson"):
        small, large = side_by_side(*(_svi_steps(name, size) for size in (1000, 4000))) * 1e3
        row(name, small, large, large / small)


def calls(rows: int, models: list[str]) -> None:
    """Each thing that is asked of a fit, in seconds, on planted data of so many rows by 100."""
    asked: dict[str, Callable[[Fit, np.ndarray, Path], object]] = {
        "stable": lambda result, X, path: result.stable(),
        "summary": lambda result, X, path: result.summary(),
        "transform": lambda result, X, path: result.transform(X),
        "impute": lambda result, X, path: result.impute(),
        "save": lambda result, X, path: result.save(path),
        "load": lambda result, X, path: Fit.load(path),
    }
    row("Template", "Rows", "fit", *asked)
    for model in models:
        X = CASES[model](0, rows=rows, columns=100).X if model != "gaussian" else flat(0, rows).X
        start, result = time.perf_counter(), quiet(X, model)
        times = [time.perf_counter() - start]
        with tempfile.TemporaryDirectory() as folder:
            times += [seconds(partial(x, result, X, Path(folder, "fit"))) for x in asked.values()]
        row(model, rows, *(f"{x:.1f}" for x in times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["against", "nmf", "cells", "svi", "calls"])
    parser.add_argument("--rows", type=int, default=50_000, help="for calls")
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--other", type=Path)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    print(describe_machine())
    if given.part == "nmf":
        nmf()
    elif given.part == "calls":
        calls(given.rows, given.models)
    elif given.part == "svi":
        svi()
    elif given.part == "cells":
        _ours(sparse_counts(10**5, 10**4, each=47))
    elif given.other and given.data:
        against(given.other, given.data, given.only)
    else:
        parser.error("against needs --other and --data")


if __name__ == "__main__":
    main()
