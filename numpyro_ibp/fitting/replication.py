"""Fitting parts of the data afresh, to see which features come back.

The posterior's own features are tested first, unless no two chains agree on them. If any fail,
replication chooses among fits of fewer features.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from tqdm.auto import tqdm

from numpyro_ibp.data import groups
from numpyro_ibp.data.observed import Observed, Units
from numpyro_ibp.data.tables import Labels
from numpyro_ibp.families.network import Network
from numpyro_ibp.fitting import exact, ranks, splits
from numpyro_ibp.fitting.ensemble import Ensemble
from numpyro_ibp.fitting.job import Job
from numpyro_ibp.fitting.splits import Splits
from numpyro_ibp.results import new_rows, support
from numpyro_ibp.results.alignment import Form, align
from numpyro_ibp.results.coarse import Refit, coarse_of
from numpyro_ibp.results.posterior import Coarse, Posterior, Summary, summarise
from numpyro_ibp.results.support import FEW_ROWS, STABLE, Found
from numpyro_ibp.search import each
from numpyro_ibp.search.start import Start, stretches

# The run on a half only finishes its search, and gives a mean of the features.
_WARMUP = 60
_DRAWS = 10
_THIN = 3
_ROWS = 4000  # in both halves together, as many as a search sees
_CELLS = 2**19  # narrow data gets more rows, up to so many cells
_USUAL_RANK = 14  # ranks up to this cost little and are always tried, and so many beyond the count
_FAR_BETTER = 1.5  # times the stable features: more than a finer cut of the same ones gives
_HOLDERS = 40  # of each feature are among them, however rare it is


def _sample(rng: np.random.Generator, job: Job, held: np.ndarray, ordered: bool) -> np.ndarray:
    """Rows of this process. `held` says which of them hold each feature."""
    size = job.X.shape[0]
    share = job.X.shape[0] / job.placement.num_rows
    most = int(max(_ROWS, _CELLS * size / max(job.X.size, 1)) * share)
    if size <= most or job.template.family.coupled:
        return np.arange(size)
    if ordered:
        own = stretches(size)
        chosen = [rng.permutation(own[-1] + 1)[: max(most * own[-1] // size, FEW_ROWS)]]
        chosen += [rng.permutation(np.unique(own[x]))[:FEW_ROWS] for x in held.T]
        return np.flatnonzero(np.isin(own, np.concatenate(chosen)))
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
    chains = ensemble.run(length, keep, lambda n, _: bar.update(n))
    found = []
    for job, chain in zip(jobs, chains, strict=True):
        rest = Units(), Labels(), [chain], align([chain], form), slots, len(chain.draws[0].bits)
        summary = summarise(Posterior(form, Observed(job.X), *rest))
        found.append(Found.of(form, summary.parameters.A, summary.held))
    return found


class Replication:
    """Every process does the same work, on the same pooled sample of the rows."""

    def __init__(self, job: Job, posterior: Posterior, summary: Summary, seed: int) -> None:
        self._job = job
        self._posterior = posterior
        self._summary = summary
        self._rng = np.random.default_rng([seed, 1])
        form = posterior.form
        gather = job.placement.gather
        held = np.zeros((job.X.shape[0], 0)) if form.transposed else summary.assignments > 0.5
        self._rows = rows = _sample(self._rng.spawn(1)[0], job, held, posterior.ordered)
        self._own = Observed(job.X, **job.by_row)
        self._sample = self._own.joined(gather(self._own.take(rows)))
        named = None if job.groups is None else np.concatenate(gather(job.groups[rows]))
        if posterior.ordered:  # neighbours must not vouch for each other, and rows that recur may
            own = stretches(job.X.shape[0])[rows] if named is None else named
            self._units = np.unique(own, return_inverse=True)[1]
        else:
            self._units = rows if form.law.coupled else groups.together(self._sample.X, named)
        found = Found.of(form, summary.parameters.A, summary.held)
        self._whole = found._replace(weights=np.concatenate(gather(found.weights[rows])))
        self._outline = job.searched(posterior.truncation)[1]
        self.holders = self._holders(summary.assignments)

    @property
    def possible(self) -> bool:
        return bool(len(self._whole.features) and len(self._units) >= 4 and self._units.any())

    @property
    def own_may_pass(self) -> bool:
        """Halves will not find a mode that no second chain did. But a network's test is cheap,
        and on small data the sampler can show what a coarse fit of a half cannot."""
        posterior = self._posterior
        chains = np.split(posterior.alignment.members != 0, len(posterior.chains), axis=1)
        # One feature of its own does not put a chain in another mode.
        alike = sum((~x.any(1)).sum() <= 1 for x in chains)
        twice = max(alike, len(posterior.alignment.agreeing)) >= min(len(chains), 2)
        return twice or posterior.form.law.coupled or splits.is_small(self._sample.X.shape)

    def _holders(self, assignments: np.ndarray) -> np.ndarray:
        """Of each feature. A group of rows is one witness."""
        gather = self._job.placement.gather
        units = self._units
        if self._posterior.form.transposed:
            return np.full(assignments.shape[1], units.max() + 1)
        if units.max() + 1 == len(units):
            return np.sum(gather(assignments.sum(0)), axis=0).round()
        holding = np.concatenate(gather(assignments[self._rows] > 0.5)).T
        return np.array([len(np.unique(units[x])) for x in holding])

    def _join(self, found: Found) -> Found:
        return support.joined(found) if self._posterior.draws[0].V is None else found

    @cached_property
    def _splits(self) -> Splits:
        if isinstance(law := self._posterior.form.law, Network):
            return splits.of_links(self._rng, self._sample, law.directed)
        return splits.of_rows(self._rng, self._sample, self._units)

    def own_support(self, bar: tqdm, sampling: bool) -> tuple[np.ndarray, bool]:
        """That of the posterior's features, and whether all pass that the test could show."""
        job = self._job
        form = self._posterior.form
        limit = self._posterior.truncation
        family = job.plan(limit).family
        whole = self._join(self._whole)
        jobs = [job.on(part.X, part.companions()) for part in self._splits.parts]
        tasks = list(zip(self._rng.spawn(len(jobs)), jobs, strict=True))

        def searched(tasks: list[tuple[np.random.Generator, Job]]) -> list[Start]:
            given = [(x, *part.searched(limit)) for x, part in tasks]
            return each(lambda x: family.search(*x[:2], x[2]._replace(least=len(whole[0]))), given)

        def scores(found: list[Found]) -> np.ndarray:
            return self._splits.scores(whole, list(map(self._join, found)))

        def judged(scores: np.ndarray) -> np.ndarray:
            found = support.of_own(scores, self.holders, self._posterior.one_mode)
            return job.placement.gather(found)[0]

        def doubted(scores: np.ndarray, least_holders: int, level: float = support.SURE) -> bool:
            shown = (self.holders >= least_holders) & whole.features.any(1)
            return bool((shown & (judged(scores) <= level)).any())

        # Where the search alone finds every feature again, no sampler need be compiled.
        starts = searched(tasks[: splits.FIRST_PARTS])
        found = scores([Found.of(form, x.A, x.held) for x in starts])
        if doubted(found, 3):
            starts += searched(tasks[splits.FIRST_PARTS :])
            found = scores([Found.of(form, x.A, x.held) for x in starts])
        if sampling and doubted(found, FEW_ROWS) and not form.law.coupled:
            found = np.maximum(found, scores(_sampled(self._rng, jobs, starts, limit, bar)))
        return judged(found), not doubted(found, FEW_ROWS, STABLE)

    def _fitters(self) -> Iterator[ranks.Fitter]:
        """The first choice first."""
        job = self._job
        family = job.plan(self._posterior.truncation).family
        whole = len(self._rows) == job.placement.num_rows
        data = self._sample, None if whole else self._own
        if kind := family.factorisation(self._outline):
            parts = self._splits
            if job.groups is None and kind.by_rows and splits.spares_columns(self._sample.X.shape):
                parts = splits.of_columns(self._rng, self._sample)
            yield ranks.ByAscent(family, kind, self._summary.parameters, parts, *data)
        if kind is None or (family.counts and not family.coupled):
            yield ranks.BySearch(family, self._outline, self._splits, *data)

    def rungs(self, count: int | None = None) -> tuple[ranks.Fitter, list[ranks.Rung]]:
        """At each rank that is worth trying, or at this one.

        Parts add up in counts, and not in their square roots. Where that keeps most features from
        replicating, the template's own search may do far better.
        """
        found: list[tuple[float, ranks.Fitter, list[ranks.Rung]]] = []
        for fitter in self._fitters():
            if count is None:
                most = min(fitter.most, _USUAL_RANK + len(self._whole.features))
                rungs = list(ranks.ladder(self._rng, fitter, _USUAL_RANK, most))
            else:
                rungs = [ranks.rung(self._rng, fitter, count, exact=True)]
            best = max(x.replicated for x in rungs)
            found.append((best / _FAR_BETTER ** len(found), fitter, rungs))
            if best > min(rungs[-1].rank, _USUAL_RANK) / 2:
                break
        return max(found, key=lambda x: x[0])[1:]

    def coarse(self, count: int | None = None) -> Coarse | None:
        """At the rank that replicates best, or of so many features."""
        found = ranks.consensus(*self.rungs(count), exact=count is not None)
        return found and self._finished(*found)

    def _finished(self, refit: Refit, scores: np.ndarray) -> Coarse:
        posterior = self._posterior
        coarse = coarse_of(posterior, self._summary, self._whole.weights, refit, scores)
        if posterior.ordered:  # the ascent takes no account of the order
            coarse = new_rows.coarse_given(
                posterior, coarse, posterior.observed, posterior.shape[:1]
            )
        holders = self._holders(coarse.summary.assignments)
        found = self._job.placement.gather(coarse.support * support.from_scores(scores, holders))[0]
        sizes = np.sum(self._job.placement.gather(coarse.summary.assignments.sum(0)), axis=0)
        return coarse._replace(support=found).take(np.lexsort([-sizes, found <= STABLE]))


