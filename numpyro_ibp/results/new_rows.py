"""`transform` and `score`: a short Gibbs run for each new row, with the features held.

All rows use the same random numbers, so a row's result depends on no other. Each sweep is also a
proposal whose density is known, which makes it an unbiased estimate of the row's density.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from numpyro_ibp.results.observations import Values
from numpyro_ibp.results.posterior import Posterior, Summary, chunks, spaced
from numpyro_ibp.results.row_models import CountRows, NormalRows, Rows
from numpyro_ibp.search import one_blas_thread

_SCORED_DRAWS = 16


class Explored(NamedTuple):
    assignments: np.ndarray
    weights: np.ndarray
    log_density: np.ndarray


def _explore(rows: Rows, probs: np.ndarray, sweeps: int, seed: int) -> Explored:
    rng, logits = np.random.default_rng(seed), special.logit(probs)
    for heat in rows.heats():
        for k, logit in enumerate(logits):
            slab = rows.slab(k, heat)
            rows.set(k, special.expit(slab.gain + logit) * slab.mean)

    assignments, weights = np.zeros((2, *rows.held.shape))
    estimates = []
    for sweep in range(-rows.burn, sweeps):
        log_weight = 0.0
        for k, (coin, u) in enumerate(rng.uniform(1e-12, 1, (len(logits), 2))):
            slab = rows.slab(k, 1.0)
            odds = slab.gain + logits[k]
            on, (weight, correction) = special.logit(coin) < odds, slab.draw(u)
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
    return Explored(np.minimum(assignments.T / sweeps, 1), weights.T / sweeps, log_density)


def by_rows_of_X(posterior: Posterior, values: Values, held: np.ndarray) -> Values:
    """A draw's values, as a law for a row of X that is a mixture over slots and nothing else."""
    if posterior.form.transposed:
        return values | {
            "A": held.T,
            "offset": values.get("row_offset", 0.0) + np.zeros(len(held)),
            "spread": np.ravel(values["spread"]) if np.ndim(values["spread"]) else values["spread"],
            "V_prior": np.array([0, np.mean(values["A_prior"][1])]),
            "next_row": np.ones(held.shape[1]),
        }
    if "row_offset" not in values:
        return values
    # A new person's bias is the weight of a feature that everyone holds.
    bias = np.full(values["A"].shape[1], values["row_offset_prior"][1] / values["V_prior"][1])
    return values | {
        "A": np.vstack([values["A"], bias]),
        "next_row": np.append(values["next_row"], 1),
    }


def _run(posterior: Posterior, values: Values, X: Any, exposure: Any, *schedule: int) -> Explored:
    form, slots = posterior.form, len(values["A"])

    def model(part: slice) -> Rows:
        if form.observation == "poisson":
            return CountRows(X[part], exposure[part], values)
        if form.observation == "normal":
            return NormalRows(X[part], values)
        return Rows(X[part], values, posterior.observation)

    width = X.nnz // max(X.shape[0], 1) if sparse.issparse(X) else X.shape[1]
    width = 8 * width + (slots**2 if form.observation == "normal" else slots)
    parts = [Explored(np.zeros((0, slots)), np.zeros((0, slots)), np.zeros(0))]
    with one_blas_thread():
        for part in chunks(X.shape[0], width, 2**22):
            parts.append(_explore(model(part), values["next_row"].astype(float), *schedule))
    return Explored(*map(np.concatenate, zip(*parts, strict=True)))


def transform(posterior: Posterior, summary: Summary, X: Any, exposure: Any) -> Explored:
    """Under the aligned features."""
    values, count = by_rows_of_X(posterior, summary.values, summary.held), len(summary.existence)
    found = _run(posterior, values, X, exposure, 1 if posterior.form.transposed else 50, 0)
    return found._replace(
        assignments=found.assignments[:, :count], weights=found.weights[:, :count]
    )


def score(posterior: Posterior, X: Any, exposure: Any) -> np.ndarray:
    """Averaged over draws from all chains, in X's units."""
    transposed, densities = posterior.form.transposed, []
    for seed, draw in enumerate(spaced(posterior.draws, _SCORED_DRAWS)):
        values = by_rows_of_X(posterior, draw.values, draw.held() if transposed else draw.A)
        densities.append(_run(posterior, values, X, exposure, 1 if transposed else 8, seed)[2])
    seen = (
        sparse.csr_array((np.ones(X.nnz), X.indices, X.indptr), X.shape)
        if sparse.issparse(X)
        else X == X
    )
    jacobian = seen @ np.log(np.ones(X.shape[1]) * posterior.units.scale)
    return special.logsumexp(densities, axis=0) - np.log(len(densities)) - jacobian
