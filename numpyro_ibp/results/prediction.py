"""The posterior predictive law of the cells, over the draws of all chains."""

import math
from typing import Any

import numpy as np

from numpyro_ibp.memory import check_memory
from numpyro_ibp.results.new_rows import by_rows_of_X
from numpyro_ibp.results.observations import Values
from numpyro_ibp.results.posterior import Posterior, chunks, spaced
from numpyro_ibp.runs.draws import Draw

_REPLICATES = 1000  # of each cell, for its interval
_FIX = "Use predict(rows, columns) for the cells that you need."


def tails(probability: float) -> list[float]:
    if not 0 < probability < 1:
        raise ValueError(f"probability must lie between 0 and 1, as 0.9 does, not {probability}.")
    return [(1 - probability) / 2, (1 + probability) / 2]


def means(posterior: Posterior) -> np.ndarray:
    check_memory("The mean of every cell", 8 * math.prod(posterior.shape), _FIX)
    total, draws = np.zeros(posterior.shape), posterior.draws
    for rows in chunks(*posterior.shape):
        for draw in draws:
            total[rows] += posterior.observation.mean(posterior.at(draw, rows)[0])
    total /= len(draws)
    return posterior.in_units(total)


def means_at(posterior: Posterior, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """At these cells of X."""
    i, j = (columns, rows) if posterior.form.transposed else (rows, columns)
    total, draws = np.zeros(len(i)), posterior.draws
    for draw in draws:
        held, features = draw.held(), draw.A.T.copy()
        predictor = draw.values["offset"][j].astype(float)
        if "row_offset" in draw.values:
            predictor += draw.values["row_offset"][i]
        for part in chunks(len(i), len(draw.A), 2**17):
            predictor[part] += np.einsum("ik,ik->i", held[i[part]], features[j[part]])
        exposure = 1 if posterior.exposure is None else posterior.exposure[i]
        total += posterior.observation.mean(exposure * predictor)
    location, scale = (np.broadcast_to(x, posterior.X.shape[1:])[columns] for x in posterior.units)
    return location + scale * total / len(draws)


def intervals(posterior: Posterior, probability: float) -> np.ndarray:
    """(2, *X's shape): quantiles of replicates, which are the same at every call."""
    levels, (count, width) = tails(probability), posterior.shape
    check_memory("The intervals of every cell", 16 * count * width, "Use sample_predictive.")
    rng, bounds, draws = np.random.default_rng(0), np.empty((2, count, width)), posterior.draws
    repeats = math.ceil(_REPLICATES * max(0.1 / (1 - probability), 1) ** 0.5 / len(draws))
    for rows in chunks(count, width * repeats * len(draws), 2**24):
        replicates = []
        for draw in draws:
            predictor, values = posterior.at(draw, rows)
            predictor = np.broadcast_to(predictor, (repeats, *predictor.shape))
            replicates.append(posterior.observation.sample(rng, predictor, values))
        ordered = np.sort(np.moveaxis(np.concatenate(replicates), 0, -1).copy())
        places = (np.array(levels) * ordered.shape[-1]).astype(int)
        bounds[:, rows] = np.moveaxis(ordered[..., places], -1, 0)
    return posterior.in_units(bounds)


def _from_prior(rng: np.random.Generator, posterior: Posterior, prior: Any, *shape: int) -> Any:
    if posterior.form.observation == "poisson":
        return rng.gamma(prior[0], 1 / prior[1], shape)
    return rng.normal(prior[0], prior[1], shape)


def _new_predictor(rng: np.random.Generator, posterior: Posterior, draw: Draw, rows: int) -> Any:
    """The buffet carried on. Features that a new row brings are open to the rows after it."""
    values = by_rows_of_X(posterior, draw.values, draw.held())
    A, probs, first = values["A"], values["next_row"].astype(float), np.zeros(0, int)
    if not posterior.form.transposed:
        total, discount, learned = values["process"].astype(float)
        unsure = (probs > 0) & (probs < 1) & bool(learned)
        probs[unsure] = rng.beta(total * probs[unsure], total * (1 - probs[unsure]))
        earlier = total + np.arange(rows)
        rates = values["new_rate"] * np.cumprod(np.append(1, (earlier + discount) / (earlier + 1)))
        first = np.repeat(np.arange(rows), rng.poisson(rates[:-1]))
        new = _from_prior(rng, posterior, values["A_prior"], len(first), A.shape[1])
        if posterior.form.ratings and len(draw.A):
            new *= rng.random(new.shape) < (draw.A != 0).mean()
        A, probs = (
            np.vstack([A, new]),
            np.append(probs, rng.beta(1 - discount, earlier[first] + discount)),
        )
    first, row = np.append(np.full(len(A) - len(first), -1), first), np.arange(rows)[:, None]
    held = 1.0 * ((row == first) | (row > first) & (rng.random((rows, len(A))) < probs))
    if "V_prior" in values:
        held *= _from_prior(rng, posterior, values["V_prior"], *held.shape)
    return held @ A + values["offset"], values


def samples(
    posterior: Posterior, count: int, rows: int | None, exposure: Any, rng: np.random.Generator
) -> np.ndarray:
    """Replicates of X, or so many new rows."""
    shape = (count, posterior.X.shape[0] if rows is None else rows, posterior.X.shape[1])
    check_memory("These draws", 8 * math.prod(shape), "Lower num_draws or num_rows.")
    result, draws, (location, scale) = np.empty(shape), posterior.draws, posterior.units
    for i, index in enumerate(np.resize(rng.permutation(len(draws)), count)):
        if rows is None:
            cells = posterior.observation.sample(rng, *posterior.at(draws[index], slice(None)))
            cells = posterior.like_X(cells)
        else:
            predictor, values = _new_predictor(rng, posterior, draws[index], rows)
            cells = posterior.observation.sample(rng, predictor * exposure[:, None], values)
        result[i] = location + scale * cells
    return result


def _covariance_parts(posterior: Posterior, draw: Draw) -> tuple[np.ndarray, np.ndarray]:
    """F and d, where a new row's covariance is FᵀF + diag(d). New features are left out."""
    values: Values = by_rows_of_X(posterior, draw.values, draw.held())
    observation, A, probs = posterior.observation, values["A"], values["next_row"].astype(float)
    if observation.linear:
        mean, square = 1.0, 1.0
        if "V_prior" in values:
            a, b = values["V_prior"].astype(float)
            gamma = posterior.form.weights == "gamma"
            mean, square = (a / b, a * (a + 1) / b**2) if gamma else (a, a**2 + b**2)
        factor = np.sqrt(probs * square - (probs * mean) ** 2)[:, None] * A
        noise = observation.variance(probs * mean @ A + values["offset"], values)
    else:
        predictor = np.stack(spaced(list(draw.predictor(slice(0, 10**5))), 1000))
        cells = observation.mean(predictor)
        factor = (cells - cells.mean(0)) / np.sqrt(len(cells))
        noise = observation.variance(predictor, values).mean(0)
    scale = posterior.units.scale
    return factor * scale, np.broadcast_to(noise * scale**2, A.shape[1:])


def covariance(posterior: Posterior, probability: float | None = None) -> np.ndarray:
    """The posterior mean or, given a probability, the bounds of the intervals."""
    levels, size = tails(probability) if probability is not None else None, posterior.X.shape[1]
    check_memory("The covariance", 24 * size**2, "Work with features, which are its factors.")
    parts = [_covariance_parts(posterior, draw) for draw in posterior.draws]
    result = np.empty((2 if levels else 1, size, size))
    for rows in chunks(size, size * len(parts), 2**24):
        blocks = np.stack([factor[:, rows].T @ factor for factor, _ in parts])
        diagonal = np.arange(size)[rows]
        blocks[:, diagonal - rows.start, diagonal] += np.stack([noise[rows] for _, noise in parts])
        result[:, rows] = np.quantile(blocks, levels, axis=0) if levels else blocks.mean(0)
    result = (result + result.swapaxes(1, 2)) / 2
    return result if levels else result[0]
