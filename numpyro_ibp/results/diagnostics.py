"""Whether to trust a fit, from quantities that ignore the order of the slots."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy import special

from numpyro_ibp.results.draws import WARN_ABOVE, pressure, traces_of
from numpyro_ibp.results.posterior import Posterior
from numpyro_ibp.results.support import STABLE

# Beyond these a mean is off by a quarter of a deviation or more. Vehtari and others ask for 1.01
# and 400, which a scalar that is itself to be published should meet.
_MAX_R_HAT, _LEAST_ESS = 1.2, 15
# The truncation binds if lasting features take this share of the slots, or the prior wants more
# slots more often than not.
_FULL, _MOST_TAIL = 0.9, 0.5
# The density depends on which side of a feature a chain holds, and the others are not the model's.
_UNJUDGED = ("log_density", "tail_mass", "accept_prob")
# One lingering feature of a row or two upsets this R-hat. Agreement covers those that matter.
_COUNT = "num_features"
# The templates' priors on what is near zero or near constant. They wander, and change no feature.
_IDLE = ("background_scale", "depth_shape", "row_precision_shape", "outlier_rate", "tails")


@dataclass(frozen=True)
class Diagnostics:
    """As Vehtari and others (2021) define them, for the log likelihood and each scalar.

    :ivar r_hat: the greater of the rank-normalised and the folded split R-hat.
    :ivar ess: the bulk effective sample size.
    :ivar ess_tail: that of the 5% and 95% quantiles. All three are empty with under four draws a
        chain, and NaN where they cannot be estimated, as for a count that never changes.
    :ivar agreeing_chains: the best chain, and those that found the same features.
    :ivar problems: what is wrong, in words.
    :ivar notes: what is worth knowing, but leaves the stable features sound.
    """

    r_hat: dict[str, float]
    ess: dict[str, float]
    agreeing_chains: list[int]
    num_chains: int
    problems: list[str]
    ess_tail: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        table = [f"{'':20}{'R-hat':>7}{'bulk ESS':>10}{'tail ESS':>10}"]
        table += [
            f"{k:20}{x:7.2f}{self.ess[k]:10.0f}{self.ess_tail[k]:10.0f}"
            for k, x in self.r_hat.items()
        ]
        agreement = f"{len(self.agreeing_chains)} of {self.num_chains} chains agree."
        return "\n".join(
            [*table, agreement, *self.notes, *(self.problems or ["No problem was found."])]
        )


def _is_frozen(name: str, values: np.ndarray) -> bool:
    """Whether some chain never changes a number that is continuous."""
    return name != _COUNT and values.dtype.kind == "f" and not np.ptp(values, axis=1).all()


def _normal_scores(values: np.ndarray) -> np.ndarray:
    _, places, ties = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (ties.cumsum() - (ties - 1) / 2)[places].reshape(values.shape)
    return special.ndtri((ranks - 3 / 8) / (values.size + 1 / 4))


def _size(values: np.ndarray) -> float:
    # The estimate can go negative, or without bound, on a very short chain.
    most = values.size * max(np.log10(values.size), 1)  # as ArviZ bounds it
    size = float(effective_sample_size(values)) if np.ptp(values) else np.nan
    return min(size, most) if size > 0 else np.nan


def mixing(name: str, values: np.ndarray) -> tuple[float, float, float]:
    """R-hat, and the bulk and tail sizes, of (chains, iterations)."""
    if _is_frozen(name, values):
        return np.inf, np.nan, np.nan
    if not np.ptp(values := values.astype(float)) > 0:  # constant, or NaN somewhere
        return np.nan, np.nan, np.nan
    half = values.shape[1] // 2
    split = np.concatenate([values[:, :half], values[:, -half:]])
    bulk, folded = _normal_scores(split), _normal_scores(abs(split - np.median(values)))
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat = np.fmax(gelman_rubin(bulk), gelman_rubin(folded))
        tail = np.fmin.reduce(
            [_size(1.0 * (split <= x)) for x in np.quantile(values, [0.05, 0.95])]
        )
        return float(r_hat) if r_hat == r_hat else np.inf, _size(bulk), float(tail)


def judged(names: Iterable[str]) -> list[str]:
    """The scalars that must mix."""
    return [name for name in names if name not in (*_UNJUDGED, _COUNT, *_IDLE)]


def diagnose(posterior: Posterior, truncation_argument: str) -> Diagnostics:
    chains, slots, alignment = posterior.chains, posterior.truncation, posterior.alignment
    members, agreeing, support = alignment.whole().members, alignment.agreeing, alignment.support
    traces = traces_of(chains)
    found = {k: mixing(k, x) for k, x in traces.items() if k not in _UNJUDGED and x.shape[1] > 3}
    r_hat, ess, tail = ({name: each[i] for name, each in found.items()} for i in range(3))

    problems: list[str] = []
    notes: list[str] = []
    if pressure(chains, slots) > WARN_ABOVE:
        most = f"up to {traces['num_features'].max():.0f} of the {slots} slots were in use"
        # A passing feature yields its slot to any that the data wants.
        if len(members) >= _FULL * slots or traces["tail_mass"].mean() > _MOST_TAIL:
            problems.append(
                f"The truncation binds: {most}, so features may be missing or merged, and alpha "
                f"is biased upward. Raise {truncation_argument}."
            )
        else:
            notes.append(
                f"With passing features, {most}. The lasting ones have room, but to read alpha "
                f"or num_features_posterior(), raise {truncation_argument}."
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
    if frozen := [name for name in found if _is_frozen(name, traces[name])]:
        problems.append(
            f"A chain is frozen: it never changed {frozen}, so its draws show only where it "
            "started. Raise num_warmup, or use another start or sampler."
        )
    stable = np.ones(len(alignment.members), bool) if support is None else support > STABLE
    moving = judged(name for name in r_hat if name not in frozen)
    unmixed = [k for k in moving if r_hat[k] > _MAX_R_HAT or np.fmin(ess[k], tail[k]) < _LEAST_ESS]
    if out := posterior.left_out:
        problems.append(
            f"The chains {out} are stuck far behind the best, and are left out of summaries and "
            "predictions. Raise num_warmup to 100 or more: fit restarts such chains in warm-up."
        )
    if len(agreeing) + len(out) < len(chains):
        # Fresh fits of halves of the rows are the stronger witness, where there were any.
        (problems if support is None else notes).append(
            f"The chains disagree: {len(chains) - len(agreeing)} of {len(chains)} found other "
            "features than the best one, which R-hat reflects. Read stable(): the other features "
            "are one explanation among several. Predictions use them all."
        )
    elif unmixed and not out:
        # Features that come and go slowly upset the scalars, and no likely run would cure that.
        settled = len(stable) and stable.all() and alignment.rest is None
        (problems if settled else notes).append(
            f"The chains have not mixed: R-hat is above {_MAX_R_HAT}, or an effective sample size "
            f"is below {_LEAST_ESS}, for {unmixed}. Raise num_warmup and num_samples."
        )
    return Diagnostics(r_hat, ess, agreeing, len(chains), problems, tail, notes)
