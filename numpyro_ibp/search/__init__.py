"""Warm-up searches for a good start. They run in NumPy, where shapes may change at no cost.

Each module's `find` returns the features, and `extend` assigns further rows to them.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import jax
from threadpoolctl import threadpool_limits

from numpyro_ibp.core.axes import T, U
from numpyro_ibp.core.memory import cores
from numpyro_ibp.search import (
    binary,
    counts,
    covariates,
    depths,
    dictionary,
    factorisations,
    linear,
    misfit,
    mixed,
    network,
    robust,
    series,
    varied_counts,
)

__all__ = [
    "binary",
    "counts",
    "covariates",
    "depths",
    "dictionary",
    "each",
    "factorisations",
    "linear",
    "misfit",
    "mixed",
    "network",
    "one_blas_thread",
    "robust",
    "series",
    "varied_counts",
]

_owner = threading.RLock()
_limit = ExitStack()
_depth = 0


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The products are small: BLAS's own threads gain nothing, and crawl on a busy machine.

    The limit is the whole process's, and only the thread that set it can lift it. So the first
    thread in does both, and any other runs under whatever limit it finds.
    """
    global _depth
    if not _owner.acquire(blocking=False):
        yield
        return
    _depth += 1
    try:
        if _depth == 1:
            _limit.enter_context(threadpool_limits(1, "blas"))
        yield
    finally:
        _depth -= 1
        if not _depth:
            _limit.close()
        _owner.release()


def each(function: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """Work in NumPy, on all the cores."""
    x64 = jax.config.read("jax_enable_x64")

    def run(item: T) -> U:
        with jax.enable_x64(x64):
            return function(item)

    with one_blas_thread(), ThreadPoolExecutor(cores()) as pool:
        return list(pool.map(run, items))
