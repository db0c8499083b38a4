"""What the tuned plan needs of a likelihood, and the checks of a model that families share."""

from collections.abc import Callable
from typing import ClassVar, Generic, TypeVar

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution
from scipy import sparse

from numpyro_ibp.core.axes import BySlot, Matrix, Seed
from numpyro_ibp.core.checks import is_traced
from numpyro_ibp.core.parts import Parts
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.distributions.correlated import CorrelatedFactors
from numpyro_ibp.distributions.mixed import ViewFeatures
from numpyro_ibp.families.law import Description, Law, Parameters
from numpyro_ibp.likelihoods import conjugate
from numpyro_ibp.likelihoods.by_view import ByView
from numpyro_ibp.likelihoods.cells import dot
from numpyro_ibp.likelihoods.correlated import Correlated
from numpyro_ibp.samplers.slots import Conditions
from numpyro_ibp.search import factorisations
from numpyro_ibp.search.births import whitened
from numpyro_ibp.search.covariates import removed
from numpyro_ibp.search.factorisations import Factorisation
from numpyro_ibp.search.start import Outline, Start
from numpyro_ibp.tracing.program import Site, Trace
from numpyro_ibp.tracing.sites import is_latent, unwrap

Data = TypeVar("Data")  # X as the sweep reads it
Summary = TypeVar("Summary")  # small arrays that give the log likelihood at any dispersion


# What a sweep returns: the parts, the slots' counts, and a summary.
Sweep = tuple[Parts[Array], BySlot, Summary]


class NotTunable(Exception):
    """The model is outside the tuned plan, for the reason given."""


class Family(Law, Generic[Data, Summary]):
    """A likelihood with a tuned sweep. Equal families share compiled code, so keep one of each."""

    has_weights = True
    light = True  # whether a sweep is mostly products, with few logs of cells
    every_cell = True  # whether a sweep visits the cells that a sparse matrix lacks
    cell_bytes = 12, 8  # a rough peak for each cell that it visits: once, and for each chain
    run_length = 1.0  # its share of a sampler's default number of iterations
    roomy = False  # whether an empty slot costs a sweep next to nothing
    few_cells = 0  # so many get them all, since compiling takes longer
    first_values: ClassVar[tuple[tuple[str, float], ...]] = ()  # where `fit` starts these sites

    def covers(self, fn: Distribution) -> bool:
        raise NotImplementedError

    def of(self, fn: Distribution) -> "Family":
        """Itself, unless it has a variant for each layout of a table."""
        return self

    def roles(self, trace: Trace, X: str) -> Parts[str]:
        """The site that plays each part, or `NotTunable`."""
        raise NotImplementedError

    def dispersion(self, fn: Distribution) -> Array:
        """The likelihood's own parameter, or None."""
        raise NotImplementedError

    def describe(self, found: Description[Array], fn: Distribution) -> Description[Array]:
        """A draw, with what only this likelihood has."""
        return found

    def prepare(self, observed: Observed, complete: bool | None = None) -> Data:
        """For a shard, `complete` says whether no shard lacks a cell."""
        raise NotImplementedError

    def search(self, rng: np.random.Generator, observed: Observed, outline: Outline) -> Start:
        """A good state, found on the host."""
        raise NotImplementedError

    def factorisation(self, outline: Outline) -> Factorisation | None:
        """The priors under which `search.ascent` can find its features, if there are such."""
        return factorisations.of_factors(outline)

    def gaussian_cells(self, observed: Observed, mean: Parameters) -> Matrix:
        """X as that factorisation takes it, given a posterior mean. Rows are as a user has them."""
        return dense(self.known(observed, mean))

    def extend(self, observed: Observed, start: Start) -> Start:
        """The same features, with Z and V for other rows."""
        raise NotImplementedError

    def residuals(self, rng: np.random.Generator, observed: Observed, start: Start) -> Matrix:
        """Whitened, on the predictor's scale. Needed only if the search proposes births."""
        return whitened(removed(dense(observed), observed.covariates, start), start)

    def sweep(self, seed: Seed, data: Data, parts: Parts[Array], given: Conditions) -> Sweep:
        """Redraw the parts on one shard. What the data cannot see may be left stale."""
        raise NotImplementedError

    def summarise(self, data: Data, parts: Parts[Array], given: Conditions) -> Summary:
        raise NotImplementedError

    def log_likelihood(self, summary: Summary, dispersion: Array) -> Array:
        """By default the summary is the log likelihood, and only the sweep moves the dispersion."""
        return jnp.asarray(summary)

    def change(self, summary: Summary, old: Array, new: Array) -> Array:
        """The change in the log likelihood, for each entry of the dispersion."""
        return jnp.zeros(())


