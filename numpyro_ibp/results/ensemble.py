"""Several chains of one template, whose truncation can grow."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import numpy as np

from numpyro_ibp.infer.program import Values
from numpyro_ibp.infer.runner import MAX_STEPS, Runner, prepare
from numpyro_ibp.infer.state import IBPGibbsState
from numpyro_ibp.results.draws import Chain, Draw
from numpyro_ibp.search import Start


class Ensemble:
    def __init__(
        self, runner: Runner, X: np.ndarray, starts: list[Start], rng: np.random.Generator
    ) -> None:
        self._X, self._rng = X, rng
        self._data = prepare(X, complete=not np.isnan(X).any())
        values = []
        for start in starts:
            Z, A = start.in_slots(runner.truncation)
            scales = {"noise_scale": start.noise_scale, "feature_scale": start.feature_scale}
            values.append({"Z": Z, "A": A, "offset": start.offset} | scales)
        self._restart(runner, values)

    @property
    def truncation(self) -> int:
        return self._runner.truncation

    def _restart(self, runner: Runner, chains: list[Values]) -> None:
        self._runner, self._plan = runner, runner.plan(self._X)
        shapes = runner.program(self._X).shapes()
        self._states: list[IBPGibbsState] = []
        for values in chains:
            # A site of the prior's whose shape follows the truncation starts afresh.
            values = {
                name: np.asarray(value, shapes[name].dtype)
                for name, value in values.items()
                if name in shapes and np.shape(value) == shapes[name].shape
            }
            key = self._rng.integers(2**32, size=2, dtype=np.uint32)
            self._states.append(runner.start(self._plan, key, self._data, values))

    def grow(self, truncation: int) -> None:
        """Carry on with empty slots added."""
        spare = (0, truncation - self.truncation)
        chains = [
            z | {"Z": np.pad(z["Z"], ((0, 0), spare)), "A": np.pad(z["A"], (spare, (0, 0)))}
            for z in jax.device_get([state.z for state in self._states])
        ]
        self._restart(replace(self._runner, truncation=truncation), chains)

    def run(self, iterations: int, keep: int, progress: Callable[[int, int], None]) -> list[Chain]:
        """Advance every chain, and keep up to `keep` evenly spaced draws of each.

        `progress` is told how many iterations have just ended, and the number of features.
        """
        ends = set(np.linspace(iterations, 0, keep, endpoint=False).astype(int).tolist()) - {0}
        stops = sorted(ends | {*range(MAX_STEPS, iterations, MAX_STEPS), iterations})
        # Compiling here, not in the threads, does it once and under the caller's JAX settings.
        advance = Runner.advance.lower(
            self._runner, self._plan, self._states[0], self._data, np.int32(0)
        ).compile()
        x64, stopped = self._data.X.dtype == np.float64, False

        def run_chain(index: int) -> Chain:
            draws, parts = [], []
            with jax.enable_x64(x64):
                for begin, end in zip([0, *stops], stops, strict=False):
                    if stopped:
                        break
                    state, traces = advance(self._states[index], self._data, np.int32(end - begin))
                    self._states[index] = state
                    parts.append({k: np.array(x)[: end - begin] for k, x in traces.items()})
                    if end in ends:
                        draws.append(
                            Draw.pack(*(np.asarray(state.z[k]) for k in ("Z", "A", "offset")))
                        )
                    progress(end - begin, parts[-1]["num_features"][-1])
            return Chain(draws, {k: np.concatenate([p[k] for p in parts]) for k in parts[0]})

        # XLA leaves cores idle on a small problem, and releases Python's lock while it runs.
        with ThreadPoolExecutor(min(len(self._states), os.cpu_count() or 1)) as pool:
            try:
                return list(pool.map(run_chain, range(len(self._states))))
            finally:
                stopped = True  # so that an interrupt does not wait for the chains
