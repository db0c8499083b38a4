import datetime
import errno
import json
import os
import zipfile

import numpy as np
import pandas as pd
import pytest

from numpyro_ibp import IBP, Fit
from numpyro_ibp.results import archive, labels
from tests import cases
from tests.fits import fitted, quiet


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    path = tmp_path_factory.mktemp("fit") / "result.anything"
    fitted("gaussian")[1].save(path)
    assert os.listdir(path.parent) == [path.name]
    return path.read_bytes()


def test_any_damage_is_an_error_or_harmless(content, tmp_path):
    rng, path, truth = np.random.default_rng(0), tmp_path / "fit", fitted("gaussian")[1].features
    for size in (0, 10, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match="damaged, cut short"):
            Fit.load(path)
    for place in (*rng.integers(len(content), size=20), *range(0, 60, 3), *range(-150, 0, 3)):
        changed = bytearray(content)
        changed[place] ^= 0x55
        path.write_bytes(changed)
        try:
            loaded = Fit.load(path)
        except ValueError:
            continue
        np.testing.assert_array_equal(loaded.features, truth)  # a date or the like was changed


def test_a_label_of_numpys_text_comes_back_as_text(tmp_path):
    archive.write(tmp_path / "file", "fit", {"view": np.array(["genes"])[0]})
    found = archive.read(tmp_path / "file", "fit", dict)
    assert found == {"view": "genes"} and type(found["view"]) is str


def test_foreign_and_newer_files(tmp_path, monkeypatch):
    np.savez(tmp_path / "other.npz", X=np.ones(3))
    with pytest.raises(ValueError, match="not a numpyro_ibp fit"):
        Fit.load(tmp_path / "other.npz")
    archive.write(tmp_path / "run", "checkpoint", {})
    with pytest.raises(ValueError, match=r"holds 'numpyro_ibp\.checkpoint'"):
        Fit.load(tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", archive.VERSION + 1)
        archive.write(tmp_path / "new", "fit", {})
    with pytest.raises(ValueError, match="Upgrade numpyro_ibp"):
        Fit.load(tmp_path / "new")
    assert set(zipfile.ZipFile(tmp_path / "new").namelist()) == {"header.json", "arrays.bin"}
    with pytest.raises(FileNotFoundError):
        Fit.load(tmp_path / "absent")


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ("[]", "not a mapping"),
        ("{", "Expecting"),
        ('{"format": "numpyro_ibp.fit", "version": 1, "content": {}}', "lacks 'origin'"),
        (
            '{"format": "numpyro_ibp.fit", "version": 1, "content": {"$array": ["f4", [9], 0]}}',
            "array",
        ),
    ],
)
def test_a_sound_zip_with_the_wrong_content_is_damaged(header, cause, tmp_path):
    with zipfile.ZipFile(tmp_path / "fit", "w") as file:
        file.writestr("header.json", header)
        file.writestr("arrays.bin", b"")
    with pytest.raises(ValueError, match=f"damaged.*{cause}"):
        Fit.load(tmp_path / "fit")


@pytest.mark.parametrize("error", [KeyError, TypeError, AttributeError, ValueError, RuntimeError])
@pytest.mark.parametrize("place", ["results.format.Posterior", "fitting.summaries.summarise"])
def test_a_bug_of_ours_is_not_blamed_on_the_file(content, tmp_path, monkeypatch, error, place):
    def bug(*args, **kwargs):
        raise error("ours")

    (tmp_path / "fit").write_bytes(content)
    monkeypatch.setattr(f"numpyro_ibp.{place}", bug)
    with pytest.raises(error, match=r"^'?ours'?$"):
        Fit.load(tmp_path / "fit")


def test_a_disk_that_fails_is_not_blamed_on_the_file(content, tmp_path, monkeypatch):
    def fail(*args):
        raise OSError(errno.EIO, "Input/output error")

    (tmp_path / "fit").write_bytes(content)
    monkeypatch.setattr(zipfile.ZipFile, "read", fail)
    with pytest.raises(OSError, match="Input/output"):
        Fit.load(tmp_path / "fit")


def test_a_failed_save_leaves_the_old_file(content, tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    (tmp_path / "fit").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        fitted("gaussian")[1].save(tmp_path / "fit")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
    with pytest.raises(FileNotFoundError, match="Create it"):
        fitted("gaussian")[1].save(tmp_path / "absent" / "fit")


def test_saving_keeps_a_files_mode_and_takes_a_long_name(tmp_path):
    path = tmp_path / ("数" * 80)
    path.touch(0o600)
    fitted("gaussian")[1].save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    assert Fit.load(path).num_features == fitted("gaussian")[1].num_features


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(["007", "1e3", "nan", "", "ø\n"], name="id"),
        pd.Index(["1", 1, 2.5, None, True], dtype=object),
        pd.Index([2**62 + 1, -1]),
        pd.Index([0.1, np.inf, np.nan]),
        pd.Index([1, None], dtype="Int64"),
        pd.date_range("2020-10-25", periods=4, freq="h", tz="Europe/Oslo"),
        pd.period_range("2020", periods=2, freq="M"),
        pd.MultiIndex.from_tuples([("01", 1), ("b", 2)], names=["x", None]),
        pd.Index([datetime.date(2020, 1, 2), ("a", (1, 2)), "2020-01-02"], tupleize_cols=False),
        pd.Index([("a", 1), ("b", 2)], tupleize_cols=False),
        pd.interval_range(0.0, 1.0, 2, closed="left"),
        pd.interval_range(pd.Timestamp("2020"), periods=2),
    ],
)
def test_labels_keep_their_types(index):
    content = json.loads(json.dumps(labels.write_index(index), allow_nan=False))
    pd.testing.assert_index_equal(labels.read_index(content), index)


@pytest.mark.slow
def test_a_prior_that_is_a_function_must_be_given_again(tmp_path):
    def prior(rows, slots):
        return IBP(1.0, num_rows=rows, truncation=slots)

    quiet(cases.blocks(0).X, prior=prior, num_samples=10, num_chains=1).save(tmp_path / "fit")
    loaded = Fit.load(tmp_path / "fit")
    with pytest.raises(ValueError, match="Pass it again as prior"):
        loaded.resume(5)
    assert loaded.resume(5, prior=prior).traces["num_features"].shape == (1, 15)
