"""Templates: ordinary NumPyro models of a matrix `X`, which `fit` runs by name."""

from numpyro_ibp.models.counts import poisson
from numpyro_ibp.models.covariance import factor_analysis
from numpyro_ibp.models.dictionary import sparse_coding
from numpyro_ibp.models.linear_gaussian import gaussian
from numpyro_ibp.models.preferences import ratings
from numpyro_ibp.models.probit import binary

__all__ = ["binary", "factor_analysis", "gaussian", "poisson", "ratings", "sparse_coding"]
