"""One model under Gibbs, NUTS and SVI, with only the prior's line changed."""

from functools import partial
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, SVI, DiscreteHMCGibbs

import numpyro_ibp as ibp
from tests import cases

CASE = cases.flat(0, rows=30, columns=12, features=2, share=0.4)
SIZE, KEY = {"num_rows": 30, "truncation": 4}, jax.random.key(0)


def weights(family, alpha):
    return numpyro.sample("weights", family(alpha, truncation=4, as_logits=True))


PRIORS = {
    "IBP": lambda alpha: ibp.IBP(alpha, **SIZE),
    "two parameters": lambda alpha: ibp.IBP(alpha, numpyro.sample("beta", dist.Gamma(2.0)), **SIZE),
    "three parameters": lambda alpha: ibp.IBP(alpha, 1.5, discount=0.3, **SIZE),
    "StickBreakingIBP": lambda alpha: ibp.StickBreakingIBP(alpha, **SIZE),
    "FiniteIBP": lambda alpha: ibp.FiniteIBP(alpha, **SIZE),
    "StickBreaking": lambda a: ibp.BernoulliProcess(
        logits=weights(ibp.StickBreaking, a), num_rows=30
    ),
    "BetaProcess": lambda a: dist.Bernoulli(logits=weights(ibp.BetaProcess, a)).expand([30, 4]),
}


def model(prior):
    alpha = numpyro.sample("alpha", dist.Gamma(1.0, 1.0))
    Z = numpyro.sample("Z", PRIORS[prior](alpha))
    A = numpyro.sample("A", dist.Normal().expand([4, 12]).to_event(2))
    numpyro.sample("X", dist.Normal(Z @ A, cases.NOISE).to_event(2), obs=CASE.X)


def sample(kernel):
    mcmc = MCMC(kernel, num_warmup=200, num_samples=200, progress_bar=False)
    mcmc.run(KEY)
    return mcmc.get_samples()


def gibbs(model):
    return sample(ibp.IBPGibbs(model))


def nuts(model):
    relaxed = handlers.reparam(model, config={"Z": ibp.IBPReparam(0.1)})
    return ibp.IBPReparam.harden(sample(NUTS(relaxed, max_tree_depth=8)))


def svi(model):
    guide = ibp.AutoIBP(model)
    run = SVI(model, guide, numpyro.optim.Adam(0.02), ibp.IBP_ELBO()).run
    return guide.sample_posterior(
        KEY, run(KEY, 1000, progress_bar=False).params, sample_shape=(200,)
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", [gibbs, nuts, svi])
@pytest.mark.parametrize("prior", PRIORS)
def test_every_prior_under_every_method(prior, method):
    draws = method(partial(model, prior))
    assert draws["Z"].dtype == np.int32 and set(np.unique(draws["Z"])) == {0, 1}
    # The noise is 0.5, and the column means alone err by about 0.6.
    assert ((draws["Z"] @ draws["A"]).mean(0) - CASE.Z @ CASE.A).std() < 0.25


def vectorized(model):
    kernel = DiscreteHMCGibbs(NUTS(ibp.bitwise(model)))
    MCMC(kernel, num_warmup=1, num_samples=1, num_chains=2, chain_method="vectorized").run(KEY)


def test_the_manual_quotes_numpyros_own_error():
    with pytest.raises(Exception) as caught:
        vectorized(partial(model, "IBP"))
    page = (Path(__file__).parents[2] / "docs" / "your_model.md").read_text("utf-8")
    assert " ".join(str(caught.value).split()[:8]) in page, str(caught.value)
