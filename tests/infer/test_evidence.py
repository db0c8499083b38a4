"""`log_evidence` against enumeration and quadrature."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import logsumexp

from numpyro_ibp import IBP, CollapsedGaussian, GaussianFactors, log_evidence
from numpyro_ibp.samplers import annealing
from tests.infer.test_tuned_exact import COMPLETE, MISSING, PRIORS
from tests.linear_gaussian import FEATURE, NOISE, log_joints

slow = pytest.mark.slow
KEY = jax.random.key(0)


def model(X, prior, form, learned=False):
    Z = numpyro.sample("Z", prior())
    noise = numpyro.sample("noise", dist.Uniform(0.3, 1.5)) if learned else NOISE
    if form == "collapsed":
        return numpyro.sample("X", CollapsedGaussian(Z, noise, FEATURE), obs=X)
    A = numpyro.sample("A", dist.Normal(0, FEATURE).expand([Z.shape[1], X.shape[1]]).to_event(2))
    law = GaussianFactors(Z, A, noise) if form == "factors" else dist.Normal(Z @ A, noise)
    return numpyro.sample("X", law, obs=X)


@pytest.mark.parametrize(
    ("prior", "X", "form", "learned"),
    [
        ("one", COMPLETE, "plain", False),
        pytest.param("three", MISSING, "collapsed", False, marks=slow),
        pytest.param("finite", COMPLETE, "factors", True, marks=slow),
        pytest.param("sticks", COMPLETE, "plain", True, marks=slow),
    ],
)
def test_is_close_to_the_enumerated_evidence(prior, X, form, learned):
    nodes, weights = np.polynomial.legendre.leggauss(12) if learned else ([-0.5], np.array([2]))
    each = [logsumexp(log_joints(PRIORS[prior](), X, 0.9 + 0.6 * x)) for x in nodes]
    exact = logsumexp(each, b=weights / 2)
    found = log_evidence(KEY, model, X, PRIORS[prior], form, learned=learned)
    print(found, exact)
    assert found.reliable and abs(found.value - exact) < min(3 * found.standard_error, 0.1)


def normal_mean(x):
    mean = numpyro.sample("mean", dist.Normal(0, 10).expand([len(x)]))
    numpyro.sample("x", dist.Normal(mean, 0.1), obs=x)


@slow
def test_a_model_with_no_features_and_a_warning_when_rushed():
    x = np.linspace(-5, 5, 5)
    found = log_evidence(KEY, normal_mean, x)
    exact = stats.norm(0, np.hypot(10, 0.1)).logpdf(x).sum()
    assert abs(found.value - exact) < 3 * found.standard_error < 0.3
    with pytest.warns(UserWarning, match="unreliable.*Raise num_steps"):
        assert not log_evidence(KEY, normal_mean, x, num_steps=5).reliable


@slow
def test_prefers_the_concentration_that_made_the_data():
    def prior(beta):
        return lambda: IBP(2.0, beta, num_rows=10, truncation=24)

    Z = prior(5.0)().sample(KEY)
    X = np.asarray(CollapsedGaussian(Z, NOISE, FEATURE, num_columns=10).sample(jax.random.key(1)))
    right = log_evidence(KEY, model, X, prior(5.0), "collapsed")
    wrong = log_evidence(KEY, model, X, prior(0.2), "collapsed", num_steps=8000)  # a longer way
    print(right, wrong)
    assert right.reliable and wrong.reliable
    assert right.value - wrong.value > 3 * np.hypot(right.standard_error, wrong.standard_error)


def test_the_standard_error_is_the_spread_of_repeats():
    logs = np.random.default_rng(0).normal(-0.125, 0.5, (2000, 64))
    values, errors, _ = np.transpose([annealing.summarise(each) for each in logs])
    assert abs(values.mean()) < 0.01 and abs(errors.mean() / values.std() - 1) < 0.07


def improper():
    numpyro.sample("mean", dist.ImproperUniform(dist.constraints.real, (), ()))


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((improper,), {}, ValueError, "'mean' is improper"),
        ((lambda: numpyro.sample("x", dist.Normal()),), {}, ValueError, "observes nothing"),
        ((normal_mean, np.ones(2)), {"num_chains": 1}, ValueError, "num_chains"),
        ((np.ones(2),), {}, TypeError, "model must be"),
    ],
)
def test_bad_arguments(args, options, error, message):
    with pytest.raises(error, match=message):
        log_evidence(KEY, *args, **options)
