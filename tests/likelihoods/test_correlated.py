"""The factors' prior, against SciPy's inverse Wishart."""

import jax
import numpy as np
import pytest
from scipy import special, stats

from numpyro_ibp.distributions.correlated import CorrelatedFactors
from numpyro_ibp.likelihoods.correlated import STRENGTH

SLOTS, ROWS, DRAWS = 3, 4, 40_000


@pytest.fixture(scope="module")
def covariances():
    law = stats.invwishart(STRENGTH + 1 + SLOTS, STRENGTH * np.eye(SLOTS))
    return law.rvs(DRAWS, random_state=0)


def test_the_density_of_some_slots_is_the_mixture_over_covariances(covariances):
    A = np.random.default_rng(0).normal(size=(SLOTS, ROWS)).astype(np.float32)
    for used in ([0, 1, 2], [0, 2]):
        own = covariances[:, used][:, :, used]
        errors = np.einsum("kn,dkl,ln->d", A[used], np.linalg.inv(own), A[used])
        logs = -(errors + ROWS * np.linalg.slogdet(2 * np.pi * own)[1]) / 2
        (found,) = CorrelatedFactors.law.sums(A, np.isin(range(SLOTS), used)[:, None])
        assert found == pytest.approx(special.logsumexp(logs) - np.log(DRAWS), abs=0.03)


def test_draws_are_as_correlated_as_the_mixtures(covariances):
    noise = np.random.default_rng(0).normal(size=(DRAWS, SLOTS, ROWS))
    found = np.array(CorrelatedFactors(SLOTS, ROWS).sample(jax.random.key(0), (DRAWS,)))
    products = [
        (A[:, 0] * A[:, 2]).sum(1) for A in (found, np.linalg.cholesky(covariances) @ noise)
    ]
    assert stats.ks_2samp(*products).pvalue > 1e-3
    assert stats.ks_2samp(products[0], (noise[:, 0] * noise[:, 2]).sum(1)).pvalue < 1e-3
