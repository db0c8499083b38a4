"""The likelihoods that have a tuned sweep. Each file joins one to the tuned plan."""

from numpyro_ibp.infer.families import gaussian, poisson, probit, weighted
from numpyro_ibp.infer.families.base import FAMILIES, Family, NotTunable, Roles

__all__ = ["FAMILIES", "Family", "NotTunable", "Roles", "gaussian", "poisson", "probit", "weighted"]
