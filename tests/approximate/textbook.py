"""The textbook model, and `AutoIBP` on it, for the tests and the benchmark."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI

from numpyro_ibp import IBP, IBP_ELBO, AutoIBP


def model(X, slots=32, batch=None):
    N, D = X.shape
    alpha = numpyro.sample("alpha", dist.Gamma(1.0, 1.0))
    Z = numpyro.sample("Z", IBP(alpha, num_rows=N, truncation=slots))
    A = numpyro.sample("A", dist.Normal(0, 1).expand([slots, D]).to_event(2))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1.0))
    if batch is None:
        numpyro.sample("X", dist.Normal(Z @ A, sigma).to_event(2), obs=X)
        return
    with numpyro.plate("rows", N, subsample_size=batch):
        mean = numpyro.subsample(Z, event_dim=1) @ A
        numpyro.sample("X", dist.Normal(mean, sigma).to_event(1), obs=numpyro.subsample(X, 1))


def train(model, *args, steps=2000, rate=0.02, seed=0, **options):
    guide = AutoIBP(model, **options)
    svi = SVI(model, guide, numpyro.optim.Adam(rate), IBP_ELBO())
    result = svi.run(jax.random.key(seed), steps, *args, progress_bar=False)
    assert np.isfinite(result.losses).all()
    return guide, result.params


def recovery(case, guide, params):
    """How many true features the median has, and how many features it has on."""
    median = guide.median(params)
    on = np.asarray(median["Z"]).any(0)
    return int(case.found(np.asarray(median["A"])[on]).sum()), int(on.sum())
