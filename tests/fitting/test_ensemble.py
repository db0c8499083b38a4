"""What the compiled iteration must not contain, if it is to be right and fast on a GPU."""

from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from numpyro_ibp import IBPGibbs
from numpyro_ibp.core import compilation
from numpyro_ibp.models import TEMPLATES
from tests import cases
from tests.fits import empty_ensemble


@pytest.mark.parametrize(
    ("model", "missing"), [("gaussian", False), *((model, True) for model in TEMPLATES)]
)
def test_no_call_to_the_host_and_no_product_at_low_precision(model, missing):
    X = 1.0 * (np.random.default_rng(0).random((60, 60) if model == "network" else (2100, 6)) < 0.5)
    X[::5, 0] = np.nan if missing else 0
    lines = empty_ensemble(model, X).lowered().as_text().splitlines()
    products = [line for line in lines if "stablehlo.dot_general" in line]
    assert products and all("[HIGHEST, HIGHEST]" in line for line in products)
    assert not any("callback" in line for line in lines)


def test_options_follow_the_device_and_the_size_and_skip_those_that_xla_lacks(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    on_cpu = jax.device_put(0.0, jax.devices("cpu")[0])
    assert not any("gpu" in name for name in compilation.options((10, 10), arguments=[on_cpu]))
    monkeypatch.setattr(compilation, "_device_of", lambda _: SimpleNamespace(platform="cpu"))
    assert compilation.options((10, 10)) != compilation.options((10**5, 10))
    few, many = (compilation.options((1000, 1000), stored=x) for x in (10**4, 10**6))
    assert few != many == compilation.options((1000, 1000))
    monkeypatch.setattr(compilation, "_device_of", lambda _: SimpleNamespace(platform="gpu"))
    small, large = compilation.options((10, 10)), compilation.options((10**5, 10))
    assert large and large.keys() < small.keys()
    monkeypatch.setitem(compilation._GRAPHS, "xla_no_such_option", 1)
    assert compilation.options((10, 10)) == small


@pytest.mark.parametrize(("chosen", "expected"), [(None, "HIGHEST"), ("high", "HIGH")])
def test_a_models_own_products_have_full_precision_unless_the_user_chooses(chosen, expected):
    X, kernel = np.eye(5), IBPGibbs(partial(cases.textbook, slots=3))
    state = jax.eval_shape(lambda key: kernel.init(key, 0, None, (X,), {}), jax.random.key(0))
    with jax.default_matmul_precision(chosen):
        text = jax.jit(lambda state: kernel.sample(state, (X,), {})).lower(state).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert any(f"[{expected}, {expected}]" in line for line in products)
    assert not any("DEFAULT" in line for line in products)
