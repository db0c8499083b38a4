"""Files that a release wrote open whole, and are written back as they were."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from numpyro_ibp import Fit
from numpyro_ibp.results import archive
from numpyro_ibp.results.format import read_checkpoint, write_checkpoint
from tests.fits import quiet
from tests.results.saved import make, make_2

SAVED = Path(__file__).parent / "saved" / "version_1"
ANSWERS = dict(np.load(SAVED / "answers.npz"))
SECOND = SAVED.with_name("version_2")


def assert_answers(name, found, answers=ANSWERS):
    expected = {k.split(".")[1]: x for k, x in answers.items() if k.startswith(f"{name}.")}
    assert expected.keys() == found.keys()
    for question, answer in found.items():
        if expected[question].dtype.kind == "U":
            np.testing.assert_array_equal(answer, expected[question], err_msg=question)
        else:
            np.testing.assert_allclose(answer, expected[question], 1e-4, 1e-5, err_msg=question)


def flat(value, path=""):
    """Each leaf of a file's content, with its type and shape."""
    if sparse.issparse(value):
        value = [value.data, value.indices, value.indptr]
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: x for key, each in items for k, x in flat(each, f"{path}/{key}").items()}
    is_array = isinstance(value, np.ndarray)
    return {path: (value.dtype, value.shape, value.tobytes()) if is_array else value}


def assert_same_file(a, b, kind):
    before, after = (flat(archive.read(path, kind, dict)) for path in (a, b))
    if before.get("/origin/model") == "factor_analysis":  # its factors were uncorrelated
        before.setdefault("/origin/arguments/correlated", False)
    text = str(pd.Index(["text"]).dtype)  # pandas 2 holds text as objects
    assert after == {
        k: text if k.endswith("/dtype") and x == "str" else x for k, x in before.items()
    }
    assert json.loads(zipfile.ZipFile(b).read("header.json"))["version"] == archive.VERSION


@pytest.mark.parametrize("name", make.FITS)
def test_a_fit_predicts_transforms_and_resumes(name):
    (X, options), result = make.FITS[name], Fit.load(SAVED / f"{name}.fit")
    assert_answers(name, make.answers(result, X, options))
    np.testing.assert_allclose(result.predict([3], [1]), result.impute()[3, 1], rtol=1e-4)
    if name == "variational":
        with pytest.raises(ValueError, match="Only the exact samplers"):
            result.resume()
        return
    old, new = (x.traces["log_likelihood"] for x in (result, result.resume(6, progress_bar=False)))
    np.testing.assert_array_equal(new[:, :6], old)
    # A part of the state that was misread would cost far more than a chain wanders.
    assert abs(new[:, 6] - old[:, -1]).max() < 5 * np.diff(new[:, 6:]).std() + np.ptp(old, 1).max()


def test_a_fit_with_labels():
    expected = json.loads((SAVED / "labelled.json").read_text())
    result = Fit.load(SAVED / "labelled.fit")
    assert list(result.columns) == expected["columns"]
    for name in ("features", "assignments", "offset", "noise_scale"):
        np.testing.assert_allclose(getattr(result, name), expected[name], rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose(result.impute(), expected["impute"], rtol=1e-5, atol=1e-6)
    assert result.resume(20, progress_bar=False).num_features == result.num_features == 2


def test_fits_of_a_users_own_runs():
    student, laplace, offset = (Fit.load(SAVED / f"{name}.fit") for name in make.OWN)
    assert_answers("student_t", make.answers(student, make.REAL, {}))
    with pytest.warns(UserWarning, match="does not record its likelihood"):
        assert_answers("laplace", {"features": laplace.features, "impute": laplace.impute()})
    assert_answers("offset", {"features": offset.features, "impute": offset.impute()})
    np.testing.assert_allclose(offset.predict([3], [1]), offset.impute()[3, 1], rtol=1e-5)
    found = offset.transform(make.REAL + make.OFFSET, offset=make.OFFSET)
    assert abs(found - offset.assignments).mean() < 0.01


@pytest.mark.parametrize("name", make.CHECKPOINTS)
def test_a_checkpoint_resumes(name, tmp_path):
    (X, options), path = make.CHECKPOINTS[name], tmp_path / "run"
    shutil.copy(SAVED / f"{name}.checkpoint", path)
    (before,) = read_checkpoint(path)[2].chains
    result = quiet(X, checkpoint=path, **make.LONGER | options)
    assert result.traces["alpha"].shape == (1, 100) and len(before.traces["alpha"]) == 50
    np.testing.assert_array_equal(result.traces["alpha"][0, :50], before.traces["alpha"])
    assert (result.impute() - ANSWERS[f"{name}.impute"]).std() < 0.2 * result.impute().std()


@pytest.mark.parametrize("name", [*make.FITS, "labelled", "student_t", "laplace"])
def test_the_writer_gives_the_same_fit_back(name, tmp_path):
    Fit.load(SAVED / f"{name}.fit").save(tmp_path / "again")
    assert_same_file(SAVED / f"{name}.fit", tmp_path / "again", "fit")


@pytest.mark.parametrize("name", make.CHECKPOINTS)
def test_the_writer_gives_the_same_checkpoint_back(name, tmp_path):
    write_checkpoint(tmp_path / "again", *read_checkpoint(SAVED / f"{name}.checkpoint"))
    assert_same_file(SAVED / f"{name}.checkpoint", tmp_path / "again", "checkpoint")


@pytest.mark.parametrize("name", [*make_2.FITS, "own"])
def test_a_fit_of_version_2_answers_and_is_written_back(name, tmp_path):
    result = Fit.load(SECOND / f"{name}.fit")
    assert_answers(name, make_2.answers(name, result), np.load(SECOND / "answers.npz"))
    result.save(tmp_path / "again")
    assert_same_file(SECOND / f"{name}.fit", tmp_path / "again", "fit")


@pytest.mark.parametrize("name", make_2.CHECKPOINTS)
def test_a_checkpoint_of_version_2_is_written_back(name, tmp_path):
    write_checkpoint(tmp_path / "again", *read_checkpoint(SECOND / f"{name}.checkpoint"))
    assert_same_file(SECOND / f"{name}.checkpoint", tmp_path / "again", "checkpoint")


@pytest.mark.slow
@pytest.mark.parametrize("name", make_2.FITS)
def test_a_run_of_version_2_goes_on(name, tmp_path):
    (X, options), result = make_2.FITS[name], Fit.load(SECOND / f"{name}.fit")
    old, new = (x.traces["log_likelihood"] for x in (result, result.resume(6, progress_bar=False)))
    assert abs(new[:, 6] - old[:, -1]).max() < 5 * np.diff(new[:, 6:]).std() + np.ptp(old, 1).max()
    if name in make_2.CHECKPOINTS:
        path = shutil.copy(SECOND / f"{name}.checkpoint", tmp_path / "run")
        (before,) = read_checkpoint(path)[2].chains
        alpha = quiet(X, checkpoint=path, **make.LONGER | options).traces["alpha"]
        assert alpha.shape == (1, 100)
        np.testing.assert_array_equal(alpha[0, :50], before.traces["alpha"])
