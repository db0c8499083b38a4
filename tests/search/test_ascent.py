"""Coordinate ascent with a prior on each side."""

import numpy as np
import pytest
from scipy import sparse, special, stats

from numpyro_ibp.search import factorisations, sides
from numpyro_ibp.search.ascent import Ascent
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


@pytest.mark.parametrize("missing", [0, 0.5])
def test_the_bound_rises_and_is_its_expectation_over_the_observed_cells(missing):
    case, rng = cases.flat(0, rows=40, columns=6, features=2, share=0.4), np.random.default_rng(0)
    X = cases.hide(case.X, missing)[0]
    fit = Ascent(X, sides.Indicator(rng.random((2, 40))), sides.Dense(case.A / 2), pooled=1.0)
    fit.discount_missing_cells()
    bounds = [fit.climbed(1, deaths=False).value for _ in range(300)]
    assert np.diff(bounds).min() > -0.02 and bounds[-1] > bounds[0] + 3

    rows, columns = fit.rows, fit.columns
    Z, A = (np.array([x.draw(rng) for _ in range(4000)]) for x in (rows, columns))
    shares = (rows.on.sum(1, keepdims=True) + 0.5) / 41
    spread = np.sqrt(columns.square - columns.mean**2)
    terms = [
        stats.norm(Z.mT @ A + fit.offset + fit.centre, fit.precision**-0.5).logpdf(X),
        special.xlogy(Z, shares) + special.xlogy(1 - Z, 1 - shares),
        -stats.bernoulli(rows.on).logpmf(Z),
        stats.norm(0, columns.scale[:, None]).logpdf(A)
        - stats.norm(columns.mean, spread).logpdf(A),
    ]
    total = sum(np.nansum(x, (1, 2)) for x in terms)
    constants = 2 * np.log(X.size) - fit.cells.sum() * np.log(2 * np.pi) / 2
    assert abs(total.mean() - bounds[-1] - constants) < 4.5 * total.std() / 4000**0.5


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
