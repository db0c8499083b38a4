"""The likelihood of the `mixed` template, and the prior of its features."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution, constraints

from numpyro_ibp.core import rng
from numpyro_ibp.core.layout import Layout
from numpyro_ibp.distributions.arguments import check_key
from numpyro_ibp.distributions.factors import Factors
from numpyro_ibp.likelihoods.by_view import ByView
from numpyro_ibp.likelihoods.mixed import Law


class MixedFactors(Factors):
    """Cells that show part of (Z ⊗ V) A + offset + noise, as `likelihoods.mixed` describes."""

    pytree_data_fields = ("noise_scale", "shares", "links")
    pytree_aux_fields = ("layout",)

    def __init__(
        self,
        layout: Layout,
        Z: Array,
        A: Array,
        V: Array,
        offset: Array,
        noise_scale: Array,
        shares: Array | None,
        links: Array | None,
    ) -> None:
        self.layout = layout
        self.noise_scale = noise_scale
        self.shares = shares
        self.links = links
        super().__init__(Z, A, V, offset, None, noise_scale=noise_scale)

    def _law(self) -> Law:
        return Law(self.layout, self.noise_scale, self.shares, self.links)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        keys = jax.random.split(check_key(key))
        shape = self.shape(sample_shape)
        law = self._law()
        numbers = jax.random.normal(keys[0], shape), jax.random.uniform(keys[1], shape)
        return jnp.asarray(law.shown(self.predictor() + law.noise(*numbers, gross=True)))

    def _cells(self, value: Array, predictor: Array) -> Array:
        return jnp.asarray(self._law().log_prob(value, predictor))


class ViewFeatures(Distribution):
    """(slots, hidden columns), under `ByView` with this typical size."""

    support = constraints.independent(constraints.real, 2)
    pytree_data_fields = ("typical",)
    pytree_aux_fields = ("layout",)

    def __init__(self, layout: Layout, typical: Array, slots: int) -> None:
        self.layout = layout
        self.typical = typical
        super().__init__((), (slots, len(layout.view)))

    @property
    def law(self) -> ByView:
        return ByView.of(self.typical, np.eye(self.layout.num_views)[self.layout.view])

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.law.draw(rng.split(check_key(key))[1], self.shape(sample_shape))

    def log_prob(self, value: Array) -> Array:
        def one(A: Array) -> Array:
            return self.law.log_density(*self.law.sums(A, True))

        return jnp.vectorize(one, signature="(k,d)->()")(value)
