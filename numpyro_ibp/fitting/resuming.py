"""Carrying on the chains of a finished fit."""

from tqdm.auto import tqdm

from numpyro_ibp.fitting import exact
from numpyro_ibp.fitting.job import Job
from numpyro_ibp.fitting.methods import METHODS
from numpyro_ibp.fitting.placement import Devices, check_shardable, place
from numpyro_ibp.models.priors import Prior
from numpyro_ibp.results.alignment import align
from numpyro_ibp.results.posterior import Posterior
from numpyro_ibp.results.run import Origin, Progress


def resume(
    posterior: Posterior,
    origin: Origin | None,
    count: int,
    prior: Prior | None,
    devices: Devices,
    show: bool,
) -> tuple[Posterior, Origin]:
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
    X, slots = posterior.observed.X, posterior.truncation
    job = Job(origin.template, known, X, origin.arguments, placement := place(devices, X.shape))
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
    posterior = posterior._replace(chains=run.chains, alignment=alignment)
    return posterior, origin._replace(prior=known, states=run.states)
