"""The factors' prior, against SciPy's inverse Wishart."""

import jax
import numpy as np
import pytest
from scipy import special, stats

from numpyro_ibp.distributions.correlated import CorrelatedFactors
from numpyro_ibp.likelihoods.correlated import STRENGTHS

SLOTS, ROWS, DRAWS = 3, 4, 45_000


@pytest.fixture(scope="module")
def covariances():
    laws = (stats.invwishart(c + 1 + SLOTS, c * np.eye(SLOTS)) for c in STRENGTHS)
    return np.vstack([law.rvs(DRAWS // len(STRENGTHS), random_state=0) for law in laws])


def test_the_density_of_some_slots_is_the_mixture_over_covariances(covariances):
    A = np.random.default_rng(0).normal(size=(SLOTS, ROWS)).astype(np.float32)
    for used in ([0, 1, 2], [0, 2]):
        own = covariances[:, used][:, :, used]
        errors = np.einsum("kn,dkl,ln->d", A[used], np.linalg.inv(own), A[used])
        logs = -(errors + ROWS * np.linalg.slogdet(2 * np.pi * own)[1]) / 2
        (found,) = CorrelatedFactors.law.sums(A, np.isin(range(SLOTS), used)[:, None])
        assert found == pytest.approx(special.logsumexp(logs) - np.log(DRAWS), abs=0.03)


def test_draws_are_as_correlated_as_the_mixtures(covariances):
    rows, draws = 60, 6000
    covariances = np.random.default_rng(0).permutation(covariances)[:draws]
    noise = np.random.default_rng(0).normal(size=(draws, SLOTS, rows))
    found = np.array(CorrelatedFactors(SLOTS, rows).sample(jax.random.key(0), (draws,)))
    own, mixed, plain = (
        (A[:, 0] * A[:, 2]).sum(1) for A in (found, np.linalg.cholesky(covariances) @ noise, noise)
    )
    assert stats.ks_2samp(own, mixed).pvalue > 1e-3 > stats.ks_2samp(own, plain).pvalue
