"""Fitting halves of the rows afresh, to see which features come back."""

import numpy as np
from tqdm.auto import tqdm

from numpyro_ibp.data.observed import Observed, Units
from numpyro_ibp.data.tables import Labels
from numpyro_ibp.fitting import exact
from numpyro_ibp.fitting.ensemble import Ensemble
from numpyro_ibp.fitting.job import Job, each
from numpyro_ibp.results import support
from numpyro_ibp.results.alignment import Form, align
from numpyro_ibp.results.posterior import Posterior, Summary, summarise
from numpyro_ibp.results.support import Found
from numpyro_ibp.search.start import Start

_SPLITS = 3
_WARMUP, _DRAWS, _THIN = 60, 10, 3  # of the run on a half
_ROWS, _CELLS = 4000, 2**19  # both halves together hold no more than the greater of these
_SURE = 0.6  # a support from the searches alone, above which sampling would change no verdict
_HOLDERS = 40  # of each feature are among them, however rare it is
_FEW_ROWS = 8  # a search misses a rarer feature in half the rows for want of rows, not of sampling


def _sample(rng: np.random.Generator, job: Job, held: np.ndarray) -> np.ndarray:
    """Rows of this process. `held` says which of them hold each feature."""
    size, share = job.X.shape[0], job.X.shape[0] / job.placement.num_rows
    most = int(max(_ROWS, _CELLS * size / max(job.X.size, 1)) * share)
    if size <= most:
        return np.arange(size)
    rare = [rng.permutation(np.flatnonzero(x))[: int(_HOLDERS * share) + 1] for x in held.T]
    return np.unique(np.concatenate([rng.permutation(size)[:most], *rare]))


def _sampled(
    rng: np.random.Generator, jobs: list[Job], starts: list[Start], limit: int, bar: tqdm
) -> list[Found]:
    """The features after a short run on each half."""
    slots = min(exact.slots_for(max(len(start.A) for start in starts)), limit)
    states = [job.state(rng, start, limit) for job, start in zip(jobs, starts, strict=True)]
    data = [job.searched(limit)[0] for job in jobs]
    ensemble, length = (
        Ensemble(jobs[0], states, slots, lambda plan: plan, data),
        _WARMUP + _DRAWS * _THIN,
    )
    bar.total = bar.n + length * len(jobs)
    keep = {i: i for i in range(length, _WARMUP, -_THIN)}
    form, found = Form.of(jobs[0].plan(limit)), []
    for job, chain in zip(
        jobs, ensemble.run(length, keep, lambda n, _: bar.update(n)), strict=True
    ):
        rest = Units(), Labels(), [chain], align([chain], form), slots, len(chain.draws[0].bits)
        summary = summarise(Posterior(form, Observed(job.X), *rest))
        found.append(Found.of(form, summary.parameters.A, summary.held))
    return found


def _support(job: Job, posterior: Posterior, summary: Summary, seed: int, bar: tqdm) -> np.ndarray:
    """Each feature's support. Every process does the same work, on the same pooled rows."""
    form, limit, gather = posterior.form, posterior.truncation, job.placement.gather
    rng, whole = (
        np.random.default_rng([seed, 1]),
        Found.of(form, summary.parameters.A, summary.held),
    )
    if not len(whole.features) or job.placement.num_rows < 4:
        return np.zeros(len(whole.features))
    held = np.zeros((job.X.shape[0], 0)) if form.transposed else summary.assignments > 0.5
    rows = _sample(rng.spawn(1)[0], job, held)
    pooled = Observed(job.X, **job.by_row)
    pooled = pooled.joined(gather(pooled.take(rows)))
    join = support.joined if posterior.draws[0].V is None else lambda found: found
    whole = join(whole._replace(weights=np.concatenate(gather(whole.weights[rows]))))

    bar.set_description("replicating")
    size = pooled.X.shape[0] // 2
    orders = (rng.permutation(pooled.X.shape[0]) for _ in range(_SPLITS))
    halves = [np.sort(order[first : first + size]) for order in orders for first in (0, size)]
    jobs = [job.on(part.X, part.companions()) for part in map(pooled.take, halves)]
    tasks = [(x, *half.searched(limit)) for x, half in zip(rng.spawn(len(jobs)), jobs, strict=True)]
    starts = each(lambda task: job.plan(limit).family.search(*task), tasks)

    def scores(found: list[Found]) -> np.ndarray:
        each = [
            support.scores(whole.on(rows), join(x)) for rows, x in zip(halves, found, strict=True)
        ]
        return np.reshape(each, (_SPLITS, 2, -1))

    # Where the search alone finds every feature again, no sampler need be compiled for the halves.
    found = scores([Found.of(form, start.A, start.held) for start in starts])
    common = np.sum(gather(summary.assignments.sum(0)), axis=0) >= _FEW_ROWS
    if (found.min(1).mean(0)[common & whole.features.any(1)] < _SURE).any():
        found = np.maximum(found, scores(_sampled(rng, jobs, starts, limit, bar)))
    return gather(found.min(1).mean(0))[0]


def with_support(
    job: Job, posterior: Posterior, bar: tqdm, seed: int = 0
) -> tuple[Posterior, Summary]:
    summary = summarise(posterior)
    found = _support(job, posterior, summary, seed, bar)
    return posterior._replace(alignment=posterior.alignment._replace(support=found)), summary
