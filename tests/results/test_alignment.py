"""Alignment and diagnostics, on chains that are built to differ in known ways."""

import numpy as np
import pytest
from numpyro.diagnostics import effective_sample_size

from numpyro_ibp import Fit
from numpyro_ibp.data.observed import Observed, Units
from numpyro_ibp.data.tables import Labels
from numpyro_ibp.families import GAUSSIAN
from numpyro_ibp.families.law import Description
from numpyro_ibp.results.alignment import Form, align
from numpyro_ibp.results.draws import Chain, Draw
from numpyro_ibp.results.posterior import Posterior
from tests import cases

CASE = cases.flat(0, rows=200, features=5)
FORM = Form(GAUSSIAN, complement=True)


def chain(seed, Z=CASE.Z, A=CASE.A, level=0.0):
    """Draws that shuffle the slots, flip sides, and carry a passing one-row feature."""
    rng = np.random.default_rng(seed)
    draws = []
    for i in range(30):
        flip, order = rng.random(len(A)) < 0.5, rng.permutation(len(A) + 1)
        rows = np.column_stack([Z ^ flip, np.arange(len(Z)) == rng.integers(len(Z))])[:, order]
        values = np.vstack([np.where(flip[:, None], -A, A), rng.standard_normal(A.shape[1])])
        found = Description(values[order], flip @ A, rows.sum(0), rows.mean(0), 0, 0, 0)
        draws.append(Draw.pack(rows, None, found._replace(dispersion=cases.NOISE), i))
    noise = level + rng.standard_normal(300)
    constants = {"num_features": np.full(300, len(A) + 1), "tail_mass": np.zeros(300)}
    return Chain(draws, {"log_density": noise, "log_likelihood": noise} | constants)


def fit_of(*chains, case=CASE):
    alignment = align(list(chains), FORM)
    data = Observed(case.X), Units(), Labels()
    return Fit(Posterior(FORM, *data, chains, alignment, 32, len(case.X)))


def assert_is_the_truth(result, case=CASE):
    order = np.argsort([np.argmax(case.A @ value) for value in result.features])
    np.testing.assert_allclose(result.features[order], case.A, atol=1e-5)
    np.testing.assert_array_equal(result.best_assignments()[:, order], case.Z)
    np.testing.assert_allclose(result.offset, 0, atol=0.01)


@pytest.mark.parametrize("rows", [200, 9000], ids=["whole rows", "sketched rows"])
def test_order_sides_and_passing_features_do_not_matter(rows):
    case = cases.flat(0, rows=rows, features=5)
    result = fit_of(*(chain(seed, case.Z, case.A) for seed in range(2)), case=case)
    assert result.diagnostics().ok and result.diagnostics().agreeing_chains == [0, 1]
    assert_is_the_truth(result, case)
    np.testing.assert_array_equal(result.existence, 1)
    assert result.num_features_posterior()[6] == 1


def test_a_chain_in_another_mode_fails_and_is_left_out():
    Z, A = CASE.Z.copy(), CASE.A.copy()
    Z[:, 0], A[0] = Z[:, 0] | Z[:, 1], A[0] + A[1]
    # Its density is so close that R-hat alone would pass it.
    result = fit_of(chain(0, Z, A, level=-0.3), chain(1))
    found = result.diagnostics()
    assert found.agreeing_chains == [1] and found.r_hat["log_likelihood"] < 1.1
    assert not found.ok and "The chains disagree: 1 of 2" in str(found)
    assert_is_the_truth(result)


def test_chains_with_the_same_features_can_still_be_unmixed():
    found = fit_of(chain(0), chain(1, level=3.0)).diagnostics()
    assert len(found.agreeing_chains) == 2 and found.r_hat["log_likelihood"] > 1.5
    assert "have not mixed" in found.problems[0]


@pytest.mark.parametrize("frozen", [[0], [1], [0, 1]])
@pytest.mark.parametrize("name", ["log_likelihood", "alpha"])
def test_a_frozen_chain_does_not_look_perfect(name, frozen):
    """It stands at the centre of the others, where the plain R-hat cannot see it."""
    chains = [chain(0), chain(1)]
    for c, each in enumerate(chains):
        each.traces[name] = each.traces["log_density"] * (c not in frozen)
    found = fit_of(*chains).diagnostics()
    assert found.r_hat[name] == np.inf and np.isnan(found.ess[name])
    assert len(found.problems) == 1 and f"frozen: it never changed ['{name}']" in found.problems[0]


def test_a_count_that_never_changes_has_no_figures_and_is_no_problem():
    found = fit_of(chain(0), chain(1)).diagnostics()
    assert np.isnan([found.r_hat["num_features"], found.ess["num_features"]]).all() and found.ok


def test_a_sample_size_that_cannot_be_estimated_is_not_the_full_count():
    values, whole = np.array([0, 1, np.nan, 2, 3, 1]), chain(0)
    with np.errstate(invalid="ignore"):
        assert not effective_sample_size(values[None]) > 0
    traces = {name: x[:6] for name, x in whole.traces.items()} | {"alpha": values}
    assert np.isnan(fit_of(whole._replace(traces=traces)).diagnostics().ess["alpha"])


def test_existence_is_the_share_of_draws_that_have_a_feature():
    whole, less = chain(0), chain(0, CASE.Z[:, 1:], CASE.A[1:])
    for lacking, count in ((9, 5), (18, 4)):
        result = fit_of(whole._replace(draws=whole.draws[lacking:] + less.draws[:lacking]))
        assert result.num_features == count
        assert result.existence.min() == pytest.approx(0.7 if count == 5 else 1)
