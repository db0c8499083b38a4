"""The draws that a fit keeps, in one form for every template and method."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.distributions import Distribution

from numpyro_ibp.core.axes import AnyArray
from numpyro_ibp.distributions import BinaryMatrix, MarkovIBP
from numpyro_ibp.distributions.correlated import CorrelatedFactors
from numpyro_ibp.families.base import law_of
from numpyro_ibp.families.law import Description, Parameters
from numpyro_ibp.plans.tuned import TunedPlan
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import Trace, Values

MAX_DRAWS = 100  # kept for each chain: a mean of so many is within a tenth of a deviation
WARN_ABOVE = 0.05  # of `pressure`; below it, the tilt of α is small beside its posterior width
_LEVELS = "log_density", "log_likelihood"
_BEHIND = 0.1  # nats a cell, as if a chain's noise were a tenth larger
_LEAST_GAP = 30  # nats, within which the chains of a tiny matrix wander


class Draw(NamedTuple):
    """One state of a chain, cut down to the slots in use."""

    bits: np.ndarray  # Z, packed along each row
    V: np.ndarray | None  # where Z is 1, row by row
    parameters: Parameters
    iteration: int

    @classmethod
    def pack(cls, Z: AnyArray, V: AnyArray | None, found: Description, iteration: int) -> "Draw":
        found = jax.tree.map(np.array, found)
        held = np.asarray(Z, bool)
        used = found.counts > 0
        found = found._replace(
            A=found.A[used], counts=found.counts[used], next_row=found.next_row[used]
        )
        if found.transitions is not None:
            found = found._replace(transitions=found.transitions[used])
        if found.affinities is not None:
            found = found._replace(affinities=found.affinities[np.ix_(used, used)])
        if found.correlations is not None and V is not None:
            # Until here it is a covariance. The loadings take over each factor's deviation.
            deviations = np.sqrt(np.diag(found.correlations))
            V = np.asarray(V) * deviations
            correlations = (found.correlations / np.outer(deviations, deviations))[used][:, used]
            found = found._replace(A=found.A / deviations[used, None], correlations=correlations)
        bits = np.packbits(held.compress(used, axis=1), axis=1)
        return cls(bits, None if V is None else np.asarray(V)[held], found, iteration)

    @property
    def A(self) -> np.ndarray:
        return self.parameters.A

    def held(self, rows: slice = slice(None)) -> np.ndarray:
        """Z ⊗ V."""
        Z = np.unpackbits(self.bits[rows], axis=1, count=len(self.A)).view(bool)
        held = Z.astype(self.A.dtype)
        if self.V is not None:
            first = np.bitwise_count(self.bits[: rows.start or 0]).sum(dtype=int)
            held[Z] = self.V[first : first + np.count_nonzero(Z)]
        return held

    def predictor(self, rows: slice = slice(None)) -> np.ndarray:
        predictor = self.held(rows) @ self.A + self.parameters.offset
        more = self.parameters.row_offset
        return predictor if more is None else predictor + more[rows, None]


class Chain(NamedTuple):
    """A chain after warm-up, on data of unit scale."""

    draws: list[Draw]  # thinned
    traces: dict[str, np.ndarray]  # the scalars, at every iteration


def traces_of(chains: list[Chain]) -> dict[str, np.ndarray]:
    """Each scalar, as (chains, iterations)."""
    return {name: np.array([chain.traces[name] for chain in chains]) for name in chains[0].traces}


def pressure(chains: list[Chain], truncation: int) -> float:
    """How hard the truncation binds: the prior's mass beyond it, or how often it is full."""
    full = np.mean([chain.traces["num_features"] == truncation for chain in chains])
    return float(max(full, np.mean([chain.traces["tail_mass"] for chain in chains])))


