"""Three priors on a binary matrix, with the weights integrated out."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints
from numpyro.distributions.util import promote_shapes

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import BySlot
from numpyro_ibp.core.checks import check_broadcast, check_positive, check_process
from numpyro_ibp.distributions.arguments import as_array, positive_parameters
from numpyro_ibp.distributions.binary_matrix import BinaryMatrix
from numpyro_ibp.distributions.weights import BetaProcess, StickBreaking
from numpyro_ibp.process import density, odds
from numpyro_ibp.process.buffet import NextRow, next_row_at
from numpyro_ibp.process.draws import draw_beta_logits, draw_ibp, draw_rows, draw_stick_logits
from numpyro_ibp.process.moments import ibp_entry_mean, stick_moments
from numpyro_ibp.process.quadrature import stick_breaking_log_prob
from numpyro_ibp.process.special import as_floats
from numpyro_ibp.process.truncation import (
    choose_truncation,
    finite_error,
    ibp_tail_mass,
    stick_breaking_error,
)


class IBP(BinaryMatrix):
    """The Indian buffet process, given that it has at most `truncation` features.

    The features lie in random slots, and the other slots are empty. Nothing else is approximate.

    :param alpha: the mean number of features in a row; positive.
    :param beta: the concentration, greater than `-discount`. Rows share less as it grows.
    :param discount: in [0, 1). Above 0, the number of features grows as a power of `num_rows`.
    :param num_rows: N, the number of rows.
    :param truncation: K, the number of slots. `None` picks the fewest at which
        `truncation_error()` is at most 1e-6, and needs concrete parameters.

    >>> IBP(10.0, num_rows=100).event_shape
    (100, 90)
    """

    # β's true bound is −discount, which `check_process` enforces.
    arg_constraints = {
        "alpha": constraints.positive,
        "beta": constraints.greater_than(-1.0),
        "discount": constraints.unit_interval,
    }
    is_infinite = has_beta_weights = True

    def __init__(
        self,
        alpha: ArrayLike,
        beta: ArrayLike = 1.0,
        *,
        discount: ArrayLike = 0.0,
        num_rows: int,
        truncation: int | None = None,
        validate_args: bool | None = None,
    ) -> None:
        alpha = as_array(alpha)
        beta = as_array(beta)
        discount = as_array(discount)
        check_process(alpha, beta, discount)
        if truncation is None:
            truncation = choose_truncation(alpha, beta, discount=discount, num_rows=num_rows)
        batch_shape = check_broadcast(alpha=alpha, beta=beta, discount=discount)
        self.alpha, self.beta, self.discount = promote_shapes(alpha, beta, discount)
        super().__init__(batch_shape, num_rows, truncation, validate_args=validate_args)

    def truncation_error(self) -> Array:
        """The probability that the infinite process has more than `truncation` features.

        This equals the total variation distance from it, in left-ordered form.
        """
        return ibp_tail_mass(self.num_rows, self.truncation, self.alpha, self.beta, self.discount)

    def _draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        return draw_ibp(key, *self.event_shape, self.alpha, self.beta, self.discount, shape)

    def log_prob_of_counts(self, counts: Array) -> Array:
        return density.ibp_log_prob(counts, self.num_rows, self.alpha, self.beta, self.discount)

    def _slot_means(self) -> Array:
        return ibp_entry_mean(*self.event_shape, self.alpha, self.beta, self.discount)[..., None]

    def buffet(self) -> tuple[Array, Array, Array]:
        return self.alpha, self.beta, self.discount

    def slot_odds(self, key: Array, counts: BySlot) -> odds.SlotOdds:
        return odds.ibp(rng.seed_of(key), counts, self.num_rows, *self.buffet())

    def next_row(self, counts: BySlot) -> NextRow:
        return next_row_at(counts, self.num_rows, *as_floats(*self.buffet()))

    def log_kernel(self, counts: BySlot, old: BinaryMatrix) -> Array:
        return density.ibp_log_kernel(counts, self.num_rows, *self.buffet())

    def entry_odds(self, Z: Array) -> Array:
        return odds.ibp_entries(Z, *self.buffet())


class StickBreakingIBP(BinaryMatrix):
    """The first `truncation` slots of the one-parameter IBP, in order of decreasing weight.

    It is `BernoulliProcess` with `StickBreaking` weights integrated out, by quadrature.

    :param alpha: the mean number of features in a row of the infinite process; positive.
    :param num_rows: N, the number of rows.
    :param truncation: K, the number of slots.

    >>> StickBreakingIBP(1.0, num_rows=2, truncation=3).mean[0].tolist()
    [0.5, 0.25, 0.125]
    """

    arg_constraints = {"alpha": constraints.positive}
    holds_sticks = True

    def __init__(
        self, alpha: ArrayLike, *, num_rows: int, truncation: int, validate_args: bool | None = None
    ) -> None:
        self.alpha = as_array(alpha)
        check_positive("alpha", self.alpha)
        super().__init__(jnp.shape(self.alpha), num_rows, truncation, validate_args=validate_args)

    def truncation_error(self) -> Array:
        """An upper bound on the probability that a row holds a feature beyond the last slot.

        So it also bounds the total variation distance from the infinite process.
        """
        return stick_breaking_error(self.num_rows, self.truncation, self.alpha)

    def _draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        weight_key, row_key = jax.random.split(key)
        logits = draw_stick_logits(weight_key, self.alpha, self.truncation, shape)
        return draw_rows(row_key, logits, self.num_rows, shape)

    def log_prob_of_counts(self, counts: Array) -> Array:
        return stick_breaking_log_prob(counts, self.num_rows, self.alpha)

    def _slot_means(self) -> Array:
        return stick_moments(self.alpha, self.truncation)[0]

    def buffet(self) -> tuple[Array, float, float]:
        return self.alpha, 1.0, 0.0

    def next_row(self, counts: BySlot) -> NextRow:
        return next_row_at(counts, self.num_rows, *as_floats(*self.buffet()))

    def weights_law(self) -> StickBreaking:
        return StickBreaking(self.alpha, truncation=self.truncation, as_logits=True)


class FiniteIBP(BinaryMatrix):
    """The finite beta-Bernoulli model, which tends to `IBP` as `truncation` grows.

    It is `BernoulliProcess` with `BetaProcess` weights integrated out. Slots are independent.

    :param alpha: positive. A row holds αK / (α + K) features on average.
    :param beta: the concentration; positive.
    :param num_rows: N, the number of rows.
    :param truncation: K, the number of slots.

    >>> FiniteIBP(1.0, num_rows=2, truncation=3).mean[0].tolist()
    [0.25, 0.25, 0.25]
    """

    arg_constraints = {"alpha": constraints.positive, "beta": constraints.positive}
    has_beta_weights = True

    def __init__(
        self,
        alpha: ArrayLike,
        beta: ArrayLike = 1.0,
        *,
        num_rows: int,
        truncation: int,
        validate_args: bool | None = None,
    ) -> None:
        (self.alpha, self.beta), batch_shape = positive_parameters(alpha=alpha, beta=beta)
        super().__init__(batch_shape, num_rows, truncation, validate_args=validate_args)

    def truncation_error(self) -> Array:
        """An upper bound on the total variation distance from the infinite process.

        Both are taken in left-ordered form. The bound, like the distance, falls only as 1/K.
        """
        return finite_error(self.num_rows, self.truncation, self.alpha, self.beta)

    def _draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        weight_key, row_key = jax.random.split(key)
        alpha, beta = jnp.expand_dims(self.alpha, -1), jnp.expand_dims(self.beta, -1)
        a = alpha / self.truncation * beta
        logits = draw_beta_logits(weight_key, a, beta, (*shape, self.truncation))
        return draw_rows(row_key, logits, self.num_rows, shape)

    def log_prob_of_counts(self, counts: Array) -> Array:
        return density.finite_log_prob(counts, self.num_rows, self.alpha, self.beta)

    def _slot_means(self) -> Array:
        alpha = jnp.asarray(self.alpha, dtype=float)[..., None]
        return alpha / (alpha + self.truncation)

    def buffet(self) -> tuple[Array, Array, float]:
        return self.alpha, self.beta, 0.0

    def slot_odds(self, key: Array, counts: BySlot) -> odds.SlotOdds:
        return odds.finite(rng.seed_of(key), counts, self.num_rows, self.alpha, self.beta)

    def next_row(self, counts: BySlot) -> NextRow:
        a = self.alpha * self.beta / self.truncation
        probs = (counts + a) / (self.num_rows + a + self.beta)
        return NextRow(probs, (probs * (counts == 0)).sum())

    def log_kernel(self, counts: BySlot, old: BinaryMatrix) -> Array:
        return density.finite_log_kernel(counts, self.num_rows, self.alpha, self.beta)

    def entry_odds(self, Z: Array) -> Array:
        return odds.finite_entries(Z, self.alpha, self.beta)

    def weights_law(self) -> BetaProcess:
        return BetaProcess(self.alpha, self.beta, truncation=self.truncation, as_logits=True)
