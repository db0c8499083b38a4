import jax
import numpy as np
import pytest
from scipy import stats

from numpyro_ibp import choose_truncation, predict_next_row, sample_buffet
from tests import oracles


@pytest.mark.parametrize("point", [(0.7, 1.0, 0.0), (0.8, 2.0, 0.3), (1.0, 0.0, 0.5)])
def test_draws_follow_the_law_of_the_classes(point):
    alpha, beta, discount = point
    Z, num_features = sample_buffet(
        jax.random.key(0), np.full(20_000, alpha), beta, discount=discount, num_rows=3, truncation=3
    )
    Z, num_features = np.asarray(Z), np.asarray(num_features)
    assert Z.dtype == np.int32
    np.testing.assert_array_equal(Z.any(-2), np.arange(3) < num_features[:, None])

    classes = oracles.buffet_classes(3, 3, *point)
    index = {key: i for i, key in enumerate(classes)}
    found = [index[oracles.patterns(matrix)] for matrix in Z]
    outcomes = np.where(num_features > 3, len(classes), found)
    oracles.assert_frequencies(outcomes, [*classes.values(), 1 - sum(classes.values())])
    rate = float(oracles.feature_rate(3, *point))
    oracles.assert_frequencies(num_features, stats.poisson.pmf(np.arange(40), rate))


def test_the_default_truncation_holds_the_features_in_order_of_appearance():
    Z, num_features = sample_buffet(jax.random.key(1), 5.0, num_rows=40)
    assert Z.shape == (40, choose_truncation(5.0, num_rows=40))
    features = np.asarray(Z)[:, : int(num_features)]
    assert features.any(0).all() and features.sum() == Z.sum()
    assert (np.diff(features.argmax(0)) >= 0).all()


def test_the_next_row_is_a_ratio_of_class_probabilities():
    point = alpha, beta, discount = 1.5, 2.0, 0.25
    Z = np.array([[1, 0, 1], [1, 0, 0]])
    probs, rate = map(np.asarray, predict_next_row(Z, alpha, beta, discount=discount))
    assert probs[1] == 0
    before = oracles.buffet_classes(2, 4, *point)[oracles.patterns(Z)]
    after = oracles.buffet_classes(3, 4, *point)
    for first, last, new in np.ndindex(2, 2, 3):
        slots = [(1, 1, first), (1, 0, last)] + [(0, 0, 1)] * new
        predicted = stats.bernoulli.pmf([first, 0, last], probs).prod()
        predicted *= stats.poisson.pmf(new, rate)
        assert predicted == pytest.approx(after[tuple(slots)] / before, rel=1e-5)


def test_the_next_row_broadcasts():
    probs, rate = predict_next_row(np.ones((4, 1, 3, 2)), np.array([1.0, 2.0]))
    np.testing.assert_allclose(probs, np.full((4, 2, 2), 0.75))
    np.testing.assert_allclose(rate, [[0.25, 0.5]] * 4, rtol=1e-6)
