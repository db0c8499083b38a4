"""Annealed importance sampling (Neal 2001), over any kernel that can temper the likelihood.

A pilot run spaces the powers of the likelihood evenly in thermodynamic length, and tunes the kernel
at each. The run that counts starts afresh and adapts nothing, so its weights are unbiased.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import logsumexp

from numpyro_ibp.core.axes import AnyArray, T, U

# (chains, power, tuning) -> the chains after a step that keeps prior × likelihood^power, and their
# log likelihoods
Move = Callable[[T, float, U], tuple[T, AnyArray]]

_PILOT_STRIDE = 0.5  # standard deviations of the log weights, so that neighbouring targets overlap
_LEAST_GROWTH = 1.03  # of the power in a step of the pilot, which bounds its length


def _deviation(values: np.ndarray) -> float:
    """One that a few hopeless chains do not decide. A normal's deciles span 2.56 deviations."""
    finite = values[np.isfinite(values)]
    return float(np.ptp(np.quantile(finite, [0.1, 0.9]))) / 2.56 if len(finite) else 0.0


def pilot(
    move: Move[T, U], tune: Callable[[T, float], U], chains: T, log_likelihoods: AnyArray
) -> tuple[np.ndarray, list[U]]:
    """Powers from 0 to 1, and a tuning for each step between them."""
    powers = [0.0]
    tunings = []
    while (last := powers[-1]) < 1:
        stride = _PILOT_STRIDE / max(_deviation(np.asarray(log_likelihoods, float)), 1e-30)
        # At least ten steps, however flat the likelihood; and a first one, however steep.
        powers.append(min(max(last + min(stride, 0.1), _LEAST_GROWTH * last, 1e-20), 1))
        for _ in range(2):  # so that the tuning kept has seen chains at this power
            tuning = tune(chains, powers[-1])
            chains, log_likelihoods = move(chains, powers[-1], tuning)
        tunings.append(tuning)
    return np.array(powers), tunings


def log_weights(
    move: Move[T, U],
    chains: T,
    log_likelihoods: AnyArray,
    powers: np.ndarray,
    tunings: list[U],
    num_steps: int,
) -> np.ndarray:
    """Each chain's weight, from draws of the prior and their log likelihoods."""
    places = np.linspace(0, len(tunings), num_steps + 1)
    powers = np.interp(places, np.arange(len(powers)), powers)
    total = np.zeros(len(log_likelihoods))
    for place, last, power in zip(places[1:], powers, powers[1:], strict=False):
        total += (power - last) * np.asarray(log_likelihoods, float)
        if power < 1:
            chains, log_likelihoods = move(chains, power, tunings[int(np.ceil(place)) - 1])
    return total


def summarise(log_weights: np.ndarray) -> tuple[float, float, float]:
    """The log of the mean weight, its jackknife error, and the effective number of weights."""
    count = len(log_weights)
    total = logsumexp(log_weights)
    before = np.logaddexp.accumulate(np.append(-np.inf, log_weights[:-1]))
    after = np.logaddexp.accumulate(np.append(-np.inf, log_weights[:0:-1]))[::-1]
    others = np.logaddexp(before, after)
    error = others.std() * np.sqrt(count - 1) if np.isfinite(others).all() else np.inf
    effective = np.exp(2 * total - logsumexp(2 * log_weights))
    return float(total - np.log(count)), float(error), float(effective)
