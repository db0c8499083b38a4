import jax
import numpy as np
import pytest

from numpyro_ibp import left_order, left_ordered_log_prob
from tests import oracles


def as_matrices(classes, num_rows, truncation):
    empty = [(0,) * num_rows] * truncation
    return np.array([[*slots, *empty][:truncation] for slots in classes]).swapaxes(-1, -2)


@pytest.mark.parametrize(("num_rows", "dtype"), [(1, np.int32), (11, bool), (300, np.float32)])
def test_left_order_sorts_slots_as_binary_numbers(num_rows, dtype):
    # Sparse, so that many slots agree on their first rows.
    Z = (np.random.default_rng(0).random((5, num_rows, 12)) < 0.7 / num_rows).astype(dtype)
    ordered = left_order(Z)
    assert ordered.dtype == dtype
    np.testing.assert_array_equal(ordered, as_matrices(map(oracles.patterns, Z), num_rows, 12))


@pytest.mark.parametrize("point", [(0.7, 1.0, 0.0), (1.5, 3.0, 0.0), (1.5, -0.2, 0.6)])
def test_classes_match_the_buffet_process(point):
    alpha, beta, discount = point
    classes = oracles.buffet_classes(4, 4, *point)
    Z = as_matrices(classes, 4, 6)[..., [3, 5, 0, 2, 4, 1]]
    log_probs = left_ordered_log_prob(Z, alpha, beta, discount=discount)
    np.testing.assert_allclose(log_probs, np.log(list(classes.values())), rtol=2e-6)


def test_classes_of_at_most_four_features_sum_to_the_known_value():
    Z = as_matrices(oracles.buffet_classes(4, 4, 0.7), 4, 4)
    with jax.enable_x64(True):
        total = np.exp(left_ordered_log_prob(Z, 0.7)).sum()
    assert total == pytest.approx(0.98331765, abs=5e-9)


def test_a_matrix_with_no_slots_is_the_empty_class():
    assert left_ordered_log_prob(np.zeros((2, 0)), 2.0) == pytest.approx(-3.0)


def test_bad_matrices():
    with pytest.raises(ValueError, match="Z must have shape"):
        left_order(np.ones(3))
    with pytest.raises(ValueError, match="Z must be all zeros and ones, but got 2"):
        left_ordered_log_prob(np.array([[2]]), 1.0)
    assert jax.jit(left_ordered_log_prob)(np.array([[2]]), 1.0) == -np.inf
