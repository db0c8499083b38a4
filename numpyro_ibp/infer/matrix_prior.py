"""One interface to the matrix distributions, for samplers that see Z through its slots' counts."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import logsumexp
from scipy.special import gammaln

from numpyro_ibp.distributions import (
    IBP,
    BernoulliProcess,
    BinaryMatrix,
    FiniteIBP,
    StickBreakingIBP,
)
from numpyro_ibp.infer.program import Program, Site, Trace, is_latent, union
from numpyro_ibp.process import density
from numpyro_ibp.process.moments import feature_rate
from numpyro_ibp.samplers import slots, sticks


def is_counted(site: Site) -> bool:
    """Whether `MatrixPrior` covers a site. A subclass, a mask or a scale changes the density."""
    return (
        is_latent(site)
        and type(site["fn"]) in (IBP, FiniteIBP, StickBreakingIBP, BernoulliProcess)
        and np.ndim(site["value"]) == 2
        and site["scale"] is None
    )


def counted_sites(program: Program) -> list[str]:
    """The sites that may go through `MatrixPrior`.

    Another block of a `Gibbs` kernel would update α with the sticks integrated out, and leave
    the ones held here stale. Such a site must be sampled from its own `log_prob`.
    """

    def read(trace: Trace) -> dict[str, list[BinaryMatrix]]:
        fns = {name: site["fn"] for name, site in trace.items() if is_counted(site)}
        return {name: [fn] * isinstance(fn, StickBreakingIBP) for name, fn in fns.items()}

    return [
        k for k, found in program.sources(read).items() if not union(found) & set(program.siblings)
    ]


class MatrixPrior(NamedTuple):
    fn: BinaryMatrix
    counts: Array
    sticks: Array | None = None  # auxiliary weights, for `StickBreakingIBP` alone

    @classmethod
    def start(cls, fn: BinaryMatrix, counts: Array) -> "MatrixPrior":
        if isinstance(fn, StickBreakingIBP):
            return cls(fn, counts, sticks.init(counts, fn.num_rows, fn.alpha))
        return cls(fn, counts)

    def reorder_sticks(self, seed: Array, moving: Any = True) -> tuple["MatrixPrior", Array]:
        """Redraw all sticks but the last. The caller must put the slots in the order returned."""
        assert self.sticks is not None
        new = sticks.redraw_larger(seed, self.sticks, self.counts, self.fn.num_rows)
        new = jnp.where(moving, new, self.sticks)
        order = jnp.argsort(-new)
        return MatrixPrior(self.fn, self.counts[order], new[order]), order

    def redraw_last_stick(self, seed: Array) -> "MatrixPrior":
        assert self.sticks is not None
        fn = self.fn
        new = sticks.redraw_smallest(seed, self.sticks, self.counts, fn.num_rows, fn.alpha)
        return self._replace(sticks=new)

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
        if not isinstance(fn, IBP | FiniteIBP | StickBreakingIBP):
            return jnp.zeros(())
        beta, discount = getattr(fn, "beta", 1.0), getattr(fn, "discount", 0.0)
        rate = feature_rate(fn.num_rows, fn.alpha, beta, discount)
        k = np.arange(fn.truncation + 1)
        return jnp.maximum(-jnp.expm1(logsumexp(k * jnp.log(rate) - gammaln(k + 1)) - rate), 0)


def _bernoulli_terms(counts: Array, num_rows: int, logits: Array) -> Array:
    return density.bernoulli_log_prob_from_logits(counts[:, None], num_rows, logits[:, None])
