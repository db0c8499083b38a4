"""The rows that follow a series, as a posterior of their own."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from numpyro_ibp.data.observed import Observed
from numpyro_ibp.data.tables import Labelled, Labels, Names
from numpyro_ibp.results.alignment import Alignment
from numpyro_ibp.results.draws import Chain, Draw
from numpyro_ibp.results.posterior import Posterior

PATHS = 1000  # so that a mean is within a thirtieth of a deviation


class Forecast(NamedTuple):
    """Each is (steps, columns)."""

    mean: Labelled
    lower: Labelled
    upper: Labelled


def simulate(
    rng: np.random.Generator, chances: np.ndarray, last: np.ndarray, steps: int
) -> np.ndarray:
    """(steps, slots), given (2, slots) chances of being on after a row that is off, or on."""
    if_off, if_on = rng.random((steps, len(last))) < chances[:, None]
    # A step where the two agree forgets the past. Each other one keeps the state, or else flips it.
    rows = np.arange(1, steps + 1)[:, None]
    latest = np.maximum.accumulate(rows * (if_off == if_on))
    flips = (chances[0] > chances[1]) & ((rows - latest) % 2 > 0)
    return np.take_along_axis(np.vstack([last, if_on]), latest, 0) ^ flips


def _onward(rng: np.random.Generator, posterior: Posterior, draw: Draw, steps: int) -> Draw:
    given = draw.parameters
    assert given.transitions is not None and given.stay_prior is not None
    shapes = given.transitions + np.array([[1, 0], given.stay_prior[::-1]])
    last = np.unpackbits(draw.bits[-1], count=len(draw.A)) > 0
    Z = simulate(rng, rng.beta(shapes[..., 1], shapes[..., 0]).T, last, steps)
    V = None
    if given.V_prior is not None:
        V = posterior.form.law.draw_weights(rng, given.V_prior, (int(Z.sum()),))
    law = given.row_offset_prior
    biases = None if law is None else rng.normal(law[0], law[1], steps)
    return Draw(np.packbits(Z, axis=1), V, given._replace(row_factor=None, row_offset=biases), 0)


def _labels(labels: Labels, times: Names, steps: int) -> Labels:
    if (schema := labels.schema) is None:
        return labels._replace(rows=times)
    constant = np.array([x.kind == "constant" for x in schema.variables])
    cells = np.tile(np.where(constant, np.fmax.reduce(schema.cells), np.nan), (steps, 1))
    views = [replace(x, labels=x.labels._replace(rows=times)) for x in schema.views]
    return labels._replace(rows=times, schema=replace(schema, views=views, cells=cells))


def continued(
    posterior: Posterior, new: Observed, count: int, rng: np.random.Generator, times: Names = None
) -> Posterior:
    """With so many draws of these rows, each of which carries a draw's paths on. They bring no new
    feature."""
    steps = new.X.shape[0]
    draws = posterior.predictive
    size = 4 * count * steps * max(len(x.A) for x in draws)
    posterior.check_memory("The paths of these steps", size, "Ask for fewer steps.")
    chosen = np.resize(rng.permutation(len(draws)), count)
    onward = [_onward(rng, posterior, draws[i], steps) for i in chosen]
    traces = dict.fromkeys(("log_density", "log_likelihood"), np.zeros(count))
    return posterior._replace(
        observed=new._replace(X=np.broadcast_to(0.0, new.X.shape)),
        labels=_labels(posterior.labels, times, steps),
        chains=[Chain(onward, traces)],
        alignment=Alignment(np.zeros((0, count), int), [0]),
        num_rows=steps,
    )
