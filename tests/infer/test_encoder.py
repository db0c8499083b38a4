"""`AutoIBP` with an encoder."""

import flax.linen as nn
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import SVI

from numpyro_ibp import IBP, IBP_ELBO, AutoIBP, BetaProcess

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
Z, A = RNG.random((300, 3)) < 0.3, RNG.normal(size=(3, 16))
X = Z @ A + RNG.normal(0, 0.4, (300, 16))


def whole(X):
    Z = numpyro.sample("Z", IBP(1.0, num_rows=len(X), truncation=3))
    with numpyro.plate("rows", len(X), subsample_size=50):
        mean = numpyro.subsample(Z, 1) @ A
        numpyro.sample("X", dist.Normal(mean, 0.4).to_event(1), obs=numpyro.subsample(X, 1))


def by_batches(X):
    weights = numpyro.sample("weights", BetaProcess(1.0, truncation=3))
    with numpyro.plate("rows", len(X), subsample_size=50):
        mean = numpyro.sample("Z", dist.Bernoulli(weights).to_event(1)) @ A
        numpyro.sample("X", dist.Normal(mean, 0.4).to_event(1), obs=numpyro.subsample(X, 1))


@pytest.mark.parametrize("model", [by_batches, pytest.param(whole, marks=pytest.mark.slow)])
def test_the_bound_teaches_it_to_encode_new_rows(model):
    """It starts from a Z that has nothing to do with the data."""
    guide = AutoIBP(model, encoder=nn.Dense(3), init_values={"Z": Z[100:]})
    svi = SVI(model, guide, numpyro.optim.Adam(0.02), IBP_ELBO())
    params = svi.run(KEY, 600, X[:200], progress_bar=False).params
    assert all(200 not in np.shape(x) for x in jax.tree.leaves(params))
    assert abs(guide.encode(params, X[200:]) - Z[200:]).mean() < 0.02
    assert abs(guide.sample_posterior(KEY, params, X[200:])["Z"] - Z[200:]).mean() < 0.02
    with pytest.raises(ValueError, match="must be finite"):
        guide.encode(params, np.full((1, 16), np.nan))


def test_mistakes_are_named():
    with pytest.raises(TypeError, match=r"flax\.linen module"):
        AutoIBP(whole, encoder=lambda x: x)
    with pytest.raises(ValueError, match="encode needs"):
        AutoIBP(whole).encode({}, X)
    guide = AutoIBP(whole, encoder=nn.Dense(4), init_values={"Z": Z})
    with pytest.raises(ValueError, match=r"\(300, 3\), but gives \(300, 4\)"):
        numpyro.handlers.seed(guide, 0)(X)
