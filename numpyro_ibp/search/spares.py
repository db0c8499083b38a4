"""Spare features for warm-up to shape or discard.

A sampler sheds a needless feature far more easily than it grows a shared one from a single row.
So where a search is likely to have found too few, it pays to start with too many.
"""

import numpy as np

from numpyro_ibp.search.start import Start

_SHARE = 0.15  # of the rows: enough to shape a spare, and few enough to leave it


def with_spares(rng: np.random.Generator, start: Start, limit: int) -> Start:
    """Each spare has random holders and is as yet zero. A quarter of the slots stay empty."""
    found, rows = len(start.A), len(start.Z)
    count = max(min(found + 24, limit * 3 // 4 - found, rows // 2), 0)
    Z = rng.random((rows, count)) < _SHARE
    Z[rng.integers(rows, size=count), np.arange(count)] = True
    V = np.hstack([start.held, rng.standard_normal(Z.shape)])
    return start._replace(Z=np.hstack([start.Z, Z]), V=V, A=np.pad(start.A, ((0, count), (0, 0))))
