"""The templates on planted data: what they find from a cold start, and the covariance's error.

Run `python -m benchmarks.templates`.
"""

import argparse

import numpy as np
from sklearn.covariance import LedoitWolf
from sklearn.decomposition import FactorAnalysis

from benchmarks.timing import describe_machine
from tests import planted
from tests.fits import quiet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--only", nargs="+", choices=planted.TEMPLATES, default=planted.TEMPLATES)
    arguments = parser.parse_args()
    print(describe_machine())
    for model in arguments.only:
        solved, counts, errors = 0, [], []
        for seed in range(arguments.seeds):
            case = planted.TEMPLATES[model](seed)
            result = quiet(case.X, model, seed=seed)
            solved += case.found(result.features).all()
            counts.append(result.num_features)
            if model == "factor_analysis":
                truth, rank = planted.loadings(seed)[1], FactorAnalysis(len(case.A)).fit(case.X)
                found = (
                    result.covariance(),
                    LedoitWolf().fit(case.X).covariance_,
                    rank.get_covariance(),
                )
                errors.append([np.linalg.norm(x - truth) / np.linalg.norm(truth) for x in found])
        print(
            f"{model}: all {len(case.A)} found on {solved} seeds, num_features {counts}", flush=True
        )
        if errors:
            wins = (np.argmin(errors, axis=1) == 0).sum()
            print(
                "  relative error of ours, Ledoit-Wolf and FactorAnalysis:",
                np.mean(errors, 0).round(3),
            )
            print(f"  ours is the least on {wins} seeds")


if __name__ == "__main__":
    main()
