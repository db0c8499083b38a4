"""Whether to trust a fit, from quantities that ignore the order of the slots."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from scipy import special

from numpyro_ibp.infer.binding import MOSTLY
from numpyro_ibp.results import explained
from numpyro_ibp.results.draws import WARN_ABOVE, pressure, still_climbing, traces_of
from numpyro_ibp.results.mixing import UNREAD, is_frozen, judged, mixing, pooled
from numpyro_ibp.results.posterior import Coarse, Posterior, Summary
from numpyro_ibp.results.support import STABLE

# Beyond these a mean is off by a quarter of a deviation or more. Vehtari and others ask for 1.01
# and 400, which a scalar that is itself to be published should meet.
_MAX_R_HAT = 1.2
_LEAST_ESS = 15
_FULL = 0.9  # of the slots. Lasting features that take so many leave no room for a birth
_UNEXPLAINED = 2.0  # times the noise; the features of a sound fit leave less than the noise itself
_UNSEEN = 0.05  # an error in a feature's direction that leaves its cosine above 0.998
_COLUMNS = 256  # of a feature, which are enough to pool its variances over

UNTESTED = (
    "Support was not tested, since this model cannot be fitted again to halves of the rows, so no "
    "feature is called stable. Use fit, if need be with a Template of your own, or run several "
    "chains and read the features that they agree on."
)


@dataclass(frozen=True)
class Diagnostics:
    """As Vehtari and others (2021) define them, for the log likelihood and each scalar.

    :ivar r_hat: the greater of the rank-normalised and the folded split R-hat.
    :ivar ess: the bulk effective sample size.
    :ivar ess_tail: that of the 5% and 95% quantiles. All three are empty with under four draws a
        chain, and NaN where they cannot be estimated, as for a count that never changes.
    :ivar agreeing_chains: the best chain, and those that found the same features.
    :ivar problems: what is wrong, in words.
    :ivar notes: what limits some other use of the fit than reading its stable features.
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
        words = [*self.problems, *self.notes] or ["No problem was found."]
        return "\n".join([*table, agreement, *words])


class _Note(str):
    """A finding that is no problem."""


def _slots(posterior: Posterior, argument: str) -> Iterator[str]:
    slots = posterior.truncation
    if pressure(posterior.chains, slots) <= WARN_ABOVE:
        return
    most = max(chain.traces["num_features"].max() for chain in posterior.chains)
    used = f"up to {most:.0f} of the {slots} slots were in use"
    lasting = len(posterior.alignment.members) >= _FULL * slots
    if lasting or pressure(posterior.chains, slots) > MOSTLY:
        yield (
            f"The truncation binds: {used}, so features may be missing or merged, and alpha is "
            f"biased upward. Raise {argument}."
        )
    else:  # a passing feature yields its slot to any that the data wants
        yield _Note(
            f"With passing features, {used}. The lasting ones have room, but to read alpha or "
            f"num_features_posterior(), raise {argument}."
        )


def _features(count: int, support: np.ndarray | None, coarse: Coarse | None) -> Iterator[str]:
    if not count:
        yield (
            "The fit has collapsed to no features: the offset and the noise explain all of X. "
            "Either X has no features, or they are too faint, or another model suits it better."
        )
    elif support is not None and np.isnan(support).any():
        yield _Note(UNTESTED)
    elif coarse and (coarse.support > STABLE).any():
        return
    elif coarse or (support is not None and len(support) and not (support > STABLE).any()):
        yield (
            f"None of the {count} features is stable: fits of two halves of the data do not agree "
            "on any. Publish none. Add rows, or try other templates with compare(); summary() "
            "shows which features came nearest."
        )


def _noise(posterior: Posterior, summary: Summary) -> Iterator[str]:
    floor = posterior.form.law.least_dispersion
    if not floor:
        return
    if 1 <= np.mean([np.max(x.parameters.dispersion) for x in posterior.draws]) / floor < 1.5:  # type: ignore[arg-type]
        yield (
            f"The noise has collapsed: the features explain X to within {floor:g} of its standard "
            "deviation, the least that the model allows. Read noise_scale as an upper bound."
        )
    elif (
        ratio := explained.typical_residual(posterior, summary) / special.ndtri(0.75)
    ) > _UNEXPLAINED:
        yield (
            f"The reported features leave {ratio:.3g} times the noise scale, since features that "
            "change from draw to draw fit the rest of X. Do not read noise_scale. Try another "
            "template, or X's transpose if it has few rows."
        )


