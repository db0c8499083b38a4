"""Templates: ordinary NumPyro models of a matrix `X`, which `fit` runs by name."""

from numpyro_ibp.models.linear_gaussian import gaussian

__all__ = ["gaussian"]
