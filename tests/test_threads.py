"""Fits share their process with other threads."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from numpyro_ibp import fit
from numpyro_ibp.core.memory import at_once
from numpyro_ibp.search import one_blas_thread
from tests.fits import fitted


def test_two_fits_in_two_threads():
    case, alone = fitted("gaussian")
    short = {"num_warmup": 100, "num_samples": 100, "num_chains": 2, "progress_bar": False}
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(lambda X: fit(X, **short), [case.X] * 2):
            np.testing.assert_array_equal(result.features, alone.features)


def test_searches_that_overlap_leave_blas_as_it_was():
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        first, second = one_blas_thread(), one_blas_thread()
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
            assert threads() == {1}
        assert threads() == {2}


def test_the_limit_is_lifted_when_the_thread_that_set_it_leaves_first():
    def overlap(entered, leave):
        with one_blas_thread():
            entered.set()
            assert leave.wait(30)

    def threads():
        return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]

    with ThreadPoolExecutor(1) as other:  # a thread that has ended no longer controls BLAS
        original = other.submit(threadpool_limits, 2, "blas").result()
    before, runs = threads(), []
    with ThreadPoolExecutor(2) as pool:
        for _ in range(2):
            entered, leave = threading.Event(), threading.Event()
            runs.append((pool.submit(overlap, entered, leave), leave))
            assert entered.wait(30)
        during = threads()
        for run, leave in runs:
            leave.set()
            run.result()
        after = threads()
    original.restore_original_limits()
    assert set(during) == {1} and set(before) == set(after) == {2}


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs processor affinity")
def test_chains_keep_to_the_cores_that_the_process_may_use():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert at_once(chains=4, cells=100) == 1
    finally:
        os.sched_setaffinity(0, allowed)
