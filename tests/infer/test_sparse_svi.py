"""SVI on sparse data costs what the stored cells cost."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from scipy import sparse

from numpyro_ibp import IBP_ELBO, AutoIBP, models
from numpyro_ibp.infer.guide_layout import label, site_kinds
from numpyro_ibp.infer.guide_start import parameters_at
from numpyro_ibp.tracing.program import Program
from numpyro_ibp.tracing.sites import free_shape, neutral_value

ROWS, COLUMNS = 61, 83
_rng = np.random.default_rng(0)
DENSE = _rng.integers(1, 5, (ROWS, COLUMNS)) * (_rng.random((ROWS, COLUMNS)) < 0.06) * 1.0


@pytest.mark.parametrize(
    ("name", "absent"), [("ratings", np.nan), pytest.param("poisson", 0, marks=pytest.mark.slow)]
)
def test_the_gradient_is_that_of_the_dense_matrix_but_needs_no_array_of_its_shape(name, absent):
    model = partial(getattr(models, name), truncation=3)
    program = Program(model, (sparse.csr_array(DENSE),), {})
    kinds = site_kinds(program)

    @jax.jit
    def start(key):
        trace = program.trace(
            {}, lambda x: neutral_value(x, jax.random.uniform(key, free_shape(x)))
        )
        return parameters_at(trace, kinds, [], 0.1)

    found = start(jax.random.key(0)).items()
    params = {label(k, "auto", role): x for k, own in found for role, x in own.items()}

    def gradient(X):
        guide = AutoIBP(model)
        slope = jax.grad(lambda x: IBP_ELBO().loss(jax.random.key(0), x, model, guide, X))
        lowered = jax.jit(slope).lower(params)
        whole = re.search(f"{ROWS}x{COLUMNS}|{COLUMNS}x{ROWS}", lowered.as_text())
        return lowered.compile()(params), bool(whole)

    found, whole = gradient(sparse.csr_array(DENSE))
    expected, dense_is_whole = gradient(np.where(DENSE > 0, DENSE, absent))
    assert dense_is_whole and not whole
    for key, x in expected.items():
        np.testing.assert_allclose(found[key], x, atol=1e-3 * abs(x).max(), err_msg=key)
