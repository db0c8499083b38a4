"""When a run of the default length may end early, judged from its scalars."""

import numpy as np

from numpyro_ibp.results.draws import Chain, traces_of
from numpyro_ibp.results.mixing import judged, mixing

LEAST_WARMUP = 100  # two stages, of which the first follows the search
_LEAST_SAMPLES = 200  # of chains that overlap, so that four of them can reach `_ENOUGH`
_DRIFT = 0.75  # deviations between two halves, which is a split R-hat of 1.08
_WARM = 1.1  # the R-hat of Gelman and Rubin's usual rule
_MIXED = 1.05  # a stricter one, for the draws that count
_ENOUGH = 100  # effective samples, which put a mean within a tenth of a deviation
_APART = 4  # deviations within a chain, between the chains' means: they then never overlap
_LATELY = 50  # draws over which that is judged, which are one stage

_Traces = dict[str, np.ndarray]


def _level(traces: _Traces) -> bool:
    """Whether the chains have stopped drifting, on the scale of their spread over all chains."""
    values = np.array([traces["log_likelihood"], traces["num_features"]], float)
    early, late = np.array_split(values, 2, axis=2)
    return bool((abs(late.mean((1, 2)) - early.mean((1, 2))) <= _DRIFT * values.std((1, 2))).all())


def _apart(traces: _Traces) -> bool:
    """Whether each keeps to a mode of its own. No more draws would lessen their differences."""
    fits = traces["log_likelihood"][:, -_LATELY:].astype(float)
    return bool(fits.mean(1).var() > _APART**2 * fits.var(1).mean())


def _mixed(traces: _Traces, most: float, least: float) -> bool:
    found = (mixing(name, traces[name]) for name in judged(traces))
    return not any(r_hat > most or np.fmin(bulk, tail) < least for r_hat, bulk, tail in found)


def _settled(traces: _Traces, most: float, least: float) -> bool:
    return _level(traces) and (_apart(traces) or _mixed(traces, most, least))


def warm(stage: list[Chain]) -> bool:
    """Whether warm-up may end. Chains that overlap but have not mixed may still gain from it."""
    return _settled(traces_of(stage), _WARM, 0)


def steady(chains: list[Chain], planned: int) -> bool:
    """Whether the rest of the planned draws would add little."""
    traces = traces_of(chains)
    drawn = traces["log_likelihood"].shape[1]
    if drawn >= _ENOUGH and _level(traces) and _apart(traces):
        return True
    return drawn >= max(planned / 2, _LEAST_SAMPLES) and _settled(traces, _MIXED, _ENOUGH)
