"""`fit`'s "variational": the search's coordinate ascent, carried on until its bound is level.

It is all NumPy, so nothing is compiled. The draws are from the mean-field law, at point estimates
of the noise and of each feature's share and size.
"""

import numpy as np

from numpyro_ibp.families.law import Description, Parameters
from numpyro_ibp.fitting.approximate import Task
from numpyro_ibp.results.draws import Chain, Draw
from numpyro_ibp.results.run import State
from numpyro_ibp.search import each, sides
from numpyro_ibp.search.ascent import Ascent
from numpyro_ibp.search.score import Matrix
from numpyro_ibp.search.start import Outline

_LEAST_NOISE = 1e-3  # of X's deviation. Below it, sums of squares in float32 cancel
_SWEEPS = 10  # between looks at the bound, which are enough to judge the slots by
_LEVEL = 1.0  # nats gained in so many sweeps: less than two draws of the posterior differ by


def _factors(state: State, transposed: bool) -> tuple[Matrix, Matrix]:
    """The search's weights and features, without births, and with the slots on their first axes."""
    parts = state.unpack(state.slots)
    held = (parts.Z * (1.0 if parts.V is None else parts.V)).T
    A = parts.A * (1 if parts.Y is None else parts.Y.T)
    held, A = (x[A.any(1)] for x in (held, A))
    return (A, held) if transposed else (held, A)


def _start(task: Task, outline: Outline, X: Matrix, W: Matrix, A: Matrix) -> Ascent:
    if kind := task.job.template.family.factorisation(outline):
        fit = kind.at(X, W, A)
    else:
        rows = sides.Indicator if outline.weight_mean is None else sides.Signed
        fit = Ascent(X, rows(W), sides.Dense(A), pooled=not outline.noise)
    least = task.job.arguments.get("noise_floor", 0) if outline.noise else 0
    fit.floor = np.maximum(least, _LEAST_NOISE) ** 2
    fit.discount_missing_cells()
    fit.fit_noise()
    return fit.climbed(1, deaths=False)


def _ascend(task: Task, fit: Ascent, batch_size: int | None) -> Ascent:
    if batch_size is not None and batch_size < fit.X.shape[0]:
        fit.follow_batches(task.generator, batch_size, task.num_warmup)
        return fit.climbed(1)
    for done in range(0, task.num_warmup, _SWEEPS):
        before = fit.value
        fit = fit.climbed(min(_SWEEPS, task.num_warmup - done))
        if abs(fit.value - before) < _LEVEL:
            break
    return fit


def _size(side: sides.Side, unit: Matrix) -> float:
    """The root mean square of its entries that are not zero, with each slot in its own unit."""
    return float(np.sqrt((side.square / unit**2).sum() / side.on.sum())) if len(unit) else 1.0


def _description(fit: Ascent, outline: Outline, transposed: bool) -> tuple[Parameters, Matrix]:
    """What all draws share, and the unit of each slot's weights in the template."""
    holding = fit.columns if transposed else fit.rows
    lines = holding.mean.shape[1]
    count = len(fit.gains)
    unit = fit.rows.unit()[:, None]
    noise = fit.precision**-0.5
    found = Description(
        A=np.zeros(()),
        offset=np.zeros(fit.X.shape[0]),
        counts=np.zeros(()),
        next_row=np.zeros(()),
        new_rate=np.asarray((count + 1) / ((1 / np.arange(1, lines + 1)).sum() + 1) / (lines + 1)),
        process=np.array([lines + 1.0, 0, 1]),
        A_prior=np.array([0, _size(fit.columns, 1 / unit)]),
        dispersion=noise.reshape(outline.noise) if outline.noise else noise[0],
    )
    if transposed:
        found = found._replace(A_prior=np.array([0, 1.0]), V_prior=found.A_prior)
        covariance = fit.rows.gram() / np.outer(unit, unit) / fit.X.shape[0]
        return found._replace(correlations=covariance if outline.correlated else None), unit
    if (mean := outline.weight_mean) is not None:
        spread = np.sqrt(max(_size(fit.rows, unit) ** 2 - mean**2, _LEAST_NOISE))
        found = found._replace(V_prior=np.array([mean, spread]))
    return found, unit


def _chain(task: Task, state: State, outline: Outline, batch_size: int | None) -> Chain:
    job = task.job
    rng = task.generator
    transposed = job.plan(task.truncation).transposed
    count = job.X.shape[0]
    known = np.column_stack([np.ones(count), job.by_row.get("covariates", np.zeros((count, 0)))])
    W, A = _factors(state, transposed)
    effects = state.parts.effects
    X = job.X if effects is None else (job.X - known[:, 1:] @ effects).astype(job.X.dtype)
    fit = _ascend(task, _start(task, outline, X, W, A), batch_size)
    task.progress(task.num_warmup)

    shared, unit = _description(fit, outline, transposed)
    means = np.vstack([fit.offset + fit.centre, *([] if effects is None else [effects])])
    errors = np.linalg.cholesky(np.linalg.inv(known.T @ known + np.eye(len(means))))
    constant = fit.cells @ np.log(fit.precision / (2 * np.pi)) / 2
    draws = []
    traces = np.zeros((2, task.num_samples))
    for index in range(task.num_samples):
        W = (fit.rows.draw(rng) / unit).astype(X.dtype)
        A = (fit.columns.draw(rng) * unit).astype(X.dtype)
        terms = means + errors @ rng.standard_normal(means.shape) * fit.precision**-0.5
        R = job.X - W.T @ A - (known @ terms).astype(X.dtype)
        held, values = (A.T, W) if transposed else (W.T, A)
        counts = np.count_nonzero(held, axis=0)
        traces[:, index] = constant - np.nansum(R * R, 0) @ fit.precision / 2, (counts > 0).sum()
        if (task.num_samples - index - 1) % task.thin == 0:
            own = shared._replace(A=values, counts=counts, next_row=counts / (len(held) + 1))
            own = own._replace(effects=None if effects is None else terms[1:])
            own = own._replace(row_offset=terms[0]) if transposed else own._replace(offset=terms[0])
            draws.append(Draw.pack(held, None if own.V_prior is None else held, own, index))
        task.progress(1)
    fits, features = traces
    scalars = {"log_likelihood": fits, "log_density": fits - fit.divergence()}
    return Chain(draws, scalars | {"num_features": features.astype(int), "tail_mass": 0 * fits})


def chains(task: Task, batch_size: int | None = None) -> list[Chain]:
    outline = task.job.searched(task.truncation)[1]
    tasks = (task._replace(generator=x) for x in task.generator.spawn(len(task.states)))
    return each(
        lambda pair: _chain(*pair, outline, batch_size), zip(tasks, task.states, strict=True)
    )
