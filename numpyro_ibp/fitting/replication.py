"""Fitting halves of the rows afresh, to see which features come back."""

from collections.abc import Iterable

import numpy as np
from tqdm.auto import tqdm

from numpyro_ibp.data import groups
from numpyro_ibp.data.observed import Observed, Units
from numpyro_ibp.data.tables import Labels
from numpyro_ibp.fitting import exact, halved_links
from numpyro_ibp.fitting.ensemble import Ensemble
from numpyro_ibp.fitting.job import Job, each
from numpyro_ibp.results import support
from numpyro_ibp.results.alignment import Form, align
from numpyro_ibp.results.posterior import Posterior, Summary, other_chains, summarise
from numpyro_ibp.results.support import Found
from numpyro_ibp.search.start import Start

_FIRST_SPLITS = 2  # are searched; there are more only if these leave a doubt
_SPLITS, _SMALL = 4, 2**13  # two more on data of fewer cells, where a half's fit fails more often
_WARMUP, _DRAWS, _THIN = 60, 10, 3  # of the run on a half
_ROWS, _CELLS = 4000, 2**19  # both halves together hold no more than the greater of these
_SURE = 0.6  # a support from the searches alone, above which sampling would change no verdict
_HOLDERS = 40  # of each feature are among them, however rare it is
_FEW_ROWS = 8  # a search misses a rarer feature in half the rows for want of rows, not of sampling


def _sample(rng: np.random.Generator, job: Job, held: np.ndarray) -> np.ndarray:
    """Rows of this process. `held` says which of them hold each feature."""
    size = job.X.shape[0]
    share = job.X.shape[0] / job.placement.num_rows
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
    ensemble = Ensemble(jobs[0], states, slots, lambda plan: plan, data)
    length = _WARMUP + _DRAWS * _THIN
    bar.total = bar.n + length * len(jobs)
    keep = {i: i for i in range(length, _WARMUP, -_THIN)}
    form = Form.of(jobs[0].plan(limit))
    found = []
    for job, chain in zip(
        jobs, ensemble.run(length, keep, lambda n, _: bar.update(n)), strict=True
    ):
        rest = Units(), Labels(), [chain], align([chain], form), slots, len(chain.draws[0].bits)
        summary = summarise(Posterior(form, Observed(job.X), *rest))
        found.append(Found.of(form, summary.parameters.A, summary.held))
    return found


def _tested(
    job: Job, posterior: Posterior, summary: Summary, seed: int, bar: tqdm, pool: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """Support and any consensus. Every process does the same work, on the same pooled rows."""
    form = posterior.form
    limit = posterior.truncation
    gather = job.placement.gather
    rng = np.random.default_rng([seed, 1])
    if not len(summary.existence) or job.placement.num_rows < 4:
        return np.zeros(len(summary.existence)), None
    held = np.zeros((job.X.shape[0], 0)) if form.transposed else summary.assignments > 0.5
    rows = _sample(rng.spawn(1)[0], job, held)
    pooled = Observed(job.X, **job.by_row)
    pooled = pooled.joined(gather(pooled.take(rows)))
    named = None if job.groups is None else np.concatenate(gather(job.groups[rows]))
    units = groups.together(pooled.X, named)
    if not units.any():
        return np.zeros(len(summary.existence)), None
    join = support.joined if posterior.draws[0].V is None else lambda found: found

    def on_rows(summary: Summary) -> Found:
        found = Found.of(form, summary.parameters.A, summary.held)
        return join(found._replace(weights=np.concatenate(gather(found.weights[rows]))))

    whole = on_rows(summary)
    holders = np.sum(gather(summary.assignments.sum(0)), axis=0).round()
    if form.transposed:
        holders = np.full(len(holders), units.max() + 1)
    elif units.max() + 1 < len(units):  # a group of rows is one witness
        holding = np.concatenate(gather(held[rows])).T
        holders = np.array([len(np.unique(units[x])) for x in holding])
    others = list(map(on_rows, other_chains(posterior, gather))) if pool else []
    chains = sum((support.matches(whole, x) for x in others), np.zeros(whole.features.shape))
    whole = whole._replace(features=support.consensus(whole.features, chains))

    bar.set_description("replicating")
    splits = _SPLITS + 2 * (np.prod(pooled.X.shape) < _SMALL)
    halves = groups.halves(rng, units, splits)
    jobs = [job.on(part.X, part.companions()) for part in map(pooled.take, halves)]
    tasks = list(zip(rng.spawn(len(jobs)), jobs, strict=True))

    def searched(tasks: list[tuple[np.random.Generator, Job]]) -> list[Start]:
        given = [(x, *half.searched(limit)) for x, half in tasks]
        return each(lambda task: job.plan(limit).family.search(*task), given)

    def matches(found: Iterable[Found]) -> np.ndarray:
        pairs = zip(halves, found, strict=False)
        return np.array([support.matches(whole.on(rows), join(x)) for rows, x in pairs])

    def judged(features: np.ndarray, found: list[np.ndarray]) -> np.ndarray:
        scores = np.max([support.scores(features, x) for x in found], axis=0)
        return support.from_scores(scores, holders, posterior.one_mode)

    def doubted(found: list[np.ndarray], least_holders: int) -> bool:
        sure = judged(whole.features, found) > _SURE
        return bool((~sure & (holders >= least_holders) & whole.features.any(1)).any())

    # Where the search alone finds every feature again, no sampler need be compiled for the halves.
    starts = searched(tasks[: 2 * _FIRST_SPLITS])
    found = [matches(Found.of(form, x.A, x.held) for x in starts)]
    if doubted(found, 3):
        starts += searched(tasks[2 * _FIRST_SPLITS :])
        found = [matches(Found.of(form, x.A, x.held) for x in starts)]
    if doubted(found, _FEW_ROWS):
        found.append(matches(_sampled(rng, jobs, starts, limit, bar)))

    A = summary.parameters.A
    features = whole.features
    if others:
        # A feature that was folded into another is zero here, and keeps its own values.
        features = support.consensus(A, chains + found[-1].sum(0))
    return gather(judged(features, found))[0], gather(features)[0] if others else None


def with_support(
    job: Job, posterior: Posterior, bar: tqdm, seed: int = 0, pool: bool = True
) -> tuple[Posterior, Summary]:
    """:param pool: whether the features become a consensus, if the chains disagree."""
    summary = summarise(posterior)
    pool = pool and not (posterior.form.transposed or posterior.form.columns_hold)
    if posterior.form.law.coupled:
        found = halved_links.tested(job, posterior, summary, seed)
        consensus = None
    else:
        found, consensus = _tested(job, posterior, summary, seed, bar, pool)
    alignment = posterior.alignment._replace(support=found, consensus=consensus)
    posterior = posterior._replace(alignment=alignment)
    return posterior, summary if consensus is None else summarise(posterior)
