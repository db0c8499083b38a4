"""Large data, memory, compilation and traffic. Each measurement has a fresh process.

Run `python -m benchmarks.scale` on an idle machine, or name some of its parts.
"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from typing import Any
from unittest import mock

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS, DiscreteHMCGibbs

from benchmarks.timing import describe_machine, seconds
from numpyro_ibp import bitwise
from numpyro_ibp.fitting.ensemble import Ensemble
from tests import cases, planted
from tests.fits import empty_ensemble, quiet
from tests.fitting.sharded import exchanged


def fresh(call: str, **variables: str) -> Any:
    script = f"import json; from benchmarks import scale; print(json.dumps(scale.{call}))"
    variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # this process may hold most of a GPU
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | variables)
    return json.loads(output.splitlines()[-1])


def peak_gigabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e9 * (1 if sys.platform == "darwin" else 1024)


def tall(rows: int) -> cases.Case:
    """Like flat, in float32, with no temporary as large as X."""
    rng = np.random.default_rng(0)
    A = rng.standard_normal((20, 100), np.float32)
    X, Z = np.empty((rows, 100), np.float32), np.empty((rows, 20), bool)
    for part in (slice(first, first + 10_000) for first in range(0, rows, 10_000)):
        Z[part] = rng.random(Z[part].shape) < 0.2
        X[part] = Z[part] @ A + cases.NOISE * rng.standard_normal(X[part].shape, np.float32)
    return cases.Case(X, Z, A)


def fit_tall(rows: int) -> list[float]:
    """The default fit. Its stages are timed too, for the cost of an iteration alone."""
    stages, run = [], Ensemble.run

    def timed(ensemble: Ensemble, iterations: int, *rest: Any) -> Any:
        start, chains = time.perf_counter(), run(ensemble, iterations, *rest)
        stages.append((time.perf_counter() - start) / (iterations * len(chains) * rows))
        return chains

    case, start = tall(rows), time.perf_counter()
    with mock.patch.object(Ensemble, "run", timed):
        result = quiet(case.X)
    figures = time.perf_counter() - start, peak_gigabytes(), result.noise_scale / cases.NOISE - 1
    found, iterations = case.found(result.features).sum(), result.traces["alpha"].size
    return [int(found), result.num_features, iterations, np.median(stages[1:]), *figures]


def rows() -> None:
    for count in (10**4, 10**6):
        found, total, iterations, per_row, taken, peak, error = fresh(f"fit_tall({count})")
        print(
            f"N={count}: {found} of 20 found, {total} in all, noise off by {error:.3%}, "
            f"{taken:.0f} s with {iterations} iterations after warm-up, peak {peak:.2f} GB for an "
            f"X of {count * 400 / 1e9:.3f} GB; an iteration takes {per_row * 1e9:.1f} ns a row",
            flush=True,
        )


def compile_times(stock: bool) -> list[float]:
    """Seconds of XLA's compiling, and the number of programs of a second fit."""
    events: list[tuple[str, float]] = []
    jax.monitoring.register_event_duration_secs_listener(lambda e, t, **_: events.append((e, t)))

    def total(*kinds: str) -> float:
        return sum(taken for event, taken in events if any(kind in event for kind in kinds))

    X = cases.blocks(0).X
    if stock:
        kernel = DiscreteHMCGibbs(NUTS(bitwise(cases.textbook)))
        MCMC(kernel, num_warmup=1, num_samples=1, progress_bar=False).run(jax.random.key(0), X)
        return [total("backend_compile"), 0]
    quiet(X)
    first, before = total("backend_compile"), len(events)
    quiet(cases.blocks(1).X)
    return [first, sum("backend_compile" in event for event, _ in events[before:])]


def compilation() -> None:
    runs = np.median([[fresh(f"compile_times({x})") for x in (True, False)] for _ in range(3)], 0)
    (stock, _), (ours, again) = runs
    print(f"compilation: stock {stock:.1f} s, fit {ours:.1f} s: {ours / stock:.2f} times")
    print(f"  a second fit compiles {again:.0f} programs")
    script = (
        "from time import perf_counter as t; a = t(); import numpyro; b = t(); import numpyro_ibp; "
        "print((t() - b) / (b - a))"
    )
    shares = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(7)]
    print(f"import numpyro_ibp adds {np.median(shares):.0%} to import numpyro")


def first_fit() -> float:
    X = cases.blocks(0).X
    return seconds(lambda: quiet(X))


def cache() -> None:
    with tempfile.TemporaryDirectory() as folder:
        cold, warm = (fresh("first_fit()", JAX_COMPILATION_CACHE_DIR=folder) for _ in range(2))
    print(f"a first fit takes {cold:.1f} s, and {warm:.1f} s in the next process with JAX's cache")


def kernels() -> None:
    """In the compiled iteration. One inside a loop counts once."""
    idle = "parameter|constant|tuple|get-tuple-element|bitcast|while|conditional|call"
    for name, make in ({"gaussian": cases.flat} | planted.TEMPLATES).items():
        lowered = empty_ensemble(name, make(0).X).lowered()
        text, operations = lowered.compile().as_text(), lowered.as_text().count("= stablehlo.")
        inner = set(
            re.findall(r"(?:fusion\(.* calls|(?:reduce|sort|scatter).* to_apply)=(%[\w.-]+)", text)
        )
        bodies = re.findall(r"^(?:ENTRY )?(%\S+) .*?\{$(.*?)^\}", text, re.MULTILINE | re.DOTALL)
        lines = [x for label, body in bodies if label not in inner for x in body.splitlines()]
        count = sum(" = " in x and not re.search(rf" ({idle})\(", x) for x in lines)
        print(f"{name}: {operations} operations lowered, {count} kernels compiled", flush=True)


def bytes_exchanged(model: str) -> list[list[int]]:
    return [exchanged(model, count) for count in (10_000, 100_001)]


def traffic() -> None:
    for model in ("gaussian", "sparse_coding", "poisson"):
        small, large = fresh(
            f"bytes_exchanged({model!r})", JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu"
        )
        print(
            f"{model}: {len(small)} exchanges in the program, of {sum(small)} bytes in all at "
            f"N=10000; {len(large)} of {sum(large)} bytes at N=100001"
        )


def main() -> None:
    parts = {part.__name__: part for part in (rows, compilation, cache, kernels, traffic)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    print(describe_machine())
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
