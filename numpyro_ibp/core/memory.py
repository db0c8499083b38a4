"""Keeping within memory, and refusing at once what would not fit."""

import math
from collections.abc import Iterator

import numpy as np
import psutil
from numpy.typing import DTypeLike


def cores() -> int:
    """Those that this process may use, under its affinity and its container's quota."""
    import joblib  # it would add a tenth to this package's import time

    return joblib.cpu_count()


def check_memory(what: str, needed: float, fix: str, limit: float | None = None) -> None:
    allowed = psutil.virtual_memory().total if limit is None else limit
    if needed > allowed:
        source = "this machine has" if limit is None else "max_memory allows"
        raise ValueError(
            f"{what} would need about {needed / 1e9:,.2f} GB of memory, but {source} "
            f"{allowed / 1e9:,.2f} GB. {fix}"
        )


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An empty array on a 64-byte boundary, which JAX on a CPU can use without copying it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.empty(size + 64, np.uint8)
    first = -room.ctypes.data % 64
    return room[first : first + size].view(dtype).reshape(shape)


def chunks(count: int, width: int, cells: int = 2**20) -> Iterator[slice]:
    """Slices of `count` rows of this width, each of about so many cells: by default, 8 MB."""
    size = max(cells // max(width, 1), 1)
    return (slice(first, min(first + size, count)) for first in range(0, count, size))


def at_once(chains: int, cells: int) -> int:
    """How many chains run side by side. A large one fills the cores by itself."""
    return 1 if cells > 2**24 else min(chains, cores())
