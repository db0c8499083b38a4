"""The continuous sites that stand in for a binary site, and their values for a given matrix."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import Distribution, constraints

from numpyro_ibp.approximate import relaxation
from numpyro_ibp.core.axes import Shape
from numpyro_ibp.distributions import BinaryMatrix
from numpyro_ibp.distributions.arguments import check_key
from numpyro_ibp.distributions.bernoulli_process import finite_logits
from numpyro_ibp.process.moments import feature_rate
from numpyro_ibp.tracing.program import Values
from numpyro_ibp.tracing.sites import unwrap

_Function = Callable[..., Array]
ROLES = ("entries", "weights", "gates", "vacancy")
# A gate that is half open scales its whole feature, which the feature's values then make up for.
SHARP = 10.0  # times a gate's margin, so that a chain is that much less often there
# With an entry of Z for each dimension, a trajectory seldom turns back before this cuts it off.
TREE_DEPTH = 5
_BERNOULLI = (dist.BernoulliProbs, dist.BernoulliLogits)  # exact types, unlike their subclasses


def is_relaxable(fn: Distribution) -> bool:
    if isinstance(fn, BinaryMatrix):
        return fn.is_infinite or fn.weights_law() is not None
    return type(fn) in _BERNOULLI


class _Law(Distribution):
    """A law on real arrays, from a density and a draw that take the same parameters."""

    pytree_data_fields = ("parameters",)
    pytree_aux_fields = ("density", "draw")

    def __init__(
        self, density: _Function, draw: _Function, parameters: tuple, batch: Shape, event: Shape
    ) -> None:
        self.density = density
        self.draw = draw
        self.parameters = parameters
        super().__init__(batch, event)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.event_dim)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.draw(check_key(key), self.shape(sample_shape), *self.parameters)

    def log_prob(self, value: Array) -> Array:
        return self.density(value, *self.parameters)


def _logits(fn: Distribution) -> Array:
    as_logits = isinstance(fn, dist.BernoulliLogits)
    return finite_logits(fn.logits if as_logits else fn.probs, as_logits)


def sample_margins(name: str, fn: Distribution, sharpness: float) -> Array:
    """Declare the sites. Returns a real array that is positive with the law of `fn`'s ones."""
    base = unwrap(fn)
    shape = fn.shape()

    def sample(role: str, law: Distribution) -> Array:
        # The site's own batch axes must meet the same plates as before.
        law = law.to_event(len(law.batch_shape) - len(fn.batch_shape))
        return numpyro.sample(f"{name}_{role}", law)

    def about(weights: Array, num_rows: int) -> Array:
        centre, shift = relaxation.split_weights(weights, num_rows)
        return sample("entries", dist.Logistic(jnp.broadcast_to(centre, shape), 1.0)) + shift

    if not isinstance(base, BinaryMatrix):
        return about(_logits(base), max(shape, default=1))
    if (weights := base.weights_law()) is None:
        process = (jnp.broadcast_to(jnp.asarray(x, float), shape[:-2]) for x in base.buffet() or ())
        return _gated(sample, tuple(process), sharpness, *base.event_shape)
    if isinstance(weights, Distribution):
        weights = sample("weights", weights.expand(shape[:-2]))
    return about(weights[..., None, :], base.num_rows)


def _gated(
    sample: Callable[[str, Distribution], Array],
    process: tuple[Array, ...],
    sharpness: float,
    rows: int,
    slots: int,
) -> Array:
    def law(density: _Function, draw: _Function, given: tuple, event: Shape, **sizes: int) -> _Law:
        return _Law(partial(density, **sizes), partial(draw, **sizes), given, alpha.shape, event)

    r = relaxation
    rate = feature_rate(rows, *process)
    alpha, beta, discount = process
    vacancy = sample(
        "vacancy", law(r.vacancy_log_prob, r.draw_vacancy, (rate,), (), truncation=slots)
    )
    odds = jnp.broadcast_to((jnp.log(rate) - vacancy)[..., None], (*alpha.shape, slots))
    gates = sample("gates", dist.Logistic(odds, 1.0))
    weights = sample(
        "weights",
        law(r.weights_log_prob, r.draw_weights, (beta, discount), (slots,), num_rows=rows),
    )
    entries = sample("entries", law(r.entries_log_prob, r.draw_entries, (weights,), (rows, slots)))
    return jnp.minimum(r.lift(entries), sharpness * gates[..., None, :])


def weights_near(Z: Array) -> Array:
    """Strictly decreasing logits near the shares of Z's slots, the commonest of which is first."""
    rows, slots = Z.shape[-2:]
    shares = jnp.sort((Z.sum(-2) + 0.5) / (rows + 1), axis=-1, descending=True)
    empty = jnp.cumsum(shares < 1 / (rows + 1), axis=-1)
    return jax.scipy.special.logit(shares) - 0.01 * np.arange(slots) - 0.3 * empty


def wall_masses(name: str, temperature: Array | float) -> dict[str, Array | float]:
    """Masses for HMC, under sharp gates, of the sites that are flat until they near zero.

    Each is the curvature of the likelihood's wall where it is a nat high. With masses of 1 that
    wall would set the step size, and all other sites would crawl.
    """
    return {f"{name}_entries": temperature**-2, f"{name}_gates": (SHARP / temperature) ** 2}


def values_for(key: Array, name: str, fn: Distribution, Z: Array, temperature: float) -> Values:
    """Typical values of the sites of one binary site, at which it relaxes to nearly Z."""
    values = {}
    clear = 6 * temperature
    fn = unwrap(fn)
    matrix = isinstance(fn, BinaryMatrix)
    law, rows = (fn.weights_law(), len(Z)) if matrix else (_logits(fn), max(Z.shape, default=1))
    if law is None:
        # Behind a closed gate lies a feature too. The first row stands in as its holder.
        used = Z.any(0)
        slots = Z.shape[1]
        Z = Z.at[0].set(Z[0] | ~used)
        weights = jax.scipy.special.logit(Z.sum(0) / (rows + 1))
        values["vacancy"] = jnp.log(slots - used.sum() + 1.0)
        values["gates"] = jnp.where(used, 1, -1) * (1 + 2 * clear)
    else:
        weights = law if isinstance(law, Array) else weights_near(Z)
    if not isinstance(law, Array):
        values["weights"] = weights
    sign = 2 * Z - 1
    log_tail = jax.nn.log_sigmoid(sign * weights) - jax.random.exponential(key, Z.shape) - 1e-6
    distance = sign * weights - log_tail + jnp.log(-jnp.expm1(log_tail))
    margins = sign * jnp.maximum(distance, clear)
    if law is None:
        values["entries"] = relaxation.lower(margins)
    else:
        values["entries"] = margins - relaxation.split_weights(weights, rows)[1]
    return {f"{name}_{role}": value for role, value in values.items()}
