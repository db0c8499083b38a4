"""Saving a run between stages, and finding it again."""

import hashlib
import os
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy import sparse

from numpyro_ibp import archive
from numpyro_ibp.infer.program import Values
from numpyro_ibp.runs.exact import Progress
from numpyro_ibp.runs.job import Job


def _digest(value: Any) -> str:
    parts = (value.data, *value.tocoo().coords) if sparse.issparse(value) else (value,)
    digest = hashlib.sha256(repr(value.shape).encode())
    for part in parts:
        digest.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


class Checkpoint:
    """Several processes each keep their last two stages, since one may die before it writes."""

    def __init__(self, path: str | os.PathLike, seconds: float, job: Job, settings: Values) -> None:
        archive.check_writable("checkpoint", path)
        self._paths = [Path(path)]
        if job.placement.distributed:
            self._paths = [Path(f"{path}.{jax.process_index()}{turn}") for turn in "ab"]
        described = {"X": job.X} | job.arguments
        self._settings = settings | {
            "model": job.model,
            "prior": job.prior if isinstance(job.prior, str) else "a function",
            "devices": list(getattr(job.placement, "sizes", ())),
            "float type": str(jax.numpy.result_type(float)),
            **{k: _digest(x) if np.ndim(x) else repr(x) for k, x in described.items()},
        }
        self._seconds, self._gather = seconds, job.placement.gather
        self._number, self._last = 0, time.monotonic()

    def load(self) -> Progress | None:
        def build(content: Values) -> tuple[int, Values, Progress]:
            return content["number"], content["settings"], Progress.restore(content["run"])

        found = {}
        for path in (path for path in self._paths if path.exists()):
            number, settings, found[number] = archive.read(path, "checkpoint", build)
            names = settings.keys() | self._settings.keys()
            if other := sorted(k for k in names if settings.get(k) != self._settings.get(k)):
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
        content = {"number": self._number, "settings": self._settings, "run": vars(run)}
        archive.write(self._paths[self._number % len(self._paths)], "checkpoint", content)
        self._last = time.monotonic()
