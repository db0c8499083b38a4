"""R-hat and effective sample sizes: of one scalar, and of a feature as a whole."""

from collections.abc import Iterable

import numpy as np
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy import special

# These fields of a state are not the model's, or depend on which side of a feature a chain holds.
UNREAD = ("log_density", "tail_mass", "accept_prob")
# One lingering feature of a row or two upsets this R-hat. Agreement covers those that matter.
_COUNT = "num_features"


def judged(names: Iterable[str]) -> list[str]:
    """The log likelihood and every scalar site."""
    return [name for name in names if name not in (*UNREAD, _COUNT)]


def is_frozen(name: str, values: np.ndarray) -> bool:
    """Whether some chain never changes a number that is continuous."""
    return name != _COUNT and values.dtype.kind == "f" and not np.ptp(values, axis=1).all()


def _normal_scores(values: np.ndarray) -> np.ndarray:
    _, places, ties = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (ties.cumsum() - (ties - 1) / 2)[places].reshape(values.shape)
    return special.ndtri((ranks - 3 / 8) / (values.size + 1 / 4))


def _size(values: np.ndarray) -> float:
    # The estimate goes negative, or without bound, where each draw undoes the one before.
    most = values.size * max(np.log10(values.size), 1)  # as ArviZ bounds it
    size = float(effective_sample_size(values)) if np.ptp(values) else np.nan
    return most if size <= 0 else min(size, most)


def mixing(name: str, values: np.ndarray) -> tuple[float, float, float]:
    """R-hat, and the bulk and tail sizes, of (chains, iterations)."""
    if is_frozen(name, values):
        return np.inf, np.nan, np.nan
    if not np.ptp(values := values.astype(float)) > 0:  # constant, or NaN somewhere
        return np.nan, np.nan, np.nan
    half = values.shape[1] // 2
    split = np.concatenate([values[:, :half], values[:, -half:]])
    bulk = _normal_scores(split)
    folded = _normal_scores(abs(split - np.median(values)))
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat = np.fmax(gelman_rubin(bulk), gelman_rubin(folded))
        tail = np.fmin.reduce(
            [_size(1.0 * (split <= x)) for x in np.quantile(values, [0.05, 0.95])]
        )
        return float(r_hat) if r_hat == r_hat else np.inf, _size(bulk), float(tail)


def pooled(values: np.ndarray, seen: np.ndarray) -> tuple[float, float]:
    """The effective size of (chains, draws, entries), and the length of their mean's error.

    Both come from the spread between halves of chains, summed over the entries.

    :param seen: (chains, draws), which of the draws have the quantity.
    """
    half = values.shape[1] // 2
    parts = [
        x[rows][on[rows]]
        for x, on in zip(values, seen, strict=True)
        for rows in (slice(half), slice(half, None))
    ]
    parts = [x for x in parts if len(x) > 1]
    if len(parts) < 2 or not (within := np.mean([x.var(0, ddof=1).sum() for x in parts])) > 0:
        return np.nan, np.nan
    between = np.var([x.mean(0) for x in parts], 0, ddof=1).sum()
    total = within * (1 - len(parts) / seen.sum()) + between
    size = min(len(parts) * total / (between + 1e-300), seen.sum())
    return float(size), float(np.sqrt(total / size))
