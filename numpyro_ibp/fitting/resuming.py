"""Carrying on the chains of a finished fit."""

import numpy as np
from tqdm.auto import tqdm

from numpyro_ibp.fitting import exact
from numpyro_ibp.fitting.fingerprint import fingerprint, same_model
from numpyro_ibp.fitting.job import Job
from numpyro_ibp.fitting.methods import METHODS
from numpyro_ibp.fitting.placement import Devices, check_shardable, place
from numpyro_ibp.fitting.replication import with_support
from numpyro_ibp.models.priors import Prior
from numpyro_ibp.results.alignment import align
from numpyro_ibp.results.posterior import Posterior, Summary
from numpyro_ibp.results.run import Origin, Progress
from numpyro_ibp.tracing.program import in_turn


def resume(
    posterior: Posterior,
    origin: Origin | None,
    count: int,
    prior: Prior | None,
    devices: Devices,
    show: bool,
) -> tuple[Posterior, Origin, Summary | None]:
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
    job = Job(origin.template, known, X, origin.arguments, placement, origin.groups)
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
        tested = posterior.alignment.support is not None
        summary = None
        posterior = posterior._replace(chains=run.chains, alignment=alignment)
        if tested:
            posterior, summary = with_support(job, posterior, bar)
    return posterior, origin._replace(prior=known, states=run.states, fingerprint=marks), summary


@in_turn()
def support_of(posterior: Posterior, origin: Origin | None) -> np.ndarray:
    """For a fit that came without it. NaN where the model cannot be fitted again."""
    if origin is None or origin.template is None or origin.prior is None:
        return np.full(len(posterior.alignment.members), np.nan)
    X = posterior.observed.X
    job = Job(
        origin.template, origin.prior, X, origin.arguments, place(None, X.shape), origin.groups
    )
    tested = with_support(job, posterior, tqdm(disable=True), pool=False)[0]
    return np.asarray(tested.alignment.support)
