"""What it takes to carry a run on."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from numpyro_ibp.core.parts import Parts, in_slots
from numpyro_ibp.models.priors import Prior
from numpyro_ibp.models.template import Template
from numpyro_ibp.results.draws import Chain
from numpyro_ibp.tracing.program import Kwargs


class State(NamedTuple):
    """A chain's state on the host. Z is packed into bits, and V kept only where Z is 1."""

    key: np.ndarray
    parts: Parts[np.ndarray]
    sites: dict[str, np.ndarray]  # the others, by name
    sticks: np.ndarray | None = None

    @classmethod
    def pack(
        cls, key: np.ndarray, parts: Parts[np.ndarray], sites: dict[str, np.ndarray]
    ) -> "State":
        Z = parts.Z.astype(bool)
        V = parts.V
        return cls(key, parts._replace(Z=np.packbits(Z, axis=1), V=V if V is None else V[Z]), sites)

    @property
    def slots(self) -> int:
        return len(self.parts.A)

    def unpack(self, truncation: int) -> Parts[np.ndarray]:
        """With empty slots added to make up the truncation."""
        Z = np.unpackbits(self.parts.Z, axis=1, count=self.slots)
        V = None
        if self.parts.V is not None:
            V = np.ones(Z.shape, self.parts.V.dtype)
            V[Z > 0] = self.parts.V
        return in_slots(self.parts._replace(Z=Z, V=V), truncation)


@dataclass
class Progress:
    """An unfinished run."""

    states: list[State]
    truncation: int
    limit: int  # of the truncation
    num_warmup: int  # still to do
    num_samples: int  # in all
    thin: int = 0  # not yet chosen
    chains: list[Chain] = field(default_factory=list)

    @property
    def sampled(self) -> int:
        return len(self.chains[0].traces["log_density"]) if self.chains else 0


class Origin(NamedTuple):
    """How `fit` made a posterior. A file cannot hold a user's template, or a prior's function."""

    name: str
    template: Template | None
    method: str
    prior: Prior | None
    arguments: Kwargs
    fixed_truncation: bool
    thin: int
    states: list[State]  # empty if the method cannot carry on
    groups: np.ndarray | None = None
    fingerprint: list[float] | None = None  # of a user's prior or template
    sequences: tuple[int, ...] | None = None  # their lengths, under a Markov prior
