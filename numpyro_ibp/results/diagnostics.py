"""Whether to trust a fit, from quantities that ignore the order of the slots."""

from dataclasses import dataclass

import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

from numpyro_ibp.results.draws import WARN_ABOVE, pressure
from numpyro_ibp.results.posterior import Posterior

_MAX_R_HAT = 1.2  # the bound of Brooks and Gelman (1998)
# The density depends on which side of a feature a chain holds, and the others are not the model's.
_UNJUDGED = ("log_density", "tail_mass", "accept_prob")
# One lingering feature of a row or two upsets this R-hat. Agreement covers those that matter.
_COUNT = "num_features"


@dataclass(frozen=True)
class Diagnostics:
    """:ivar r_hat: split R-hat of the log likelihood, the feature count and each scalar site.
    :ivar ess: the effective sample size of each. Both are empty with under four draws a chain,
        and NaN where they cannot be estimated, as for a count that never changes.
    :ivar agreeing_chains: the best chain, and those that found the same features.
    :ivar problems: what is wrong, in words.
    """

    r_hat: dict[str, float]
    ess: dict[str, float]
    agreeing_chains: list[int]
    num_chains: int
    problems: list[str]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        table = [f"{'':18}{'R-hat':>7}{'ESS':>8}"]
        table += [f"{k:18}{value:7.2f}{self.ess[k]:8.0f}" for k, value in self.r_hat.items()]
        agreement = f"{len(self.agreeing_chains)} of {self.num_chains} chains agree."
        return "\n".join([*table, agreement, *(self.problems or ["No problem was found."])])


def _is_frozen(name: str, values: np.ndarray) -> bool:
    """Whether some chain never changes a number that is continuous."""
    return name != _COUNT and values.dtype.kind == "f" and not np.ptp(values, axis=1).all()


def _mixing(name: str, values: np.ndarray) -> tuple[float, float]:
    if _is_frozen(name, values):
        return np.inf, np.nan
    if not np.ptp(values := values.astype(float)):
        return np.nan, np.nan
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat, ess = float(split_gelman_rubin(values)), float(effective_sample_size(values))
    # The estimate can go negative, or without bound, on a very short chain.
    most = values.size * np.log10(values.size)  # as ArviZ bounds it
    return r_hat if r_hat == r_hat else np.inf, min(
        ess, max(most, values.size)
    ) if ess > 0 else np.nan


def diagnose(posterior: Posterior, truncation_argument: str) -> Diagnostics:
    chains, slots, (members, agreeing) = posterior.chains, posterior.truncation, posterior.alignment
    traces = {k: np.array([c.traces[k] for c in chains]) for k in chains[0].traces}
    mixing = {k: _mixing(k, x) for k, x in traces.items() if k not in _UNJUDGED and x.shape[1] > 3}
    r_hat, ess = ({name: pair[i] for name, pair in mixing.items()} for i in (0, 1))

    problems = []
    if pressure(chains, slots) > WARN_ABOVE:
        problems.append(
            f"The truncation binds: up to {traces['num_features'].max():.0f} of the {slots} slots "
            "were in use, so features may be missing or merged, and alpha is biased upward. "
            f"Raise {truncation_argument}."
        )
    if not len(members):
        problems.append(
            "The fit has collapsed to no features: the offset and the noise explain all of X. "
            "Either X has no features, or they are too faint, or another model suits it better."
        )
    floor, draws = posterior.form.law.least_dispersion, posterior.draws
    if (
        floor
        and 1 <= np.mean([np.asarray(d.parameters.dispersion).max() for d in draws]) / floor < 1.5
    ):
        problems.append(
            f"The noise has collapsed: the features explain X to within {floor:g} of its standard "
            "deviation, the least that the model allows. Read noise_scale as an upper bound."
        )
    if frozen := [name for name in mixing if _is_frozen(name, traces[name])]:
        problems.append(
            f"A chain is frozen: it never changed {frozen}, so its draws show only where it "
            "started. Raise num_warmup, or use another start or sampler."
        )
    judged = (name for name in r_hat if name not in (_COUNT, *frozen))
    unmixed = {name: round(r_hat[name], 2) for name in judged if r_hat[name] > _MAX_R_HAT}
    if len(agreeing) < len(chains):
        problems.append(
            f"The chains disagree: {len(chains) - len(agreeing)} of {len(chains)} found other "
            "features than the best one. The features shown are one explanation among several; "
            "predictions use them all. More warm-up may help, unless no one set is best."
        )
    elif unmixed:
        problems.append(
            f"The chains have not mixed: R-hat is above {_MAX_R_HAT} for {unmixed}. Raise "
            "num_warmup and num_samples."
        )
    return Diagnostics(r_hat, ess, agreeing, len(chains), problems)
