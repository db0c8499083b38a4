"""Fit scikit-learn's digits with a fifth of the pixels hidden, and draw the features."""

import argparse
import math

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

from numpyro_ibp import Fit, fit


def draw(result: Fit, path: str) -> None:
    columns = 16
    rows = max(math.ceil(result.num_features / columns), 1)
    figure = Figure(figsize=(0.7 * columns, 0.85 * rows + 0.4), layout="constrained")
    figure.suptitle("Features of the digits, with the share of images that hold each")
    axes = figure.subplots(rows, columns).ravel()
    for ax in axes:
        ax.set_axis_off()
    for ax, feature, share in zip(axes, result.features, result.assignments.mean(0), strict=False):
        ax.imshow(feature.reshape(8, 8), cmap="RdBu_r", vmin=-10, vmax=10)
        ax.set_title(f"{share:.0%}", fontsize=8, pad=2)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", default="digits_features.png", help="where to save it")
    picture = parser.parse_args().picture

    X = load_digits().data
    hidden = np.random.default_rng(0).random(X.shape) < 0.2
    seen = np.where(hidden, np.nan, X)
    result = fit(seen)

    print(f"Features: {result.num_features}")
    for name, guess in (("IBP", result.impute()), ("column mean", np.nanmean(seen, 0))):
        print(
            f"RMSE on the hidden pixels, {name}: {np.sqrt(((guess - X)[hidden] ** 2).mean()):.3f}"
        )
    draw(result, picture)
    print(f"Saved {picture}")


if __name__ == "__main__":
    main()
