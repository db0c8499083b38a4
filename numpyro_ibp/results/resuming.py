"""Carrying on the chains of a finished fit."""

from typing import Any

from tqdm.auto import tqdm

from numpyro_ibp.results.alignment import align
from numpyro_ibp.results.posterior import Posterior
from numpyro_ibp.results.storage import Origin
from numpyro_ibp.runs import exact
from numpyro_ibp.runs.job import Job
from numpyro_ibp.runs.methods import METHODS
from numpyro_ibp.runs.placement import check_shardable, place


def resume(
    posterior: Posterior, origin: Origin | None, count: int, prior: Any, devices: Any, show: bool
) -> tuple[Posterior, Origin]:
    if origin is None or not origin.states:
        raise ValueError(
            "Only the exact samplers of fit can go on sampling. Call fit with a larger "
            "num_samples, or carry on your own MCMC from its last_state."
        )
    if (origin.prior is None) != (prior is not None):
        raise ValueError(
            "A file cannot hold the function that was this fit's prior. Pass it again as prior."
            if prior is None
            else "This fit knows its prior, and another would change the posterior. Leave it out."
        )
    check_shardable(devices, origin.method, posterior.form)
    origin = origin._replace(prior=prior or origin.prior)
    placement = place(devices, posterior.X.shape)
    if not posterior.form.transposed and placement.num_rows != posterior.num_rows:
        raise ValueError(
            f"The fit had {posterior.num_rows} rows, but there are now {placement.num_rows}. "
            'Resume every process\'s fit together, with devices="all".'
        )
    job = Job(origin.model, origin.prior, posterior.X, origin.arguments, placement)
    slots = posterior.truncation
    run = exact.Progress(origin.states, slots, slots, 0, count, origin.thin, posterior.chains)
    run.num_samples += run.sampled
    with tqdm(disable=not show) as bar:
        exact.advance(job, run, METHODS[origin.method].variant, bar)
    alignment = align(run.chains, posterior.form, placement.gather)
    posterior = posterior._replace(chains=run.chains, alignment=alignment)
    return posterior, origin._replace(states=run.states)
