"""What a `Fit` of a user's own model knows by the names of its sites."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from numpyro_ibp.results.records import Records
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
    others: dict[str, list[SlotAxis]]  # other matrices, their slots' sites, and sites of two axes
    records: dict[str, Records]  # the outputs that are long data

    def cells(self, name: str, values: np.ndarray) -> np.ndarray:
        """Values like an output's, as a matrix with the rows of Z."""
        if name in self.records:
            return self.records[name].matrix(values)
        values = np.moveaxis(values, self.outputs[name], 0)
        return values.reshape(len(values), -1)


class Sites(NamedTuple):
    """Posterior means."""

    values: dict[str, np.ndarray]  # with a slot axis turned into one of aligned features
    axes: dict[str, int | list[int]]
    predictions: dict[str, np.ndarray | None]  # of the observed sites; None for a law with no mean
    outputs: list[str]  # the observed sites that make up X

    def take(self, features: np.ndarray) -> "Sites":
        values = dict(self.values)
        for name, axes in self.axes.items():
            for axis in np.atleast_1d(axes):
                values[name] = values[name].take(features, axis)
        return self._replace(values=values)


def observed(trace: Trace) -> list[str]:
    """The observed sites that have data, as a `factor` has not."""
    return [k for k, site in sites.observed_sites(trace).items() if all(np.shape(site["value"]))]


def slot_sites(
    probe: Probe, matrices: list[str], Z: str
) -> tuple[dict[str, SlotAxis], dict[str, list[SlotAxis]]]:
    """The sites that follow Z's slots along one axis, and all others that follow any slots."""
    found = {k: slot_axes(probe, matrices, k) for k in probe.shapes if k not in matrices}
    own = {k: x[0] for k, x in found.items() if len(x) == 1 and x[0].matrix == Z}
    found |= {k: [SlotAxis(k, 1, True)] for k in matrices if k != Z}
    return own, {k: x for k, x in found.items() if x and k not in own}


def _derived_axes(run: Run, read: Callable[[Values], Values]) -> dict[str, int | None]:
    """The deterministic sites that a turn of the slots leaves alone, or turns along one axis."""
    values = run.draws[-1]
    turned = {k: jnp.roll(values[k], 1, x.axis) for k, x in run.axes.items()}
    turned[run.matrix] = jnp.roll(values[run.matrix], 1, 1)

    before, after = jax.device_get([read(values), read(values | turned)])
    found = {}
    sources = run.program.sources(lambda trace: {k: trace[k]["value"] for k in before})
    for name, x in before.items():
        if sources[name] & run.others.keys() or not isinstance(x, np.ndarray):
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
    run: Run, members: dict[str, np.ndarray], kept: np.ndarray, complement: bool
) -> tuple[dict[str, np.ndarray], dict[str, int | list[int]]]:
    """Each site's mean over the `kept` draws, and its axes of the fit's features if it has any.

    :param members: the alignment of each matrix. The sites of any other are left out.
    """

    def derived(values: Values) -> Values:
        trace = run.program.trace(values)
        return {k: site["value"] for k, site in trace.items() if site["type"] == "deterministic"}

    read = jax.jit(derived) if jax.eval_shape(derived, run.draws[0]) else None
    own = {k: x.axis for k, x in run.axes.items()} | {run.matrix: 1}
    found = (dict.fromkeys(run.draws[0]) | own) | (_derived_axes(run, read) if read else {})
    axes = {k: [] if x is None else [SlotAxis(run.matrix, x, False)] for k, x in found.items()}
    axes = {k: x for k, x in (axes | run.others).items() if all(a.matrix in members for a in x)}
    # A feature that lies on its other side in a draw changes the sign of its signed sites.
    signed = run.program.read(
        lambda trace: {k: sites.entry_support(trace[k]) is constraints.real for k in run.draws[0]}
    )
    signed |= {k: bool((x < 0).any()) for k, x in read(run.draws[0]).items()} if read else {}
    totals, counts = (dict.fromkeys(axes, np.zeros(())) for _ in range(2))
    for i in kept:
        values = jax.device_get(run.draws[i] | (read(run.draws[i]) if read else {}))
        for name, each in axes.items():
            x = values[name]
            seen = np.ones(())
            for matrix, axis, _ in each:
                used = np.flatnonzero(
                    run.used[i] if matrix == run.matrix else values[matrix].any(0)
                )
                member = members[matrix][:, i]
                x = x.take(used[abs(member) - 1] if len(used) else member, axis)
                side = np.expand_dims(np.sign(member), [a for a in range(x.ndim) if a != axis])
                x = np.where(complement & (side < 0), 1 - x, x) if name == run.matrix else x
                x = x * (side if signed[name] else abs(side))
                seen = seen * abs(side)
            totals[name] = totals[name] + x
            counts[name] = counts[name] + seen
    means = {name: totals[name] / np.maximum(counts[name], 1) for name in axes}
    ours = {k: [a.axis for a in x if a.matrix == run.matrix] for k, x in axes.items()}
    return means, {name: x[0] if len(x) == 1 else x for name, x in ours.items() if x}
