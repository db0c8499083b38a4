"""The NumPyro distributions."""

from numpyro_ibp.distributions.bernoulli_process import BernoulliProcess
from numpyro_ibp.distributions.binary_matrix import BinaryMatrix
from numpyro_ibp.distributions.collapsed import CollapsedGaussian
from numpyro_ibp.distributions.factors import GaussianFactors
from numpyro_ibp.distributions.markov import MarkovIBP
from numpyro_ibp.distributions.poisson import PoissonFactors
from numpyro_ibp.distributions.priors import IBP, FiniteIBP, StickBreakingIBP
from numpyro_ibp.distributions.weights import BetaProcess, StickBreaking

__all__ = [
    "IBP",
    "BernoulliProcess",
    "BetaProcess",
    "BinaryMatrix",
    "CollapsedGaussian",
    "FiniteIBP",
    "GaussianFactors",
    "MarkovIBP",
    "PoissonFactors",
    "StickBreaking",
    "StickBreakingIBP",
]
