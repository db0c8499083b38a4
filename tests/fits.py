"""Fits that several test files read. Each is made once in a process."""

import functools
import warnings

import numpy as np

from numpyro_ibp import fit
from numpyro_ibp.models.recipe import RECIPES
from numpyro_ibp.runs.ensemble import Ensemble, pack
from numpyro_ibp.runs.job import Job
from numpyro_ibp.runs.placement import place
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
    recipe, placement = RECIPES[model], place(devices, X.shape)
    X, _, arguments = recipe.standardise(recipe.read("X", X), {}, placement.gather)
    rows, columns = X.shape[::-1] if recipe.form.transposed else X.shape
    values = {"Z": np.zeros((rows, 0)), "A": np.zeros((0, columns)), "V": np.zeros((rows, 0))}
    start = pack(np.zeros(2, np.uint32), values, 0)
    return Ensemble(Job(model, "ibp", X, arguments, placement), [start], slots, lambda plan: plan)