def _unmixed_features(posterior: Posterior, read: np.ndarray) -> list[int]:
    """Those whose direction has not mixed. A feature's size trades against its weights'."""
    members, draws = posterior.agreeing()
    members = members[read]
    columns = slice(None, None, 1 + posterior.observed.X.shape[1] // _COLUMNS)
    pairs = zip(members.T, draws, strict=True)
    values = np.stack([posterior.features_in(*pair)[:, columns].copy() for pair in pairs], 1)
    values /= np.broadcast_to(posterior.units.scale, posterior.observed.X.shape[1:])[columns]
    values /= np.linalg.norm(values, axis=-1, keepdims=True) + 1e-300
    shape = len(posterior.alignment.agreeing), -1
    unmixed = []
    for k, x, member in zip(read.tolist(), values, members, strict=True):
        size, error = pooled(x.reshape(*shape, x.shape[-1]), member.reshape(shape) != 0)
        if size < _LEAST_ESS and (error > _UNSEEN or len(draws) < _LEAST_ESS):
            unmixed.append(k)
    return unmixed


def _chains(
    posterior: Posterior,
    support: np.ndarray | None,
    slow: list[str],
    frozen: list[str],
    own_model: bool,
) -> Iterator[str]:
    count = len(posterior.chains)
    agreeing = posterior.alignment.agreeing
    tested = support is not None and not np.isnan(support).any()
    if frozen:
        yield (
            f"A chain is frozen: it never changed {frozen}, so its draws show only where it "
            "started. Raise num_warmup, or use another start or sampler."
        )
    if out := posterior.left_out:
        yield (
            f"The chains {out} are stuck far behind the best, and are left out of summaries and "
            "predictions. Raise num_warmup to 100 or more: fit restarts such chains in warm-up."
        )
    if disagree := len(agreeing) + len(out) < count:
        advice = "These" if own_model else "Read stable(): the other"
        # Fresh fits of halves of the rows are the stronger witness, where there were any.
        yield (_Note if tested or posterior.coarse else str)(
            f"The chains disagree: {count - len(agreeing)} of {count} found other features than "
            f"the best one, which R-hat reflects. {advice} features are one explanation among "
            "several. Predictions use them all."
        )
    if disagree or out or frozen:
        return
    everything = np.arange(len(posterior.alignment.members))
    read = np.flatnonzero(support > STABLE) if support is not None and tested else everything
    features = _unmixed_features(posterior, read) if len(read) else []
    # A template's scalars only set its priors, but whoever wrote a model reads its sites.
    unmixed = [f"feature {k}" for k in features] + slow * own_model
    if still_climbing(posterior.chains, math.prod(posterior.shape)):
        yield "A chain was still climbing when its draws began, and they count. Raise num_warmup."
    rule = f"R-hat is above {_MAX_R_HAT}, or an effective sample size is below {_LEAST_ESS}"
    if unmixed:
        yield f"The chains have not mixed: {rule}, for {unmixed}. Raise num_warmup and num_samples."
    elif slow:
        yield _Note(
            f"The features have mixed, but {rule}, for {slow}. Resume before you quote those."
        )


def diagnose(
    posterior: Posterior,
    summary: Summary,
    support: np.ndarray | None,
    truncation_argument: str,
    own_model: bool,
) -> Diagnostics:
    """:param support: of the first features, if it is known."""
    traces = traces_of(posterior.chains)
    found = {k: mixing(k, x) for k, x in traces.items() if k not in UNREAD and x.shape[1] > 3}
    r_hat, ess, tail = ({name: each[i] for name, each in found.items()} for i in range(3))
    frozen = [name for name in found if is_frozen(name, traces[name])]
    slow = [
        k for k in judged(found) if r_hat[k] > _MAX_R_HAT or np.fmin(ess[k], tail[k]) < _LEAST_ESS
    ]
    words = [
        *_slots(posterior, truncation_argument),
        *_features(len(summary.existence), support, posterior.coarse),
        *_noise(posterior, summary),
        *_chains(posterior, support, slow, frozen, own_model),
    ]
    problems = [x for x in words if not isinstance(x, _Note)]
    notes = [str(x) for x in words if isinstance(x, _Note)]
    agreeing = posterior.alignment.agreeing
    return Diagnostics(r_hat, ess, agreeing, len(posterior.chains), problems, tail, notes)
