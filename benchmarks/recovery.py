"""How often `fit` at its defaults finds planted features, and how it does on real data.

Run `python -m benchmarks.recovery`.
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits

from benchmarks.timing import describe_machine
from tests import cases
from tests.fits import quiet

UNITS = {"X": (1, 0), "X × 1000": (1000, 0), "X / 1000": (1e-3, 0), "X + 1000": (1, 1000)}


def planted(seeds: range, units: int) -> None:
    for make in (cases.blocks, cases.flat, cases.positive, cases.buffet):
        for label, (factor, shift) in list(UNITS.items())[:units]:
            found, solved, noise_errors = [], 0, []
            for seed in seeds:
                case = make(seed)
                result = quiet(case.X * factor + shift, seed=seed)
                found.append(case.found(result.features))
                noise_errors.append(abs(result.noise_scale / factor / cases.NOISE - 1))
                counted = abs(result.num_features - len(case.A)) <= 1
                solved += found[-1].all() and counted and noise_errors[-1] < 0.05
            print(
                f"{make.__name__}, {label}: {solved} of {len(seeds)} seeds solved, "
                f"{np.concatenate(found).sum()} of {len(np.concatenate(found))} features found, "
                f"noise off by at most {max(noise_errors):.1%}",
                flush=True,
            )
    for shape in ((100, 36), (1000, 100)):
        noise = (np.random.default_rng(seed).standard_normal(shape) for seed in seeds)
        print(f"pure noise {shape}:", [quiet(X).num_features for X in noise])


def digits() -> None:
    X = load_digits().data
    seen, hidden = cases.hide(X)
    result = quiet(seen, "gaussian")
    print(f"digits: RMSE {np.sqrt(((result.impute() - X)[hidden] ** 2).mean()):.3f}, {result}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--units", type=int, default=4, help=f"how many of {list(UNITS)}")
    arguments = parser.parse_args()
    print(describe_machine())
    planted(range(arguments.seeds), arguments.units)
    digits()


if __name__ == "__main__":
    main()
