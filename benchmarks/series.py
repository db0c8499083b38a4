"""The Markov prior beside the plain one: planted series, real ones, and the cost of an iteration.

    python -m benchmarks.series planted
    python -m benchmarks.series gaps --redd PATH
    python -m benchmarks.series split --redd PATH    # needs hmmlearn
    python -m benchmarks.series speed

The file has `watts_1` and `watts_2`: two days of six appliances in two houses of REDD (Kolter and
Johnson 2011).
"""

import argparse
import warnings
from functools import partial

import numpy as np
from scipy.optimize import linear_sum_assignment

from benchmarks.timing import describe_machine, iterations, side_by_side
from numpyro_ibp import IBPGibbs, fit, models
from tests.series import lasting, wrong_steps

PRIORS = "markov", "ibp"
quiet = partial(fit, progress_bar=False)


def planted(seeds: int, **_: object) -> None:
    print("| Rows | Prior | Solved | Stable features | Steps wrong |\n|---|---|--:|--:|--:|")
    for shuffled in (False, True):
        for prior in PRIORS[: 2 - shuffled]:  # the plain prior takes no account of the order
            found = []
            for seed in range(seeds):
                X, Z, _A = lasting(seed)
                rows = np.random.default_rng(seed).permutation(len(X)) if shuffled else slice(None)
                stable = quiet(X[rows], prior=prior, seed=seed).stable()
                found.append((stable.num_features, wrong_steps(stable.assignments, Z[rows]).mean()))
            counts, wrong = np.transpose(found)
            solved = ((counts >= 4) & (counts <= 5) & (wrong < 0.05)).sum()
            order = "shuffled" if shuffled else "in order"
            figures = f"{counts.min():.0f} to {counts.max():.0f} | {wrong.mean():.1%}"
            print(f"| {order} | {prior} | {solved} of {seeds} | {figures} |", flush=True)


def houses(path: str) -> list[np.ndarray]:
    """A step in which all the meters read zero is a gap."""
    found = [np.load(path)[f"watts_{house}"].astype(float) for house in (1, 2)]
    return [np.where(x.any(1, keepdims=True), x, np.nan) for x in found]


def gaps(redd: str, model: str | None, **_: object) -> None:
    """A tenth of the rows is hidden, in stretches of ten minutes."""
    brief = {"num_chains": 1, "num_warmup": 150, "num_samples": 150, "truncation": 48}
    print("| House | Prior | RMSE | RMSE, mean of the columns | MAE |\n|---|---|--:|--:|--:|")
    for house, X in enumerate(houses(redd), 1):
        hidden = np.repeat(np.random.default_rng(0).random(len(X) // 20) < 0.1, 20)
        for prior in PRIORS:
            result = quiet(np.where(hidden[:, None], np.nan, X), model, prior=prior, **brief)
            errors = (result.impute() - X)[hidden]
            squares = np.nanmean(errors**2, 0)
            sizes = squares.mean() ** 0.5, (squares**0.5).mean(), np.nanmean(abs(errors))
            print(f"| {house} | {prior} |", *(f"{x:.1f} |" for x in sizes), flush=True)


def accuracy(parts: np.ndarray, X: np.ndarray) -> float:
    """The share of the energy that goes to the right appliance (Kolter and Johnson 2011), if each
    gets its one best part or none. What no appliance gets counts as lost."""
    seen = ~np.isnan(X).any(1)
    parts = np.column_stack([parts, np.zeros(X.shape)])[seen]
    errors = abs(X[seen, :, None] - parts[:, None]).sum(0)
    i, j = linear_sum_assignment(errors - abs(parts).sum(0))
    return 1 - (errors[i, j].sum() + abs(np.delete(parts, j, 1)).sum()) / (2 * X[seen].sum())


def loads(on: np.ndarray, sizes: np.ndarray, base: float) -> np.ndarray:
    """Each feature's power, and last what is always on. A feature that lowers the total is an
    appliance's being off, so far as the base has the power for that appliance."""
    parts = on * sizes
    for k in np.flatnonzero(sizes < 0):
        moved = min(-sizes[k], max(base, 0))
        parts[:, k] += moved
        base -= moved
    return np.column_stack([parts, np.full(len(on), base)])


def split(redd: str, model: str | None, seeds: int, **_: object) -> None:
    from hmmlearn.hmm import GaussianHMM

    def by_states(total: np.ndarray, states: int, seed: int) -> np.ndarray:
        seen = ~np.isnan(total[:, 0])
        hmm = GaussianHMM(states, n_iter=100, random_state=seed).fit(total[seen])
        parts = np.zeros((len(total), states))
        parts[seen] = hmm.predict_proba(total[seen]) * hmm.means_.T
        return parts

    def by_features(total: np.ndarray, prior: str, seed: int) -> np.ndarray:
        result = quiet(total, model or "gaussian", prior=prior, seed=seed).stable()
        print(result, result.features[:, 0].round())
        return loads(result.weights, result.features[:, 0], result.offset[0])

    methods = {prior: partial(by_features, prior=prior) for prior in PRIORS}
    methods["HMM, a state for each appliance and one for none"] = partial(by_states, states=7)
    print("| House | Method | Accuracy, each seed |\n|---|---|--:|")
    for house, X in enumerate(houses(redd), 1):
        for name, method in methods.items():
            found = [accuracy(method(X.sum(1, keepdims=True), seed=s), X) for s in range(seeds)]
            print(f"| {house} | {name} | {np.round(found, 3)} |", flush=True)


def speed(model: str | None, **_: object) -> None:
    print(describe_machine(), "\n| Steps | Plain, ms | Markov, ms | Ratio |\n|--:|--:|--:|--:|")
    for steps in (2000, 10**4, 10**5, 10**6)[: 2 if model else 4]:
        X = lasting(0, steps, length=4.0)[0]
        X = np.random.default_rng(0).poisson(np.exp(X / 3)) if model == "poisson" else X
        X = X > 0 if model == "binary" else X
        count = max(200_000 // steps, 2)
        template = getattr(models, model or "gaussian")
        kernels = (IBPGibbs(partial(template, prior=prior)) for prior in PRIORS)
        runs = [iterations(kernel, X.astype("float32"), count) for kernel in kernels]
        markov, plain = 1000 * side_by_side(*runs, repeats=5) / count
        print(f"| {steps} | {plain:.2f} | {markov:.2f} | {markov / plain:.2f} |", flush=True)


if __name__ == "__main__":
    parts = {x.__name__: x for x in (planted, gaps, split, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--redd")
    parser.add_argument("--model")
    parser.add_argument("--seeds", type=int, default=10)
    options = vars(parser.parse_args())
    warnings.simplefilter("ignore")
    parts[options.pop("part")](**options)
