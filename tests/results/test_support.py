"""The arithmetic of support, on built fits."""

import numpy as np
import pytest

from numpyro_ibp import Fit
from numpyro_ibp.results import support
from numpyro_ibp.results.support import Found
from tests.fits import fitted


def test_a_match_needs_the_same_rows_and_takes_the_features_side():
    rng = np.random.default_rng(0)
    whole = Found(rng.normal(size=(3, 20)), rng.normal(size=(60, 3)))
    other = Found(-2 * whole.features[::-1], -whole.weights[:, ::-1])
    other.weights[:, 0] = rng.normal(size=60)
    other.weights[0, 1] *= 1000  # one wild row must not part the second pair
    unit = whole.features / np.linalg.norm(whole.features, axis=1, keepdims=True)
    np.testing.assert_allclose(support.matches(whole, other), unit * [[1], [1], [0]])
    assert not support.matches(whole, Found(np.zeros((0, 20)), np.zeros((60, 0)))).any()


@pytest.mark.parametrize("noise", [0.2, 0.5, 0.8])
def test_the_score_is_the_cosine_with_a_new_sample(noise):
    rng = np.random.default_rng(0)
    first, second, *new = rng.normal(size=4000) + noise * rng.normal(size=(4, 1, 4000))
    halves = np.array([x / np.linalg.norm(x) for x in (first, second)])
    expected = np.corrcoef(first + second, sum(new))[0, 1]
    np.testing.assert_allclose(support.scores(first + second, halves), expected, atol=0.015)


def test_a_failed_split_is_forgiven_but_not_a_feature_of_two_rows():
    scores = np.array([[1, 1, 1], [1, 0, 1], [1, 0, 1], [0, 0, 1]])
    found = support.from_scores(support.best(scores), np.array([50, 50, 2]))
    np.testing.assert_allclose(found, [1, 0, support.STABLE])


def test_a_consensus_follows_its_features_through_stable_and_a_file(tmp_path):
    plain = fitted("gaussian")[1]
    posterior, mean = plain._posterior, plain._summary.parameters.A
    values = mean + np.random.default_rng(0).normal(0, 0.2, mean.shape)
    tested = posterior.alignment._replace(support=np.array([0.1, 0.9, 0.6, 1]), consensus=values)
    result = Fit(posterior._replace(alignment=tested))
    np.testing.assert_allclose(result.features, values * posterior.units.scale)
    lower, upper = result.feature_interval()
    assert (lower <= result.features).all() and (result.features <= upper).all()

    result.stable().stable(0.7).save(tmp_path / "fit")
    loaded = Fit.load(tmp_path / "fit")
    np.testing.assert_array_equal(loaded.features, result.features[[1, 3]])
    np.testing.assert_allclose(loaded.variance_explained(), result.variance_explained()[[1, 3]])
    np.testing.assert_array_equal(loaded.impute(), plain.impute())
