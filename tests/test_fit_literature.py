"""`fit` with the methods that cover only the Gaussian template."""

import numpy as np
import pytest

from numpyro_ibp import IBP, Fit, fit
from tests import cases

slow = pytest.mark.slow
METHODS = ["collapsed", "slice", "variational", "map", "ep"]
BLOCKS = cases.blocks(0)


def run(X, method, **options):
    return fit(X, method=method, progress_bar=False, **{"num_chains": 1} | options)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("variational", {}),
        *(pytest.param(method, {}, marks=slow) for method in ("collapsed", "map", "ep")),
        pytest.param("slice", {"num_samples": 2000}, marks=slow),  # as its four chains have in all
        ("variational", {"batch_size": 20, "prior": "stick_breaking"}),
        pytest.param("map", {"beam_width": 1, "prior": "three_parameter"}, marks=slow),
        pytest.param("ep", {"power": 1, "prior": "finite"}, marks=slow),
    ],
)
def test_blocks_with_missing_cells_in_other_units(method, options, tmp_path):
    X, hidden = cases.hide(BLOCKS.X)
    result = run(1000 * X - 5000, method, **options)
    assert BLOCKS.found(result.features).all() and result.diagnostics().ok
    assert abs(result.noise_scale / 1000 / cases.NOISE - 1) < 0.05
    truth = BLOCKS.Z @ BLOCKS.A
    error = ((result.impute() + 5000) / 1000 - truth)[hidden]
    # The exact posterior reaches 0.48. One mode, or one Z, cannot average as well.
    assert error.std() < (0.5 if method in METHODS[:2] else 0.6) * (truth - truth.mean(0)).std()
    result.save(tmp_path / "fit")
    np.testing.assert_array_equal(Fit.load(tmp_path / "fit").transform(X), result.transform(X))


@slow
def test_nonnegative_features_keep_their_sign_though_most_rows_hold_them():
    case = cases.flat(0, rows=200, columns=30, features=3, share=0.7, shape=lambda A: A.clip(0))
    result = run(case.X, "ep", nonnegative=True)
    assert case.found(result.features).all() and result.num_features == 3
    assert result.features.min() >= 0 and result.assignments.mean() > 0.6


@slow
@pytest.mark.filterwarnings("ignore:The fit has collapsed", "ignore:The noise has collapsed")
@pytest.mark.parametrize("method", METHODS)
def test_faint_noise_pure_noise_and_constant_data(method):
    case = cases.flat(0, rows=200, columns=30, features=3)
    noise = case.X - case.Z @ case.A
    result = run(case.Z @ case.A + 0.01 * noise, method)
    assert result.num_features == 3 and abs(result.noise_scale / 0.005 - 1) < 0.05
    assert run(noise, method).num_features == 0
    np.testing.assert_allclose(run(0 * noise + 3, method).impute(), 3, atol=1e-3)


@slow
@pytest.mark.parametrize("method", ["slice", "map"])
def test_the_truncation_grows_or_warns(method):
    def crowded(rows, slots):
        return IBP(6.0, num_rows=rows, truncation=slots)

    assert run(BLOCKS.X, method, prior=crowded, num_samples=50).truncation > 32
    with pytest.warns(UserWarning, match="Raise truncation"):
        run(BLOCKS.X, method, prior=crowded, num_samples=50, truncation=8)


@pytest.mark.parametrize(
    ("method", "options", "error", "message"),
    [
        *((method, {"model": "poisson"}, ValueError, "covers only") for method in METHODS),
        ("collapsed", {"prior": "stick_breaking"}, ValueError, "needs a prior among"),
        ("slice", {"prior": "finite"}, ValueError, "needs a prior among"),
        ("variational", {"prior": "three_parameter"}, ValueError, "no discount"),
        ("variational", {"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ("map", {"beam_width": 2.5}, TypeError, "beam_width must be an integer"),
        ("ep", {"power": 0}, ValueError, "power must be in"),
        ("ep", {"nonnegative": "yes"}, TypeError, "nonnegative must be True or False"),
        ("gibbs", {"beam_width": 3}, TypeError, "no argument 'beam_width'"),
    ],
)
def test_what_is_out_of_reach_is_refused(method, options, error, message):
    with pytest.raises(error, match=message):
        run(BLOCKS.X, method, **options)
