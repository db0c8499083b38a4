"""Warming up and sampling in stages, between which a run can grow, stop and carry on."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from tqdm.auto import tqdm

from numpyro_ibp.infer.program import Values
from numpyro_ibp.runs.draws import Chain, Draw
from numpyro_ibp.runs.ensemble import Ensemble, Variant
from numpyro_ibp.runs.job import Job

_STAGE = 50  # iterations between looks at the truncation, and between chances to checkpoint
_MAX_DRAWS = 100  # kept for each chain
_DRAW_BYTES = 2**28  # for all chains together
GROW_ABOVE, WARN_ABOVE = 0.02, 0.05


@dataclass
class Progress:
    """All that a run needs to carry on as if it had never stopped."""

    states: list[Values]
    truncation: int
    limit: int  # of the truncation
    num_warmup: int  # still to do
    num_samples: int  # in all
    thin: int = 0  # not yet chosen
    chains: list[Chain] = field(default_factory=list)

    @property
    def sampled(self) -> int:
        return len(self.chains[0].traces["log_density"]) if self.chains else 0

    @classmethod
    def restore(cls, saved: Values) -> "Progress":
        return replace(cls(**saved), chains=restore_chains(saved["chains"]))


def restore_chains(saved: list) -> list[Chain]:
    return [Chain([Draw(*draw) for draw in draws], traces) for draws, traces in saved]


def slots_for(features: float) -> int:
    """Room for three standard deviations of a count that is Poisson with a rate learned from it."""
    return max(16 * math.ceil((features + 3 * math.sqrt(2 * (features + 1))) / 16), 32)


def more_slots(slots: int, limit: int) -> int:
    return min(16 * math.ceil(1.5 * slots / 16), limit)


def thinning(job: Job, states: list[Values], truncation: int, num_samples: int) -> int:
    """Keep as many draws as the budget allows, but at least ten of each chain."""
    weights = sum(job.placement.gather(np.size(states[0]["values"].get("V", ()))))
    rows, columns = job.placement.num_rows, job.X.shape[1]
    size = truncation * (rows / 8 + 4 * states[0]["values"]["A"].shape[1]) + 4 * (weights + columns)
    return math.ceil(num_samples / min(max(_DRAW_BYTES // (len(states) * size), 10), _MAX_DRAWS))


def pressure(chains: list[Chain], truncation: int) -> float:
    """How hard the truncation binds: the prior's mass beyond it, or how often it is full."""
    full = np.mean([chain.traces["num_features"] == truncation for chain in chains])
    return float(max(full, np.mean([chain.traces["tail_mass"] for chain in chains])))


def _joined(old: Chain, new: Chain) -> Chain:
    traces = {name: np.concatenate([x, new.traces[name]]) for name, x in old.traces.items()}
    return Chain(old.draws + new.draws, traces)


def advance(
    job: Job,
    run: Progress,
    variant: Variant,
    bar: tqdm,
    due: Callable[[], bool] = lambda: False,
    save: Callable[[Progress], None] = lambda run: None,
) -> None:
    """Finish a run. The draws that count all come from one truncation."""
    ensemble = Ensemble(job, run.states, run.truncation, variant)

    def stage(phase: str, iterations: int, keep: dict[int, int]) -> list[Chain]:
        def progress(steps: int, features: int) -> None:
            bar.set_postfix(features=int(features), slots=run.truncation, refresh=False)
            bar.update(steps)

        bar.set_description(phase)
        bar.total = bar.n + len(run.states) * (run.num_warmup + run.num_samples - run.sampled)
        chains = ensemble.run(iterations, keep, progress)
        check_finite(chains)
        return chains

    def grew(chains: list[Chain], threshold: float) -> bool:
        if run.truncation == run.limit or pressure(chains, run.truncation) <= threshold:
            return False
        run.truncation = more_slots(run.truncation, run.limit)
        ensemble.restart(ensemble.states(), run.truncation)
        return True

    while run.num_warmup or run.sampled < run.num_samples:
        if run.num_warmup:
            steps = min(run.num_warmup, _STAGE)
            again = grew(stage("warming up", steps, {}), GROW_ABOVE)
            run.num_warmup = max(run.num_warmup - steps, steps * again)
        else:
            run.thin = run.thin or thinning(job, ensemble.states(), run.truncation, run.num_samples)
            done, steps = run.sampled, min(run.num_samples - run.sampled, _STAGE)
            ends = (i for i in range(1, steps + 1) if (run.num_samples - done - i) % run.thin == 0)
            new = stage("sampling", steps, {i: done + i - 1 for i in ends})
            run.chains = list(map(_joined, run.chains, new)) if run.chains else new
            if run.sampled == run.num_samples and grew(run.chains, WARN_ABOVE):
                run.chains, run.num_warmup, run.thin = [], _STAGE, 0
        if due():
            run.states = ensemble.states()
            save(run)
    run.states = ensemble.states()


def check_finite(chains: list[Chain]) -> None:
    if not all(np.isfinite(chain.traces["log_density"]).all() for chain in chains):
        raise FloatingPointError(
            "The log density is not finite. If prior is a function, check that its parameters "
            "are valid for every value of the sites that it samples."
        )
