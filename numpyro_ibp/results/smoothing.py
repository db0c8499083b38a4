"""New rows in order: a Gibbs run on each feature's whole path, with the features held."""

import itertools

import jax
import numpy as np
from scipy import special

from numpyro_ibp.families.law import Parameters, Rows
from numpyro_ibp.samplers import paths

_draw = jax.jit(paths.draw)


def _path(
    rng: np.random.Generator, gains: np.ndarray, moves: np.ndarray, starts: np.ndarray
) -> np.ndarray:
    """Padded to a power of two with another sequence, so that few lengths are compiled."""
    more = max(2 ** (len(starts) - 1).bit_length(), 1024) - len(starts)
    seed = rng.integers(2**32, size=2, dtype=np.uint32)
    padded = np.pad(gains, ((0, 0), (0, more))), moves, np.pad(starts, (0, more), constant_values=1)
    return np.asarray(_draw(seed, *padded))[: len(starts)]


def explore(
    rows: Rows, given: Parameters, starts: np.ndarray, sweeps: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """The mean assignments and weights, as slots by rows. The last draw is left in `rows`.

    A sequence starts with each feature on as often as in the fit.
    """
    assert given.transitions is not None
    rng = np.random.default_rng(seed)
    shares = given.next_row.astype(float).clip(1e-6, 1 - 1e-6)
    # A slot beyond the fit's features is a person's bias in ratings, which is always on.
    counts = np.tile([[0, 1e6]], (len(shares), 2, 1))
    counts[: len(given.transitions)] = given.transitions
    moves = (counts + 0.5) / (counts + 0.5).sum(-1, keepdims=True)
    first = np.outer(special.logit(shares) - special.logit(moves[:, 0, 1]), starts)

    def alone(k: int, power: float) -> None:
        slab = rows.slab(k, power)
        on = _path(rng, np.stack([0 * slab.gain, slab.gain + first[k]]), moves[k], starts)
        rows.set(k, on * slab.draw(rng.uniform(1e-12, 1, len(on)))[0])

    def together(j: int, k: int, power: float) -> None:
        off = np.zeros(len(starts))
        rows.set(k, off)
        gain = rows.slab(j, power).gain + first[j]
        others = []
        for held in (off, 1 + off):
            rows.set(j, held)
            others.append(rows.slab(k, power).gain + first[k])
        gains = np.stack([off, others[0], gain, gain + others[1]])
        states = _path(rng, gains, np.kron(moves[j], moves[k]), starts)
        rows.set(j, 1.0 * (states > 1))
        rows.set(k, 1.0 * (states % 2))

    def sweep(power: float) -> None:
        rows.begin(rng.uniform(1e-12, 1), power)
        order = iter(rng.permutation(len(shares)).tolist())
        for j, k in itertools.zip_longest(order, order if given.V_prior is None else ()):
            alone(j, power) if k is None else together(j, k, power)

    for power in [*rows.powers(), *[1.0] * rows.burn]:
        sweep(power)
    assignments, weights = np.zeros((2, *rows.held.shape))
    for _ in range(sweeps):
        sweep(1.0)
        assignments += rows.held != 0
        weights += rows.held
    return assignments / sweeps, weights / sweeps
