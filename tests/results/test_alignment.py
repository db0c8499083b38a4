import numpy as np

from numpyro_ibp.results.alignment import align
from numpyro_ibp.results.draws import Chain, Draw
from tests import cases

CASE = cases.flat(0, rows=200, features=5)


def chain(seed, Z=CASE.Z, A=CASE.A, log_density=0.0):
    """Draws that shuffle the slots, flip sides, and carry a passing one-row feature."""
    rng = np.random.default_rng(seed)
    draws = []
    for _ in range(30):
        flip, order = rng.random(len(A)) < 0.5, rng.permutation(len(A) + 1)
        rows = np.column_stack([Z ^ flip, np.arange(len(Z)) == rng.integers(len(Z))])
        values = np.vstack([np.where(flip[:, None], -A, A), rng.standard_normal(A.shape[1])])
        draws.append(Draw.pack(rows[:, order], values[order], flip @ A))
    return Chain(draws, {"log_density": np.array([log_density])})


def assert_is_the_truth(features):
    order = np.argsort([np.argmax(CASE.A @ value) for value in features.values])
    seen = features.seen[order, None]
    np.testing.assert_allclose(features.values[order] / seen, CASE.A, atol=1e-5)
    np.testing.assert_array_equal(features.rows[order] / seen, CASE.Z.T)


def test_order_sides_and_passing_features_do_not_matter():
    features, agreeing = align([chain(0), chain(1)])
    assert len(agreeing) == 2
    assert_is_the_truth(features)


def test_a_chain_in_a_worse_mode_is_left_out():
    Z, A = CASE.Z.copy(), CASE.A.copy()
    Z[:, 0], A[0] = Z[:, 0] | Z[:, 1], A[0] + A[1]
    features, agreeing = align([chain(0, Z, A, log_density=-50.0), chain(1)])
    assert len(agreeing) == 1
    assert_is_the_truth(features)
