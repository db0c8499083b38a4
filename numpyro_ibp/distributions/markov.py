"""`MarkovIBP`: features that last, over rows in order."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import BySlot
from numpyro_ibp.core.checks import check_count, check_lengths
from numpyro_ibp.distributions.arguments import positive_parameters
from numpyro_ibp.distributions.bernoulli_process import finite_logits
from numpyro_ibp.distributions.binary_matrix import BinaryMatrix
from numpyro_ibp.process import markov
from numpyro_ibp.process.buffet import NextRow
from numpyro_ibp.process.odds import SlotOdds
from numpyro_ibp.process.truncation import choose_truncation, ibp_tail_mass


class MarkovIBP(BinaryMatrix):
    """The Markov Indian buffet process, given that it has at most `truncation` features.

    Each feature is a two-state chain down the rows, and is off before each sequence. Its chances
    of switching on and of staying on are its own, and are integrated out. The number of features
    has the same law as under `IBP(alpha)`.

    :param alpha: the mean number of features in the first row; positive.
    :param stay_on: with `switch_off`, the Beta prior of each feature's chance of staying on.
    :param num_rows: N, the number of rows.
    :param truncation: K, the number of slots, as in `IBP`.
    :param sequences: the lengths of independent sequences that follow each other down the rows.

    >>> prior = MarkovIBP(1.0, num_rows=6, truncation=1)
    >>> lasting, flickering = jnp.array([[0, 0, 0, 1, 1, 1], [0, 1, 0, 0, 1, 1]])[..., None]
    >>> round(float(jnp.exp(prior.log_prob(lasting) - prior.log_prob(flickering))), 2)
    6.0
    """

    arg_constraints = dict.fromkeys(("alpha", "stay_on", "switch_off"), constraints.positive)
    pytree_aux_fields = ("sequences",)
    is_ordered = True

    def __init__(
        self,
        alpha: ArrayLike,
        *,
        stay_on: ArrayLike = 1.0,
        switch_off: ArrayLike = 1.0,
        num_rows: int,
        truncation: int | None = None,
        sequences: Sequence[int] | ArrayLike | None = None,
        validate_args: bool | None = None,
    ) -> None:
        parameters, batch_shape = positive_parameters(
            alpha=alpha, stay_on=stay_on, switch_off=switch_off
        )
        self.alpha, self.stay_on, self.switch_off = parameters
        lengths = [check_count("num_rows", num_rows)] if sequences is None else sequences
        hint = "Under fit, pass them to fit and not to the prior."
        self.sequences = check_lengths("sequences", lengths, num_rows, hint)
        if truncation is None:
            truncation = choose_truncation(alpha, num_rows=num_rows)
        super().__init__(batch_shape, num_rows, truncation, validate_args=validate_args)

    @property
    def _parameters(self) -> tuple[Array, Array, Array]:
        return self.alpha, self.stay_on, self.switch_off

    def truncation_error(self) -> Array:
        """The probability that the infinite process has more than `truncation` features."""
        return ibp_tail_mass(*self.event_shape, *self.buffet())

    def _draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        return markov.draw(key, self.sequences, self.truncation, *self._parameters, shape)

    def count(self, Z: Array) -> Array:
        """Each slot's transitions, as (..., slots, from, to)."""
        return jnp.asarray(markov.transitions(jnp.asarray(Z != 0), self.sequences))

    def log_prob_of_counts(self, counts: Array) -> Array:
        return markov.log_prob(counts, self.num_rows, *self._parameters)

    def buffet(self) -> tuple[Array, float, float]:
        return self.alpha, 1.0, 0.0

    def slot_odds(self, key: Array, counts: Array) -> SlotOdds:
        return markov.slot_odds(rng.seed_of(key), counts, self.sequences, *self._parameters)

    def next_row(self, counts: BySlot) -> NextRow:
        """Of a row whose neighbours are unknown, given each slot's ones."""
        return NextRow(counts / (self.num_rows + 1), jnp.asarray(self.alpha / (self.num_rows + 1)))

    def log_kernel(self, counts: Array, old: BinaryMatrix) -> Array:
        now, before = (markov.log_staying(counts, x.stay_on, x.switch_off) for x in (self, old))
        return markov.log_rate_kernel(counts, self.num_rows, self.alpha) + (now - before).sum()

    def entry_odds(self, Z: Array) -> Array:
        return markov.entry_odds(Z, self.sequences, *self._parameters)

    def chances(self, Z: Array) -> Array:
        """(2, slots): the mean chances of switching on and of staying on, given these paths."""
        counts = self.count(Z)
        onsets = counts[:, 0, 1] / (counts[:, 0].sum(1) + 1)
        total = counts[:, 1].sum(1) + self.stay_on + self.switch_off
        return jnp.stack([onsets, (counts[:, 1, 1] + self.stay_on) / total])


class KnownChains(BinaryMatrix):
    """Paths over the rows of `like`, under known `MarkovIBP.chances`."""

    arg_constraints = {"logits": constraints.independent(constraints.real, 2)}
    pytree_aux_fields = ("sequences",)
    is_ordered = True
    count = MarkovIBP.count

    def __init__(self, chances: Array, like: MarkovIBP) -> None:
        self.logits = finite_logits(chances, False)
        self.sequences = like.sequences
        super().__init__((), *like.event_shape)

    def log_prob_of_counts(self, counts: Array) -> Array:
        moves = jax.nn.log_sigmoid(self.logits.T[..., None] * jnp.array([-1, 1]))
        return (counts * moves).sum((-3, -2, -1))

    def slot_odds(self, key: Array, counts: Array) -> SlotOdds:
        onsets, stays = self.logits
        starts = jnp.asarray(markov.starts_of(self.sequences))
        return SlotOdds(onsets, onsets, stays=stays, starts=starts)

    def next_row(self, counts: BySlot) -> NextRow:
        return super().next_row(counts)
