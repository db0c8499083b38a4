"""Coordinate ascent with a prior on each side."""

import numpy as np
import pytest
from scipy import sparse

from numpyro_ibp.search import factorisations
from numpyro_ibp.search.factorisations import FACTORS, PARTS, SIGNED_PARTS
from numpyro_ibp.search.spectral import cosines
from tests import cases, planted

KINDS = {
    "parts": (PARTS, planted.parts),
    "signed": (SIGNED_PARTS, lambda seed: planted.parts(seed, signs=(1, -1))),
    "factors": (FACTORS, lambda seed: planted.survey(seed)[0]),
}


@pytest.mark.parametrize("missing", [0, 0.2])
@pytest.mark.parametrize("name", KINDS)
def test_it_finds_the_features_and_their_number(name, missing):
    kind, make = KINDS[name]
    case = make(0)
    fit = kind.search(np.random.default_rng(0), cases.hide(case.X, missing)[0] + 1e4, 24)[1]
    assert len(fit.gains) == len(case.A)
    assert case._replace(Z=np.ones((10, len(case.A)))).found(fit.columns.mean).all()


@pytest.mark.parametrize("name", KINDS)
def test_noise_has_no_features(name):
    rng = np.random.default_rng(0)
    assert not len(KINDS[name][0].search(rng, rng.normal(size=(300, 40)), 24)[1].gains)


def test_a_sparse_matrix_gives_what_its_dense_copy_does():
    X = cases.hide((planted.parts(0).X - 3).clip(0), 0.02)[0]
    fits = [PARTS.cold(np.random.default_rng(0), x, 6) for x in (X, sparse.csr_array(X))]
    assert cosines(*(x.columns.mean for x in fits)).max(1).min() > 0.999


def test_a_feature_in_two_pieces_is_merged():
    case = planted.parts(0)
    W = np.vstack([case.Z.T, case.Z[:, 0]]) * 1.0
    W[0, ::2] = W[-1, 1::2] = 0
    fit = PARTS.at(case.X, W, np.vstack([case.A, case.A[0]])).climbed(20, deaths=False)
    assert len(fit.merged().gains) == len(case.A)


def test_rows_beyond_the_sample_get_their_weights():
    case = planted.parts(0, rows=4200, columns=260, features=3)
    start = factorisations.find_parts(np.random.default_rng(0), case.X, PARTS, 8)
    assert np.corrcoef(case.Z.T, start.Z.T)[:3, 3:].max(1).min() > 0.97
