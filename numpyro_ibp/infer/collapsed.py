"""`CollapsedGibbs`: the tuned plan with the collapsed sweep in place of its own."""

from dataclasses import dataclass, replace
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.primitives import Messenger

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import Seed
from numpyro_ibp.core.checks import is_traced
from numpyro_ibp.core.parts import Parts
from numpyro_ibp.distributions import CollapsedGaussian, GaussianFactors
from numpyro_ibp.families.base import Conditions, NotTunable, Sweep, require
from numpyro_ibp.families.gaussian import GAUSSIAN, Gaussian, Prepared
from numpyro_ibp.infer.kernel import IBPGibbs
from numpyro_ibp.likelihoods import collapsed
from numpyro_ibp.plans.state import IBPGibbsState
from numpyro_ibp.plans.tunable import tuned_plan
from numpyro_ibp.plans.tuned import TunedPlan
from numpyro_ibp.samplers import collapsed_gibbs
from numpyro_ibp.tracing.program import Model, Program, Site, Values, check_model
from numpyro_ibp.tracing.sites import log_prob, sample_sites

FEATURES = "_collapsed_features"


class Uncollapse(Messenger):
    """States an observed `CollapsedGaussian` as `GaussianFactors`, with a site for A."""

    def process_message(self, msg: Site) -> None:
        if msg["type"] != "sample" or type(fn := msg["fn"]) is not CollapsedGaussian:
            return
        if msg["is_observed"] and not fn.batch_shape and msg["scale"] is None:
            fn.check_value(msg["value"])
            shape = np.shape(fn.Z)[1], np.shape(msg["value"])[-1]
            law = dist.Normal(0.0, fn.feature_scale).expand(shape).to_event(2)
            A = numpyro.sample(f"{FEATURES}_{msg['name']}", law)
            msg["fn"] = GaussianFactors(fn.Z, A, fn.noise_scale)


def uncollapsed(program: Program) -> Program:
    return replace(program, model=Uncollapse(program.model))


def with_features(program: Program, draws: Values) -> tuple[Program, Values]:
    """The uncollapsed model, and its (chain, draw, ...) draws with the features drawn too."""
    whole = uncollapsed(program)
    names = [name for name in whole.shapes() if name not in draws]
    if not names:
        return program, draws

    def features(numbered: tuple[Array, Values]) -> Values:
        index, values = numbered
        trace = program.trace(values)
        found = {}
        seeds = rng.stream(rng.split(jax.random.key(index))[1])
        for name, seed in zip(names, seeds, strict=False):
            found[name] = _draw_features(seed, trace[name.removeprefix(f"{FEATURES}_")])
        return found

    shape = next(iter(draws.values())).shape[:2]
    flat = {name: x.reshape(-1, *x.shape[2:]) for name, x in draws.items()}
    found = jax.lax.map(features, (np.arange(np.prod(shape)), flat))
    found = {name: x.reshape(*shape, *x.shape[1:]) for name, x in found.items()}
    return whole, draws | jax.device_get(found)


def _draw_features(seed: Array, site: Site) -> Array:
    fn = site["fn"]
    Z = jnp.asarray(fn.Z, float)
    return collapsed.draw_features(seed, Z, site["value"], fn.noise_scale, fn.feature_scale)


class _Collapsed(Gaussian):
    def sweep(self, seed: Seed, data: Prepared, parts: Parts[Array], given: Conditions) -> Sweep:
        X = data.data.X
        seen = data.data.observed
        scales = data.scales(given)
        new = collapsed_gibbs.step(seed, X, seen, data.factors(parts), scales, given.odds)
        parts = data.parts(parts, new)
        return parts, new.Z.sum(0), self.summarise(data, parts, given)


_COLLAPSED = _Collapsed()


def variant(plan: TunedPlan) -> TunedPlan:
    return replace(plan, family=_COLLAPSED)


@dataclass(frozen=True)
class _Plan:
    """If the model has no site for A, one is lent to it for the length of each step."""

    name: ClassVar[str] = "collapsed"
    reason: ClassVar[str] = "the features integrate out of the Gaussian likelihood"

    tuned: TunedPlan

    def init(
        self, key: Array, num_warmup: int, program: Program, given: Values, search: bool
    ) -> IBPGibbsState:
        state = self.tuned.init(key, num_warmup, uncollapsed(program), given, search)
        return self._own(state, program)

    def step(self, state: IBPGibbsState, program: Program) -> IBPGibbsState:
        roles = self.tuned.roles
        if roles.A.startswith(FEATURES):
            key, seed = rng.split(state.rng_key)
            site = program.trace(state.z)[self.tuned.X]
            X = site["value"]
            A = jnp.zeros((state.z[roles.Z].shape[1], X.shape[1]))
            if is_traced(X) or np.isnan(X).any():
                A = _draw_features(seed, site)
            state = state._replace(z=state.z | {roles.A: A}, rng_key=key)
        return self._own(self.tuned.step(state, uncollapsed(program)), program)

    def _own(self, state: IBPGibbsState, program: Program) -> IBPGibbsState:
        if not (A := self.tuned.roles.A).startswith(FEATURES):
            return state
        z = {name: value for name, value in state.z.items() if name != A}
        sites = sample_sites(program.trace(z)).values()
        terms = jnp.stack([log_prob(site) for site in sites])
        observed = np.array([site["is_observed"] for site in sites])
        return state._replace(z=z, log_density=terms.sum(), log_likelihood=terms[observed].sum())


class CollapsedGibbs(IBPGibbs):
    """The collapsed Gibbs sampler of the linear-Gaussian model, for `numpyro.infer.MCMC`.

    :param model: a NumPyro model that observes a `CollapsedGaussian`, or a `GaussianFactors` with
        Gaussian features and no weights, whose Z is an `IBP` or `FiniteIBP` site. The scales and
        the parameters of the process may have any priors.
    :param search: start from the result of a search for the features.

    >>> from numpyro_ibp import models
    >>> CollapsedGibbs(models.gaussian).explain(np.eye(3)).name
    'collapsed'
    """

    def __init__(self, model: Model, *, search: bool = True) -> None:
        super().__init__(check_model(model), search=search)

    def _choose(self, program: Program) -> _Plan:  # type: ignore[override]
        program = uncollapsed(program)
        try:
            plan = tuned_plan(program)
            require(plan.family is GAUSSIAN, f"{plan.X!r} is not linear-Gaussian")
            Z = plan.roles.Z
            beta = program.read(lambda trace: trace[Z]["fn"].has_beta_weights)
            require(beta, f"{Z!r} is neither an IBP nor a FiniteIBP")
        except NotTunable as reason:
            raise ValueError(
                f"CollapsedGibbs cannot run this model: {reason}. Observe CollapsedGaussian(Z, "
                "noise_scale, feature_scale), or use IBPGibbs, which runs any model."
            ) from None
        return _Plan(variant(plan))
