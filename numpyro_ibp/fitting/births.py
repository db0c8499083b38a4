"""Proposing births to a chain in warm-up, for as long as it keeps the last ones."""

import numpy as np

from numpyro_ibp.fitting.job import Job
from numpyro_ibp.results.run import State
from numpyro_ibp.search.births import room, with_births
from numpyro_ibp.search.spectral import cosines
from numpyro_ibp.search.start import Start

_KEPT = 0.75  # of the births; a chain that keeps fewer needs no more
_LEVEL = 0.85  # of the features of the chain with most, below which another gets more births
_TWINS = 0.95  # the cosine of two features that are copies
_LEAST_COLUMNS = 8  # with fewer, it is that high by chance


def in_use(job: Job, state: State) -> np.ndarray:
    bits = np.bitwise_or.reduce(job.placement.gather(np.bitwise_or.reduce(state.parts.Z)))
    return np.unpackbits(bits, count=state.slots) > 0


def threshold(job: Job, state: State) -> float:
    """The number of features from which this chain, after a stage, should get more births."""
    used = in_use(job, state)
    born = 0 if state.parts.V is None else (used & ~state.parts.A.any(1)).sum()
    return used.sum() - (1 - _KEPT) * born if born else np.inf


def due(counts: np.ndarray, thresholds: list[float], limit: int) -> np.ndarray:
    """The chains that kept their last births, or have far fewer features than one that had any."""
    most = counts[np.isfinite(thresholds)].max(initial=0)
    return ((counts >= thresholds) | (counts + 4 < _LEVEL * most)) & (counts < 0.7 * limit)


def without_twins(job: Job, state: State) -> State:
    """A birth may become a copy of a feature, and take half its rows. They merge very slowly."""
    slots = np.flatnonzero(in_use(job, state))
    A = state.parts.A
    Y = state.parts.Y
    A = A if Y is None else A * Y.T
    pairs = np.argwhere(np.triu(abs(cosines(A[slots], A[slots])), 1) > _TWINS)
    if not len(pairs) or A.shape[1] < _LEAST_COLUMNS:
        return state
    parts = state.unpack(state.slots)
    Z = parts.Z > 0
    held = parts.Z * parts.V
    for k, copy in slots[pairs]:
        held[:, k] += held[:, copy] * (A[copy] @ A[k]) / (A[k] @ A[k])
        Z[:, k] |= Z[:, copy]
        Z[:, copy] = held[:, copy] = 0
    return State.pack(state.key, parts._replace(Z=Z, V=held), state.sites)


def propose(job: Job, state: State, limit: int) -> State:
    """Without its empty slots, and with new features from its residuals."""
    parts = state.unpack(state.slots)
    used = in_use(job, state)
    gather = job.placement.gather
    assert parts.V is not None
    Y = None if parts.Y is None else parts.Y[:, used]
    start = Start(
        parts.Z[:, used],
        parts.A[used] * (1 if Y is None else Y.T),
        np.zeros(parts.A.shape[1]) if parts.offset is None else parts.offset,
        parts.V[:, used],
        None if parts.row_offset is None else parts.row_offset.ravel(),
        1.0 if parts.dispersion is None else parts.dispersion,
        effects=parts.effects,
    )
    rng = np.random.default_rng(state.key)
    count = room(used.sum(), min(gather(len(start.Z))), limit)
    R = job.plan(limit).family.residuals(rng, job.searched(limit)[0], start)
    start = with_births(rng, R, start, count)
    Y = Y if Y is None else np.pad(Y, ((0, 0), (0, count)), constant_values=1)
    A = np.pad(parts.A[used], ((0, count), (0, 0)))
    return State.pack(state.key, parts._replace(Z=start.Z, V=start.V, A=A, Y=Y), state.sites)
