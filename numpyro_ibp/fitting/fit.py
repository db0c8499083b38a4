"""`fit`: from a matrix to its features, with nothing to tune."""

import math
import os
import warnings
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from scipy import sparse
from tqdm.auto import tqdm

from numpyro_ibp.core.axes import Matrix, Shape
from numpyro_ibp.core.checks import check_between, check_count, check_positive
from numpyro_ibp.core.memory import at_once, check_memory
from numpyro_ibp.data.cells import doubts, nothing_observed
from numpyro_ibp.data.containers import as_matrix
from numpyro_ibp.data.covariates import read_design
from numpyro_ibp.data.groups import read_groups
from numpyro_ibp.data.joining import in_rows
from numpyro_ibp.data.observed import Observed, checked_exposure
from numpyro_ibp.data.sequences import check_times, read_sequences
from numpyro_ibp.data.tables import Labels, Table
from numpyro_ibp.families.base import Family
from numpyro_ibp.fitting import exact
from numpyro_ibp.fitting.approximate import Task
from numpyro_ibp.fitting.checkpoint import Checkpoint, saved_settings
from numpyro_ibp.fitting.choice import choose_method, choose_template, with_saved
from numpyro_ibp.fitting.fingerprint import fingerprint
from numpyro_ibp.fitting.job import Job
from numpyro_ibp.fitting.methods import Method
from numpyro_ibp.fitting.noise import choose_noise
from numpyro_ibp.fitting.placement import Devices, Placement, check_shardable, place
from numpyro_ibp.fitting.replication import with_count, with_support
from numpyro_ibp.fitting.result import Fit
from numpyro_ibp.models import is_ours, name_of, template_of
from numpyro_ibp.models.priors import Prior
from numpyro_ibp.models.template import Template
from numpyro_ibp.plans.tuned import TunedPlan
from numpyro_ibp.results.alignment import Form, align
from numpyro_ibp.results.draws import WARN_ABOVE, pressure
from numpyro_ibp.results.posterior import Posterior, summarise
from numpyro_ibp.results.run import Origin, Progress
from numpyro_ibp.tracing.program import Kwargs, in_turn

_QUICK = 200  # iterations; the test of replication would cost about as much as a shorter run
_FULL_LENGTH_CELLS = 5e5  # the posterior of larger data is narrower, and gets fewer iterations

_STORED_CELL = 8  # dense cells that cost a sweep no more than one of a sparse matrix


