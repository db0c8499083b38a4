"""A matrix's likelihood as a batch of cells, which `log_likelihood` and ArviZ's `loo` need."""

from jax import Array
from numpyro.distributions import Distribution, constraints

from numpyro_ibp.core.axes import Matrix, Shape


class Pointwise(Distribution):
    """The same law, whose `log_prob` is that of `cell_log_prob`: zero where a cell is missing."""

    pytree_data_fields = ("base_dist",)

    def __init__(self, base_dist: Distribution) -> None:
        self.base_dist = base_dist
        super().__init__(base_dist.shape())

    @property
    def support(self) -> constraints.Constraint:
        return constraints.nonnegative_integer if self.base_dist.is_discrete else constraints.real

    @property
    def mean(self) -> Array:
        return self.base_dist.mean

    @property
    def variance(self) -> Array:
        return self.base_dist.variance

    def sample(self, key: Array | None, sample_shape: Shape = ()) -> Array:
        return self.base_dist.sample(key, sample_shape)

    def log_prob(self, value: Matrix) -> Array:
        return self.base_dist.cell_log_prob(value)

    def __getattr__(self, name: str) -> object:
        """The likelihood's own parameters and methods."""
        if name == "base_dist" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.base_dist, name)
