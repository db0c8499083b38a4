"""The draws that a fit keeps, in one form for every template and method."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ibp.distributions import FiniteIBP
from numpyro_ibp.infer.families.base import law_of
from numpyro_ibp.infer.matrix_prior import MatrixPrior
from numpyro_ibp.infer.program import Trace, Values, is_latent, log_prob, unmask
from numpyro_ibp.infer.tuned import TunedPlan
from numpyro_ibp.process.density import log_singleton_weight

_BY_SLOT = ("A", "counts", "next_row")


class Draw(NamedTuple):
    """One state of a chain, cut down to the slots in use, with Z packed eight entries to a byte.

    docs/format.md lists the keys of `values`.
    """

    bits: np.ndarray
    values: dict[str, np.ndarray]

    @classmethod
    def pack(cls, Z: Any, V: Any, description: Values) -> "Draw":
        values = {name: np.array(value) for name, value in description.items()}
        used = values["counts"] > 0
        values |= {name: values[name][used] for name in _BY_SLOT}
        held = np.asarray(Z, bool)
        if V is not None:
            values["V"] = np.asarray(V)[held]
        return cls(np.packbits(held.compress(used, axis=1), axis=1), values)

    @property
    def A(self) -> np.ndarray:
        return self.values["A"]

    def Z(self, rows: slice = slice(None)) -> np.ndarray:
        return np.unpackbits(self.bits[rows], axis=1, count=len(self.A)).view(bool)

    def held(self, rows: slice = slice(None)) -> np.ndarray:
        """Z ⊗ V."""
        Z = self.Z(rows)
        held = Z.astype(self.A.dtype)
        if "V" in self.values:
            first = np.bitwise_count(self.bits[: rows.start or 0]).sum(dtype=int)
            held[Z] = self.values["V"][first : first + np.count_nonzero(Z)]
        return held

    def predictor(self, rows: slice = slice(None)) -> np.ndarray:
        predictor = self.held(rows) @ self.A + self.values["offset"]
        if "row_offset" in self.values:
            predictor += self.values["row_offset"][rows, None]
        return predictor


class Chain(NamedTuple):
    """A chain after warm-up, on data of unit scale."""

    draws: list[Draw]  # thinned
    traces: dict[str, np.ndarray]  # the scalars, at every iteration


def describe_prior(fn: Any, Z: Array) -> Values:
    """The slots' counts, and the law of further rows."""
    counts, rows = Z.sum(0).astype(int), getattr(fn, "num_rows", len(Z))
    beta, discount = getattr(fn, "beta", 1.0), getattr(fn, "discount", 0.0)
    learned = hasattr(fn, "alpha")
    if learned and not isinstance(fn, FiniteIBP):
        probs = (counts - discount) / (rows + beta)
        rate = jnp.exp(log_singleton_weight(rows + 1, fn.alpha, beta, discount))
    else:
        if learned:
            a = fn.alpha * beta / len(counts)
            probs = (counts + a) / (rows + a + beta)
        else:
            probs = jnp.broadcast_to(fn.probs, Z.shape).mean(0)
        rate = (probs * (counts == 0)).sum()
    process = jnp.array([rows + beta, discount, learned], float)
    return {"counts": counts, "next_row": probs, "new_rate": rate, "process": process}


def describe(plan: TunedPlan, trace: Trace) -> Values:
    """All of a draw but Z and V."""
    roles, fn = plan.roles, trace[plan.roles.X]["fn"]
    A = trace[roles.A]["value"] * (trace[roles.Y]["value"].T if roles.Y else 1)
    values = describe_prior(trace[roles.Z]["fn"], trace[roles.Z]["value"]) | {"A": A}
    by_row = np.shape(fn.offset)[1:] == (1,)
    values["offset"] = jnp.zeros(A.shape[1], A.dtype) + (0 if by_row else jnp.squeeze(fn.offset))
    if by_row or roles.row_offset:
        values["row_offset"] = jnp.ravel(fn.offset if by_row else fn.row_offset)
    for role in ("A", "V", "row_offset"):
        if name := getattr(roles, role):
            values[f"{role}_prior"] = jnp.stack(jnp.broadcast_arrays(*law_of(trace[name])))
    spread = plan.family.spread(fn)
    return values if spread is None else values | {"spread": jnp.asarray(spread, float)}


def scalars(trace: Trace, Z: str) -> Values:
    """What a chain records at every iteration, for a state that does not carry it."""
    sites = {name: site for name, site in trace.items() if site["type"] == "sample"}
    terms = {name: log_prob(site) for name, site in sites.items()}
    counts, fn = sites[Z]["value"].sum(0), unmask(sites[Z]["fn"])
    return {k: s["value"] for k, s in sites.items() if is_latent(s) and not np.ndim(s["value"])} | {
        "num_features": (counts > 0).sum(),
        "log_density": sum(terms.values()),
        "log_likelihood": sum(terms[k] for k, site in sites.items() if site["is_observed"]),
        "tail_mass": MatrixPrior(fn, counts).tail_mass(),
    }
