"""Warnings from inside a compiled run, since `MCMC` and `SVI` call nothing of ours when it ends."""

import warnings
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from numpyro_ibp.core.checks import is_traced
from numpyro_ibp.distributions import BinaryMatrix
from numpyro_ibp.plans.starts import can_call_back
from numpyro_ibp.plans.state import IBPGibbsState
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import Trace, Values

_MEMORY = 20  # iterations, over which one passing feature or one bad draw makes no fault
MOSTLY = 0.5  # the share of the time above which either is one


def count_slots(trace: Trace) -> int:
    """Those of all matrix sites, or 0 if none stands for a process that has more."""
    laws = [sites.unmask(trace[name]["fn"]) for name in sites.matrix_sites(trace)]
    if not any(isinstance(fn, BinaryMatrix) and fn.buffet() for fn in laws):
        return 0
    return sum(
        trace[k]["value"].size // trace[k]["value"].shape[-2] for k in sites.matrix_sites(trace)
    )


def start(num_warmup: int) -> Array:
    """How much the truncation has bound of late, and the iterations until that may be told."""
    return jnp.array([0.0, num_warmup])


def _warn(now: ArrayLike, slots: ArrayLike) -> None:
    if now:  # under vmap, both branches run
        warnings.warn(
            f"The truncation binds: the {slots} slots are mostly full, or the prior wants more, so "
            "features may be missing or merged, and alpha is biased upward. Raise truncation.",
            stacklevel=2,
        )


def warn_if_full(trace: Trace, chosen: Collection[str] = ()) -> None:
    """Of each matrix that stands for a process with more slots, but for those that a user chose."""
    for name in sites.matrix_sites(trace):
        fn = sites.unmask(trace[name]["fn"])
        Z = trace[name]["value"]
        if isinstance(fn, BinaryMatrix) and fn.buffet() and name not in chosen and not is_traced(Z):
            _warn(np.asarray(Z).any(-2).all(), fn.truncation)


def warn_if_empty(values: Values, matrices: Collection[str]) -> None:
    """Of the matrices that a search has left without a feature."""
    if empty := [k for k in matrices if not is_traced(values[k]) and not values[k].any()]:
        warnings.warn(
            f"The search found no feature for {empty}, so the run starts from none. If the data "
            "has some, check that the priors suit its scale, or pass a start.",
            stacklevel=2,
        )


def watched(old: Array, new: IBPGibbsState, slots: int) -> Array:
    """After a step of one chain, or of a batch of them. It warns once, after warm-up."""
    pressure = jnp.maximum(new.num_features >= slots, new.tail_mass)
    level = old[..., 0] + (pressure - old[..., 0]) / _MEMORY
    wait = old[..., 1] - 1
    now = ((level > MOSTLY) & (wait <= 0)).any()
    lax.cond(now, lambda: jax.debug.callback(_warn, now, slots), lambda: None)
    return jnp.stack([level, jnp.where(now, jnp.inf, wait)], -1).astype(old.dtype)


def _warn_of_gradient(now: ArrayLike, failed: Values) -> None:
    if now:
        warnings.warn(
            f"In most steps the gradient of {[k for k, x in failed.items() if x]} is not finite, "
            "so those entries are not being trained. Keep rates and scales above 0 and "
            "probabilities below 1, replace NaN in masked cells, or lower the step size.",
            stacklevel=2,
        )


def watched_gradient(old: Array, failed: Values) -> Array:
    """The recent share of steps in which some slope `failed`. It warns as that becomes a fault."""
    share = old + (jnp.any(jnp.array(list(failed.values()), bool)) - old) / _MEMORY
    if can_call_back():
        now = (share > MOSTLY) & (old <= MOSTLY)
        lax.cond(now, lambda: jax.debug.callback(_warn_of_gradient, now, failed), lambda: None)
    return share
