"""The tests' own settings. Every call into the mathematics has its types and named axes checked."""

import functools
import os
import re
import subprocess
import sys
import typing
from pathlib import Path

# Compiling is most of the tests' time. So the workers, and the processes that tests start, share
# one cache, and XLA optimises as little as it can. JAX reads these variables as it starts, and dies
# of an option that it does not know, so another process tries that first.
QUICK = "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"
if "XLA_FLAGS" not in os.environ:
    trial = [sys.executable, "-c", "import jax; jax.devices()"]
    fails = subprocess.run(trial, env=os.environ | {"XLA_FLAGS": QUICK}, capture_output=True)
    os.environ["XLA_FLAGS"] = "" if fails.returncode else QUICK
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each core has a worker

# ArviZ is imported before the workers start, which would race to write its daily stamp file.
import arviz  # noqa: F401
import jax
import jaxtyping
import pytest
from beartype import BeartypeConf, beartype

HOOKED = ("process", "likelihoods", "samplers", "approximate")
GENERIC = re.compile(r"\b(Parts|Blocks|Conditions|Cells)\[")
UNCHECKED_FUNCTIONS = {
    "__init__",  # JAX rebuilds a pytree from leaves of any kind
    # These must answer bad input with their own errors.
    "choose_truncation",
    "expected_num_features",
    "left_order",
    "left_ordered_log_prob",
    "predict_next_row",
    "sample_buffet",
}


@functools.cache
def _fields(kind):
    """The types that each field of one of the package's records may have."""
    if not kind.__module__.startswith("numpyro_ibp."):
        return {}
    hints = getattr(kind, "__annotations__", {})
    return {name: typing.get_args(hint) or (hint,) for name, hint in hints.items()}


def _check_fields(value):
    """beartype checks a record's class, but not what it holds."""
    for name, options in _fields(type(value)).items():
        field = getattr(value, name)
        if not any(hasattr(option, "dim_str") for option in options):
            _check_fields(field)
        elif not isinstance(field, options + (int,) * (float in options)):
            raise TypeError(f"{type(value).__name__}.{name} is {field!r}, not one of {options}.")


def typechecker(function):
    """Arguments, results and their fields must all agree on the length of each named axis."""
    if function.__name__ in UNCHECKED_FUNCTIONS:
        return function
    # beartype cannot check a generic NamedTuple, but `_check_fields` looks inside one.
    hints = function.__annotations__.items()
    function.__annotations__ = {k: x for k, x in hints if not GENERIC.search(repr(x))}
    checked = beartype(function, conf=BeartypeConf(is_pep484_tower=True))

    @functools.wraps(function)
    def with_fields(*args, **kwargs):
        for value in (*args, *kwargs.values()):
            _check_fields(value)
        return checked(*args, **kwargs)

    return with_fields


jaxtyping.install_import_hook([f"numpyro_ibp.{x}" for x in HOOKED], f"{__name__}.typechecker")


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """Thousands of live executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()
