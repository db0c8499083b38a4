"""What the tuned plan needs from a likelihood, and the checks that the families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from numpyro_ibp.checks import is_traced
from numpyro_ibp.infer.program import Site, Trace, Values, is_latent, unwrap
from numpyro_ibp.likelihoods import conjugate
from numpyro_ibp.samplers.slots import SlotOdds
from numpyro_ibp.shard import Shard

FAMILIES: list["Family"] = []
SLOT_AXES = {"Z": 1, "V": 1, "Y": 1, "A": 0}


class Roles(NamedTuple):
    """The sites' names, by their parts in the predictor (Z ⊗ V)(A ⊗ Yᵀ) + offset + row_offset."""

    X: str
    Z: str
    A: str
    V: str | None = None
    Y: str | None = None
    offset: str | None = None
    row_offset: str | None = None
    spread: str | None = None  # the noise or overdispersion, where it is drawn entry by entry

    def swept(self) -> dict[str, str]:
        """The sites that a sweep updates."""
        return {role: name for role, name in self._asdict().items() if name and role != "X"}


class Conditions(NamedTuple):
    """What a sweep holds fixed."""

    priors: Mapping[str, Any]  # by role: a `conjugate.Law`, Y's logits, or the spread's own law
    spread: Any
    odds: SlotOdds
    shard: Shard


class NotTunable(Exception):
    """The model is outside the tuned plan, for the reason given."""


@dataclass(frozen=True)
class Family:
    """A likelihood's tuned updates. Defining a subclass with `likelihoods` registers it.

    A *state* maps roles to values. A *summary* is whatever small arrays give the log likelihood
    at any spread. *Inputs* are the parts of the observed site that no latent site affects.
    """

    likelihoods: ClassVar[tuple[type, ...]]

    def __init_subclass__(cls) -> None:
        if "likelihoods" in vars(cls):
            FAMILIES.append(cls())

    def covers(self, fn: Any) -> bool:
        return type(fn) in self.likelihoods

    def roles(self, trace: Trace, X: str) -> Roles:
        """Match the sites to their roles, or raise `NotTunable`."""
        raise NotImplementedError

    def inputs(self, site: Site, roles: Roles) -> Values:
        return {"X": site["value"], "offset": None if roles.offset else site["fn"].offset}

    def spread(self, fn: Any) -> Any:
        """The likelihood's own parameter, if it has one."""
        return None

    def prepare(self, inputs: Values, complete: bool | None = None) -> Any:
        """The data as the sweep reads it. For a shard, `complete` says if no shard lacks a cell."""
        raise NotImplementedError

    def search(self, rng: np.random.Generator, inputs: Values, slots: int) -> Values:
        """A good state with at most this many features, found on the host."""
        raise NotImplementedError

    def extend(self, inputs: Values, start: Values) -> Values:
        """Z and V for other rows, given the features of a search."""
        raise NotImplementedError

    def sweep(
        self, seed: Array, data: Any, state: Values, counts: Array, given: Conditions
    ) -> tuple[Values, Array, Any]:
        """The new state, counts and summary. What the data cannot see may be left stale."""
        raise NotImplementedError

    def summarise(self, data: Any, state: Values, spread: Any, shard: Shard) -> Any:
        raise NotImplementedError

    def log_likelihood(self, summary: Any, spread: Any) -> Array:
        return summary

    def change(self, summary: Any, old: Any, new: Any) -> Array:
        """The change in the log likelihood, for each entry of the spread."""
        return jnp.zeros(())


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise NotTunable(reason)


def is_one_number(value: Any) -> bool:
    return np.size(value) == 1 or (not is_traced(value) and np.ptp(np.asarray(value)) == 0)


def reduced(value: Any) -> Array:
    """A parameter as one number if it is one, and else as a vector."""
    flat = jnp.ravel(jnp.asarray(value, float))
    return flat[0] if is_one_number(value) else flat


def site_of(trace: Trace, value: Any) -> str | None:
    """The latent site whose value this is, unchanged."""
    return next((k for k, s in trace.items() if is_latent(s) and s["value"] is value), None)


def factor_roles(trace: Trace, X: str) -> Roles:
    """Z, A, V and a latent offset, as any factor likelihood has them."""
    fn = trace[X]["fn"]
    Z, A, V, offset = (site_of(trace, value) for value in (fn.Z, fn.A, fn.weights, fn.offset))
    if Z is None or A is None:
        raise NotTunable(f"the Z and A of {X!r} are not both latent sites, passed on unchanged")
    if fn.weights is not None:
        whole = V and np.shape(fn.weights) == np.shape(fn.Z)
        require(whole, f"the weights of {X!r} are not a latent site of Z's shape")
    return Roles(X, Z, A, V, offset=offset)


def _parameters(site: Site) -> tuple[Callable[..., conjugate.Law] | None, tuple[Any, ...]]:
    fn = unwrap(site["fn"])
    if type(fn) is dist.Normal:
        return conjugate.Normal, (fn.loc, fn.scale)
    if type(fn) is dist.Gamma:
        return conjugate.Gamma, (fn.concentration, fn.rate)
    return (conjugate.Gamma, (1.0, fn.rate)) if type(fn) is dist.Exponential else (None, ())


def law_of(site: Site) -> conjugate.Law:
    kind, parameters = _parameters(site)
    assert kind is not None
    return kind(*map(reduced, parameters))


def require_law(site: Site, kind: type, *, by_column: bool = False, centred: bool = True) -> None:
    """Require a conjugate prior that treats all slots alike, and all columns unless allowed."""
    name, shape, (found, parameters) = site["name"], np.shape(site["value"]), _parameters(site)
    require(found is kind, f"{name!r} is not {kind.__name__}")
    if kind is conjugate.Normal:
        loc, *rest = parameters
        zero = not is_traced(loc) and not np.any(np.asarray(loc))
        require(zero or not centred, f"{name!r} does not have mean zero")
        parameters = tuple(rest)
    for value in parameters:
        columns = by_column and np.shape(value) in (shape[-1:], (1, *shape[-1:]))
        require(columns or is_one_number(value), f"the prior of {name!r} varies too much over it")
