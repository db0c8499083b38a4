"""`fit`'s methods."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numpyro_ibp.infer.program import Values
from numpyro_ibp.runs import mean_field, relaxed
from numpyro_ibp.runs.draws import Chain
from numpyro_ibp.runs.ensemble import Variant
from numpyro_ibp.runs.job import Job, Schedule

# (job, truncation, packed starts, generator, schedule) -> chains
Chains = Callable[[Job, int, list[Values], np.random.Generator, Schedule], list[Chain]]


class Method(NamedTuple):
    """An exact sampler has a `variant` of the tuned plan. Any other method has `chains`."""

    num_warmup: int
    num_samples: int
    num_chains: int
    variant: Variant = lambda plan: plan
    chains: Chains | None = None
    gibbs_first: int = 0  # iterations of the tuned sampler that finish the search
    models: tuple[str, ...] | None = None  # None for all


METHODS = {
    "gibbs": Method(300, 500, 4),
    "nuts": Method(100, 100, 2, chains=relaxed.chains, gibbs_first=100),
    "svi": Method(1000, 100, 2, chains=mean_field.chains, gibbs_first=100),
}
