"""A template with its data, at unit scale."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from numpyro_ibp.infer.families import NotTunable
from numpyro_ibp.infer.program import Program, Values
from numpyro_ibp.infer.tunable import tuned_plan
from numpyro_ibp.infer.tuned import TunedPlan
from numpyro_ibp.models.recipe import RECIPES
from numpyro_ibp.runs.placement import Placement
from numpyro_ibp.search import one_blas_thread

_SHARED_ROWS = 8000  # how many rows the processes pool for a search


class Schedule(NamedTuple):
    num_warmup: int
    num_samples: int
    thin: int  # every so many draws are kept, counting back from the last
    progress: Callable[[int], Any]  # is told how many iterations have just ended

    def keeps(self, done: int) -> bool:
        return (self.num_samples - done) % self.thin == 0


@dataclass(frozen=True, eq=False)
class Job:
    model: str
    prior: Any
    X: Any  # this process's rows
    arguments: Values  # the template's others
    placement: Placement

    def program(self, truncation: int) -> Program:
        arguments = self.arguments | {"prior": self.prior, "truncation": truncation}
        return Program(RECIPES[self.model].template, (self.X,), arguments)

    def plan(self, truncation: int) -> TunedPlan:
        try:
            return tuned_plan(self.program(truncation))
        except NotTunable as reason:
            raise ValueError(f"fit cannot run this prior: {reason}.") from None

    def search(self, rng: np.random.Generator, count: int, limit: int) -> list[Values]:
        """Independent starts, by role, with at most `limit` features."""
        plan = self.plan(limit)
        inputs, family = plan.inputs(self.program(limit)), plan.family
        x64 = jax.config.read("jax_enable_x64")

        def each(function: Callable[[Any], Values], items: Any) -> list[Values]:
            def run(item: Any) -> Values:
                with jax.enable_x64(x64):
                    return function(item)

            with one_blas_thread(), ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(run, items))

        if not self.placement.distributed:
            return each(lambda child: family.search(child, inputs, limit), rng.spawn(count))
        # One process searches a sample of everyone's rows, so that all start from equal features.
        share = _SHARED_ROWS / self.placement.num_rows
        rows = rng.spawn(1)[0].permutation(self.X.shape[0])[: int(share * self.X.shape[0]) + 1]
        pooled = self._pool(inputs, rows)
        leader = jax.process_index() == 0
        found = each(lambda child: family.search(child, pooled, limit), rng.spawn(count * leader))
        return each(lambda x: x | family.extend(inputs, x), self.placement.gather(found)[0])

    def _pool(self, inputs: Values, rows: np.ndarray) -> Values:
        own = {k: x[rows] for k, x in inputs.items() if k in ("X", "exposure") and np.ndim(x)}
        parts = self.placement.gather(own)
        stack: Any = {True: lambda x: sparse.vstack(x, "csr"), False: np.concatenate}
        return inputs | {
            k: stack[sparse.issparse(x)]([p[k] for p in parts]) for k, x in own.items()
        }
