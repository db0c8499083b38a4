"""Sites that several templates declare alike."""

from typing import Any

import numpyro
import numpyro.distributions as dist


def entries(name: str, law: dist.Distribution, *shape: int) -> Any:
    """An array of independent entries, as one event."""
    return numpyro.sample(name, law.expand(shape).to_event(len(shape)))


def feature_scale(unit: Any, name: str = "feature_scale") -> Any:
    # This prior vanishes fast at zero. Features too faint to see would otherwise fit pure noise.
    return numpyro.sample(name, dist.InverseGamma(3.0, unit))
