"""When a run of the default length may end early, judged from its scalars."""

import numpy as np

from numpyro_ibp.results.diagnostics import judged, mixing
from numpyro_ibp.results.draws import Chain, traces_of

LEAST_WARMUP, _LEAST_SAMPLES = 100, 200
_WATCHED = "log_likelihood", "num_features"
_DRIFT = 0.75  # deviations between two halves, which is a split R-hat of 1.08
_MIXED, _ENOUGH = 1.05, 100  # an R-hat, and effective samples
_APART = 2  # deviations within a chain between the chains' means: they would not meet in this run


def level(chains: list[Chain]) -> bool:
    """Whether the chains have stopped drifting, on the scale of their spread over all chains."""
    traces = traces_of(chains)
    values = np.array([traces[name] for name in _WATCHED], float)
    early, late = np.array_split(values, 2, axis=2)
    return bool((abs(late.mean((1, 2)) - early.mean((1, 2))) <= _DRIFT * values.std((1, 2))).all())


def steady(chains: list[Chain], planned: int) -> bool:
    """Whether the rest of the planned draws would add little.

    Either the chains have mixed, or each keeps to a mode of its own. The differences between those
    modes are then most of the error, and no more draws would lessen them.
    """
    traces = traces_of(chains)
    if traces["log_likelihood"].shape[1] < max(planned / 2, _LEAST_SAMPLES) or not level(chains):
        return False
    watched = (traces[name].astype(float) for name in _WATCHED)
    if any(x.mean(1).var() > _APART**2 * x.var(1).mean() for x in watched):
        return True
    found = (mixing(name, traces[name]) for name in judged(traces))
    return not any(r_hat > _MIXED or np.fmin(bulk, tail) < _ENOUGH for r_hat, bulk, tail in found)
