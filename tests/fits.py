"""Fits that several test files read. Each is made once in a process."""

import functools
import warnings

from numpyro_ibp import fit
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
