"""Keeping within memory, and refusing at once what would not fit."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike


def machine_memory() -> float:
    """The bytes of this machine, or of its container; infinite if the system does not say."""
    limits = [float("inf")]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with contextlib.suppress(ValueError, OSError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def check_memory(what: str, needed: float, fix: str, limit: float | None = None) -> None:
    allowed = machine_memory() if limit is None else limit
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
    return 1 if cells > 2**24 else min(chains, os.cpu_count() or 1)
