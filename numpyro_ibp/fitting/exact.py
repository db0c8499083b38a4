"""Warming up and sampling in stages, between which a run can grow, stop and carry on."""

import math
from collections.abc import Callable

import numpy as np
from tqdm.auto import tqdm

from numpyro_ibp.fitting import births, steadiness
from numpyro_ibp.fitting.ensemble import Ensemble, Variant
from numpyro_ibp.fitting.job import Job
from numpyro_ibp.results.draws import MAX_DRAWS, WARN_ABOVE, Chain, lagging, pressure
from numpyro_ibp.results.run import Progress, State

_STAGE = 50  # iterations between looks at the truncation, and between chances to checkpoint
_DRAW_BYTES = 2**28  # for all chains together: a quarter of what JAX itself takes
_GROW_ABOVE = 0.02  # in warm-up; below `WARN_ABOVE`, since growing later throws the draws away
_ROOMY = 128  # slots, as many as `fit` allows by default
_FEW_LINES = 4096  # rows and columns, up to which those cost less than a second compilation


def slots_for(features: float) -> int:
    """Room for three standard deviations of a count that is Poisson with a rate learned from it."""
    return max(16 * math.ceil((features + 3 * math.sqrt(2 * (features + 1))) / 16), 32)


def first_slots(job: Job, states: list[State]) -> int:
    """For small data, spare slots may cost less than compiling again would."""
    small = job.placement.num_rows + job.X.shape[1] <= _FEW_LINES
    roomy = job.template.family.roomy and not job.arguments.get("correlated")
    least = _ROOMY if small and roomy else 0
    needed = slots_for(max(state.slots for state in states))
    # Data that needs most of those goes on to fill them, and to grow would start its draws afresh.
    return max(needed, _ROOMY if needed > _ROOMY / 2 else least)


def more_slots(slots: int, limit: int) -> int:
    return min(16 * math.ceil(1.5 * slots / 16), limit)


def thinning(job: Job, states: list[State], truncation: int, num_samples: int) -> int:
    """Keep as many draws as the budget allows, but at least ten of each chain."""
    V = states[0].parts.V
    width = states[0].parts.A.shape[1]
    width = job.X.shape[1] if job.template.family.coupled else width
    weights = sum(job.placement.gather(0 if V is None else V.size))
    rows = job.placement.num_rows
    columns = job.X.shape[1]
    factors = 0 if states[0].parts.row_factor is None else rows
    slots = min(np.mean([births.in_use(job, state).sum() for state in states]) + 8, truncation)
    size = slots * (rows / 8 + 4 * width) + 4 * (weights + factors + columns)
    return math.ceil(num_samples / min(max(_DRAW_BYTES // (len(states) * size), 10), MAX_DRAWS))


def _joined(old: Chain, new: Chain) -> Chain:
    traces = {name: np.concatenate([x, new.traces[name]]) for name, x in old.traces.items()}
    return Chain(old.draws + new.draws, traces)


def advance(
    job: Job,
    run: Progress,
    variant: Variant,
    bar: tqdm,
    planned_warmup: int | None = None,
    due: Callable[[], bool] = lambda: False,
    save: Callable[[Progress], None] = lambda run: None,
) -> None:
    """Finish a run. The draws that count all come from one truncation.

    :param planned_warmup: its whole length, if each phase may end as soon as it is steady.
    """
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

    def caught_up(chains: list[Chain]) -> None:
        """A chain that is far behind starts again from the best, with its own random numbers."""
        if behind := lagging(chains, job.cells):
            states = ensemble.states()
            best = states[int(np.argmax([chain.traces["log_density"][-1] for chain in chains]))]
            states = [best._replace(key=x.key) if c in behind else x for c, x in enumerate(states)]
            ensemble.restart(states, run.truncation)

    def merged() -> None:
        if signed:
            old = ensemble.states()
            new = [births.without_twins(job, state) for state in old]
            if any(x is not y for x, y in zip(old, new, strict=True)):
                ensemble.restart(new, run.truncation)

    def with_births(chains: list[Chain]) -> list[float]:
        """Propose births to each chain that kept its last ones. Returns their next thresholds."""
        counts = np.array([chain.traces["num_features"][-1] for chain in chains])
        if not (chosen := births.due(counts, thresholds, run.limit)).any():
            return [np.inf] * len(chains)
        states = ensemble.states()
        states = [
            births.propose(job, x, run.limit) if chosen[c] else x for c, x in enumerate(states)
        ]
        most = max(x.slots for x, grown in zip(states, chosen, strict=True) if grown)
        run.truncation = max(min(slots_for(most), run.limit), run.truncation)
        ensemble.restart(states, run.truncation)
        return [births.threshold(job, state) for state in states]

    signed = job.searched(run.limit)[1].weight_mean == 0  # so a sum of weights is as good as one
    thresholds = [births.threshold(job, state) for state in run.states]
    while run.num_warmup or run.sampled < run.num_samples:
        if run.num_warmup:
            steps = min(run.num_warmup, _STAGE)
            chains = stage("warming up", steps, {})
            restarts = ensemble.restarts
            if steps < run.num_warmup:  # so that the copies have time to part
                caught_up(chains)
                merged()
            again = grew(chains, _GROW_ABOVE)
            run.num_warmup = max(run.num_warmup - steps, steps * again)
            if run.num_warmup > _STAGE:  # so that there is time to shed
                thresholds = with_births(chains)
            if (
                planned_warmup is not None
                and 0 < run.num_warmup <= planned_warmup - steadiness.LEAST_WARMUP
                and ensemble.restarts == restarts
                and steadiness.warm(chains)
            ):
                run.num_warmup = 0
        else:
            run.thin = run.thin or thinning(job, ensemble.states(), run.truncation, run.num_samples)
            done = run.sampled
            steps = min(run.num_samples - run.sampled, _STAGE)
            ends = (i for i in range(1, steps + 1) if (run.num_samples - done - i) % run.thin == 0)
            new = stage("sampling", steps, {i: done + i - 1 for i in ends})
            run.chains = list(map(_joined, run.chains, new)) if run.chains else new
            early = planned_warmup is not None and steadiness.steady(run.chains, run.num_samples)
            if early or run.sampled == run.num_samples:
                if grew(run.chains, WARN_ABOVE):
                    run.chains = []
                    run.num_warmup = _STAGE
                    run.thin = 0
                else:
                    run.num_samples = run.sampled
        if due():
            run.states = ensemble.states()
            save(run)
    run.states = ensemble.states()
    bar.total = bar.n


def check_finite(chains: list[Chain]) -> None:
    if not all(np.isfinite(chain.traces["log_density"]).all() for chain in chains):
        raise FloatingPointError(
            "The log density is not finite. If prior is a function, check that its parameters "
            "are valid for every value of the sites that it samples."
        )
