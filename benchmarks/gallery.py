"""The gallery's and the literature's models from cold. Run `python -m benchmarks.gallery PART`.

recovery  on how many seeds `Fit` has every planted feature, and at most one more
seconds   the processor time of a first run, with its search and compilation
"""

import argparse
import time
from collections.abc import Callable

import jax
import numpy as np
import numpyro
from numpyro.infer import MCMC, SVI

from benchmarks.timing import describe_machine
from numpyro_ibp import IBP_ELBO, IBPNUTS, AutoIBP, Fit, IBPGibbs
from numpyro_ibp.results.external import from_draws
from tests import gallery, literature

WARMUP = SAMPLES = 300
STEPS, RATE = 1000, 0.01
KERNELS = {"gibbs": IBPGibbs, "nuts": IBPNUTS}
MODELS = {name: gallery.MODELS[name] for name in gallery.NAMES} | literature.MODELS
NAMES = list(MODELS)


def planted(name: str, seed: int) -> gallery.Planted:
    return (literature if name in literature.MODELS else gallery).planted(name, seed)


def fitter(
    model: Callable, method: str, fixed: dict[int, object]
) -> Callable[[jax.Array, tuple], Fit]:
    """What `MCMC.run` or `SVI.run` does, compiled once for all the data sets.

    :param fixed: the arguments that they share, such as sizes and indices, by position.
    """

    def whole(args: tuple) -> tuple:
        return tuple(fixed.get(i, x) for i, x in enumerate(args))

    @jax.jit
    def sample(key: jax.Array, args: tuple) -> dict:
        args = whole(args)
        kernel = KERNELS[method](model)
        state = kernel.init(key, WARMUP, None, args, {})
        draws = jax.lax.scan(
            lambda x, _: (x := kernel.sample(x, args, {}), x.z), state, length=WARMUP + SAMPLES
        )[1]
        return {name: x[None, WARMUP:] for name, x in draws.items()}

    @jax.jit
    def train(key: jax.Array, args: tuple) -> dict:
        args = whole(args)
        svi = SVI(model, guide := AutoIBP(model), numpyro.optim.Adam(RATE), IBP_ELBO())
        end = jax.lax.scan(lambda x, _: svi.update(x, *args), svi.init(key, *args), length=STEPS)[0]
        return guide.sample_posterior(key, svi.get_params(end), *args, sample_shape=(1, 100))

    run = train if method == "svi" else sample
    return lambda key, args: Fit(from_draws(model, run(key, args), args, {}))


def recovery(name: str, method: str, seeds: range) -> str:
    both = enumerate(zip(planted(name, 0).args, planted(name, 1).args, strict=True))
    fixed = {i: x for i, (x, other) in both if np.array_equal(x, other)}
    run, found = fitter(MODELS[name], method, fixed), []
    for seed in seeds:
        case = planted(name, seed)
        result = run(jax.random.key(seed), case.args)
        binds = any("truncation" in problem for problem in result.diagnostics().problems)
        found.append((case.solved(result), result.num_features, binds))
    solved, counts, binds = zip(*found, strict=True)
    return f"{sum(solved)} of {len(seeds)} | features {counts} | truncation warnings {sum(binds)}"


def seconds(name: str, method: str, seeds: range) -> str:
    model, args, key = MODELS[name], planted(name, seeds[0]).args, jax.random.key(0)
    start = time.process_time()
    if method == "svi":
        svi = SVI(model, AutoIBP(model), numpyro.optim.Adam(RATE), IBP_ELBO())
        jax.block_until_ready(svi.run(key, STEPS, *args, progress_bar=False))
    else:
        mcmc = MCMC(
            KERNELS[method](model), num_warmup=WARMUP, num_samples=SAMPLES, progress_bar=False
        )
        mcmc.run(key, *args)
        jax.block_until_ready(mcmc.get_samples())
    return f"{time.process_time() - start:.0f}"


def main() -> None:
    parts = {part.__name__: part for part in (recovery, seconds)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--methods", nargs="+", choices=[*KERNELS, "svi"], default=["gibbs", "svi"])
    parser.add_argument("--seeds", type=int, default=10)
    arguments = parser.parse_args()
    print(describe_machine())
    seeds = range(100, 100 + arguments.seeds)  # the tests use those from 0
    for name in arguments.only:
        for method in arguments.methods:
            jax.clear_caches()
            print(
                "|", name, "|", method, "|", parts[arguments.part](name, method, seeds), flush=True
            )


if __name__ == "__main__":
    main()
