"""What the chains of `fit`'s approximate methods share."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ibp.distributions import IBP, FiniteIBP, StickBreakingIBP
from numpyro_ibp.infer.program import Program, Values, log_prob
from numpyro_ibp.models.linear_gaussian import NOISE_FLOOR
from numpyro_ibp.process.truncation import ibp_tail_mass
from numpyro_ibp.results.draws import Chain, Draw
from numpyro_ibp.search import Start


class Schedule(NamedTuple):
    num_warmup: int
    num_samples: int
    keep: int  # draws to keep of each chain
    progress: Callable[[int], Any]  # is told how many iterations have just ended


def next_key(rng: np.random.Generator) -> Array:
    return jax.random.key(rng.integers(2**31))


def start_values(start: Start, slots: int) -> Values:
    """The template's sites at the result of a search, on data of unit scale."""
    Z, A = start.in_slots(slots)
    return {
        "Z": Z.astype(np.int32),
        "A": A,
        "offset": start.offset,
        "noise_scale": max(start.noise_scale, 1.2 * NOISE_FLOOR),
        "feature_scale": start.feature_scale,
    }


def record(program: Program, values: Values) -> tuple[Values, tuple[Array, ...]]:
    """A draw's scalars under the original model, and the arrays that `Draw` keeps."""
    trace = program.trace(values)
    fn, tail_mass = trace["Z"]["fn"], jnp.zeros(())
    if isinstance(fn, IBP | FiniteIBP | StickBreakingIBP):
        beta, discount = getattr(fn, "beta", 1.0), getattr(fn, "discount", 0.0)
        tail_mass = ibp_tail_mass(*fn.event_shape, fn.alpha, beta, discount)
    scalars = {name: x for name, x in values.items() if not x.ndim} | {
        "num_features": values["Z"].any(0).sum(),
        "log_density": sum(log_prob(site) for site in trace.values() if site["type"] == "sample"),
        "tail_mass": tail_mass,
    }
    return scalars, (values["Z"], values["A"], values["offset"])


def collect(records: Iterable[Any], schedule: Schedule) -> Chain:
    """A chain from the results of `record`, with evenly spaced draws."""
    ends = np.linspace(schedule.num_samples, 0, schedule.keep, endpoint=False).astype(int)
    draws, rows = [], []
    for index, (scalars, arrays) in enumerate(records, 1):
        rows.append(jax.device_get(scalars))
        if index in ends:
            draws.append(Draw.pack(*map(np.asarray, arrays)))
        schedule.progress(1)
    return Chain(draws, {name: np.array([row[name] for row in rows]) for name in rows[0]})
