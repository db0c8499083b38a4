"""The search that needs only the model's density, and the starts of models from the literature."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, SVI

from numpyro_ibp import IBP, IBP_ELBO, AutoIBP, Fit, IBPGibbs, models
from numpyro_ibp.infer.guide_start import starter
from numpyro_ibp.plans.starts import can_call_back, compiled
from numpyro_ibp.search.scores import cauchy_rotation
from numpyro_ibp.tracing.program import Program
from tests import literature

KEY = jax.random.key(0)
QUICK = ("records", "covariance", "similarities", "causes")


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[] if x in QUICK else pytest.mark.slow) for x in literature.MODELS],
)
def test_the_start_has_the_planted_features(name):
    case = literature.planted(name, 0)
    program = Program(literature.MODELS[name], case.args, {})
    found = compiled(program, starter(program, ()))(KEY, {})
    assert case.found(found["Z"] * found.get("V", 1)).all()
    assert (found["Z"].sum(0) > 1).sum() <= literature.FEATURES + 1


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gibbs", "svi"])
@pytest.mark.parametrize("name", ["records", "skills", "covariance", "autoregression"])
def test_from_a_cold_start_to_a_fit(name, method):
    model, case = literature.MODELS[name], literature.planted(name, 0)
    if method == "gibbs":
        mcmc = MCMC(IBPGibbs(model), num_warmup=100, num_samples=100, progress_bar=False)
        mcmc.run(KEY, *case.args)
        result = Fit.from_mcmc(mcmc, *case.args)
    else:
        svi = SVI(model, guide := AutoIBP(model), numpyro.optim.Adam(0.01), IBP_ELBO())
        params = svi.run(KEY, 500, *case.args, progress_bar=False).params
        result = Fit.from_svi(guide, params, *case.args)
    assert case.solved(result) and result.variance_explained().sum() > 0.4
    assert case.solved(result.stable()) and not result.check()


@pytest.mark.parametrize(
    ("name", "plan", "search"),
    [
        ("records", "row-parallel", "scores"),
        ("autoregression", "row-parallel", "scores"),
        ("causes", "row-parallel", "density alone"),
        ("covariance", "entry-by-entry", "density alone"),
    ],
)
def test_explain_names_the_plan_and_the_search(name, plan, search):
    found = IBPGibbs(literature.MODELS[name]).explain(*literature.planted(name, 0).args)
    assert found.name == plan and search in found.search and found.search in str(found)
    assert ("entry by entry" in found.reason) == (plan == "entry-by-entry")


def test_a_model_may_use_its_matrix_as_an_index():
    Z = np.random.default_rng(0).random((20, 2)) < 0.4

    def model():
        held = numpyro.sample("Z", IBP(1.0, num_rows=20, truncation=2))
        numpyro.sample("X", dist.Normal(jnp.array([-1.0, 2.0])[held], 0.3), obs=3 * Z - 1.0)

    np.testing.assert_array_equal(IBPGibbs(model).init(KEY, 0, None, (), {}).z["Z"], Z)


def test_an_empty_start_is_not_silent():
    def model():
        held = numpyro.sample("Z", IBP(1.0, num_rows=5, truncation=2))
        numpyro.sample("X", dist.Normal(held.sum(1), 0.1), obs=np.zeros(5))

    with pytest.warns(UserWarning, match=r"found no feature for \['Z'\]"):
        IBPGibbs(model).init(KEY, 0, None, (), {})


def test_the_rotation_finds_sparse_columns_that_overlap():
    case = literature.planted("covariance", 0)
    W = case.held @ np.linalg.qr(np.random.default_rng(0).normal(size=(4, 4)))[0]
    assert (abs(W) > 0.1).sum() > 1.5 * np.count_nonzero(case.held)
    assert (abs(W @ cauchy_rotation(W)) > 0.1).sum() == np.count_nonzero(case.held)


@pytest.fixture
def no_cpu(monkeypatch):
    """As under JAX_PLATFORMS=cuda, where every callback fails."""

    def refuse(*args, **kwargs):
        raise RuntimeError("Unknown backend cpu")

    monkeypatch.setattr(jax, "local_devices", refuse)
    monkeypatch.setattr(jax, "pure_callback", refuse)
    monkeypatch.setattr(jax.debug, "callback", refuse)
    can_call_back.cache_clear()
    yield
    can_call_back.cache_clear()


@pytest.mark.parametrize(
    "name",
    ["similarities", *(pytest.param(x, marks=pytest.mark.slow) for x in ("records", "template"))],
)
def test_no_search_needs_a_cpu_device(name, no_cpu):
    case = literature.planted("collapsed" if name == "template" else name, 0)
    kernel = IBPGibbs(literature.MODELS.get(name, models.gaussian))
    state = kernel.init(KEY, 0, None, case.args, {})
    assert case.found(state.z["Z"]).all()
    jax.eval_shape(lambda: kernel.sample(state, case.args, {}))
    with pytest.raises(ValueError, match="JAX_PLATFORMS=cuda,cpu"):
        jax.eval_shape(lambda key: kernel.init(key, 0, None, case.args, {}), KEY)
