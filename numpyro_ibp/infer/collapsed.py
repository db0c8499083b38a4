"""`CollapsedGibbs`: the tuned plan with the collapsed sweep in place of its own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.primitives import Messenger

from numpyro_ibp import rng
from numpyro_ibp.checks import is_traced
from numpyro_ibp.distributions import IBP, CollapsedGaussian, FiniteIBP, GaussianFactors
from numpyro_ibp.infer.families import NotTunable
from numpyro_ibp.infer.families.base import Conditions, require
from numpyro_ibp.infer.families.gaussian import Gaussian, factors_of, scales_of, state_of
from numpyro_ibp.infer.kernel import IBPGibbs
from numpyro_ibp.infer.program import Program, Site, Values, log_prob
from numpyro_ibp.infer.state import IBPGibbsState
from numpyro_ibp.infer.tunable import tuned_plan
from numpyro_ibp.infer.tuned import TunedPlan
from numpyro_ibp.likelihoods import collapsed
from numpyro_ibp.samplers import collapsed_gibbs

FEATURES = "_collapsed_features"
PRIORS = (IBP, FiniteIBP)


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
        trace, found = program.trace(values), {}
        seeds = rng.stream(rng.split(jax.random.key(index))[1])
        for name, seed in zip(names, seeds, strict=False):
            found[name] = _draw_features(seed, trace[name.removeprefix(f"{FEATURES}_")])
        return found

    shape = next(iter(draws.values())).shape[:2]
    flat = {name: x.reshape(-1, *x.shape[2:]) for name, x in draws.items()}
    found = jax.lax.map(features, (np.arange(np.prod(shape)), flat))
    return whole, draws | {k: np.asarray(x).reshape(*shape, *x.shape[1:]) for k, x in found.items()}


def _draw_features(seed: Array, site: Site) -> Array:
    fn = site["fn"]
    Z = jnp.asarray(fn.Z, float)
    return collapsed.draw_features(seed, Z, site["value"], fn.noise_scale, fn.feature_scale)


def prior_of(program: Program, name: str) -> type:
    """The class of a site's distribution."""
    found: list[type] = []
    program.sources(lambda trace: found.append(type(trace[name]["fn"])))
    return found[0]


class Collapsed(Gaussian):
    def sweep(
        self, seed: Array, data: Any, state: Values, counts: Array, given: Conditions
    ) -> tuple[Values, Array, Any]:
        plain = data.data
        scales = scales_of(plain, given)
        new = collapsed_gibbs.step(
            seed, plain.X, plain.observed, factors_of(plain, state), scales, given.odds
        )
        state = state_of(plain, state, new)
        return state, new.Z.sum(0), self.summarise(data, state, given.spread, given.shard)


def variant(plan: TunedPlan) -> TunedPlan:
    return replace(plan, family=Collapsed())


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
            site = program.trace(state.z)[roles.X]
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
        sites = [site for site in program.trace(z).values() if site["type"] == "sample"]
        terms = jnp.stack([log_prob(site) for site in sites])
        observed = np.array([site["is_observed"] for site in sites])
        return state._replace(z=z, log_density=terms.sum(), log_likelihood=terms[observed].sum())


class CollapsedGibbs(IBPGibbs):
    """The collapsed Gibbs sampler of the linear-Gaussian model, for `numpyro.infer.MCMC`.

    :param model: a NumPyro model that observes a `CollapsedGaussian`, or a `GaussianFactors` with
        Gaussian features and no weights, whose Z is an `IBP` or `FiniteIBP` site. The scales and
        the parameters of the process may have any priors.
    :param search: start from the result of a search for the features.
    """

    def __init__(self, model: Callable[..., Any], *, search: bool = True) -> None:
        if not callable(model):
            raise TypeError(f"model must be a NumPyro model function, but got {model!r}.")
        super().__init__(model, search=search)

    def _choose(self, program: Program) -> Any:
        program = uncollapsed(program)
        try:
            plan = tuned_plan(program)
            require(type(plan.family) is Gaussian, f"{plan.roles.X!r} is not linear-Gaussian")
            Z = plan.roles.Z
            require(prior_of(program, Z) in PRIORS, f"{Z!r} is neither an IBP nor a FiniteIBP")
        except NotTunable as reason:
            raise ValueError(
                f"CollapsedGibbs cannot run this model: {reason}. Observe CollapsedGaussian(Z, "
                "noise_scale, feature_scale), or use IBPGibbs, which runs any model."
            ) from None
        return _Plan(variant(plan))
