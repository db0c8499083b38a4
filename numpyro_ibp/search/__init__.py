"""Warm-up searches for a good start. They run in NumPy, where shapes may change at no cost.

Each module's `find` returns the features, and `extend` assigns further rows to them.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import threadpool_limits

from numpyro_ibp.search import (
    binary,
    counts,
    covariates,
    dictionary,
    linear,
    misfit,
    mixed,
    network,
    robust,
    varied_counts,
)

__all__ = [
    "binary",
    "counts",
    "covariates",
    "dictionary",
    "linear",
    "misfit",
    "mixed",
    "network",
    "one_blas_thread",
    "robust",
    "varied_counts",
]

_lock, _limit, _users = threading.Lock(), ExitStack(), 0


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The products are small: BLAS's own threads gain nothing, and crawl on a busy machine.

    The limit is the whole process's, so the first thread in sets it and the last one out lifts it.
    """
    global _users
    with _lock:
        if not _users:
            _limit.enter_context(threadpool_limits(1, "blas"))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limit.close()
