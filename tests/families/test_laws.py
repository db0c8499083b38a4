"""The estimates behind `transform` and `score`, against sums over every row of Z."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

from numpyro_ibp.data.observed import Observed
from numpyro_ibp.families import GAUSSIAN, POISSON
from numpyro_ibp.families.law import Description
from numpyro_ibp.families.probit import PROBIT
from numpyro_ibp.families.stock import LOGISTIC, STUDENT_T
from numpyro_ibp.results.new_rows import _explore

LAWS = {"normal": GAUSSIAN, "student_t": STUDENT_T, "probit": PROBIT, "logistic": LOGISTIC}
LAWS["poisson"] = POISSON
NOTHING = Description(*[None] * 7)
PROBS = np.array([0.3, 0.5, 0.2])
A = np.random.default_rng(0).standard_normal((3, 6)) + 0.5
KINDS = {
    "normal": ("normal", {"dispersion": np.linspace(0.8, 1.5, 6)}),
    "weighted normal": ("normal", {"dispersion": np.array(1.0), "V_prior": np.array([0.5, 1.0])}),
    "student": ("student_t", {"dispersion": np.array(1.0), "df": np.array(4.0)}),
    "weighted probit": ("probit", {"V_prior": np.array([1.0, 0.7])}),
    "counts": ("poisson", {"V_prior": np.array([0.8, 0.8])}),
    "overdispersed": ("poisson", {"V_prior": np.array([2.0, 2.0]), "dispersion": np.array(1.0)}),
}


def errors(kind, sweeps, seeds):
    """Of each new row's log density, and of its assignments."""
    name, values = KINDS[kind]
    counts, law, rng = name == "poisson", LAWS[name], np.random.default_rng(1)
    given = NOTHING._replace(A=A**2 if counts else A, offset=np.full(6, 0.3), **values)
    weights = np.ones((1, 3))
    if "V_prior" in values:
        a, b = values["V_prior"]
        prior = stats.gamma(a, scale=1 / b) if counts else stats.norm(a, b)
        weights = prior.ppf(stats.qmc.Sobol(3, seed=0).random(2**12))
    held = (rng.random((20, 3)) < PROBS) * rng.choice(weights, 20)
    X = law.sample(rng, held @ given.A + given.offset, given)
    X[rng.random(X.shape) < 0.2] = np.nan

    Z, joint = np.array(list(itertools.product((0, 1), repeat=3))), []
    for z in Z:
        terms = law.log_prob(X[:, None], (z * weights) @ given.A + given.offset, given)
        marginal = special.logsumexp(np.nansum(terms, -1), axis=1) - np.log(len(weights))
        joint.append(marginal + stats.bernoulli.logpmf(z, PROBS).sum())

    runs = [_explore(law.new_rows(Observed(X), given), PROBS, sweeps, i) for i in range(seeds)]
    density = special.logsumexp([run.log_density for run in runs], axis=0) - np.log(seeds)
    probs = special.softmax(joint, axis=0).T @ Z
    return density - special.logsumexp(joint, axis=0), runs[0].assignments - probs


@pytest.mark.parametrize("kind", KINDS)
def test_long_runs_reach_the_exact_answers(kind):
    density, assignments = errors(kind, 400, 2)
    assert abs(density).mean() < 0.03 and abs(density).max() < 0.15
    assert abs(assignments).mean() < 0.03


@pytest.mark.parametrize("kind", KINDS)
def test_the_errors_at_the_lengths_that_fit_uses(kind):
    density, assignments = abs(errors(kind, 8, 16)[0]).mean(), abs(errors(kind, 50, 1)[1]).mean()
    print(f"{kind}: score {density:.3f} nats, transform {assignments:.3f}")
    assert density < 0.1 and assignments < 0.05


@pytest.mark.parametrize(
    ("name", "values", "law"),
    [
        ("normal", {"dispersion": 2.0}, stats.norm(1.5, 2)),
        ("student_t", {"dispersion": 2.0, "df": 9.0}, stats.t(9, 1.5, 2)),
        ("probit", {}, stats.bernoulli(special.ndtr(1.5))),
        ("logistic", {}, stats.bernoulli(special.expit(1.5))),
        ("poisson", {}, stats.poisson(1.5)),
        ("poisson", {"dispersion": 2.0}, stats.nbinom(0.75, 1 / 3)),
    ],
)
def test_observations_match_scipy(name, values, law):
    observation, predictor = LAWS[name], np.full(40_000, 1.5)
    values = NOTHING._replace(**values)
    x = observation.sample(np.random.default_rng(0), predictor, values)
    expected = law.logpdf(x) if hasattr(law.dist, "logpdf") else law.logpmf(x)
    np.testing.assert_allclose(observation.log_prob(x, predictor, values), expected, rtol=1e-9)
    np.testing.assert_allclose(observation.mean(predictor, values), law.mean())
    np.testing.assert_allclose(observation.variance(predictor, values), law.var())
    np.testing.assert_allclose([x.mean(), x.var()], law.stats(), rtol=0.06)
