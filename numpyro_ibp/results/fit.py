"""`Fit`, the result of `fit`."""

import numpy as np

from numpyro_ibp.results.alignment import align
from numpyro_ibp.results.draws import Chain


class Fit:
    """A posterior, summarised in X's units: X ≈ assignments @ features + offset.

    :ivar features: (features, columns). The features that exist with probability above ½, the
        commonest first, each on the side that at most half the rows hold.
    :ivar assignments: (rows, features). The probability that a row holds a feature.
    :ivar offset: (columns,). The mean of a row that holds none of them.
    :ivar noise_scale: the posterior mean of the noise's standard deviation.
    :ivar truncation: the number of slots that the sampler ended with.
    """

    def __init__(
        self, chains: list[Chain], location: np.ndarray, scale: float, truncation: int
    ) -> None:
        self._chains, self._location, self._scale = chains, location, scale
        self.truncation = truncation
        aligned, agreeing = align(chains)
        seen = aligned.seen[:, None].astype(float)
        self.features: np.ndarray = scale * (aligned.values / seen)
        self.assignments: np.ndarray = (aligned.rows / seen).T
        means = [d.Z.mean(0, dtype=float) @ d.A + d.offset for c in agreeing for d in c.draws]
        mean_row = location + scale * np.mean(means, axis=0)
        self.offset: np.ndarray = mean_row - self.assignments.mean(0) @ self.features
        noise = np.mean([chain.traces["noise_scale"] for chain in agreeing], dtype=float)
        self.noise_scale = scale * float(noise)

    @property
    def num_features(self) -> int:
        return len(self.features)

    def impute(self) -> np.ndarray:
        """The posterior predictive mean of every cell, observed or missing, over all chains."""
        draws = [draw for chain in self._chains for draw in chain.draws]
        total = np.zeros((len(self.assignments), len(self.offset)))
        for draw in draws:
            total += draw.Z @ draw.A + draw.offset
        return self._location + self._scale / len(draws) * total

    def __repr__(self) -> str:
        return (
            f"Fit({self.num_features} features of {len(self.assignments)} rows and "
            f"{len(self.offset)} columns, noise scale {self.noise_scale:.3g})"
        )
