"""The models of the manual's gallery, each with planted data of 250 rows and 30 columns."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import expit

N, D, FEATURES = 250, 30, 5
MODELS = {}
_PAGE = (Path(__file__).parents[1] / "docs/gallery.md").read_text("utf-8")
for _block in re.findall(r"```python\n(.*?)```", _PAGE.partition("## An autoencoder")[0], re.S):
    exec(_block, MODELS)


class Planted(NamedTuple):
    args: tuple
    held: np.ndarray  # Z, times any weights

    def found(self, held):
        """For each planted feature, whether a fitted one has a correlation above 0.8 with it."""
        a, b = (np.asarray(x, float) - np.mean(x, 0) for x in (self.held, held))
        norms = np.outer(np.linalg.norm(a, axis=0), np.linalg.norm(b, axis=0))
        return (abs(a.T @ b) / (norms + 1e-12)).max(1, initial=0) > 0.8

    def solved(self, result):
        weights = result.features.T if len(result.weights) != len(self.held) else result.weights
        return bool(self.found(weights).all()) and result.num_features <= self.held.shape[1] + 1


def planted(name, seed, rows=N):
    rng = np.random.default_rng(seed)
    Z, A = 1.0 * (rng.random((rows, FEATURES)) < 0.3), rng.normal(size=(FEATURES, D))
    noise, b = rng.normal(0, 0.5, (rows, D)), rng.normal(size=D)
    match name:
        case "linear":
            args = (Z @ A + noise,)
        case "heavy_tails":
            args = (3 * b + Z @ A + 0.5 * rng.standard_t(3, (rows, D)),)
        case "covariates":
            C = rng.normal(size=(rows, 3))
            args = C @ rng.normal(0, 3, (3, D)) + Z @ A + noise, C
        case "swap":
            Z = Z[:, :4] * rng.normal(size=(rows, 4))
            args = (Z @ A[:4] + noise,)
        case "sparse_loadings":
            Z = (rng.random((D, 4)).argsort(0) < 9) * rng.normal(size=(D, 4))
            args = (rng.normal(size=(rows, 4)) @ Z.T + noise,)
        case "rates":
            args = (rng.poisson(0.5 + Z @ rng.gamma(1, 3, A.shape)),)
        case "negative_binomial":
            depth = rng.normal(0, 0.7, rows)
            mean = np.exp(depth[:, None] + 2 + b / 2 + Z @ A)
            args = rng.poisson(mean * rng.gamma(5, 1 / 5, mean.shape)), depth
        case "logits":
            args = (1 * (rng.random((rows, D)) < expit(b - 1 + 3 * Z @ A)),)
        case "noisy_or":
            W = 0.9 * (rng.random(A.shape).argsort(1) < 8)
            args = (1 * (rng.random((rows, D)) > 0.97 * np.exp(Z @ np.log1p(-W))),)
        case "two_views":
            # The first feature shows in X alone, and the last in Y alone.
            A[-1, :15] = A[0, 15:] = 0
            args = (Z @ A + noise)[:, :15], rng.poisson(np.exp(1 + b / 2 + Z @ A)[:, 15:])
    return Planted(tuple(x.astype(np.float32) if x.dtype == float else x for x in args), Z)


NAMES = ["linear", "heavy_tails", "covariates", "swap", "sparse_loadings", "rates"]
NAMES += ["negative_binomial", "logits", "noisy_or", "two_views"]