def lagging(chains: list[Chain], cells: int) -> list[int]:
    """The chains that are stuck far behind the best, in their fit and in their density alike.

    Other modes of real data differ by far less, and predictions gain from them.
    """
    late = {
        k: np.array([c.traces[k][len(c.traces[k]) // 2 :] for c in chains], float) for k in _LEVELS
    }
    best = late["log_density"].mean(1).argmax()
    bars = (
        x[best].mean() - max(_BEHIND * cells, 6 * x[best].std(), _LEAST_GAP) for x in late.values()
    )
    behind = [x.mean(1) < bar for x, bar in zip(late.values(), bars, strict=True)]
    return np.flatnonzero(np.all(behind, axis=0)).tolist()


def still_climbing(chains: list[Chain], cells: int) -> bool:
    """Whether some chain began its draws as far behind as a lagging one, and then caught up."""
    fits = np.array([chain.traces["log_likelihood"] for chain in chains], float)
    if fits.shape[1] < 2:
        return False
    early, late = np.array_split(fits, 2, axis=1)
    return bool((late.mean(1) - early.mean(1) > max(_BEHIND * cells, _LEAST_GAP)).any())


def describe_prior(fn: Distribution, Z: Array) -> Values:
    """The slots' counts, and the law of further rows, under a matrix prior or plain `Bernoulli`."""
    counts = Z.sum(0).astype(int)
    rows = getattr(fn, "num_rows", len(Z))
    process = None
    if isinstance(fn, BinaryMatrix):
        probs, rate = fn.next_row(counts)
        process = fn.buffet()
    else:
        probs = jnp.broadcast_to(fn.probs, Z.shape).mean(0)
        rate = (probs * (counts == 0)).sum()
    _, beta, discount = process or (0.0, 1.0, 0.0)
    further = jnp.array([rows + beta, discount, bool(process)], float)
    found = {"counts": counts, "next_row": probs, "new_rate": rate, "process": further}
    if isinstance(fn, MarkovIBP):
        found["transitions"] = fn.count(Z)
        found["stay_prior"] = jnp.array([fn.stay_on, fn.switch_off], float).ravel()
    return found


def describe(plan: TunedPlan, trace: Trace) -> Description[Array]:
    roles = plan.roles
    fn = trace[plan.X]["fn"]
    A = trace[roles.A]["value"] * (trace[roles.Y]["value"].T if roles.Y else 1)
    found = describe_prior(trace[roles.Z]["fn"], trace[roles.Z]["value"]) | {"A": A}
    for part in ("A", "V", "row_offset", "row_factor"):
        if name := getattr(roles, part):
            law = law_of(trace[name])
            found[f"{part}_prior"] = jnp.stack(jnp.broadcast_arrays(*getattr(law, "overall", law)))
    # A known offset that differs between the rows of X stays with the data.
    own = roles.offset or roles.row_offset or plan.known(trace).offset is None
    offset = jnp.atleast_2d(fn.offset if own else 0.0)
    if roles.row_offset:
        found["row_offset"] = trace[roles.row_offset]["value"].ravel()
    elif len(offset) > 1:
        found["row_offset"] = offset.ravel()
    by_column = roles.offset or "row_offset" not in found
    found["offset"] = jnp.zeros(A.shape[1], A.dtype) + (offset[0] if by_column else 0)
    if (dispersion := plan.dispersion(trace)) is not None:
        found["dispersion"] = jnp.asarray(dispersion, float)
    if roles.row_factor:
        found["row_factor"] = fn.row_factor
    if isinstance(trace[roles.A]["fn"], CorrelatedFactors):
        # The covariance is summed out, so it is drawn here. The last digits of A are the seed.
        seed = lax.bitcast_convert_type(A.ravel()[np.array([0, -1])].astype("float32"), "uint32")
        joint = CorrelatedFactors.law.regressions(seed, A, found["counts"] > 0)
        found["correlations"] = joint.covariance()
    return plan.family.describe(Description(**found, effects=fn.effects), fn)


def scalars(trace: Trace, Z: str) -> Values:
    """What a chain records at every iteration, for a state that does not carry it."""
    terms = {name: sites.log_prob(site) for name, site in sites.sample_sites(trace).items()}
    fn = sites.unmask(trace[Z]["fn"])
    zero = jnp.zeros(())
    return {k: x for k, x in sites.latent_values(trace).items() if not np.ndim(x)} | {
        "num_features": (trace[Z]["value"].sum(0) > 0).sum(),
        "log_density": sum(terms.values(), zero),
        "log_likelihood": sum((terms[name] for name in sites.observed_sites(trace)), zero),
        "tail_mass": fn.tail_mass() if isinstance(fn, BinaryMatrix) else zero,
    }
