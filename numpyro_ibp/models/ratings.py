"""The template for ratings: people by items, with most cells unobserved."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike
from scipy import sparse

from numpyro_ibp.core.axes import AnyArray, Matrix
from numpyro_ibp.core.shard import Gather
from numpyro_ibp.data.cells import check_data
from numpyro_ibp.data.containers import as_data, as_ratings
from numpyro_ibp.data.observed import Observed, Units
from numpyro_ibp.distributions import BernoulliProcess
from numpyro_ibp.distributions.ratings import RatingFactors
from numpyro_ibp.families.normal import NOISE_FLOOR
from numpyro_ibp.models import scaling
from numpyro_ibp.models.observing import template
from numpyro_ibp.models.priors import Prior, entries, feature_scale, sample_matrix, with_effects
from numpyro_ibp.models.template import Template


def _overall(X: Matrix) -> tuple[AnyArray, AnyArray]:
    """The mean and the standard deviation of all the ratings."""
    values = X.data if sparse.issparse(X) else X
    location, scale = scaling.location_and_scale(scaling.moments(values.reshape(-1, 1)))
    return location[0], scale


@template()
def ratings(
    X: Matrix,
    *,
    prior: Prior = "ibp",
    truncation: int = 32,
    location: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    covariates: ArrayLike | None = None,
) -> None:
    """X = (Z ⊗ V)(A ⊗ Yᵀ) + person bias + item bias + noise.

    A feature counts where both the person (Z) and the item (Y) hold it. A cell is unobserved if it
    is NaN, or absent from a SciPy sparse matrix; a stored zero is a rating. The sites are the
    prior's own, `Z`, `V`, `item_share`, `Y`, `feature_scale`, `A`, `person_scale`, `person_bias`,
    `item_scale`, `item_bias`, `noise_scale` and `X`.

    :param location: where the item biases' prior is centred; by default, the mean rating.
    :param scale: the unit of all the priors; by default, the ratings' standard deviation.
    :param covariates: of the people, as in `gaussian`. They add `effect_scale` and `effects`.
    """
    data = as_data("X", X, np.nan)
    check_data("X", data)
    data = as_ratings("X", data) if sparse.issparse(data) else data
    people, items = data.shape
    centre, unit = scaling.given_or(location, scale, lambda: _overall(data))

    Z = sample_matrix(prior, people, truncation)
    V = entries("V", dist.Normal(), people, truncation)
    share = numpyro.sample("item_share", dist.Uniform(0.01, 0.99))
    Y = numpyro.sample("Y", BernoulliProcess(jnp.full(truncation, share), num_rows=items))
    A = entries("A", dist.Normal(0.0, feature_scale(unit)), truncation, items)
    person = entries("person_bias", dist.Normal(0.0, feature_scale(unit, "person_scale")), people)
    item = entries("item_bias", dist.Normal(centre, feature_scale(unit, "item_scale")), items)
    noise_scale = numpyro.sample("noise_scale", dist.Uniform(NOISE_FLOOR * unit, 3 * unit))
    likelihood = RatingFactors(Z, A, noise_scale, V, Y, item, person)
    # An item has few ratings, so its effects need shrinking.
    size = unit if covariates is None else feature_scale(unit, "effect_scale")
    numpyro.sample("X", with_effects(likelihood, covariates, size), obs=data)


def _scaling(observed: Observed, gather: Gather) -> tuple[Matrix, Units, scaling.Arguments]:
    units = Units(*_overall(observed.X))
    return units.remove(observed.X), units, scaling.AT_UNIT_SCALE


RATINGS = Template(ratings, "ratings", scaling=_scaling, options=["covariates"])
