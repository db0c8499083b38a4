"""The draws that a fit keeps."""

from typing import NamedTuple

import numpy as np


class Draw(NamedTuple):
    """One state of a chain, cut down to the slots in use, with Z packed eight entries to a byte."""

    bits: np.ndarray
    A: np.ndarray
    offset: np.ndarray

    @classmethod
    def pack(cls, Z: np.ndarray, A: np.ndarray, offset: np.ndarray) -> "Draw":
        held = Z.astype(bool)
        used = held.any(0)
        return cls(np.packbits(held[:, used], axis=1), A[used], np.array(offset))

    @property
    def Z(self) -> np.ndarray:
        return np.unpackbits(self.bits, axis=1, count=len(self.A)).astype(np.float32)


class Chain(NamedTuple):
    """A chain after warm-up, on data of unit scale."""

    draws: list[Draw]  # thinned
    traces: dict[str, np.ndarray]  # the scalars, at every iteration
