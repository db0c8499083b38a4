"""Rows split over CPU devices, and over two processes on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from numpyro_ibp import Fit
from tests.fits import CASES, quiet

ROOT = Path(__file__).parents[2]
slow = pytest.mark.slow


def environment(devices, **more):
    return os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"} | more


def on_three_devices(call):
    command = [sys.executable, "-c", f"from tests.fitting import sharded; sharded.{call}"]
    subprocess.run(command, env=environment(3), cwd=ROOT, check=True, timeout=900)


@pytest.mark.parametrize(
    "kind",
    [
        *(pytest.param(x, marks=pytest.mark.exact) for x in ("missing", "weighted", "counts")),
        pytest.param("gaussian", marks=slow),
    ],
)
def test_uneven_shards_match_the_enumerated_posterior(kind):
    on_three_devices(f"enumeration({kind!r})")


@slow
@pytest.mark.parametrize("model", ["gaussian", "sparse_coding", "poisson"])
def test_what_is_exchanged_does_not_depend_on_the_rows(model):
    on_three_devices(f"exchange({model!r})")


@slow
@pytest.mark.parametrize("model", ["gaussian", "sparse_coding", "parts", "poisson", "binary"])
def test_a_sharded_fit_finds_the_features(model):
    on_three_devices(f"recovery({model!r})")


@slow
@pytest.mark.parametrize(
    "name", ["long", "sticks", "counts", "two rows", "robust", "robust counts"]
)
def test_a_sharded_fit_agrees_with_one_on_one_device(name):
    on_three_devices(f"variant({name!r})")


@slow
def test_a_mixed_table_with_covariates_is_sharded_too():
    on_three_devices("study()")


def two_processes(folder, model, **variables):
    """The exit codes. The first process has one device, and so does the second."""
    folder.mkdir(exist_ok=True)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "tests.fitting.worker", str(port)]
    workers = [
        subprocess.Popen([*command, rank, folder, model], env=environment(1, **variables), cwd=ROOT)
        for rank in "01"
    ]
    try:
        return [worker.wait(timeout=600) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()


@slow
@pytest.mark.parametrize("model", ["gaussian", "sparse_coding", "poisson"])
def test_two_processes_each_with_their_own_rows(model, tmp_path):
    assert two_processes(tmp_path / "whole", model) == [0, 0]
    case, parts = CASES[model](0), [Fit.load(tmp_path / "whole" / rank) for rank in "01"]
    np.testing.assert_array_equal(parts[0].features, parts[1].features)
    assert case.found(parts[0].features).all()
    fitted = np.vstack([part.impute() for part in parts])
    assert (fitted - case.X).std() < 0.8 * (case.X - case.X.mean(0)).std()
    if model != "gaussian":
        return

    survivor, killed = two_processes(tmp_path / "broken", model, DIE="yes")
    assert killed == -9 and survivor != 0 and not (tmp_path / "broken" / "0").exists()
    assert two_processes(tmp_path / "broken", model) == [0, 0]
    for rank, part in zip("01", parts, strict=True):
        np.testing.assert_array_equal(Fit.load(tmp_path / "broken" / rank).impute(), part.impute())


@pytest.mark.parametrize(
    ("devices", "message"),
    [(999, "JAX_NUM_CPU_DEVICES"), (0, "at least 1"), ("gpu", '"all"'), ([], "each device once")],
)
def test_bad_devices(devices, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quiet(np.eye(3), devices=devices)
