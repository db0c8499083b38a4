"""The template for zeros and ones."""

from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike

from numpyro_ibp.data import check_binary
from numpyro_ibp.distributions.probit import ProbitFactors
from numpyro_ibp.models import scaling
from numpyro_ibp.models.priors import Prior, sample_matrix
from numpyro_ibp.models.recipe import Form, Gather, Recipe, Units
from numpyro_ibp.models.sites import entries, feature_scale


def binary(X: ArrayLike, *, prior: Prior = "ibp", truncation: int = 32) -> None:
    """P(X = 1) = Φ((Z ⊗ V) A + offset), the probit model. NaN in X is a missing cell.

    V is Normal about 1, with a learned spread: features may be all-or-nothing, or graded.

    The sites are the prior's own, `Z`, `weight_scale`, `V`, `feature_scale`, `A`, `offset_scale`,
    `offset` and `X`.
    """
    data = scaling.dense(X)
    check_binary("X", data)
    rows, columns = data.shape

    Z = sample_matrix("Z", prior, rows, truncation)
    # With less spread the weights would hardly move, and would be no nearer 1 to any purpose.
    weight_scale = numpyro.sample("weight_scale", dist.Uniform(0.1, 3.0))
    V = entries("V", dist.Normal(1.0, weight_scale), rows, truncation)
    A = entries("A", dist.Normal(0.0, feature_scale(2.0)), truncation, columns)
    offset = entries("offset", dist.Normal(0.0, feature_scale(2.0, "offset_scale")), columns)
    numpyro.sample("X", ProbitFactors(Z, A, V, offset), obs=data)


class _Recipe(Recipe):
    template = staticmethod(binary)
    form = Form("probit", weights="normal")

    def read(self, name: str, X: Any) -> Any:
        X = super().read(name, X)
        check_binary(name, X)
        return X

    def standardise(self, X: Any, options: dict, gather: Gather) -> tuple[Any, Units, dict]:
        return X.astype(np.float32), Units(), options
