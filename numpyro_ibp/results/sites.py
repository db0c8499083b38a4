"""What a `Fit` of a user's own model knows by the names of its sites."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import Program, Trace, Values
from numpyro_ibp.tracing.structure import SlotAxis, slot_axes
from numpyro_ibp.tracing.terms import Probe


class Run(NamedTuple):
    """A model with its kept draws. No file holds it."""

    program: Program
    draws: list[Values]  # as `Posterior.draws`
    matrix: str
    axes: dict[str, SlotAxis]  # of the latent sites that run over the matrix's slots
    outputs: dict[str, int]  # the observed sites that make up X, and their axes for Z's rows
    weights: str | None  # the site V
    used: list[np.ndarray]  # for each draw, the slots that its `Draw` has
    unaligned: set[str]  # other matrices, and the sites that follow their slots


class Sites(NamedTuple):
    """Posterior means."""

    values: dict[str, np.ndarray]  # with a slot axis turned into one of aligned features
    axes: dict[str, int]
    predictions: dict[str, np.ndarray | None]  # of the observed sites; None for a law with no mean
    outputs: list[str]  # the observed sites that make up X

    def take(self, features: np.ndarray) -> "Sites":
        own = {name: self.values[name].take(features, axis) for name, axis in self.axes.items()}
        return self._replace(values=self.values | own)


def observed(trace: Trace) -> list[str]:
    """The observed sites that have data, as a `factor` has not."""
    return [k for k, site in sites.observed_sites(trace).items() if all(np.shape(site["value"]))]


def slot_sites(probe: Probe, matrices: list[str], Z: str) -> tuple[dict[str, SlotAxis], set[str]]:
    """The sites that follow Z's slots, and those that cannot be aligned with them."""
    found = {k: slot_axes(probe, matrices, k) for k in probe.shapes if k not in matrices}
    own = {k: x[0] for k, x in found.items() if len(x) == 1 and x[0].matrix == Z}
    return own, {k for k, x in found.items() if x and k not in own} | set(matrices) - {Z}


def _derived_axes(run: Run, read: Callable[[Values], Values]) -> dict[str, int | None]:
    """The deterministic sites that a turn of the slots leaves alone, or turns along one axis."""
    values = run.draws[-1]
    turned = {k: jnp.roll(values[k], 1, x.axis) for k, x in run.axes.items()}
    turned[run.matrix] = jnp.roll(values[run.matrix], 1, 1)

    before, after = jax.device_get([read(values), read(values | turned)])
    found = {}
    sources = run.program.sources(lambda trace: {k: trace[k]["value"] for k in before})
    for name, x in before.items():
        if sources[name] & run.unaligned or not isinstance(x, np.ndarray):
            continue
        slots = (a for a, size in enumerate(x.shape) if size == values[run.matrix].shape[1])
        for axis in (None, *slots):
            expected = 1.0 * (x if axis is None else np.roll(x, 1, axis))
            if np.allclose(after[name], expected, 1e-3, 1e-4 * abs(expected).max(initial=0)):
                found[name] = axis
                break
    return found


def predictions(run: Run, names: list[str]) -> dict[str, np.ndarray | None]:
    """Each cell's mean under the site's own law, if that has one. Its `loc` need not be it."""

    def mean(name: str, values: Values) -> Array:
        site = run.program.trace(values)[name]
        shape = np.broadcast_shapes(np.shape(site["value"]), site["fn"].shape())
        return jnp.broadcast_to(sites.unmask(site["fn"]).mean, shape)

    def checked(name: str) -> np.ndarray | None:
        at = jax.jit(partial(mean, name))
        try:
            means = np.asarray(sum(np.asarray(at(x), float) for x in run.draws) / len(run.draws))
        except NotImplementedError:
            return None
        return means if np.isfinite(means).all() else None

    return {name: checked(name) for name in names}


def aligned(
    run: Run, members: np.ndarray, kept: np.ndarray, complement: bool
) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """Each site's mean over the `kept` draws, and its axis of features if it has one."""

    def derived(values: Values) -> Values:
        trace = run.program.trace(values)
        return {k: site["value"] for k, site in trace.items() if site["type"] == "deterministic"}

    read = jax.jit(derived) if jax.eval_shape(derived, run.draws[0]) else None
    axes: dict[str, int | None] = {k: None for k in run.draws[0] if k not in run.unaligned}
    axes |= {k: x.axis for k, x in run.axes.items()} | {run.matrix: 1}
    axes |= _derived_axes(run, read) if read else {}
    # A feature that lies on its other side in a draw changes the sign of its signed sites.
    signed = run.program.read(
        lambda trace: {k: sites.entry_support(trace[k]) is constraints.real for k in run.draws[0]}
    )
    signed |= {k: bool((x < 0).any()) for k, x in read(run.draws[0]).items()} if read else {}
    totals = dict.fromkeys(axes, np.zeros(()))
    for i in kept:
        used = np.flatnonzero(run.used[i])
        member = members[:, i]
        values = jax.device_get(run.draws[i] | (read(run.draws[i]) if read else {}))
        for name, axis in axes.items():
            x = values[name]
            if axis is not None:
                x = np.moveaxis(x, axis, -1)[..., used[abs(member) - 1] if len(used) else member]
                x = np.where(complement & (member < 0), 1 - x, x) if name == run.matrix else x
                x = x * (np.sign(member) if signed[name] else member != 0)
            totals[name] = totals[name] + x
    seen = np.count_nonzero(members[:, kept], axis=1)
    means = {
        name: totals[name] / len(kept) if x is None else np.moveaxis(totals[name] / seen, -1, x)
        for name, x in axes.items()
    }
    return means, {name: axis for name, axis in axes.items() if axis is not None}
