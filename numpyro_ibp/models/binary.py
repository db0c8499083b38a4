"""The template for zeros and ones."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.core.shard import Gather
from numpyro_ibp.data.cells import check_binary
from numpyro_ibp.data.observed import Observed, Units
from numpyro_ibp.families.probit import PROBIT
from numpyro_ibp.models import scaling
from numpyro_ibp.models.observing import template
from numpyro_ibp.models.priors import Prior, entries, feature_scale, sample_matrix, with_effects
from numpyro_ibp.models.template import Template


@template()
def binary(
    X: Matrix, *, prior: Prior = "ibp", truncation: int = 32, covariates: ArrayLike | None = None
) -> None:
    """P(X = 1) = Φ((Z ⊗ V) A + offset), the probit model. NaN in X is a missing cell.

    V is Normal about 1, with a learned scale: features may be all-or-nothing, or graded.

    The sites are the prior's own, `Z`, `weight_scale`, `V`, `feature_scale`, `A`, `offset_scale`,
    `offset` and `X`. `covariates` are as in `gaussian`.
    """
    data = scaling.dense(X)
    check_binary("X", data)
    rows, columns = data.shape

    Z = sample_matrix(prior, rows, truncation)
    # With a smaller scale the weights would hardly move, and would be no nearer 1 to any purpose.
    weight_scale = numpyro.sample("weight_scale", dist.Uniform(0.1, 3.0))
    V = entries("V", dist.Normal(1.0, weight_scale), rows, truncation)
    A = entries("A", dist.Normal(0.0, feature_scale(2.0)), truncation, columns)
    offset = entries("offset", dist.Normal(0.0, feature_scale(2.0, "offset_scale")), columns)
    likelihood = PROBIT.likelihood(Z, A, weights=V, offset=offset)
    numpyro.sample("X", with_effects(likelihood, covariates, 2.0), obs=data)


def _scaling(observed: Observed, gather: Gather) -> tuple[Matrix, Units, scaling.Arguments]:
    return observed.X.astype(np.float32), Units(), {}


BINARY = Template(binary, PROBIT, scaling=_scaling, options=["covariates"])