@in_turn()
def fit(
    X: Table,
    model: str | Template | None = None,
    method: str = "gibbs",
    *,
    prior: Prior = "ibp",
    layer: str | None = None,
    groups: "Table | None" = None,
    sequences: "Table | None" = None,
    num_features: int | None = None,
    truncation: int | None = None,
    max_truncation: int = 128,
    num_warmup: int | None = None,
    num_samples: int | None = None,
    num_chains: int | None = None,
    seed: int = 0,
    progress_bar: bool = True,
    checkpoint: str | os.PathLike | None = None,
    checkpoint_seconds: float = 60.0,
    devices: Devices = None,
    max_memory: float | None = None,
    **options: Any,
) -> Fit:
    """Find the hidden features of a matrix, however many there are.

    :param X: rows by columns: an array, nested lists, a sparse matrix, or a table of pandas,
        Polars, Arrow or xarray, or an AnnData. NaN marks a missing cell. "mixed" also takes text
        and categories, and views: a dict of such tables, or a MuData. "network" takes a square
        adjacency matrix, or a NetworkX graph.
    :param model: the name of a template in `numpyro_ibp.models`, or a `Template`. By default it
        follows the kind of data: "binary" for 0 and 1, "poisson" for counts, "mixed" for categories
        or views, "network" for a graph, and else "gaussian".
    :param method: "gibbs" is exact. docs/methods.md compares the others, and lists the defaults of
        `num_warmup`, `num_samples` and `num_chains` for each.
    :param prior: "ibp", "two_parameter", "three_parameter", "stick_breaking", "finite" or, for
        rows in order, "markov", each of which learns its parameters; or a function
        `(num_rows, truncation) -> distribution`, which may sample its own.
    :param layer: of an AnnData, in place of its `X`.
    :param groups: a label for each row, such as its donor. The test of replication keeps each
        group together, so a stable feature is one that other groups would show again.
    :param sequences: under a Markov prior, the lengths of independent series that follow each other
        down the rows, or a label for each row.
    :param num_features: show just so many features, for a coarser or a finer view than `stable()`
        gives. Predictions are the same as without it.
    :param truncation: a fixed number of slots. By default the number grows whenever it binds.
    :param max_truncation: how far it may grow.
    :param num_warmup: iterations of each chain to discard after the search, or optimiser steps.
    :param num_samples: iterations of each chain to summarise, before any thinning. If neither
        is given, "gibbs" ends each phase early once it is steady.
    :param num_chains: independent chains, each with a search of its own.
    :param seed: the same seed and data give the same result.
    :param progress_bar: whether to show progress.
    :param checkpoint: a file in which to save the run as it goes. If it exists, the run resumes.
    :param checkpoint_seconds: the least time between saves.
    :param devices: shard the rows over these: a number, a list, or "all". Under `jax.distributed`,
        with "all", X is this process's own rows.
    :param max_memory: refuse a problem that would need more bytes; by default, the machine's.
        In a container, pass its limit.
    :param options: `noise`, which is "auto", "plain" or "robust", for all templates but "binary",
        "parts", "ratings" and "mixed"; `covariates`, numbers or labels with a row for each of X's;
        `loadings` for "parts"; `correlated` for "factor_analysis";
        `kinds` for "mixed"; `directed` for "network";
        `exposure`, `depths` and `overdispersed` for "poisson";
        `batch_size` for "variational"; `beam_width` for "map"; `power` and `nonnegative` for "ep".

    >>> rng = np.random.default_rng(0)
    >>> X = (rng.random((100, 2)) < 0.3) @ rng.normal(size=(2, 36)) + rng.normal(0, 0.3, (100, 36))
    >>> fit(X, progress_bar=False).features.shape
    (2, 36)
    """
    limit = check_count("max_truncation", max_truncation)
    limit = limit if truncation is None else check_count("truncation", truncation)
    rng = np.random.default_rng(check_count("seed", seed, minimum=0))
    check_between("checkpoint_seconds", checkpoint_seconds, 0, math.inf)
    if max_memory is not None:
        check_positive("max_memory", max_memory)
    if num_features is not None:
        check_count("num_features", num_features)
    everyone = place(devices, (jax.device_count(), 1))  # only to reach the other processes
    saved = next(filter(None, everyone.gather(saved_settings(checkpoint, everyone))), None)
    if model is None:
        model = choose_template(X, layer, method, options, saved, everyone)
    template = template_of(model)
    family = template.family
    options = dict(template.defaults(X, with_saved(template, options, saved)))
    how = choose_method(template, method, options, checkpoint)
    num_chains = check_count("num_chains", how.num_chains if num_chains is None else num_chains)

    def check_size(cells: int, shape: Shape, slots: int) -> None:
        needed = _bytes(family, cells, shape, slots, num_chains)
        fix = "Use fewer rows, chains or slots, or split the rows over machines with devices."
        check_memory(f"Fitting X of shape {shape} with {slots} slots", needed, fix, max_memory)

    X, labels = template.table(X, layer, options, max_memory)
    if len(shape := getattr(X, "shape", ())) == 2:
        check_size(_cells(family, X), shape, truncation or min(32, limit))
    X, _ = as_matrix("X", X, absent=family.absent)
    X = family.read("X", X)
    placement = place(devices, X.shape)
    if num_features is not None and num_features > (
        most := min(placement.num_rows // 2, X.shape[1])
    ):
        raise ValueError(
            f"num_features must be at most {most}, which is X's columns or half its rows, but got "
            f"{num_features}."
        )
    check_size(_cells(family, X), X.shape, truncation or min(32, limit))
    if all(placement.gather(nothing_observed(X, family.absent))):
        raise ValueError("Every cell of X is missing (NaN), so there is nothing to fit.")
    judged = not (placement.distributed or sparse.issparse(X) or labels.schema)
    for doubt in doubts(X, labels.columns) if judged else ():
        warnings.warn(doubt, stacklevel=3)
    for name, value, least in (("num_warmup", num_warmup, 0), ("num_samples", num_samples, 1)):
        check_count(name, 1 if value is None else value, minimum=least)

    arguments, observed, labels = _companions(X, labels, options, how, family)
    grouped = None if groups is None else _groups(groups, labels, X.shape[0], family, placement)
    if placement.distributed and (labels.schema or labels.design):
        raise ValueError(
            'Each process would code its own labels and units, so "mixed" and covariates take only '
            "the devices of one process. Pass devices=jax.local_devices()."
        )
    template, chosen = choose_noise(template, arguments, method, observed, placement)
    family = template.family
    cells = _cells(family, X)
    if family.counts and observed.covariates is not None:  # each distinct row has every column
        cells = max(cells, len(np.unique(observed.covariates, axis=0)) * X.shape[1] // 4)
    check_size(cells, X.shape, truncation or min(32, limit))
    total = max(sum(placement.gather(cells)), 1)
    work = total if family.every_cell else _STORED_CELL * total
    shorter = np.clip((_FULL_LENGTH_CELLS / work) ** 0.5, 0.2, 1)
    own = max(family.run_length, (family.few_cells / total) ** 0.5)
    shorter = 1 if how.chains else min(shorter, own)
    free = method == "gibbs" and num_warmup is None and num_samples is None
    quick = num_samples is not None and num_samples < _QUICK
    num_warmup = int(round(how.num_warmup * shorter) if num_warmup is None else num_warmup)
    num_samples = int(round(how.num_samples * shorter) if num_samples is None else num_samples)

    X, units, scaled = template.scaled(observed, labels, placement.gather)
    del observed  # with it would stay a copy of X
    job = Job(template, prior, X, {**chosen, **scaled}, placement, grouped, max_memory)
    plan = job.plan(limit)
    if plan.ordered or sequences is not None:
        job = replace(job, sequences=_lengths(sequences, labels, X.shape[0], plan, method))
    program = job.program(limit)
    check_shardable(devices, method, plan)
    program.read(lambda trace: how.check_prior(method, trace[plan.roles.Z]["fn"]))
    if not is_ours(template):
        job.check_priors(limit)
    settings: dict[str, object] = {
        "method": method,
        "truncation": truncation and limit,
        "max_truncation": limit,
    }
    settings |= {"num_warmup": num_warmup, "num_samples": num_samples, "num_chains": num_chains}
    marks = fingerprint(job)
    settings |= {"seed": int(seed), "fingerprint": marks}
    saver = checkpoint and Checkpoint(checkpoint, checkpoint_seconds, job, settings)

    with tqdm(total=1, desc="searching", disable=not progress_bar) as bar:
        run = saver.load() if saver else None
        if run is None:
            states = job.search(rng, num_chains, limit)
            needed = exact.slots_for(max(state.slots for state in states))
            slots = truncation or (needed if how.chains else exact.first_slots(job, states))
            run = Progress(states, min(int(slots), limit), limit, num_warmup, num_samples)
        check_size(cells, X.shape, run.truncation)
        if how.chains:
            _approximate(job, run, how, rng, bar)
        else:
            saving = (saver.due, saver.save) if saver else ()
            exact.advance(job, run, how.variant, bar, num_warmup if free else None, *saving)

        form = Form.of(plan)
        known = program.read(plan.known)._replace(X=X)
        if options.get("nonnegative"):  # a complement would have the other sign
            form = form._replace(complement=False)
        rows = X.shape[1] if form.transposed else placement.num_rows
        alignment = align(run.chains, form, placement.gather)
        posterior = Posterior(
            form, known, units, labels, run.chains, alignment, run.truncation, rows
        )._replace(max_memory=max_memory)
        # A quick look is not made to wait for its support, which then comes when it is asked for.
        summary = summarise(posterior)
        if num_features is not None:
            posterior = with_count(job, posterior, summary, int(num_features), int(seed))
        elif placement.distributed or (method == "gibbs" and not quick):
            posterior = with_support(job, posterior, summary, bar, method, int(seed))
    how_run = job.arguments, truncation is not None, run.thin, run.states, grouped, marks
    origin = Origin(name_of(template), template, method, prior, *how_run, job.sequences)
    result = Fit(posterior, origin, summary)
    if num_features not in (None, result.num_features):
        warnings.warn(
            f"num_features is {num_features}, but this template finds only "
            f"{result.num_features} features in X.",
            stacklevel=3,
        )
    for problem in result.diagnostics().problems:
        warnings.warn(problem, stacklevel=3)
    return result


def _companions(
    X: Matrix, labels: Labels, options: Kwargs, how: Method, family: Family
) -> tuple[Kwargs, Observed, Labels]:
    """The model's arguments, with those that follow the rows checked and in X's order."""
    arguments = {k: x for k, x in options.items() if k not in (*how.options, "kinds")}
    exposure = checked_exposure(in_rows("exposure", arguments.get("exposure"), labels), X.shape[0])
    if (known := arguments.pop("covariates", None)) is not None:
        known, design = read_design(known, labels, X.shape[0], X, family.counts)
        labels = labels._replace(design=design)
    observed = Observed(X, exposure, covariates=known)
    return arguments | observed.companions(), observed, labels


def _groups(
    groups: Table, labels: Labels, rows: int, family: Family, placement: Placement
) -> np.ndarray:
    if family.coupled:
        raise ValueError(
            "A network is tested on halves of its links, not of its rows. Drop groups."
        )
    found = read_groups(groups, labels, rows)
    if len(np.unique(np.concatenate(placement.gather(np.unique(found))))) < 2:
        raise ValueError(
            "groups has one label for all rows, so no other group could show a feature again. "
            "Give two or more, or drop it."
        )
    return found


def _lengths(
    sequences: "Table | None", labels: Labels, rows: int, plan: TunedPlan, method: str
) -> tuple[int, ...]:
    if not plan.ordered:
        raise ValueError('sequences is for rows in order. Pass prior="markov", or drop it.')
    if plan.transposed or plan.family.coupled:
        raise ValueError(
            "A Markov prior runs down the rows of X, but under this template it is the "
            f"{'columns' if plan.transposed else 'nodes'} that hold features. Use another prior."
        )
    if method not in ("gibbs", "svi"):
        raise ValueError(f'method={method!r} takes the rows as exchangeable. Use "gibbs" or "svi".')
    check_times("X", labels, lengths := read_sequences(sequences, labels, rows))
    return lengths


def _cells(family: Family, X: Matrix) -> int:
    return X.nnz if sparse.issparse(X) and not family.every_cell else math.prod(X.shape)


def _bytes(family: Family, cells: int, shape: Shape, slots: int, chains: int) -> float:
    """A rough peak, besides X itself and the 1 GB or so that JAX takes."""
    running = at_once(chains, cells)
    per_cell = family.cell_bytes[0] + family.cell_bytes[1] * running
    per_entry = (5 * chains + 30 * running) if family.has_weights else (chains + 16 * running)
    return per_cell * cells + per_entry * slots * sum(shape) + 64 * running * slots**2


def _approximate(job: Job, run: Progress, how: Method, rng: np.random.Generator, bar: tqdm) -> None:
    """Fill in the run's chains, again with more slots for as long as they bind."""
    assert how.chains
    num_warmup = run.num_warmup
    num_samples = run.num_samples
    if how.gibbs_first:
        run.num_warmup = how.gibbs_first
        run.num_samples = 0
        exact.advance(job, run, lambda plan: plan, bar)
    while True:
        bar.set_description("fitting")
        bar.total = bar.n + len(run.states) * (num_warmup + num_samples)
        run.thin = exact.thinning(job, run.states, run.truncation, num_samples)
        schedule = num_warmup, num_samples, run.thin, bar.update
        run.chains = how.chains(Task(job, run.truncation, run.states, rng, *schedule))
        exact.check_finite(run.chains)
        if run.truncation == run.limit or pressure(run.chains, run.truncation) <= WARN_ABOVE:
            run.states = []
            return
        run.truncation = exact.more_slots(run.truncation, run.limit)
