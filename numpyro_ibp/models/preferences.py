"""The template for ratings: people by items, with most cells unobserved."""

from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike
from scipy import sparse

from numpyro_ibp.data import as_ratings, check_data
from numpyro_ibp.distributions import BernoulliProcess
from numpyro_ibp.distributions.arguments import as_array
from numpyro_ibp.distributions.ratings import RatingFactors
from numpyro_ibp.models import scaling
from numpyro_ibp.models.priors import Prior, sample_matrix
from numpyro_ibp.models.recipe import Form, Gather, Recipe, Units
from numpyro_ibp.models.sites import entries, feature_scale


def _overall(X: Any) -> tuple[Any, Any]:
    """The mean and the spread of all the ratings."""
    values = X.data if sparse.issparse(X) else X
    location, scale = scaling.location_and_scale(scaling.moments(values.reshape(-1, 1)))
    return location[0], scale


def ratings(
    X: Any,
    *,
    prior: Prior = "ibp",
    truncation: int = 32,
    location: ArrayLike | None = None,
    scale: ArrayLike | None = None,
) -> None:
    """X = (Z ⊗ V)(A ⊗ Yᵀ) + person bias + item bias + noise.

    A feature counts where both the person (Z) and the item (Y) hold it. A cell is unobserved if it
    is NaN, or absent from a SciPy sparse matrix; a stored zero is a rating. The sites are the
    prior's own, `Z`, `V`, `item_share`, `Y`, `feature_scale`, `A`, `person_scale`, `person_bias`,
    `item_scale`, `item_bias`, `noise_scale` and `X`.

    :param location: where the item biases' prior is centred; by default, the mean rating.
    :param scale: the unit of all the priors; by default, the ratings' standard deviation.
    """
    data = X if sparse.issparse(X) else as_array(X)
    check_data("X", data)
    data = as_ratings("X", data) if sparse.issparse(data) else data
    people, items = data.shape
    centre, unit = scaling.given_or(location, scale, lambda: _overall(data))

    Z = sample_matrix("Z", prior, people, truncation)
    V = entries("V", dist.Normal(), people, truncation)
    share = numpyro.sample("item_share", dist.Uniform(0.01, 0.99))
    Y = numpyro.sample("Y", BernoulliProcess(jnp.full(truncation, share), num_rows=items))
    A = entries("A", dist.Normal(0.0, feature_scale(unit)), truncation, items)
    person = entries("person_bias", dist.Normal(0.0, feature_scale(unit, "person_scale")), people)
    item = entries("item_bias", dist.Normal(centre, feature_scale(unit, "item_scale")), items)
    noise_scale = numpyro.sample("noise_scale", dist.Uniform(scaling.NOISE_FLOOR * unit, 3 * unit))
    numpyro.sample("X", RatingFactors(Z, A, noise_scale, V, Y, item, person), obs=data)


class _Recipe(Recipe):
    template = staticmethod(ratings)
    form = Form("normal", weights="normal", ratings=True)
    keeps_sparse = True
    length = 0.5

    def read(self, name: str, X: Any) -> Any:
        return as_ratings(name, X)

    def standardise(self, X: Any, options: dict, gather: Gather) -> tuple[Any, Units, dict]:
        units = Units(*_overall(X))
        return units.remove(X), units, {"location": 0, "scale": 1.0}
