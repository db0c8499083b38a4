"""What the distributions over binary matrices share."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import logsumexp
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample
from scipy.special import gammaln

from numpyro_ibp.core.axes import BySlot
from numpyro_ibp.core.checks import check_count
from numpyro_ibp.distributions.arguments import as_array, check_event_shape, check_key
from numpyro_ibp.process.buffet import NextRow
from numpyro_ibp.process.moments import feature_rate
from numpyro_ibp.process.odds import SlotOdds

# These hold for one density only, so a subclass with another density does not inherit them.
_OF_THE_DENSITY = (
    *("slot_odds", "next_row", "tail_mass", "buffet", "log_kernel", "entry_odds", "weights_law"),
    *("is_infinite", "has_beta_weights", "holds_sticks"),
)


@jax.jit
def _is_binary(value: Array) -> Array:
    return ((value == 0) | (value == 1)).all((-2, -1))


class BinaryMatrix(Distribution):
    """A law for int32 matrices of shape (num_rows, truncation).

    Its density depends on a matrix only through `count`, each slot's ones. A subclass supplies
    `log_prob_of_counts`, and for `fit` and the fast plans `slot_odds` and `next_row` too.

    >>> class Even(BinaryMatrix):
    ...     def log_prob_of_counts(self, counts):
    ...         return self.num_rows * self.truncation * jnp.log(0.5)
    >>> float(jnp.exp(Even((), 2, 2).log_prob(jnp.eye(2))))
    0.0625
    """

    support = constraints.independent(constraints.boolean, 2)
    has_rsample = False
    is_ordered = False  # whether each slot is a Markov chain down the rows
    is_infinite = False  # whether it is `buffet()` itself, given that the features fit
    has_beta_weights = False  # whether `SlotOdds.shapes` is known, so that weights integrate out
    holds_sticks = False  # whether a sampler must keep `StickBreaking` weights beside Z

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()

        def distance(name: str) -> int:
            return next(i for i, base in enumerate(cls.__mro__) if name in vars(base))

        for name in _OF_THE_DENSITY:
            if distance(name) > min(distance("log_prob"), distance("log_prob_of_counts")):
                setattr(cls, name, vars(BinaryMatrix)[name])

    def __init__(
        self,
        batch_shape: tuple[int, ...],
        num_rows: int,
        truncation: int,
        *,
        validate_args: bool | None = None,
    ) -> None:
        event_shape = check_count("num_rows", num_rows), check_count("truncation", truncation)
        super().__init__(batch_shape, event_shape, validate_args=validate_args)

    @property
    def has_enumerate_support(self) -> bool:
        """False. To a stock algorithm, which would go on to fail obscurely, it names the fix."""
        # `mask` and `expand` ask as well, and only the caller tells them apart.
        here = inspect.currentframe()
        caller = here.f_back.f_globals.get("__name__", "") if here and here.f_back else ""
        if not caller.startswith("numpyro.infer."):
            return False
        raise RuntimeError(
            f"A latent {type(self).__name__} site is a binary matrix, with too many values for "
            "NUTS, DiscreteHMCGibbs or a stock autoguide to enumerate. Use MCMC(IBPGibbs(model), "
            "...), or SVI(model, AutoIBP(model), optimizer, IBP_ELBO()). For NUTS on a relaxation "
            "use IBPNUTS(model), and for DiscreteHMCGibbs pass it bitwise(model)."
        )

    @property
    def num_rows(self) -> int:
        """N, the number of rows."""
        return self.event_shape[0]

    @property
    def truncation(self) -> int:
        """K, the number of slots."""
        return self.event_shape[1]

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        return self._draw(check_key(key), (*sample_shape, *self.batch_shape))

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        """The log probability of a bool, integer or float matrix; −∞ unless it is binary."""
        value = as_array(value)
        check_event_shape(self, value, "(num_rows, truncation)")
        return jnp.where(_is_binary(value), self.log_prob_of_counts(self.count(value)), -jnp.inf)

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(self._slot_means()[..., None, :], self.shape())

    @property
    def variance(self) -> Array:
        mean = self.mean
        return mean * (1 - mean)

    def _draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        raise NotImplementedError

    def _slot_means(self) -> Array:
        """P(an entry is 1), with a last axis that broadcasts over the slots."""
        raise NotImplementedError

    def count(self, Z: Array) -> Array:
        """All that the density sees of Z: each slot's ones, unless the rows are ordered."""
        return jnp.sum(Z != 0, -2, dtype=jnp.int32)

    def log_prob_of_counts(self, counts: Array) -> Array:
        """The log probability of any one matrix with these counts."""
        raise NotImplementedError

    # What samplers ask of one matrix's prior

    @classmethod
    def has_odds(cls) -> bool:
        """Whether samplers may see the matrix through its counts alone."""
        base = BinaryMatrix
        stated = cls.slot_odds is not base.slot_odds or cls.holds_sticks
        return stated and cls.next_row is not base.next_row and cls.log_prob is base.log_prob

    def slot_odds(self, key: Array, counts: BySlot) -> SlotOdds:
        """Draw each slot's weight given its count, or given one row if it has none."""
        raise NotImplementedError

    def next_row(self, counts: BySlot) -> NextRow:
        """The law of one more row. This default is only an estimate, with no new features."""
        return NextRow(counts / (self.num_rows + 1), jnp.zeros(()))

    def buffet(self) -> tuple[ArrayLike, ArrayLike, ArrayLike] | None:
        """α, β and the discount of the infinite process that this stands for, if there is one."""
        return None

    def tail_mass(self) -> Array:
        """The probability that the infinite process would need more slots than there are."""
        if (process := self.buffet()) is None:
            return jnp.zeros(())
        rate = feature_rate(self.num_rows, *process)
        k = np.arange(self.truncation + 1)
        return jnp.maximum(-jnp.expm1(logsumexp(k * jnp.log(rate) - gammaln(k + 1)) - rate), 0)

    def log_kernel(self, counts: BySlot, old: "BinaryMatrix") -> Array:
        """The log density less a constant, which may be too large for float32 and involve `old`."""
        return self.log_prob_of_counts(counts) - old.log_prob_of_counts(counts)

    def entry_odds(self, Z: Array) -> Array | None:
        """The log odds of each entry given all the others, where a formula gives them."""
        return None

    def weights_law(self) -> Distribution | Array | None:
        """The law of the logits given which the rows are independent, or those logits."""
        return None
