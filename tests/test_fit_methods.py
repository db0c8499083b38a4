"""`fit` with `method="nuts"` and `"svi"`."""

import numpy as np
import pytest

from numpyro_ibp import IBP, BernoulliProcess, Fit, fit
from tests import cases

slow = pytest.mark.slow
methods = pytest.mark.parametrize("method", ["nuts", "svi"])
BLOCKS = cases.blocks(0)


def run(X, method, **options):
    return fit(X, method=method, progress_bar=False, **options)


@pytest.mark.slow
@methods
def test_blocks_with_missing_cells_in_other_units(method):
    X, hidden = cases.hide(BLOCKS.X)
    chains = 4 if method == "nuts" else 1  # a chain of NUTS stays near one Z
    result = run(1000 * X - 5000, method, truncation=24, num_chains=chains)
    assert isinstance(result, Fit) and BLOCKS.found(result.features).all()
    assert result.assignments.shape == (100, result.num_features)
    assert abs(result.noise_scale / 1000 / cases.NOISE - 1) < 0.05
    truth = BLOCKS.Z @ BLOCKS.A
    error = ((result.impute() + 5000) / 1000 - truth)[hidden]
    assert error.std() < 1.15 * (run(X, "gibbs", num_chains=1).impute() - truth)[hidden].std()


def fixed_weights(rows, slots):
    return BernoulliProcess(0.6 ** np.arange(1, slots + 1), num_rows=rows)


@slow
@methods
@pytest.mark.parametrize(
    "prior", ["two_parameter", "three_parameter", "stick_breaking", "finite", fixed_weights]
)
def test_each_prior(method, prior):
    result = run(BLOCKS.X, method, prior=prior)
    assert BLOCKS.found(result.features).all()
    assert abs(result.noise_scale / cases.NOISE - 1) < 0.05


@slow
@methods
def test_faint_noise_is_measured(method):
    case = cases.flat(0, rows=200, columns=30, features=3)
    X = case.Z @ case.A + 0.01 * (case.X - case.Z @ case.A)
    result = run(X, method, num_chains=1)
    assert result.num_features == 3
    assert abs(result.noise_scale / (0.01 * cases.NOISE) - 1) < 0.05


@slow
@methods
def test_pure_noise_has_no_features_and_the_seed_fixes_the_result(method):
    X = np.random.default_rng(0).standard_normal((60, 10))
    first, second = (run(X, method, num_chains=1) for _ in range(2))
    assert first.num_features == 0
    np.testing.assert_array_equal(first.impute(), second.impute())


@slow
@methods
def test_the_truncation_grows_or_warns(method):
    def crowded(rows, slots):
        return IBP(6.0, num_rows=rows, truncation=slots)

    options = {"prior": crowded, "num_chains": 1, "num_samples": 10}
    assert run(BLOCKS.X, method, **options).truncation == 48
    with pytest.warns(UserWarning, match="Raise truncation"):
        run(BLOCKS.X, method, truncation=8, **options)
