"""Carrying on the chains of a finished fit."""

from functools import partial

import numpy as np
from tqdm.auto import tqdm

from numpyro_ibp.fitting import exact, halves
from numpyro_ibp.fitting.fingerprint import fingerprint, same_model
from numpyro_ibp.fitting.job import Job
from numpyro_ibp.fitting.methods import METHODS
from numpyro_ibp.fitting.placement import Devices, check_shardable, place
from numpyro_ibp.fitting.replication import Replication, with_support
from numpyro_ibp.models.priors import Prior
from numpyro_ibp.results.alignment import align
from numpyro_ibp.results.posterior import Posterior, Summary, summarise
from numpyro_ibp.results.run import Origin, Progress
from numpyro_ibp.results.support import STABLE, SURE, graded, of_own
from numpyro_ibp.tracing.program import in_turn


def resume(
    posterior: Posterior,
    origin: Origin | None,
    count: int,
    prior: Prior | None,
    devices: Devices,
    show: bool,
) -> tuple[Posterior, Origin, Summary]:
    if origin is None or not origin.states:
        raise ValueError(
            "Only the exact samplers of fit can go on sampling. Call fit with a larger "
            "num_samples, or carry on your own MCMC from its last_state."
        )
    if origin.template is None:
        raise ValueError("A file cannot hold your template. Use Fit.load(path, model=template).")
    if (known := origin.prior or prior) is None or (origin.prior and prior):
        raise ValueError(
            "A file cannot hold the function that was this fit's prior. Pass it again as prior."
            if prior is None
            else "This fit knows its prior, and another would change the posterior. Leave it out."
        )
    X = posterior.observed.X
    slots = posterior.truncation
    placement = place(devices, X.shape)
    rest = origin.arguments, placement, origin.groups
    job = Job(origin.template, known, X, *rest, sequences=origin.sequences)
    if not same_model(origin.fingerprint, marks := fingerprint(job), "This fit's file"):
        raise ValueError(
            "The log density of this prior or template is not the one that the fit was made "
            "with, so the chains would change their posterior. Pass the same one, or fit again."
        )
    check_shardable(devices, origin.method, job.plan(slots))
    if not posterior.form.transposed and placement.num_rows != posterior.num_rows:
        raise ValueError(
            f"The fit had {posterior.num_rows} rows, but there are now {placement.num_rows}. "
            'Resume every process\'s fit together, with devices="all".'
        )
    run = Progress(origin.states, slots, slots, 0, count, origin.thin, posterior.chains)
    run.num_samples += run.sampled
    with tqdm(disable=not show) as bar:
        exact.advance(job, run, METHODS[origin.method].variant, bar)
        alignment = align(run.chains, posterior.form, placement.gather)
        had = posterior.alignment.support is not None
        posterior = posterior._replace(chains=run.chains, alignment=alignment)
        summary = summarise(posterior)
        if posterior.coarse is None or posterior.coarse.shown is None:
            posterior = (
                with_support(job, posterior, summary, bar, origin.method) if had else posterior
            )
    return posterior, origin._replace(prior=known, states=run.states, fingerprint=marks), summary


def _job(posterior: Posterior, origin: Origin | None) -> Job | None:
    if origin is None or origin.template is None or origin.prior is None:
        return None
    X = posterior.observed.X
    placement = place(None, X.shape)
    return Job(origin.template, origin.prior, X, origin.arguments, placement, origin.groups)


@in_turn()
def tested(posterior: Posterior, origin: Origin | None, summary: Summary) -> Posterior:
    """For a fit that came without support. It is NaN where the model cannot be fitted again."""
    if origin and (job := _job(posterior, origin)):
        return with_support(job, posterior, summary, tqdm(disable=True), origin.method)
    found = np.full(len(posterior.alignment.members), np.nan)
    if origin is None:
        holders = np.inf if posterior.form.transposed else summary.assignments.sum(0).round()
        judge = partial(of_own, holders=np.asarray(holders), one_mode=posterior.one_mode)
        scores = halves.scores(posterior, summary, lambda x: bool((judge(x) > SURE).all()))
        found = found if scores is None else judge(scores)
    return posterior._replace(alignment=posterior.alignment._replace(support=found))


@in_turn()
def replication(posterior: Posterior, origin: Origin | None, summary: Summary) -> np.ndarray:
    """(2, ranks): each rank that the test tries, and how many features are stable at it."""
    if not (job := _job(posterior, origin)):
        raise ValueError(
            "plot_replication fits the model again, and so needs a result of fit whose template "
            "and prior are at hand. Use plot_support here."
        )
    test = Replication(job, posterior, summary, 0)
    rungs = test.rungs()[1] if test.possible else []
    counts = [(graded(x.scores) > STABLE).sum() for x in rungs]
    return np.array([[x.rank for x in rungs], counts], int)
