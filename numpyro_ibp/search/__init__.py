"""Warm-up searches for a good start. They run in NumPy, where shapes may change at no cost.

Each module's `find` returns the features, and `extend` assigns further rows to them.
"""

from contextlib import AbstractContextManager

from threadpoolctl import threadpool_limits

from numpyro_ibp.search import binary, counts, dictionary, linear

__all__ = ["binary", "counts", "dictionary", "linear", "one_blas_thread"]


def one_blas_thread() -> AbstractContextManager:
    """The products are small: BLAS's own threads gain nothing, and crawl on a busy machine."""
    return threadpool_limits(1, "blas")