def dense(observed: Observed) -> Matrix:
    """X as a dense matrix, less the known offset."""
    X = observed.X
    xp = jnp if is_traced(observed) else np
    X = xp.asarray(X.toarray() if sparse.issparse(X) else X)
    return X if observed.offset is None else X - xp.asarray(observed.offset)


def known(parts: Parts[Array]) -> Array | float:
    """What the covariates add to a sweep's rows."""
    if parts.effects is None or parts.covariates is None:
        return 0.0
    return dot(parts.covariates, parts.effects)


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NotTunable(reason)


def is_one_number(value: ArrayLike) -> bool:
    return np.size(value) == 1 or (not is_traced(value) and np.ptp(np.asarray(value)) == 0)


def reduced(value: ArrayLike) -> Array:
    """A parameter as one number if it is one, and else as a vector."""
    flat = jnp.ravel(jnp.asarray(value, float))
    return flat[0] if is_one_number(value) else flat


def site_of(trace: Trace, value: object) -> str | None:
    """The latent site whose value this is, unchanged."""
    return next((k for k, s in trace.items() if is_latent(s) and s["value"] is value), None)


def factor_roles(trace: Trace, X: str) -> Parts[str]:
    """Z, A, V and a latent offset, as any factor likelihood has them."""
    fn = trace[X]["fn"]
    Z, A, V, offset = (site_of(trace, value) for value in (fn.Z, fn.A, fn.weights, fn.offset))
    if Z is None or A is None:
        raise NotTunable(f"the Z and A of {X!r} are not both latent sites, passed on unchanged")
    if fn.weights is not None:
        whole = V and np.shape(fn.weights) == np.shape(fn.Z)
        require(whole, f"the weights of {X!r} are not a latent site of Z's shape")
    effects = site_of(trace, fn.effects)
    require(effects or fn.effects is None, f"the effects of {X!r} are not a latent site")
    return Parts(Z, A, V, offset=offset, effects=effects)


def swept_dispersion(trace: Trace, dispersion: Array | None, what: str) -> str | None:
    """Its site, for a family whose sweep alone can move it."""
    name = site_of(trace, dispersion)
    known = name or not is_traced(dispersion)
    require(known, f"the {what} is neither fixed nor a latent site, passed on unchanged")
    return name


def normal_roles(trace: Trace, roles: Parts[str]) -> Parts[str]:
    """The conditions of `weighted_gibbs` on the priors."""
    if not isinstance(trace[roles.A]["fn"], CorrelatedFactors):
        require_law(trace[roles.A], conjugate.Normal, by_column=True)
    for name in filter(None, (roles.V, roles.offset, roles.row_offset)):
        require_law(trace[name], conjugate.Normal, centred=False)
    loc = unwrap(trace[roles.V or ""]["fn"]).loc
    require(not is_traced(loc) and is_one_number(loc), f"{roles.V!r} has no one fixed mean")
    return roles


def _parameters(site: Site) -> tuple[Callable[..., conjugate.Law] | None, tuple[ArrayLike, ...]]:
    fn = unwrap(site["fn"])
    if type(fn) is dist.Normal:
        return conjugate.Normal, (fn.loc, fn.scale)
    if type(fn) is dist.HalfNormal:
        return conjugate.PositiveNormal, (0.0, fn.scale)
    if type(fn) is dist.LeftTruncatedDistribution:  # only in `parts`, which cuts a normal at zero
        return conjugate.PositiveNormal, (fn.base_dist.loc, fn.base_dist.scale)
    if type(fn) is dist.Gamma:
        return conjugate.Gamma, (fn.concentration, fn.rate)
    return (conjugate.Gamma, (1.0, fn.rate)) if type(fn) is dist.Exponential else (None, ())


def law_of(site: Site) -> "conjugate.Law | ByView | Correlated":
    if isinstance(site["fn"], ViewFeatures | CorrelatedFactors):
        return site["fn"].law
    kind, parameters = _parameters(site)
    assert kind is not None
    return kind(*map(reduced, parameters))


def require_law(site: Site, kind: type, *, by_column: bool = False, centred: bool = True) -> None:
    """Require a conjugate prior that treats all slots alike, and all columns unless allowed."""
    name = site["name"]
    shape = np.shape(site["value"])
    found, parameters = _parameters(site)
    require(found is kind, f"{name!r} is not {kind.__name__}")
    if kind is conjugate.Normal:
        loc, *rest = parameters
        zero = not is_traced(loc) and not np.any(np.asarray(loc))
        require(zero or not centred, f"{name!r} does not have mean zero")
        parameters = tuple(rest)
    for value in parameters:
        columns = by_column and np.shape(value) in (shape[-1:], (1, *shape[-1:]))
        require(columns or is_one_number(value), f"the prior of {name!r} varies too much over it")
