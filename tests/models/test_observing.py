"""The templates under NumPyro's `Predictive` and `log_likelihood`, and ArviZ's `loo`."""

from functools import partial

import arviz
import jax
import numpy as np
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, SVI, Predictive, log_likelihood
from numpyro.optim import Adam
from scipy import sparse, stats

from numpyro_ibp import IBP_ELBO, AutoIBP, IBPGibbs, models
from numpyro_ibp.tracing.program import Program
from numpyro_ibp.tracing.sites import free_shape, latent_values, neutral_value
from tests import cases, tables

KEY = jax.random.key(0)
slow = pytest.mark.slow
_rng = np.random.default_rng(0)
BITS = 1.0 * (_rng.random((7, 5)) < 0.5)
BITS[0, 1] = np.nan
LINKS = np.triu(_rng.random((7, 7)) < 0.5, 1) * 1.0
LINKS[0, 1] = np.nan
DATA = dict.fromkeys(models.__all__, BITS) | {"network": LINKS + LINKS.T}
DATA["mixed"] = tables.planted_table(0, 30, 6, 2).X
QUICK = ("gaussian", "factor_analysis", "network")
templates = pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x in QUICK else slow) for x in DATA]
)


def some_draws(program):
    def draw(key):
        return latent_values(
            program.trace(
                {}, lambda x: neutral_value(x, 1.5 * jax.random.uniform(key, free_shape(x)))
            )
        )

    return jax.jit(jax.vmap(draw))(jax.random.split(KEY, 2))


@templates
def test_cells_are_scored_one_by_one_and_drawn_in_a_posteriors_shape(name):
    model, X = getattr(models, name), DATA[name]
    program = Program(model, (X,), {"truncation": 3})
    draws = some_draws(program)
    site = program.trace({k: x[0] for k, x in draws.items()})["X"]
    terms = log_likelihood(model, draws, X, truncation=3)["X"]
    assert terms.shape == (2, *site["fn"].event_shape)
    np.testing.assert_allclose(
        terms[0].sum(), jax.jit(lambda: site["fn"].log_prob(site["value"]))(), 1e-4
    )
    assert name == "mixed" or terms[0][(1, 0) if name == "factor_analysis" else (0, 1)] == 0
    like = {"like": X} if name in ("mixed", "network") else {}
    new = Predictive(model, draws)(KEY, None, **like)
    assert list(new) == ["X"] and new["X"].shape == terms.shape and np.isfinite(new["X"]).all()


@slow
@pytest.mark.parametrize("name", [x for x in DATA if x != "mixed"])
def test_the_prior_is_drawn_in_a_given_shape(name):
    kinds = {"directed": False, "counted": False} if name == "network" else {}
    X = Predictive(getattr(models, name), num_samples=20)(KEY, shape=(6, 6), truncation=3, **kinds)[
        "X"
    ]
    assert X.shape == (20, 6, 6) and X.std() > 0 and abs(np.median(X)) < 10


@slow
def test_a_run_gives_replicates_and_loo():
    case = cases.flat(0, rows=60, columns=20, features=2, share=0.4)
    X, mean = case.X + 100, case.Z @ case.A + 100
    mcmc = MCMC(IBPGibbs(models.gaussian), num_warmup=100, num_samples=200, progress_bar=False)
    mcmc.run(KEY, X, truncation=8)
    svi = SVI(models.gaussian, guide := AutoIBP(models.gaussian), Adam(0.01), IBP_ELBO())
    params = svi.run(KEY, 500, X, truncation=8, progress_bar=False).params
    for source in (
        {"posterior_samples": mcmc.get_samples()},
        {"guide": guide, "params": params, "num_samples": 200},
    ):
        new = Predictive(models.gaussian, **source)(KEY, None)["X"]
        assert (new.mean(0) - mean).std() < 0.3 * cases.NOISE
        assert new.std(0).mean() == pytest.approx(cases.NOISE, rel=0.1)
    found = arviz.loo(arviz.from_numpyro(mcmc, log_likelihood=True))
    best = stats.norm.logpdf(X, mean, cases.NOISE).sum()
    assert best - 100 < getattr(found, "elpd_loo", getattr(found, "elpd", None)) < best


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("gaussian", {}, r"shape must be \(rows, columns\)"),
        ("gaussian", {"shape": (3, 0)}, "shape must be at least 1"),
        ("gaussian", {"X": BITS, "shape": (7, 5)}, "only one of the three"),
        ("mixed", {"shape": (3, 3)}, "like=X"),
        ("network", {"shape": (3, 3)}, r"cannot read \['directed', 'counted'\]"),
        ("network", {"shape": (3, 4), "directed": True, "counted": True}, "must be square"),
    ],
)
def test_what_a_draw_lacks_is_named(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        handlers.seed(getattr(models, name), 0)(**arguments)


@pytest.mark.parametrize(
    "X", [DATA["network"], pytest.param(LINKS + 2 * np.tril(LINKS.T[::-1] > 0, -1), marks=slow)]
)
def test_a_network_knows_what_each_nodes_change_would_do_alone(X):
    model = partial(models.network, directed=not np.allclose(X, X.T, equal_nan=True), truncation=3)
    program = Program(model, (sparse.csr_array(X),), {})
    values = {k: x[0] for k, x in some_draws(program).items()}

    def flipped(rows):
        return program.trace(values | {"Z": values["Z"] ^ (rows[:, None] & (np.arange(3) == 1))})[
            "X"
        ]

    @jax.jit
    def both():
        old = flipped(np.zeros(7, bool))
        each = jax.vmap(lambda rows: flipped(rows)["fn"].log_prob(old["value"]))(np.eye(7) > 0)
        found = old["fn"].row_changes(old["value"], flipped(np.ones(7, bool))["fn"])
        return found, each - old["fn"].log_prob(old["value"])

    np.testing.assert_allclose(*both(), rtol=1e-3, atol=0.01)
