"""Following a warning's advice removes it."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC

from numpyro_ibp import IBP, Fit, IBPGibbs
from numpyro_ibp.search import linear
from tests import cases
from tests.fits import quiet

X = cases.blocks(0).X


def has(result, words):
    return any(words in problem for problem in result.diagnostics().problems)


@pytest.mark.slow
def test_more_slots_free_a_truncation():
    assert has(quiet(X, max_truncation=4), "Raise max_truncation")
    assert quiet(X, max_truncation=32).diagnostics().ok


def test_a_longer_run_mixes():
    short = quiet(X, num_warmup=20, num_samples=6, num_chains=2)
    assert has(short, "Raise num_warmup and num_samples")
    assert quiet(X, num_warmup=100, num_samples=300, num_chains=2).diagnostics().ok


@pytest.mark.slow
def test_a_longer_warm_up_restarts_a_chain_that_is_behind(monkeypatch):
    rng, find = np.random.default_rng(0), linear.find
    X = (rng.random((300, 2)) < 0.4) @ np.array([[5.0], [12.0]]) + rng.normal(0, 0.5, (300, 1))

    def first_fails(rng, X, offset, max_features):
        return find(
            rng, X, offset, 1 if rng.bit_generator.seed_seq.spawn_key == (0,) else max_features
        )

    monkeypatch.setattr(linear, "find", first_fails)
    short, longer = (
        quiet(X, noise="plain", num_warmup=n, num_samples=m) for n, m in ((0, 10), (100, 100))
    )
    assert has(short, "Raise num_warmup to 100") and not has(longer, "far behind")
    assert has(quiet(X, noise="plain", num_warmup=1, num_samples=100), "still climbing")


@pytest.mark.slow
def test_reading_the_stable_features_settles_a_disagreement():
    rng = np.random.default_rng(0)
    result = quiet(X + rng.normal(size=(100, 2)) @ rng.normal(size=(2, 36)), num_samples=100)
    assert has(result, "Read stable()") and not has(result.stable(), "disagree")


@pytest.mark.slow
def test_a_warm_up_thaws_a_frozen_chain():
    def model():
        Z = numpyro.sample("Z", IBP(1.0, num_rows=100, truncation=8))
        A = numpyro.sample("A", dist.Laplace().expand([8, 36]).to_event(2))
        sigma = numpyro.sample("sigma", dist.HalfNormal())
        numpyro.sample("X", dist.StudentT(5.0, Z @ A, sigma).to_event(2), obs=X)

    def run(num_warmup):
        mcmc = MCMC(IBPGibbs(model), num_warmup=num_warmup, num_samples=20, progress_bar=False)
        mcmc.run(jax.random.key(0))
        return Fit.from_mcmc(mcmc)

    assert has(run(0), "frozen") and not has(run(100), "frozen")
