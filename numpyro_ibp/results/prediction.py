"""The posterior predictive law of the cells, over the draws of all chains."""

import math

import numpy as np

from numpyro_ibp.core.memory import chunks
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.families.law import Parameters
from numpyro_ibp.results.draws import Draw
from numpyro_ibp.results.new_rows import by_rows_of_X
from numpyro_ibp.results.posterior import Posterior, spaced

_REPLICATES = 1000  # of each cell, for its interval: a 5% tail is then right to within 0.7%
_OUTLIER_DRAWS = 40  # each gives a probability, so few are needed
_FIX = "Use predict(rows, columns) for the cells that you need."


def tails(probability: float) -> list[float]:
    if not 0 < probability < 1:
        raise ValueError(f"probability must lie between 0 and 1, as 0.9 does, not {probability}.")
    return [(1 - probability) / 2, (1 + probability) / 2]


def means(posterior: Posterior) -> np.ndarray:
    posterior.check_memory("The mean of every cell", 8 * math.prod(posterior.shape), _FIX)
    total = np.zeros(posterior.shape)
    draws = posterior.predictive
    for rows in chunks(*posterior.shape):
        for draw in draws:
            total[rows] += posterior.form.law.mean(*posterior.at(draw, rows))
    total /= len(draws)
    return posterior.in_units(total)


def _at_cells(
    posterior: Posterior, draw: Draw, rows: np.ndarray, columns: np.ndarray
) -> tuple[np.ndarray, Parameters]:
    """The predictor of these cells of X, and the draw's parameters for them."""
    X, exposure, offset, covariates = posterior.observed
    given = draw.parameters
    i, j = (columns, rows) if posterior.form.transposed else (rows, columns)
    held = draw.held()
    features = draw.A.T.copy()
    predictor = given.offset[j].astype(float)
    if offset is not None:
        predictor += np.broadcast_to(offset, X.shape)[rows, columns]
    if given.row_offset is not None:
        predictor += given.row_offset[i]
    if given.dispersion is not None and given.dispersion.ndim:
        given = given._replace(dispersion=given.dispersion.ravel()[columns])
    for part in chunks(len(i), len(draw.A), 2**17):
        predictor[part] += np.einsum("ik,ik->i", held[i[part]], features[j[part]])
    predictor *= 1 if exposure is None else exposure[i]
    if covariates is not None and given.effects is not None:
        known = np.einsum("ip,pi->i", covariates[rows], given.effects[:, columns])
        predictor = predictor * np.exp(known) if posterior.form.law.counts else predictor + known
    if given.row_factor is None:
        return predictor, given
    return posterior.form.law.in_rows(predictor, given, given.row_factor.ravel()[rows])


def _units_at(posterior: Posterior, columns: np.ndarray) -> list[np.ndarray]:
    return [np.broadcast_to(x, posterior.observed.X.shape[1:])[columns] for x in posterior.units]


