"""Checks that need several devices. `test_sharded.py` runs each in a process that has them."""

import itertools
import math
import re

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats

from numpyro_ibp import IBP, GaussianFactors, PoissonFactors, fit
from numpyro_ibp.core.parts import BY_ROW
from numpyro_ibp.fitting.placement import place
from numpyro_ibp.plans.tunable import tuned_plan
from numpyro_ibp.tracing.program import Program
from tests import cases, tables
from tests.fits import CASES, empty_ensemble, quiet
from tests.misfits import MISFITS
from tests.monte_carlo import MAX_Z, worst_matrix_z
from tests.oracles import all_matrices, matrix_index

N, K = 4, 2  # on three devices, so the shards have 2, 1 and 1 rows
DATA = {
    "gaussian": np.array([[1.6, -0.3], [1.2, 1.5], [-0.4, 1.9], [0.1, 0.3]]),
    "missing": np.array([[1.6, np.nan], [1.2, 1.5], [np.nan, 1.9], [0.1, 0.3]]),
    "weighted": np.array([[1.6, -0.3], [1.2, 1.5], [-0.4, 1.9], [0.1, 0.3]]),
    "counts": np.array([[3, 0], [2, 4], [np.nan, 1], [0, 0]]),
}
PRIOR = IBP(1.0, num_rows=N, truncation=K)


def tiny_model(kind, X):
    law = dist.Gamma(2.0, 2.0) if kind == "counts" else dist.Normal()
    Z, A = numpyro.sample("Z", PRIOR), numpyro.sample("A", law.expand([K, 2]).to_event(2))
    V = numpyro.sample("V", law.expand([N, K])) if kind in ("weighted", "counts") else None
    offset = numpyro.sample("offset", law.expand([2]))
    if kind == "counts":
        numpyro.sample("X", PoissonFactors(Z, A, offset, weights=V), obs=X)
    else:
        numpyro.sample("X", GaussianFactors(Z, A, 0.8, weights=V, offset=offset), obs=X)


def log_posterior(kind):
    """Quasi-Monte Carlo over A and the offset, and Gauss's rule over each row's weights."""
    X, law = DATA[kind], stats.gamma(2, scale=0.5) if kind == "counts" else stats.norm()
    points = law.ppf(stats.qmc.Sobol(6, seed=0).random(2**14))
    A, offset = points[:, :4].reshape(-1, K, 2), points[:, None, 4:]
    nodes, masses = np.ones(1), np.ones(1)
    if kind in ("weighted", "counts"):
        nodes, masses = (
            special.roots_genlaguerre(10, 1) if kind == "counts" else special.roots_hermitenorm(14)
        )
        nodes, masses = nodes / (2 if kind == "counts" else 1), masses / masses.sum()
    V, masses = np.array(list(itertools.product(nodes, repeat=K))), np.outer(masses, masses).ravel()
    rows = np.empty((N, 2, 2, len(A)))
    for n, z in itertools.product(range(N), itertools.product((0, 1), repeat=K)):
        mean = (V * z) @ A + offset
        cells = (
            stats.poisson.logpmf(X[n], mean)
            if kind == "counts"
            else stats.norm.logpdf(X[n], mean, 0.8)
        )
        rows[n, *z] = np.exp(np.nansum(cells, -1)) @ masses
    matrices = all_matrices(N, K)
    evidence = [rows[range(N), *Z.T].prod(0).mean() for Z in matrices]
    return np.log(evidence) + np.asarray(PRIOR.log_prob(matrices))


