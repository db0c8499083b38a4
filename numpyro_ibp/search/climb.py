"""Hill climbing on Z: whole-slot moves from `candidates`, between greedy passes over the rows."""

import numpy as np

from numpyro_ibp.search import candidates
from numpyro_ibp.search.score import Matrix, Model, Problem, evaluate, select

# A climb ends when it stops gaining, so the first two only bound the time.
_MAX_ROUNDS = 30
_MAX_CLIMBS = 10
_PATIENCE = 3  # climbs that gain nothing; each drops other slots, so one failure says little
_NARROW = 4  # columns


def assign(Z: Matrix, A: Matrix, R: Matrix, observed: Matrix | None, costs: Matrix) -> Matrix:
    """Flip, in each row, the entry that helps most, until none does. `costs` penalise being on."""
    Z = Z.copy()
    R = R.copy()
    sizes = np.broadcast_to((A**2).sum(1), Z.shape) if observed is None else observed @ (A**2).T
    rows = np.arange(len(Z) if len(A) else 0)
    for _ in range(2 * len(A)):
        sign = 1 - 2 * Z[rows]
        residual = R[rows] if observed is None else R[rows] * observed[rows]
        gain = sign * (residual @ A.T - costs) - sizes[rows] / 2
        slots = gain.argmax(1)
        moving = gain.max(1) > 1e-9
        rows = rows[moving]
        slots = slots[moving]
        if not len(rows):
            break
        step = 1 - 2 * Z[rows, slots]
        Z[rows, slots] += step
        R[rows] -= step[:, None] * A[slots]
    return Z


def entry_costs(Z: Matrix, noise_variance: float) -> Matrix:
    """The prior's log odds against holding each slot, in units of half a squared residual."""
    counts = Z.sum(0)
    return noise_variance * np.log((len(Z) - counts + 1) / counts)


def _polish(problem: Problem, Z: Matrix) -> tuple[Problem, Model]:
    """Alternate between A, the missing cells and the rows' assignments."""
    model = evaluate(problem, Z)
    for _ in range(4):
        if problem.observed is not None:
            Y = problem.Y - (1 - problem.observed) * model.R
            problem = problem._replace(Y=Y - Y.mean(0) if problem.offset else Y)
            model = evaluate(problem, model.Z)
        Z = assign(
            model.Z, model.A, model.R, problem.observed, entry_costs(model.Z, model.noise_variance)
        )
        if np.array_equal(Z, model.Z):
            break
        counts = Z.sum(0)
        model = evaluate(problem, Z[:, (counts > 0) & (counts < len(Z) + (not problem.offset))])
    return problem, model


def _climb(rng: np.random.Generator, problem: Problem, Z: Matrix) -> tuple[Problem, Model]:
    def choose(model: Model, *guesses: np.ndarray) -> Matrix:
        return select(problem, model, candidates.sides(problem, np.vstack(guesses)))

    # No pass over the rows yet: it would bend the features found to cover for those still missing.
    model = evaluate(problem, Z)
    for _ in range(_MAX_ROUNDS):
        before = model.score
        model = evaluate(problem, choose(model, candidates.two_valued(rng, model)))
        if model.score < before + 1:
            break
    for _ in range(_MAX_ROUNDS):
        before = model.score
        Z = choose(model, candidates.regressions(model), candidates.pairs(model))
        problem, model = _polish(problem, Z)
        Z = choose(model, candidates.births(rng, model), candidates.two_valued(rng, model))
        problem, model = _polish(problem, Z)
        if model.score < before + 1:
            break
    return problem, model


def _looking_ahead(
    rng: np.random.Generator, problem: Problem, model: Model
) -> tuple[Problem, Model]:
    """Add slots though each loses, and keep the best on the way.

    `select` holds the noise fixed, so a slot gains at most half a nat a cell. With few columns that
    is less than a common feature's entries cost, and only the fall of the noise repays them.
    """
    best = problem, model
    for _ in range(min(problem.num_columns + 3, problem.max_features - model.Z.shape[1])):
        guesses = candidates.sides(problem, candidates.two_valued(rng, model))
        tried = [evaluate(problem, np.column_stack([model.Z, z])) for z in guesses if z.any()]
        if not tried:
            break
        problem, model = _polish(problem, max(tried, key=lambda x: x.score).Z)
        if model.score > best[1].score:
            best = problem, model
    return best


def search(rng: np.random.Generator, problem: Problem, Z: Matrix) -> tuple[Problem, Model]:
    """Climb, then drop the slots that look most like blends and climb again, while that helps."""
    filled, best = _climb(rng, problem, Z)
    if problem.num_columns <= _NARROW:
        filled, best = _looking_ahead(rng, filled, best)
    failures = 0
    for _ in range(_MAX_CLIMBS):
        suspicion = candidates.relatedness(best).max(1, initial=0)
        keep = np.argsort(suspicion)[: int(len(suspicion) * rng.uniform(0, 0.8))]
        result = _climb(rng, filled, best.Z[:, keep])
        failures = 0 if result[1].score > best.score + 1 else failures + 1
        if result[1].score > best.score:
            filled, best = result
        if failures == _PATIENCE:
            break
    return filled, best
