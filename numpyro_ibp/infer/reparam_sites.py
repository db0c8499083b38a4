"""The continuous sites that stand in for a binary site, and their values for a given matrix."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import Distribution, constraints

from numpyro_ibp.approximate import relaxation
from numpyro_ibp.distributions import (
    IBP,
    BernoulliProcess,
    BetaProcess,
    FiniteIBP,
    StickBreaking,
    StickBreakingIBP,
)
from numpyro_ibp.distributions.arguments import check_key
from numpyro_ibp.infer.program import Values, unwrap
from numpyro_ibp.process.moments import feature_rate

ROLES = ("entries", "weights", "gates", "vacancy")
BERNOULLI = (dist.BernoulliProbs, dist.BernoulliLogits)
# Exact types: a subclass may have another density.
RELAXABLE = (IBP, FiniteIBP, StickBreakingIBP, BernoulliProcess, *BERNOULLI)


class _Law(Distribution):
    """A law on real arrays, from a density and a draw that take the same parameters."""

    pytree_data_fields = ("parameters",)
    pytree_aux_fields = ("density", "draw")

    def __init__(
        self,
        density: Callable[..., Array],
        draw: Callable[..., Array],
        parameters: tuple[Array, ...],
        batch_shape: tuple[int, ...],
        event_shape: tuple[int, ...],
    ) -> None:
        self.density, self.draw, self.parameters = density, draw, parameters
        super().__init__(batch_shape, event_shape)

    @property
    def support(self) -> Any:
        return constraints.independent(constraints.real, self.event_dim)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.draw(check_key(key), self.shape(sample_shape), *self.parameters)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        return self.density(value, *self.parameters)


def finite_logits(fn: Distribution) -> Array:
    """The logits of `Bernoulli` or `BernoulliProcess`, with finite values and gradients."""
    if isinstance(fn, dist.BernoulliLogits) or (isinstance(fn, BernoulliProcess) and fn._as_logits):
        return jnp.clip(jnp.asarray(fn.logits, float), -1e30, 1e30)
    probs = jnp.asarray(fn.probs, float)
    limits = jnp.finfo(probs.dtype)
    probs = jnp.clip(probs, limits.tiny**0.5, 1 - limits.epsneg)
    return jnp.log(probs) - jnp.log1p(-probs)


def sample_margins(name: str, fn: Distribution) -> Array:
    """Declare the sites. Returns a real array that is positive with the law of `fn`'s ones."""
    base, shape = unwrap(fn), fn.shape()

    def sample(role: str, law: Distribution) -> Any:
        # The site's own batch axes must meet the same plates as before.
        law = law.to_event(len(law.batch_shape) - len(fn.batch_shape))
        return numpyro.sample(f"{name}_{role}", law)

    def batched(*parameters: Any) -> list[Array]:
        return [jnp.broadcast_to(jnp.asarray(each, float), shape[:-2]) for each in parameters]

    def about(weights: Array, num_rows: int) -> Array:
        centre, shift = relaxation.split_weights(weights, num_rows)
        return sample("entries", dist.Logistic(jnp.broadcast_to(centre, shape), 1.0)) + shift

    if isinstance(base, BERNOULLI):
        return about(finite_logits(base), max(shape, default=1))
    rows, slots = base.event_shape
    if isinstance(base, IBP):
        alpha, beta, discount = batched(base.alpha, base.beta, base.discount)
        return _gated(sample, alpha, beta, discount, rows, slots)
    if isinstance(base, FiniteIBP):
        alpha, beta = batched(base.alpha, base.beta)
        weights = sample("weights", BetaProcess(alpha, beta, truncation=slots, as_logits=True))
    elif isinstance(base, StickBreakingIBP):
        (alpha,) = batched(base.alpha)
        weights = sample("weights", StickBreaking(alpha, truncation=slots, as_logits=True))
    else:
        weights = finite_logits(base)
    return about(weights[..., None, :], rows)


def _gated(
    sample: Callable[[str, Distribution], Array],
    alpha: Array,
    beta: Array,
    discount: Array,
    rows: int,
    slots: int,
) -> Array:
    def law(density: Any, draw: Any, parameters: Any, event: Any, **sizes: int) -> _Law:
        return _Law(
            partial(density, **sizes), partial(draw, **sizes), parameters, alpha.shape, event
        )

    r, rate = relaxation, feature_rate(rows, alpha, beta, discount)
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
    return jnp.minimum(r.lift(entries), gates[..., None, :])


def weights_near(Z: Array) -> Array:
    """Strictly decreasing logits near the shares of Z's slots, the commonest of which is first."""
    rows, slots = Z.shape[-2:]
    shares = jnp.sort((Z.sum(-2) + 0.5) / (rows + 1), axis=-1, descending=True)
    empty = jnp.cumsum(shares < 1 / (rows + 1), axis=-1)
    return jax.scipy.special.logit(shares) - 0.01 * np.arange(slots) - 0.3 * empty


def values_for(key: Array, name: str, fn: Distribution, Z: Array, temperature: float) -> Values:
    """Typical values of the sites of one matrix distribution, at which it relaxes to nearly Z."""
    rows, slots = Z.shape
    used, clear = Z.any(0), 6 * temperature
    values = {}
    if isinstance(fn, IBP):
        # Behind a closed gate lies a feature too. The first row stands in as its holder.
        Z = Z.at[0].set(Z[0] | ~used)
        weights = jax.scipy.special.logit(Z.sum(0) / (rows + 1))
        values["vacancy"] = jnp.log(slots - used.sum() + 1.0)
        values["gates"] = jnp.where(used, 1, -1) * (1 + 2 * clear)
    else:
        weights = finite_logits(fn) if isinstance(fn, BernoulliProcess) else weights_near(Z)
    if not isinstance(fn, BernoulliProcess):
        values["weights"] = weights
    sign = 2 * Z - 1
    log_tail = jax.nn.log_sigmoid(sign * weights) - jax.random.exponential(key, Z.shape) - 1e-6
    distance = sign * weights - log_tail + jnp.log(-jnp.expm1(log_tail))
    margins = sign * jnp.maximum(distance, clear)
    if isinstance(fn, IBP):
        values["entries"] = relaxation.lower(margins)
    else:
        values["entries"] = margins - relaxation.split_weights(weights, rows)[1]
    return {f"{name}_{role}": value for role, value in values.items()}
