"""`transform`, `score` and `given`: a short Gibbs run for each new row, with the features held.

All rows use the same random numbers, so a row's result depends on no other. Each sweep is also a
proposal whose density is known, which makes it an unbiased estimate of the row's density.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from numpyro_ibp.core.memory import chunks
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.families.law import Parameters, Rows
from numpyro_ibp.process.markov import starts_of, transitions
from numpyro_ibp.results import smoothing
from numpyro_ibp.results.draws import Chain, Draw
from numpyro_ibp.results.posterior import Coarse, Posterior, Summary, held_draws, spaced
from numpyro_ibp.search import each

# docs/results.md has the errors at these lengths.
_SWEEPS = 50  # of `transform`
_SCORED_DRAWS = 16  # under which `score` weighs a row
_SCORED_SWEEPS = 8  # under each
_GIVEN_DRAWS = 40  # so that a mean of `given` is within a sixth of a deviation

Lengths = tuple[int, ...] | None


class Explored(NamedTuple):
    assignments: np.ndarray
    weights: np.ndarray
    log_density: np.ndarray
    last: np.ndarray  # Z ⊗ V after the last sweep
    row_factors: np.ndarray  # then; 1 where rows have none


def _explore(rows: Rows, probs: np.ndarray, sweeps: int, seed: int) -> Explored:
    rng = np.random.default_rng(seed)
    logits = special.logit(probs)
    for power in rows.powers():
        rows.begin(0.5, power)
        for k, logit in enumerate(logits):
            slab = rows.slab(k, power)
            rows.set(k, special.expit(slab.gain + logit) * slab.mean)
    rows.settle()

    assignments, weights = np.zeros((2, *rows.held.shape))
    estimates = []
    (depths,) = rng.spawn(1)
    for sweep in range(-rows.burn, sweeps):
        log_weight = 0.0 + rows.begin(depths.uniform(1e-12, 1), 1.0)
        for k, (coin, u) in enumerate(rng.uniform(1e-12, 1, (len(logits), 2))):
            slab = rows.slab(k, 1.0)
            odds = slab.gain + logits[k]
            on = special.logit(coin) < odds
            weight, correction = slab.draw(u)
            rows.set(k, on * weight)
            sign = 2 * on - 1
            log_weight += special.log_expit(sign * logits[k]) - special.log_expit(sign * odds)
            log_weight += on * correction
            assignments[k] += (sweep >= 0) * special.expit(odds)
        if sweep >= 0:
            log_likelihood, held = rows.evaluate()
            estimates.append(log_weight + log_likelihood)
            weights += held
    log_density = special.logsumexp(estimates, axis=0) - np.log(sweeps)
    factors = np.ones((len(log_density), 1)) if (own := rows.row_factors()) is None else own
    means = np.minimum(assignments.T / sweeps, 1), weights.T / sweeps
    return Explored(*means, log_density, rows.held.T, factors)


def _smooth(rows: Rows, given: Parameters, starts: np.ndarray, sweeps: int, seed: int) -> Explored:
    assignments, weights = smoothing.explore(rows, given, starts, sweeps, seed)
    factors = np.ones((len(starts), 1)) if (own := rows.row_factors()) is None else own
    return Explored(assignments.T, weights.T, rows.evaluate()[0], rows.held.T, factors)


def _root(given: Parameters) -> np.ndarray:
    """The square root of the factors' correlations, which makes them of independent weights."""
    if given.correlations is None:
        return np.eye(len(given.A))
    values, vectors = np.linalg.eigh(given.correlations.astype(float))
    return vectors * np.sqrt(values.clip(0)) @ vectors.T


def by_rows_of_X(posterior: Posterior, given: Parameters, held: np.ndarray) -> Parameters:
    """A draw's parameters, as a law for a row of X that is only a mixture over slots."""
    if posterior.form.transposed:
        noise = given.dispersion
        return given._replace(
            A=_root(given) @ held.T,
            offset=np.zeros(len(held)) if given.row_offset is None else given.row_offset,
            dispersion=noise if noise is None or not noise.ndim else noise.ravel(),
            V_prior=np.array([0, np.mean(given.A_prior[1])]),
            next_row=np.ones(held.shape[1]),
        )
    if given.row_offset_prior is None or given.V_prior is None:
        return given
    # A new person's bias is the weight of a feature that everyone holds.
    bias = np.full(given.A.shape[1], given.row_offset_prior[1] / given.V_prior[1])
    return given._replace(A=np.vstack([given.A, bias]), next_row=np.append(given.next_row, 1))


