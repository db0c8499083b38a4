"""Fits that several test files read. Each is made once in a process."""

import functools
import warnings

import numpy as np

from numpyro_ibp import fit
from numpyro_ibp.core.parts import Parts
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.fitting.ensemble import Ensemble
from numpyro_ibp.fitting.job import Job
from numpyro_ibp.fitting.placement import place
from numpyro_ibp.models import TEMPLATES
from numpyro_ibp.results.run import State
from tests import cases, planted

CASES = {"gaussian": cases.blocks} | planted.TEMPLATES


def quiet(X, *args, **options):
    """`fit`, for tests that are not about its warnings."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return fit(X, *args, progress_bar=False, **options)


@functools.cache
def fitted(model):
    """A planted case and a short fit of it."""
    case = CASES[model](0)
    return case, quiet(case.X, model, num_warmup=100, num_samples=100, num_chains=2)


def empty_ensemble(model, X, devices=None, slots=32):
    """One chain with no features, for a look at its program."""
    template, placement = TEMPLATES[model], place(devices, X.shape)
    X, labels = template.table(X, None, {})
    observed = Observed(template.family.read("X", X))
    X, _, arguments = template.scaled(observed, labels, placement.gather)
    job = Job(template, "ibp", X, arguments, placement)
    rows, columns = X.shape[::-1] if job.plan(slots).transposed else X.shape
    columns = 1 if template.family.coupled else columns
    parts = Parts(np.zeros((rows, 0)), np.zeros((0, columns)), np.zeros((rows, 0)))
    return Ensemble(job, [State.pack(np.zeros(2, np.uint32), parts, {})], slots, lambda plan: plan)
