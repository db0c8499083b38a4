"""Whether to trust a fit, from quantities that ignore the order of the slots."""

from dataclasses import dataclass

import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

from numpyro_ibp.models.scaling import NOISE_FLOOR
from numpyro_ibp.results.posterior import Posterior
from numpyro_ibp.runs.exact import WARN_ABOVE, pressure

_MAX_R_HAT = 1.2
# The density depends on which side of a feature a chain holds, and the others are not the model's.
_UNJUDGED = ("log_density", "tail_mass", "accept_prob")
# One lingering feature of a row or two upsets this R-hat. Agreement covers those that matter.
_COUNT = "num_features"


@dataclass(frozen=True)
class Diagnostics:
    """:ivar r_hat: split R-hat of the log likelihood, the feature count and each scalar site.
    :ivar ess: the effective sample size of each. Both are empty with under four draws a chain.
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


def _mixing(values: np.ndarray) -> tuple[float, float]:
    if not np.ptp(values):
        return 1.0, float(values.size)
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat, ess = float(split_gelman_rubin(values)), float(effective_sample_size(values))
    # The estimate can go negative on a very short chain.
    return r_hat if r_hat == r_hat else np.inf, ess if 0 < ess < np.inf else float(values.size)


def diagnose(posterior: Posterior, truncation_argument: str) -> Diagnostics:
    chains, slots, (members, agreeing) = posterior.chains, posterior.truncation, posterior.alignment
    traces = {k: np.array([c.traces[k] for c in chains], float) for k in chains[0].traces}
    mixing = {k: _mixing(x) for k, x in traces.items() if k not in _UNJUDGED and x.shape[1] > 3}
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
    spreads = [np.max(draw.values.get("spread", 1)) for draw in posterior.draws]
    if posterior.form.observation == "normal" and 1 <= np.mean(spreads) / NOISE_FLOOR < 1.5:
        problems.append(
            f"The noise has collapsed: the features explain X to within {NOISE_FLOOR:g} of its "
            "spread, which is the least that the model allows. Read noise_scale as an upper bound."
        )
    if len(agreeing) < len(chains):
        problems.append(
            f"The chains disagree: {len(chains) - len(agreeing)} of {len(chains)} found other "
            "features than the best one. The features shown are one explanation among several; "
            "predictions use them all. More warm-up may help, unless no one set is best."
        )
    elif unmixed := {k: round(x, 2) for k, x in r_hat.items() if x > _MAX_R_HAT and k != _COUNT}:
        problems.append(
            f"The chains have not mixed: R-hat is above {_MAX_R_HAT} for {unmixed}. Raise "
            "num_warmup and num_samples."
        )
    return Diagnostics(r_hat, ess, agreeing, len(chains), problems)