def with_support(
    job: Job, posterior: Posterior, summary: Summary, bar: tqdm, method: str, seed: int = 0
) -> Posterior:
    """With its features' support, and with coarser features if more of those are stable."""

    def result(found: np.ndarray, coarse: Coarse | None = None) -> Posterior:
        alignment = posterior.alignment._replace(support=found)
        return posterior._replace(alignment=alignment, coarse=coarse)

    test = Replication(job, posterior, summary, seed)
    found = np.zeros(len(summary.existence))
    if not test.possible:
        return result(found)
    bar.set_description("replicating")
    if test.own_may_pass:
        found, passed = test.own_support(bar, sampling=method != "variational")
        if passed:
            return result(found)
    coarse = test.coarse()
    if coarse is None or (coarse.support > STABLE).sum() < (found > STABLE).sum():
        return result(found)
    own, other = (
        Found.of(posterior.form, x.parameters.A, x.held) for x in (summary, coarse.summary)
    )
    shared, counterparts, same = job.placement.gather(support.through(own, other, coarse.support))[
        0
    ]
    if ((found > STABLE) & (shared > 0)).sum() == (coarse.support > STABLE).sum():
        return result(found)  # its own are the same features, and have draws behind them
    return result(shared) if same else result(shared, coarse._replace(counterparts=counterparts))


def with_count(
    job: Job, posterior: Posterior, summary: Summary, count: int, seed: int
) -> Posterior:
    """Showing so many features, or as many as the template's search can find."""
    test = Replication(job, posterior, summary, seed)
    coarse = test.coarse(count) if test.possible else None
    return posterior._replace(coarse=coarse and coarse._replace(shown=len(coarse.support)))
