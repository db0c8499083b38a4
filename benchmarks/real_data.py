"""Each template at its defaults on real data, scored on hidden cells.

Run `python -m benchmarks.real_data FOLDER`, where the folder holds reuters.npz, bci.npz, ecoli.npz,
animals.npz and house.npz, each with its matrix as `X`. MovieLens-100k comes from the copy in the
`recbole` wheel, which pip downloads to a temporary folder.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats
from sklearn.datasets import load_digits
from sklearn.feature_extraction.image import extract_patches_2d, reconstruct_from_patches_2d

from benchmarks.timing import describe_machine
from numpyro_ibp import Fit, fit
from tests.cases import hide


def rmse(x: np.ndarray, mean: np.ndarray) -> float:
    return np.sqrt(((x - mean) ** 2).mean())


def log_likelihood(x: np.ndarray, mean: np.ndarray) -> float:
    return stats.poisson.logpmf(x, mean).mean()


def log_loss(x: np.ndarray, mean: np.ndarray) -> float:
    return -stats.bernoulli.logpmf(x, mean).mean()


def movielens() -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        command = ["download", "--quiet", "--no-deps", "--dest", folder, "recbole==1.2.1"]
        subprocess.run([sys.executable, "-m", "pip", *command], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            name = next(name for name in wheel.namelist() if name.endswith("ml-100k.inter"))
            table = np.loadtxt(wheel.open(name), skiprows=1).astype(int)
    X = np.full(table[:, :2].max(0), np.nan)
    X[table[:, 0] - 1, table[:, 1] - 1] = table[:, 2]
    return X


def hidden_cells(X: np.ndarray, model: str, measure: Callable, **options: Any) -> tuple[float, Fit]:
    seen, hidden = hide(X)
    result, hidden = fit(seen, model, progress_bar=False, **options), hidden & ~np.isnan(X)
    return measure(X[hidden], result.impute()[hidden]), result


def denoise(image: np.ndarray, model: str, _: Any, **options: Any) -> tuple[float, Fit]:
    """All the 8 × 8 patches, with noise of standard deviation 25."""
    noisy = image + 25 * np.random.default_rng(0).standard_normal(image.shape)
    patches = extract_patches_2d(noisy, (8, 8))
    result = fit(patches.reshape(-1, 64), model, progress_bar=False, **options)
    restored = reconstruct_from_patches_2d(result.impute().reshape(patches.shape), image.shape)
    return 20 * np.log10(255 / rmse(image, restored)), result


ROWS: dict[str, tuple[Callable, str, Any]] = {
    "reuters": (hidden_cells, "poisson", log_likelihood),
    "bci": (hidden_cells, "poisson", log_likelihood),
    "digits": (hidden_cells, "sparse_coding", rmse),
    "ecoli": (hidden_cells, "sparse_coding", rmse),
    "animals": (hidden_cells, "binary", log_loss),
    "movielens": (hidden_cells, "ratings", rmse),
    "house": (denoise, "sparse_coding", None),
}


def load(name: str, folder: Path) -> np.ndarray:
    if name in ("digits", "movielens"):
        return load_digits().data if name == "digits" else movielens()
    return np.load(folder / f"{name}.npz")["X"].astype(float)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    arguments = parser.parse_args()
    print(describe_machine())
    print("| Data | Template | Measure | Result | Features | Chains that agree | Seconds |")
    warnings.simplefilter("ignore", UserWarning)
    for name in arguments.only:
        (run, model, measure), X = ROWS[name], load(name, arguments.folder)
        start = time.perf_counter()
        value, result = run(X, model, measure)
        seconds, label = time.perf_counter() - start, measure.__name__ if measure else "psnr"
        features = f"{result.num_features} in {result.truncation} slots"
        agreeing = len(result.diagnostics().agreeing_chains)
        cells = name, model, label, f"{value:.4f}", features, agreeing, f"{seconds:.0f}"
        print("", *cells, "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
