"""How well `stable()` finds the features that a field agrees on, at the defaults.

Run `python -m benchmarks.known FOLDER`. Each set is a file with `X`, and `truth` on its `side`. The
score is the mean |r| between each known feature and a match of its own.
"""

import argparse
import time
from itertools import permutations
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment

from benchmarks.timing import describe_machine
from numpyro_ibp import Fit
from numpyro_ibp.search.spectral import cosines
from tests.fits import quiet

SETS = {
    "bfi": "factor_analysis",
    "spi": "factor_analysis",
    "swimmer": "parts",
    "golub": "parts",
    "kang": "parts",
    "kang counts": "poisson",
    "rnamix": "parts",
    "football": "network",
    "circles414": "network",
}
PARTNER = 0.9  # a cosine between features


def load(folder: Path, name: str) -> tuple[np.ndarray, np.ndarray, str]:
    """Counts of cells come as log(1 + counts at the mean depth), unless the template is poisson."""
    saved = np.load(folder / f"{name.split()[0]}.npz")
    X = saved["X"].astype(float)
    if SETS[name] == "poisson":
        X = sparse.csr_array(X)
    elif saved["kind"] == "cells":
        depths = X.sum(1, keepdims=True)
        X = np.log1p(X / depths * depths.mean())
    return X, saved["truth"].astype(float), str(saved["side"])


def score(stable: Fit, truth: np.ndarray, side: str) -> float:
    found = stable.weights if side == "rows" else stable.features.T
    found = found if stable.standardised_loadings is None else stable.standardised_loadings
    close = abs(cosines(*((x - x.mean(0)).T for x in (truth, found))))
    return close[linear_sum_assignment(close, maximize=True)].sum() / len(close)


def partners(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    return abs(cosines(own, other)).max(1, initial=0) > PARTNER


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    print(describe_machine())
    print("| Data | Median score | Scores | Stable | With a partner in another seed | Seconds |")
    for name in arguments.only:
        X, truth, side = load(arguments.folder, name)
        start = time.perf_counter()
        fits = [quiet(X, SETS[name], seed=seed).stable() for seed in range(arguments.seeds)]
        seconds = (time.perf_counter() - start) / len(fits)
        scores = np.array([score(x, truth, side) for x in fits])
        features = [x.features for x in fits]
        shared = np.concatenate([[], *(partners(*pair) for pair in permutations(features, 2))])
        counts = [x.num_features for x in fits]
        cells = f"{np.median(scores):.3f}", scores.round(3), counts
        cells += f"{shared.sum():.0f} of {len(shared)}", f"{seconds:.0f}"
        print("", name, *cells, "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
