import numpy as np
import pytest

from numpyro_ibp.search.splitting import split_bundles
from numpyro_ibp.search.start import Start
from tests import cases


def one_feature_for_two(angle, missing):
    """Half of the rows hold one direction and half another. The start has only their mean."""
    rng = np.random.default_rng(0)
    basis = 8 * np.linalg.qr(rng.standard_normal((30, 2)))[0].T
    A = np.cos(angle) * basis[0] + np.sin(angle) * np.outer([1, -1], basis[1])
    side, V = rng.integers(2, size=2000), rng.standard_normal((2000, 1))
    X = V * A[side] + cases.NOISE * rng.standard_normal((2000, 30))
    X[rng.random(X.shape) < missing] = np.nan
    start = Start(V != 0, A.mean(0)[None], 0.0, V, noise_scale=cases.NOISE)
    return A, lambda most: split_bundles(rng, X, start, most).A


@pytest.mark.parametrize("missing", [0, 0.2])
def test_a_bundle_is_split_into_its_features(missing):
    A, split = one_feature_for_two(0.4, missing)
    assert len(split(1)) == 1
    found = split(2)
    cosines = A @ found.T / np.outer(*(np.linalg.norm(x, axis=1) for x in (A, found)))
    assert cosines.max(1).min() > 0.99


@pytest.mark.parametrize("missing", [0, 0.2])
def test_a_single_feature_is_left_whole(missing):
    assert len(one_feature_for_two(0, missing)[1](8)) == 1
