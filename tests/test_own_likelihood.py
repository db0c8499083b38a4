"""A likelihood added in one file, by public names: Gaussian data whose negative part reads as 0."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.special import log_ndtr, ndtr, ndtri
from jax.scipy.stats import norm
from scipy import stats

from numpyro_ibp import IBP, Fit, GaussianFactors, LatentGaussian, Template, fit
from tests import cases


class Rectified(dist.Distribution):
    support = dist.constraints.nonnegative
    pytree_data_fields = ("loc", "scale")

    def __init__(self, loc, scale):
        self.loc, self.scale = loc, scale
        super().__init__(jnp.shape(loc))

    def log_prob(self, x):
        return jnp.where(
            x > 0, norm.logpdf(x, self.loc, self.scale), log_ndtr(-self.loc / self.scale)
        )

    def sample(self, key, sample_shape=()):
        return jnp.maximum(dist.Normal(self.loc, self.scale).sample(key, sample_shape), 0)

    @property
    def mean(self):
        return self.loc * ndtr(self.loc / self.scale) + self.scale * norm.pdf(self.loc / self.scale)


class Censored(LatentGaussian):
    def cell(self, predictor, scale):
        return Rectified(predictor, scale)

    def latent(self, uniform, x, predictor, scale):
        below = ndtri(jnp.maximum(uniform * ndtr(-predictor / scale), 1e-37))
        return jnp.where(x > 0, x, jnp.minimum(predictor + scale * below, 0))


CENSORED = Censored()


def censored(X, prior, truncation, family=CENSORED):
    rows, columns = X.shape
    Z = numpyro.sample("Z", prior(rows, truncation))
    V = numpyro.sample("V", dist.Normal(1.0, 0.1).expand([rows, truncation]))
    A = numpyro.sample("A", dist.Normal(0.0, 1.0).expand([truncation, columns]))
    offset = numpyro.sample("offset", dist.Normal().expand([columns]))
    sigma = numpyro.sample("sigma", dist.Uniform(0.1, 2.0))
    numpyro.sample("X", family.likelihood(Z, A, weights=V, offset=offset, scale=sigma), obs=X)


TEMPLATE = Template(censored, CENSORED)
CASE = cases.flat(0, rows=301, columns=50, features=4, share=0.3)
X, HIDDEN = cases.hide(np.maximum(CASE.X, 0), 0.1)
PREDICTOR = CASE.Z @ CASE.A
SHORT = {"num_warmup": 100, "num_samples": 60, "num_chains": 1, "progress_bar": False}


def check(result):
    assert CASE.found(result.features).all() and (result.assignments.sum(0) > 1.5).sum() == 4
    assert result.noise_scale == pytest.approx(cases.NOISE, rel=0.05)
    z = PREDICTOR / cases.NOISE
    mean = PREDICTOR * stats.norm.cdf(z) + cases.NOISE * stats.norm.pdf(z)
    assert result.impute().min() >= 0 and (result.impute() - mean)[HIDDEN].std() < 0.15
    # The sampler's own sum must cover every row once, and no padding.
    terms = result.to_arviz("row").log_likelihood["X"][0, -1]
    assert result.traces["log_likelihood"][0, -1] == pytest.approx(float(terms.sum()), rel=1e-4)


def test_it_grows_predicts_and_is_saved(tmp_path):
    def crowded(rows, slots):
        return IBP(4.0, num_rows=rows, truncation=slots)

    result = fit(X, TEMPLATE, prior=crowded, **SHORT)
    check(result)
    assert result.truncation > 32
    np.testing.assert_allclose(result.predict([3], [1]), result.impute()[3, 1], rtol=1e-5)
    assert abs(result.transform(X[:40]) - result.assignments[:40]).mean() < 0.02
    truth = np.nansum(np.where(HIDDEN, 0, Rectified(PREDICTOR, 0.5).log_prob(np.nan_to_num(X))), 1)
    truth += stats.bernoulli.logpmf(CASE.Z, 0.3).sum(1)
    assert abs((result.score(X[:40]) - truth[:40]).mean()) < 1
    zeros = (result.sample_predictive(20) == 0).mean()
    assert zeros == pytest.approx((CASE.X < 0).mean(), abs=0.01)

    result.save(tmp_path / "fit")
    bare, loaded = Fit.load(tmp_path / "fit"), Fit.load(tmp_path / "fit", model=TEMPLATE)
    np.testing.assert_array_equal(bare.features, result.features)
    for ask in (bare.impute, bare.resume):
        with pytest.raises(ValueError, match="model=template"):
            ask()
    with pytest.raises(ValueError, match="template that made it"):
        Fit.load(tmp_path / "fit", model="gaussian")
    np.testing.assert_array_equal(loaded.impute(), result.impute())
    np.testing.assert_array_equal(loaded.score(X[:3]), result.score(X[:3]))
    more = loaded.resume(3, prior=crowded, progress_bar=False), result.resume(3, progress_bar=False)
    np.testing.assert_array_equal(*(each.traces["sigma"] for each in more))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("method", ["svi", "nuts"])
def test_it_runs_under_the_other_methods(method):
    result = fit(X[:120], TEMPLATE, method, truncation=8, **SHORT | {"num_warmup": 30})
    assert CASE.found(result.features).all()
    assert result.noise_scale == pytest.approx(cases.NOISE, rel=0.1)


def on_shards():
    check(fit(X, TEMPLATE, devices=3, truncation=16, **SHORT))


def test_it_runs_on_uneven_shards():
    command = [sys.executable, "-c", "from tests.test_own_likelihood import *; on_shards()"]
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu"}
    subprocess.run(command, env=variables, cwd=Path(__file__).parents[1], check=True, timeout=600)


class Positive(LatentGaussian):
    def cell(self, predictor, scale):
        return dist.LogNormal(predictor, scale)

    def latent(self, uniform, x, predictor, scale):
        return jnp.log(x)


def test_a_law_whose_support_lacks_zero_takes_missing_cells():
    family, data = Positive(), np.where(HIDDEN, np.nan, np.exp(CASE.X))
    template = Template(partial(censored, family=family), family)
    result = fit(data, template, truncation=16, **SHORT)
    ratio = result.impute() / np.exp(PREDICTOR + cases.NOISE**2 / 2)
    assert np.median(ratio) == pytest.approx(1, abs=0.03)
    assert np.isfinite(result.score(data[:3])).all()
    with pytest.raises(ValueError, match=r"X is 0\.0 in row 0, column 0. The law's support"):
        fit(np.zeros((2, 2)), template)


def plain(X, prior, truncation, scale=lambda X: 1.0, observe=lambda X: X):
    Z = numpyro.sample("Z", prior(len(X), truncation))
    A = numpyro.sample("A", dist.Normal(0, scale(X)).expand([truncation, X.shape[1]]))
    offset = numpyro.sample("b", dist.Normal().expand(X.shape[1:]))
    sigma = numpyro.sample("sigma", dist.HalfNormal())
    numpyro.sample("X", GaussianFactors(Z, A, sigma, offset=offset), obs=observe(X))


def test_a_second_gaussian_template_even_of_the_same_name_leaves_ours_alone(tmp_path):
    def gaussian(X, prior, truncation):
        plain(X, prior, truncation)

    case = cases.blocks(0)
    for _ in range(2):  # as when a notebook's cell is run again
        template = Template(gaussian, "gaussian", scaling="standard")
    own, ours = (fit(100 * case.X + 7, model, **SHORT) for model in (template, "gaussian"))
    for result, sites in ((own, "sigma"), (ours, "noise_scale")):
        assert case.found(result.features).all() and sites in result.traces
        assert result.noise_scale == pytest.approx(100 * cases.NOISE, rel=0.05)
    own.save(tmp_path / "fit")
    np.testing.assert_array_equal(Fit.load(tmp_path / "fit").impute(), own.impute())
    with pytest.raises(ValueError, match="model=template"):
        Fit.load(tmp_path / "fit").resume()


@pytest.mark.parametrize(
    ("model", "family", "message"),
    [
        (partial(plain, scale=lambda X: X.std()), "gaussian", r"\['A'\] depend on the data"),
        (partial(plain, scale=lambda X: np.asarray(X).std()), "gaussian", "reads X's values"),
        (partial(plain, observe=lambda X: 2 * X), "gaussian", "observes something else"),
        (plain, "weighted", "likelihood of the template's family"),
        (censored, Censored(), "likelihood of the template's family"),
        (censored, Censored, "family must be an instance"),
    ],
)
def test_a_template_that_fit_would_get_wrong_is_refused(model, family, message):
    with pytest.raises(ValueError, match=message):
        fit(np.eye(4), Template(model, family))
