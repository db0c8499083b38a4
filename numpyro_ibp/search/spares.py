"""Spare features for warm-up to shape or discard.

A sampler sheds a needless feature far more easily than it grows a shared one from a single row.
So where a search is likely to have found too few, it pays to start with too many.
"""

from typing import Any

import numpy as np

_SHARE = 0.15


def with_spares(rng: np.random.Generator, start: dict[str, Any], limit: int) -> dict[str, Any]:
    """Each spare has random holders and is as yet zero. A quarter of the slots stay empty."""
    found, rows = len(start["A"]), len(start["Z"])
    count = max(min(found + 24, limit * 3 // 4 - found, rows // 2), 0)
    Z = rng.random((rows, count)) < _SHARE
    Z[rng.integers(rows, size=count), np.arange(count)] = True
    spares = {"Z": Z, "V": rng.standard_normal(Z.shape), "Y": np.ones((start["A"].shape[1], count))}
    start = start | {k: np.hstack([start[k], x]) for k, x in spares.items() if k in start}
    return start | {"A": np.pad(start["A"], ((0, count), (0, 0)))}
