import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from numpyro_ibp.fitting import exact
from numpyro_ibp.results import archive
from numpyro_ibp.results.format import read_checkpoint
from tests.fits import CASES, fitted, quiet

OPTIONS = {"num_warmup": 100, "num_samples": 100, "num_chains": 2, "checkpoint_seconds": 0}
ROOT = Path(__file__).parents[2]


def assert_same_draws(a, b):
    for name, trace in a.traces.items():
        np.testing.assert_array_equal(trace, b.traces[name])
    np.testing.assert_array_equal(a.impute(), b.impute())


def test_a_run_killed_in_the_middle_of_a_checkpoint_resumes_to_the_same_draws(tmp_path):
    script = f"""
import itertools, os, signal
from numpyro_ibp.results import archive
from tests.fits import CASES, quiet
dump, calls = archive.dump, itertools.count(1)
def die_in_the_fourth(file, *rest):
    if next(calls) == 4:
        file.write(b"half a file")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    dump(file, *rest)
archive.dump = die_in_the_fourth
quiet(CASES["gaussian"](0).X, checkpoint={str(tmp_path / "run")!r}, **{OPTIONS})
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == -9
    saved = read_checkpoint(tmp_path / "run")[2]
    assert saved.sampled == 50
    case, whole = fitted("gaussian")
    assert_same_draws(quiet(case.X, checkpoint=tmp_path / "run", **OPTIONS), whole)

    before = (tmp_path / "run").read_bytes()
    for X, seed, message in ((case.X[::-1], 0, "'X'"), (case.X, 1, "'seed'")):
        with pytest.raises(ValueError, match=f"differs in .*{message}"):
            quiet(X, checkpoint=tmp_path / "run", seed=seed, **OPTIONS)
    assert (tmp_path / "run").read_bytes() == before


def test_a_path_that_cannot_be_a_checkpoint_is_refused_and_left_alone(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(ValueError, match="not a numpyro_ibp checkpoint"):
        quiet(np.eye(3), checkpoint=tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"
    with pytest.raises(IsADirectoryError):
        quiet(np.eye(3), checkpoint=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "prior"), [("poisson", "ibp"), ("ratings", "stick_breaking")])
def test_stopping_at_every_stage_changes_nothing(model, prior, tmp_path, monkeypatch):
    def write_and_stop(*args):
        write(*args)
        raise KeyboardInterrupt

    X, write, options = CASES[model](0).X, archive.write, OPTIONS | {"prior": prior}
    monkeypatch.setattr(exact, "slots_for", lambda features: features)  # so that it must grow
    whole, stops = quiet(X, model, **options), 0
    monkeypatch.setattr(archive, "write", write_and_stop)
    for _ in range(20):
        try:
            result = quiet(X, model, checkpoint=tmp_path / "run", **options)
            break
        except KeyboardInterrupt:
            stops += 1
    assert stops >= 4
    assert_same_draws(result, whole)
