"""The warm-up search for a good start. It runs in NumPy, where shapes may change at no cost."""

from numpyro_ibp.search.start import Start, find_starts

__all__ = ["Start", "find_starts"]
