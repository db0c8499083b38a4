"""Saving a run between stages, and finding it again."""

import hashlib
import os
import time
from pathlib import Path

import jax
import numpy as np
from scipy import sparse

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.fitting.fingerprint import same_model
from numpyro_ibp.fitting.job import Job
from numpyro_ibp.fitting.placement import Placement
from numpyro_ibp.models import name_of
from numpyro_ibp.results import archive
from numpyro_ibp.results.format import read_checkpoint, write_checkpoint
from numpyro_ibp.results.run import Progress


def _digest(value: Matrix) -> str:
    parts = (value.data, *value.tocoo().coords) if sparse.issparse(value) else (value,)
    digest = hashlib.sha256(repr(np.shape(value)).encode())
    for part in parts:
        digest.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _paths(path: str | os.PathLike, placement: Placement) -> list[Path]:
    if placement.distributed:
        return [Path(f"{path}.{jax.process_index()}{turn}") for turn in "ab"]
    return [Path(path)]


def saved_settings(path: str | os.PathLike | None, placement: Placement) -> dict | None:
    """Those of the run in this checkpoint, if there is one."""
    if path is None:
        return None
    archive.check_writable("checkpoint", path)
    return next((dict(read_checkpoint(x)[1]) for x in _paths(path, placement) if x.exists()), None)


class Checkpoint:
    """Several processes each keep their last two stages, since one may die before it writes."""

    def __init__(self, path: str | os.PathLike, seconds: float, job: Job, settings: dict) -> None:
        archive.check_writable("checkpoint", path)
        self._paths = _paths(path, job.placement)
        described = {"X": job.X, **job.arguments}
        described |= {"sequences": np.array(job.sequences)} if job.sequences else {}
        self._settings: dict = settings | {
            "model": name_of(job.template),
            "prior": job.prior if isinstance(job.prior, str) else "a function",
            "devices": list(getattr(job.placement, "sizes", ())),
            "float type": str(jax.numpy.result_type(float)),
            **{k: _digest(x) if np.ndim(x) else repr(x) for k, x in described.items()},
        }
        self._seconds = seconds
        self._gather = job.placement.gather
        self._number = 0
        self._last = time.monotonic()

    def load(self) -> Progress | None:
        found = {}
        for path in (path for path in self._paths if path.exists()):
            number, settings, found[number] = read_checkpoint(path)
            names = (settings.keys() | self._settings.keys()) - {"fingerprint"}
            other = sorted(k for k in names if settings.get(k) != self._settings.get(k))
            prints = [x.get("fingerprint") for x in (settings, self._settings)]
            if not other and not same_model(prints[0], prints[1], f"The checkpoint {str(path)!r}"):
                other = ["the log density of its prior or model"]
            if other:
                raise ValueError(
                    f"The checkpoint {str(path)!r} is of a run that differs in {other}. Call fit "
                    "as it was called then, or name another file."
                )
        common = set.intersection(*map(set, self._gather(list(found))))
        self._number = max(common, default=0)
        return found.get(self._number)

    def due(self) -> bool:
        return self._gather(time.monotonic() - self._last >= self._seconds)[0]

    def save(self, run: Progress) -> None:
        self._number += 1
        path = self._paths[self._number % len(self._paths)]
        write_checkpoint(path, self._number, self._settings, run)
        self._last = time.monotonic()
