"""Timing that the benchmarks share."""

import os
import platform
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import numpyro
from numpyro.infer.mcmc import MCMCKernel

from numpyro_ibp.core import compilation
from numpyro_ibp.results.mixing import mixing


def describe_machine() -> str:
    return (
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores, "
        f"JAX {jax.__version__}, NumPyro {numpyro.__version__}"
    )


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def side_by_side(*runs: Callable[[], Any], repeats: int = 15) -> np.ndarray:
    """The median time of each, after a first call. They take turns, so drift hits all alike."""
    return np.median([[seconds(run) for run in runs] for _ in range(repeats + 1)][1:], axis=0)


def effective(traces: np.ndarray) -> float:
    """Effective samples within each chain, since on real data the chains lie in different modes."""
    return float(np.nansum([mixing("log_likelihood", x[None])[1] for x in traces]))


def iterations(kernel: MCMCKernel, X: Any, count: int, num_warmup: int = 1000) -> Callable[[], Any]:
    """A function that carries a chain on by `count` iterations, in one loop as `MCMC` does.

    It returns the last state, and the log likelihoods if the kernel has them.
    """
    state = kernel.init(jax.random.key(0), num_warmup, None, (X,), {})

    def step(state: Any, _: None) -> tuple[Any, Any]:
        state = kernel.sample(state, (X,), {})
        return state, getattr(state, "log_likelihood", None)

    def loop(state: Any) -> Any:
        return jax.lax.scan(step, state, length=count)

    # Any kernel gets the options that `fit` would use, which matter on a GPU.
    compiled = jax.jit(loop, compiler_options=compilation.options(X.shape)).lower(state).compile()

    def run() -> Any:
        nonlocal state
        state, trace = compiled(state)
        return state, trace

    return run