def enumeration(kind, chains=16, steps=1200):
    program = Program(tiny_model, (kind, DATA[kind]), {})
    plan, placement = tuned_plan(program), place(3, (N, 2))
    assert placement.sizes == (2, 1, 1)
    data, real = (
        placement.put_data(plan, program.read(plan.observed)),
        np.array([0, 1, 2, 4]),
    )
    values = {
        name: placement.put(np.full(like.shape, name != "Z", like.dtype), name in BY_ROW)
        for name, like in program.shapes().items()
    }

    @jax.jit
    def chain(key, data, values):
        def step(state, _):
            state = plan.step(state, program, data, placement.on_shards)
            return state, (matrix_index(state.z["Z"][real]), state.z["Z"][3::2].sum())

        return jax.lax.scan(step, plan.state(key, program, values), length=50 + steps)[1]

    runs = np.array([jax.device_get(chain(jax.random.key(i), data, values)) for i in range(chains)])
    assert not runs[:, 1].any(), "a padding row holds a feature"
    z = worst_matrix_z(runs[:, 0, 50:], log_posterior(kind), all_matrices(N, K))
    assert z < MAX_Z, z


def exchanged(model, rows, columns=100, slots=32):
    """The bytes of each collective operation in the compiled iteration."""
    X = np.random.default_rng(0).poisson(0.1, (rows, columns)).clip(0, 1) * 1.0
    text = empty_ensemble(model, X, "all", slots).lowered().compile().as_text()
    names = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    results = re.findall(rf"= (.*?) (?:{names})(?:-start)?\(", text)
    shapes = [re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", result) for result in results]
    return sorted(
        sum(
            int(bits or 8) // 8 * math.prod(map(int, filter(None, dims.split(","))))
            for bits, dims in each
        )
        for each in shapes
    )


def exchange(model):
    small, large = exchanged(model, 10_000), exchanged(model, 31_001)
    assert small and small == large, (small, large)


def recovery(model):
    case = CASES[model](0)
    options = {"num_warmup": 100, "num_samples": 30, "num_chains": 2, "progress_bar": False}
    result = fit(case.X[:-2], model, devices=3, **options)
    assert case.found(result.features).all() and len(result.assignments) == len(case.X) - 2
    assert abs(result.transform(case.X[:-2]) - result.assignments).mean() < 0.1


def study():
    """Every kind of column, under covariates."""
    case = tables.planted_table(0, rows=301, columns=24, features=3)
    batch = np.arange(301) % 2
    X = case.X.assign(real_0=case.X.real_0 + 30 * batch)
    options = {"num_warmup": 60, "num_samples": 20, "num_chains": 1, "truncation": 16}
    one, three = (quiet(X, "mixed", covariates=batch, devices=x, **options) for x in (None, 3))
    assert case.partners(three)[1].min() > 0.9 and abs(three.effects.real_0.item() - 30) < 3
    ours, theirs = (x.traces["log_likelihood"].mean() for x in (three, one))
    assert abs(ours - theirs) < 0.01 * abs(theirs)


def variant(name):
    """What else the sweeps do: ordered slots, missing cells, long shards, empty ones, exposures."""
    options = {"num_warmup": 60, "num_samples": 20, "num_chains": 1, "truncation": 16}
    if name.startswith("robust"):
        make, options["model"] = MISFITS["gross" if name == "robust" else "counts"]
        case = make(0, rows=200)
    elif name == "counts":
        case, exposure = CASES["poisson"](0, rows=301), np.linspace(0.8, 1.2, 301)
        options |= {"model": "poisson", "exposure": exposure, "overdispersed": True}
    else:
        case = cases.flat(0, rows=7000 if name == "long" else 200, columns=30, features=3)
        options["prior"] = "stick_breaking" if name == "sticks" else "three_parameter"
    X = case.X[:2] if name == "two rows" else case.X
    X = cases.hide(X)[0] if name in ("sticks", "counts") else X
    one, three = (quiet(X, devices=devices, **options) for devices in (None, 3))
    three = three.resume(5, devices=3, progress_bar=False)
    assert three.impute().shape == X.shape and np.isfinite(three.impute()).all()
    if name.startswith("robust"):
        assert three.noise["model"] == "robust" and three.stable().num_features == 6
        ours, theirs = (x.traces["log_likelihood"][0, -5:] for x in (three, one))
        assert abs(ours.mean() - theirs.mean()) < 0.01 * abs(theirs.mean())
    if name != "two rows":
        assert case.found(three.features).all()
        assert (one.impute() - three.impute()).std() < 0.1 * one.impute().std()
