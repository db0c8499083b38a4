"""One interface to the matrix distributions, for samplers that see Z through its slots' counts."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import logsumexp
from scipy.special import gammaln

from numpyro_ibp.distributions import IBP, BinaryMatrix, FiniteIBP, StickBreakingIBP
from numpyro_ibp.process import density
from numpyro_ibp.process.moments import feature_rate
from numpyro_ibp.samplers import slots, sticks


class MatrixPrior(NamedTuple):
    fn: BinaryMatrix
    counts: Array
    sticks: Array | None = None  # auxiliary weights, for `StickBreakingIBP` alone

    @classmethod
    def start(cls, fn: BinaryMatrix, counts: Array) -> "MatrixPrior":
        if isinstance(fn, StickBreakingIBP):
            return cls(fn, counts, sticks.init(counts, fn.num_rows, fn.alpha))
        return cls(fn, counts)

    def redraw_sticks(self, seeds: Array) -> tuple["MatrixPrior", Array]:
        """New sticks, from two seeds, and the order into which the caller must put the slots."""
        assert self.sticks is not None
        new, order = sticks.step(seeds, self.sticks, self.counts, self.fn.num_rows, self.fn.alpha)
        return MatrixPrior(self.fn, self.counts[order], new), order

    def odds(self, seed: Array) -> slots.SlotOdds:
        fn, counts = self.fn, self.counts
        if isinstance(fn, IBP):
            return slots.ibp(seed, counts, fn.num_rows, fn.alpha, fn.beta, fn.discount)
        if isinstance(fn, FiniteIBP):
            return slots.finite(seed, counts, fn.num_rows, fn.alpha, fn.beta)
        return slots.given(fn.logits if self.sticks is None else sticks.logits(self.sticks))

    def log_kernel(self, fn: BinaryMatrix) -> Array:
        """The log density of other parameters, up to a constant that float32 could not hold."""
        counts, rows = self.counts, fn.num_rows
        if isinstance(fn, IBP):
            return density.ibp_log_kernel(counts, rows, fn.alpha, fn.beta, fn.discount)
        if isinstance(fn, FiniteIBP):
            return density.finite_log_kernel(counts, rows, fn.alpha, fn.beta)
        if self.sticks is not None:
            return sticks.log_kernel(self.sticks, counts, rows, self.fn.alpha, fn.alpha)
        new, old = (_bernoulli_terms(counts, rows, each.logits) for each in (fn, self.fn))
        return (new - old).sum()

    def move_to(self, fn: BinaryMatrix) -> "MatrixPrior":
        """Take up new parameters, along the path on which `log_kernel` scored them."""
        if self.sticks is None:
            return self._replace(fn=fn)
        stretched = sticks.stretch(self.sticks, self.counts, self.fn.alpha, fn.alpha)
        return MatrixPrior(fn, self.counts, stretched)

    def log_density(self) -> Array:
        """log P(Z), or the joint density of Z and the log sticks where those are held."""
        if self.sticks is None:
            return self.fn.log_prob_of_counts(self.counts)
        return sticks.log_density(self.sticks, self.counts, self.fn.num_rows, self.fn.alpha)

    def tail_mass(self) -> Array:
        """The probability that the infinite process would need more slots than there are."""
        fn = self.fn
        if self.sticks is not None:
            return -jnp.expm1(-fn.num_rows * fn.alpha * jnp.exp(self.sticks[-1]))
        if not isinstance(fn, IBP | FiniteIBP):
            return jnp.zeros(())
        rate = feature_rate(fn.num_rows, fn.alpha, fn.beta, getattr(fn, "discount", 0.0))
        k = np.arange(fn.truncation + 1)
        return jnp.maximum(-jnp.expm1(logsumexp(k * jnp.log(rate) - gammaln(k + 1)) - rate), 0)


def _bernoulli_terms(counts: Array, num_rows: int, logits: Array) -> Array:
    return density.bernoulli_log_prob_from_logits(counts[:, None], num_rows, logits[:, None])
