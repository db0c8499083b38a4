import jax
import numpy as np
import pytest

from numpyro_ibp import CollapsedGaussian
from tests import cases
from tests.linear_gaussian import log_likelihood
from tests.oracles import assert_mean

CASE = cases.flat(0, rows=30, columns=4, features=3, share=0.4)
Z = np.column_stack([CASE.Z, CASE.Z[:, 0], np.zeros(30)]).astype(np.int32)  # a twin and a spare
HIDDEN = cases.hide(CASE.X)[0] + [0, 0, 0, np.nan]


@pytest.mark.parametrize("X", [CASE.X, HIDDEN])
@pytest.mark.parametrize("noise", [0.5, 1e-3])
def test_density_is_that_of_the_columns(X, noise):
    X = CASE.Z @ CASE.A + 2 * noise * (X - CASE.Z @ CASE.A)
    found = CollapsedGaussian(Z, noise, 1.3).log_prob(X)
    np.testing.assert_allclose(found, log_likelihood(Z, X, noise, 1.3), atol=0.02)


def test_gradient_with_traced_missing_cells():
    slope = jax.jit(jax.grad(lambda s, X: CollapsedGaussian(Z, s, 1.3).log_prob(X)))(0.4, HIDDEN)
    up, down = (log_likelihood(Z, HIDDEN, 0.4 + h, 1.3) for h in (1e-6, -1e-6))
    np.testing.assert_allclose(slope, (up - down) / 2e-6, rtol=1e-3)


def test_batches_and_draws():
    pair = np.stack([Z[:4], 1 - Z[:4]])
    law = CollapsedGaussian(pair, np.array([0.5, 2.0]), 1.3, num_columns=2)
    draws = np.asarray(law.sample(jax.random.key(0), (20_000,)))
    expected = 1.3**2 * pair @ pair.mT + np.array([0.25, 4])[:, None, None] * np.eye(4)
    assert_mean(draws @ draws.mT / 2, expected)
    np.testing.assert_allclose(law.variance[..., 0], expected.diagonal(0, 1, 2), rtol=1e-6)
    found = law.log_prob(draws[:3])
    assert found.shape == (3, 2)
    np.testing.assert_allclose(found[2, 1], log_likelihood(pair[1], draws[2, 1], 2, 1.3), 1e-5)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: CollapsedGaussian(Z, 0.0, 1.0), "noise_scale must be positive"),
        (lambda: CollapsedGaussian(Z, 1.0, np.ones(4)), "feature_scale must be one number"),
        (lambda: CollapsedGaussian(Z[0], 1.0, 1.0), "Z must have shape"),
        (lambda: CollapsedGaussian(Z, 1.0, 1.0).log_prob(CASE.X.T), "a row for each row of Z"),
        (lambda: CollapsedGaussian(Z, 1.0, 1.0).sample(jax.random.key(0)), "pass num_columns"),
    ],
)
def test_bad_arguments(use, message):
    with pytest.raises(ValueError, match=message):
        use()
