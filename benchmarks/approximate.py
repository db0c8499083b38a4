"""The figures in docs/your_model.md on SVI and NUTS.

Run `python -m benchmarks.approximate`, or name some of its parts.
"""

import argparse

import numpy as np
from scipy import special

from benchmarks.timing import describe_machine
from tests import cases
from tests.approximate import gradients, textbook, tiny

TEMPERATURES = (1.0, 0.5, 0.2, 0.1, 0.05, 0.02)


def bias(seeds: range) -> None:
    """Total variation from the enumerated posterior, and the largest error in a P(entry = 1)."""
    print("temperature:", *TEMPERATURES, "and 1e-06, which shows the Monte Carlo error")
    for prior in list(tiny.PRIORS)[:-1]:
        exact, cells = tiny.posterior(prior), []
        # The temperature only divides the logits, so one set of draws serves them all.
        logits = 10 * special.logit(tiny.relaxed_prior_draws(prior, 10.0, 500_000).astype(float))
        for temperature in (*TEMPERATURES, 1e-6):
            error = tiny.hardened_posterior(special.expit(logits / temperature)) - exact
            entries = np.tensordot(error, tiny.MATRICES, 1)
            cells.append(f"{abs(error).sum() / 2:.3f} ({abs(entries).max():.3f})")
        print(prior, *cells, sep=" | ", flush=True)


def gradient(seeds: range) -> None:
    for name in (*tiny.PRIORS, *gradients.MODELS):
        found, exact = gradients.compare(name, slots_per_step=1)
        error = abs(found.mean(0) - exact) / found.std(0) * np.sqrt(len(found))
        print(f"{name}: {len(exact)} numbers, worst {error.max():.1f} standard errors", flush=True)
    for rows in (30, 300, 3000):
        print(f"{rows} rows: an entry's gradient has sd {gradients.noise_per_row(rows):.2f}")


def mean_field(seeds: range) -> None:
    """The trained guide against the enumerated posterior."""
    for prior in list(tiny.PRIORS)[:-1]:
        _, params = textbook.train(tiny.model, prior, steps=5000, rate=0.01)
        ones = 1 / (1 + np.exp(-np.sinh(np.asarray(params["Z_auto_odds"], float))))
        error = np.where(tiny.MATRICES, ones, 1 - ones).prod((1, 2)) - tiny.posterior(prior)
        entries = np.tensordot(error, tiny.MATRICES, 1)
        print(f"{prior}: {abs(error).sum() / 2:.2f} ({abs(entries).max():.2f})", flush=True)


def _guide(seeds: range, label: str, rate: float, batch: int | None) -> None:
    results = []
    for seed in seeds:
        case = cases.flat(seed)
        trained = textbook.train(textbook.model, case.X, 32, batch, rate=rate, seed=seed)
        results.append(textbook.recovery(case, *trained))
    print(f"AutoIBP on flat, {label}, (found, on):", *results, flush=True)


def guide(seeds: range) -> None:
    _guide(seeds, "Adam(0.01)", 0.01, None)


def minibatch(seeds: range) -> None:
    _guide(seeds, "Adam(0.05), 100 rows a step", 0.05, 100)


def main() -> None:
    parts = {f.__name__: f for f in (bias, gradient, mean_field, guide, minibatch)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--seeds", type=int, default=10)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    print(describe_machine())
    for name in arguments.parts or parts:
        parts[name](range(arguments.seeds))


if __name__ == "__main__":
    main()