def _run(
    posterior: Posterior,
    given: Parameters,
    new: Observed,
    sweeps: int,
    seed: int,
    lengths: Lengths = None,
) -> Explored:
    """:param lengths: of the sequences, if the rows' order is to count."""
    starts = starts_of(lengths) if lengths and posterior.ordered else None
    law = posterior.form.law
    slots = len(given.A)
    count, width = new.X.shape
    width = 8 * (new.X.nnz // max(count, 1) if sparse.issparse(new.X) else width)
    width += new.X.shape[1] * (new.covariates is not None)  # their effects are on every cell
    width += slots if law.counts else slots**2  # a Gram matrix for each row

    def explored(part: slice) -> Explored:
        rows = law.new_rows(law.known(new.take(part), given), given)
        if starts is not None:
            return _smooth(rows, given, np.append(True, starts[part][1:]), sweeps, seed)
        # A transposed form has every factor in every row, so one sweep can be exact.
        length = 1 if posterior.form.transposed and rows.closed else sweeps
        return _explore(rows, given.next_row.astype(float), length, seed)

    none = np.zeros((0, slots))
    parts = [Explored(none, none, np.zeros(0), none, np.zeros((0, 1)))]
    parts += each(explored, chunks(count, width, 2**22))
    found = Explored(*map(np.concatenate, zip(*parts, strict=True)))
    if given.correlations is None:
        return found
    return found._replace(weights=found.weights @ _root(given), last=found.last @ _root(given))


def transform(
    posterior: Posterior, summary: Summary, new: Observed, lengths: Lengths = None
) -> tuple[np.ndarray, np.ndarray]:
    """The assignments and the weights, under the aligned features."""
    given = by_rows_of_X(posterior, summary.parameters, summary.held)
    count = len(summary.existence)
    found = _run(posterior, given, new, _SWEEPS, 0, lengths)
    return found.assignments[:, :count], found.weights[:, :count]


def coarse_given(posterior: Posterior, coarse: Coarse, new: Observed, lengths: Lengths) -> Coarse:
    """The same features, with the weights of new rows."""
    summary = coarse.summary
    given = summary.parameters
    found = _run(posterior, by_rows_of_X(posterior, given, summary.held), new, _SWEEPS, 0, lengths)
    weights = found.weights[:, : len(coarse.support)]
    transposed = posterior.form.transposed
    if given.row_factor is not None:
        given = given._replace(
            row_factor=found.row_factors[:, 0] if transposed else found.row_factors
        )
    if transposed:
        given = given._replace(A=weights.T, offset=np.zeros(len(weights)))
        return coarse._replace(summary=summary._replace(parameters=given))
    if given.row_offset is not None:
        given = given._replace(row_offset=np.zeros(len(weights)))
    assignments = found.assignments[:, : len(coarse.support)]
    if lengths and posterior.ordered:
        given = given._replace(transitions=np.asarray(transitions(assignments > 0.5, lengths)))
    summary = summary._replace(assignments=assignments, held=weights, parameters=given)
    return coarse._replace(summary=summary)


def score(posterior: Posterior, new: Observed) -> np.ndarray:
    """Averaged over draws from all chains, in X's units."""
    X = new.X
    transposed = posterior.form.transposed
    densities = []
    for seed, draw in enumerate(spaced(posterior.predictive, _SCORED_DRAWS)):
        given = by_rows_of_X(posterior, draw.parameters, draw.held() if transposed else draw.A)
        densities.append(_run(posterior, given, new, _SCORED_SWEEPS, seed).log_density)
    seen = (
        sparse.csr_array((np.ones(X.nnz), X.indices, X.indptr), X.shape)
        if sparse.issparse(X)
        else X == X
    )
    jacobian = seen @ np.log(np.ones(X.shape[1]) * posterior.units.scale)
    return special.logsumexp(densities, axis=0) - np.log(len(densities)) - jacobian


def given(posterior: Posterior, new: Observed, lengths: Lengths = None) -> Posterior:
    """A chain with a draw of the new rows under each of some draws of the features."""
    parents = held_draws(posterior, _GIVEN_DRAWS)
    transposed = posterior.form.transposed
    draws = []
    before = posterior.draws
    densities = np.zeros(len(parents))
    for seed, old in enumerate(before[i] for i in parents):
        own = old.parameters
        slots = len(old.A)
        law = by_rows_of_X(posterior, own, old.held() if transposed else old.A)
        found = _run(posterior, law, new, 1, seed, lengths)
        held = found.last[:, :slots]
        densities[seed] = found.log_density.sum()
        if own.row_factor is not None:
            factors = found.row_factors
            own = own._replace(row_factor=factors[:, 0] if transposed else factors)
        if transposed:
            own = own._replace(A=held.T, offset=np.zeros(len(held)))
            draws.append(old._replace(parameters=own, iteration=seed))
            continue
        if len(law.A) > slots:
            own = own._replace(row_offset=found.last[:, -1] * law.A[-1, 0])
        V = None if old.V is None else held[held != 0]
        draws.append(Draw(np.packbits(held != 0, axis=1), V, own, seed))
    traces = dict.fromkeys(("log_density", "log_likelihood"), densities)
    traces |= {
        "num_features": np.array([len(x.A) for x in draws]),
        "tail_mass": np.zeros(len(draws)),
    }
    rows = posterior.num_rows if transposed else new.X.shape[0]
    alignment = posterior.alignment.of_draws(parents)
    return posterior._replace(
        observed=new, chains=[Chain(draws, traces)], alignment=alignment, num_rows=rows
    )