def means_at(posterior: Posterior, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """At these cells of X."""
    location, scale = _units_at(posterior, columns)
    law = posterior.form.law
    draws = posterior.predictive
    total = sum(law.mean(*_at_cells(posterior, draw, rows, columns)) for draw in draws)
    return location + scale * total / len(draws)


def log_densities_at(
    posterior: Posterior, rows: np.ndarray, columns: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """The log predictive density of values at these cells of X, which run along the last axis."""
    location, scale = _units_at(posterior, columns)
    law = posterior.form.law
    draws = posterior.predictive
    x = (values - location) / scale
    total = np.full(values.shape, -np.inf)
    for draw in draws:
        total = np.logaddexp(total, law.log_prob(x, *_at_cells(posterior, draw, rows, columns)))
    return total - np.log(len(draws) * scale)


def outliers(posterior: Posterior) -> np.ndarray:
    posterior.check_memory(
        "The outliers", 8 * math.prod(posterior.shape), "Fit fewer rows at a time."
    )
    total = np.zeros(posterior.shape)
    draws = spaced(posterior.predictive, _OUTLIER_DRAWS)
    for rows in chunks(*posterior.shape):
        x = posterior.cells(rows)
        for draw in draws:
            total[rows] += posterior.form.law.gross(x, *posterior.at(draw, rows))
    found = posterior.like_X(np.nan_to_num(total / len(draws)))
    if schema := posterior.labels.schema:
        found[schema.set_aside[0], schema.starts[schema.set_aside[1]]] = 1
    return found


def intervals(posterior: Posterior, probability: float) -> np.ndarray:
    """(2, *X's shape): quantiles of replicates, which are the same at every call."""
    levels = tails(probability)
    count, width = posterior.shape
    posterior.check_memory(
        "The intervals of every cell", 16 * count * width, "Use sample_predictive."
    )
    rng = np.random.default_rng(0)
    bounds = np.empty((2, count, width))
    draws = posterior.predictive
    repeats = math.ceil(_REPLICATES * max(0.1 / (1 - probability), 1) ** 0.5 / len(draws))
    for rows in chunks(count, width * repeats * len(draws), 2**24):
        replicates = []
        for draw in draws:
            predictor, given = posterior.at(draw, rows)
            predictor = np.broadcast_to(predictor, (repeats, *predictor.shape))
            replicates.append(posterior.form.law.sample(rng, predictor, given))
        ordered = np.sort(np.moveaxis(np.concatenate(replicates), 0, -1).copy())
        places = (np.array(levels) * ordered.shape[-1]).astype(int)
        bounds[:, rows] = np.moveaxis(ordered[..., places], -1, 0)
    bounds = posterior.in_units(bounds)
    X = posterior.observed.X
    if not posterior.form.columns_hold:
        # Nothing shows the level of a column with no observed cell. It may be any other column's.
        empty = (X != X).sum(0) == X.shape[0]
        bounds[0][:, empty], bounds[1][:, empty] = bounds[0].min(), bounds[1].max()
    return bounds


def _new_predictor(
    rng: np.random.Generator, posterior: Posterior, draw: Draw, rows: int
) -> tuple[np.ndarray, Parameters]:
    """The buffet carried on. Features that a new row brings are open to the rows after it."""
    given = by_rows_of_X(posterior, draw.parameters, draw.held())
    A = given.A
    probs = given.next_row.astype(float)
    first = np.zeros(0, int)
    law = posterior.form.law
    if not posterior.form.transposed:
        total, discount, learned = given.process.astype(float)
        unsure = (probs > 0) & (probs < 1) & bool(learned)
        probs[unsure] = rng.beta(total * probs[unsure], total * (1 - probs[unsure]))
        earlier = total + np.arange(rows)
        rates = given.new_rate * np.cumprod(np.append(1, (earlier + discount) / (earlier + 1)))
        first = np.repeat(np.arange(rows), rng.poisson(rates[:-1]))
        new = law.draw_weights(rng, given.A_prior, (len(first), A.shape[1]))
        if draw.A.any() and not draw.A.all():  # only some columns hold each feature
            new *= rng.random(new.shape) < (draw.A != 0).mean()
        if (draw.A < 0).any():  # signed loadings under positive weights
            new *= rng.choice([-1, 1], new.shape)
        A = np.vstack([A, new])
        probs = np.append(probs, rng.beta(1 - discount, earlier[first] + discount))
    first = np.append(np.full(len(A) - len(first), -1), first)
    row = np.arange(rows)[:, None]
    held = 1.0 * ((row == first) | (row > first) & (rng.random((rows, len(A))) < probs))
    if given.V_prior is not None:
        held *= law.draw_weights(rng, given.V_prior, held.shape)
    return held @ A + given.offset, given


def samples(
    posterior: Posterior, count: int, new: Observed | None, rng: np.random.Generator
) -> np.ndarray:
    """Replicates of X, or of new rows with these companions."""
    shape = (count, *(new or posterior.observed).X.shape)
    posterior.check_memory("These draws", 8 * math.prod(shape), "Lower num_draws or num_rows.")
    result = np.empty(shape)
    draws = posterior.predictive
    location, scale = posterior.units
    for i, index in enumerate(np.resize(rng.permutation(len(draws)), count)):
        if new is None:
            cells = posterior.form.law.sample(rng, *posterior.at(draws[index], slice(None)))
            cells = posterior.like_X(cells)
        else:
            predictor, given = _new_predictor(rng, posterior, draws[index], shape[1])
            predictor = posterior.form.law.known(new, given).predictor(predictor)
            cells = posterior.form.law.sample(rng, predictor, given)
        result[i] = location + scale * cells
    return result


def _covariance_parts(posterior: Posterior, draw: Draw) -> tuple[np.ndarray, np.ndarray]:
    """F and d, where a new row's covariance is FᵀF + diag(d). New features are left out."""
    given = by_rows_of_X(posterior, draw.parameters, draw.held())
    law = posterior.form.law
    A = given.A
    probs = given.next_row.astype(float)
    if law.linear:
        mean = 1.0
        square = 1.0
        if given.V_prior is not None:
            mean, square = law.weight_moments(given.V_prior.astype(float))
        factor = np.sqrt(probs * square - (probs * mean) ** 2)[:, None] * A
        noise = law.variance(probs * mean @ A + given.offset, given)
    else:
        predictor = np.stack(spaced(list(draw.predictor(slice(0, 10**5))), 1000))
        cells = law.mean(predictor, given)
        factor = (cells - cells.mean(0)) / np.sqrt(len(cells))
        noise = law.variance(predictor, given).mean(0)
    scale = posterior.units.scale
    return factor * scale, np.broadcast_to(noise * scale**2, A.shape[1:])


def covariance(posterior: Posterior, probability: float | None = None) -> np.ndarray:
    """The posterior mean or, given a probability, the bounds of the intervals."""
    levels = tails(probability) if probability is not None else None
    size = posterior.observed.X.shape[1]
    if any(
        x.levels for x in (posterior.labels.schema.variables if posterior.labels.schema else ())
    ):
        raise ValueError("Labels have no covariance. Work with the tables of sample_predictive.")
    if posterior.form.law.coupled:
        raise ValueError("A network has no covariance between columns. Read affinities.")
    posterior.check_memory(
        "The covariance", 24 * size**2, "Work with features, which are its factors."
    )
    parts = [_covariance_parts(posterior, draw) for draw in posterior.predictive]
    result = np.empty((2 if levels else 1, size, size))
    for rows in chunks(size, size * len(parts), 2**24):
        blocks = np.stack([factor[:, rows].T @ factor for factor, _ in parts])
        diagonal = np.arange(size)[rows]
        blocks[:, diagonal - rows.start, diagonal] += np.stack([noise[rows] for _, noise in parts])
        result[:, rows] = np.quantile(blocks, levels, axis=0) if levels else blocks.mean(0)
    result = (result + result.swapaxes(1, 2)) / 2
    return result if levels else result[0]
