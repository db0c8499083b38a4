"""Refusing at once what would not fit in memory."""

import contextlib
import os
from pathlib import Path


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
