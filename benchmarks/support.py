"""Whether support is calibrated on real data: do one half's stable features show in the other half?

Run `python -m benchmarks.support FOLDER`, where the folder holds the .npz files named below.
`--known` instead compares the stable features of two data sets with what is known of them.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
from scipy.optimize import nnls
from sklearn.datasets import load_digits
from sklearn.feature_extraction.image import extract_patches_2d

from benchmarks import known as answers
from benchmarks.known import partners
from benchmarks.timing import describe_machine
from tests.fits import quiet

SETS = {
    "digits": "poisson",
    "digits_gaussian": "gaussian",
    "digits_sparse_coding": "sparse_coding",
    "tabletop": "gaussian",
    "ecoli": "sparse_coding",
    "reuters": "poisson",
    "bci": "poisson",
    "animals": "binary",
    "house": "sparse_coding",
    "signatures": "poisson",
    "nips234": "binary",
    "lazega_cowork": "binary",
    "nutrimouse": "sparse_coding",
    "breast_tcga": "sparse_coding",
    "prostate": "sparse_coding",
    "german_credit": "sparse_coding",
} | {name: model for name, model in answers.SETS.items() if model != "network"}


def load(name: str, folder: Path) -> np.ndarray:
    """Views are standardised and joined, and a mixed table gives its numeric columns."""
    if name in answers.SETS:
        return answers.load(folder, name)[0]
    if name.startswith("digits"):
        return load_digits().data
    if (table := folder / f"{name}.csv").exists():
        import pandas as pd

        X = pd.read_csv(table).select_dtypes("number").to_numpy(float)
    elif "X" in (data := np.load(folder / f"{name}.npz")):
        X = data["X"].astype(float)
        if name == "house":
            X = extract_patches_2d(X, (8, 8), max_patches=4000, random_state=0).reshape(-1, 64)
        return X
    else:
        X = np.hstack([x for x in data.values() if x.ndim == 2])
    return (X - np.nanmean(X, 0)) / np.nanstd(X, 0)


def halves(name: str, X: np.ndarray) -> None:
    order = np.random.default_rng(0).permutation(X.shape[0])
    fits = [quiet(X[rows], SETS[name]) for rows in np.array_split(order, 2)]
    stable = [x.stable() for x in fits]
    back = sum(partners(x.features, y.features).sum() for x, y in (stable, stable[::-1]))
    # A feature near the threshold may be stable in one half alone, and still be found in both.
    every = [np.vstack([x.features, x.stable(0.0).features]) for x in fits[::-1]]
    found = sum(partners(x.features, y).sum() for x, y in zip(stable, every, strict=True))
    counts = [x.num_features for x in stable]
    print("", name, SETS[name], counts, found, back, "", sep=" | ", flush=True)


def signatures(folder: Path) -> None:
    data = np.load(folder / "signatures.npz")
    result, known = quiet(data["X"], "poisson").stable(), data["known"].astype(float)
    best = []
    for feature in result.features.astype(float):
        pairs = itertools.combinations(known, 2)
        error = min(nnls(np.transpose(pair), feature)[1] for pair in pairs)
        best.append(np.sqrt(1 - error**2 / (feature @ feature)))
    print(f"signatures: {result}\n  support: {result.support.round(2)}")
    print("  cosine with a known signature or a sum of two:", np.round(best, 2), flush=True)


def tabletop(folder: Path) -> None:
    data = np.load(folder / "tabletop.npz")
    result = quiet(data["X"], "gaussian")
    held = result.stable().assignments > 0.5
    same = (held[:, :, None] == data["truth"][:, None].astype(bool)).sum(0)
    print(f"tabletop: {result}\n  photos right for each object, by a stable feature:", end=" ")
    print(np.maximum(same, len(held) - same).max(0, initial=0), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--known", action="store_true")
    arguments = parser.parse_args()
    print(describe_machine())
    if arguments.known:
        for check in (signatures, tabletop):
            if check.__name__ in arguments.only:
                check(arguments.folder)
        return
    print("| Data | Template | Stable in each half | With a partner | With a stable one |")
    for name in arguments.only:
        halves(name, load(name, arguments.folder))


if __name__ == "__main__":
    main()
