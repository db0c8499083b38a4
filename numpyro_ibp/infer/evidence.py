"""`log_evidence`: the marginal likelihood of any model, for comparing priors and likelihoods."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions import ImproperUniform, MaskedDistribution
from numpyro.primitives import Messenger

from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import Seed
from numpyro_ibp.core.checks import check_count, is_traced
from numpyro_ibp.core.parts import Parts
from numpyro_ibp.distributions import BernoulliProcess
from numpyro_ibp.distributions.counted import Counted
from numpyro_ibp.families.base import Conditions, NotTunable, Sweep
from numpyro_ibp.families.gaussian import GAUSSIAN, Gaussian, Prepared
from numpyro_ibp.families.normal import Errors
from numpyro_ibp.infer.collapsed import uncollapsed
from numpyro_ibp.infer.kernel import typed_key
from numpyro_ibp.plans import general
from numpyro_ibp.plans.tunable import tuned_plan
from numpyro_ibp.plans.tuned import TunedPlan
from numpyro_ibp.samplers import annealing, hamiltonian
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import (
    Model,
    Program,
    Site,
    Trace,
    Values,
    check_model,
    full_precision,
)
from numpyro_ibp.tracing.sites import log_prob
from numpyro_ibp.tracing.structure import analyse

_Chain = tuple[Array, Values]  # a key, and the latent sites


class Evidence(NamedTuple):
    value: float  # log p(data), in nats
    standard_error: float
    effective_chains: float  # how many equal weights the chains' weights are worth
    reliable: bool  # False if so few carry the estimate that its error is a guess too


class _ExplicitSticks(Messenger):
    """Gives `StickBreakingIBP` a site for its weights, so that they start from their prior too."""

    def process_message(self, msg: Site) -> None:
        if sites.is_latent(msg) and getattr(fn := msg["fn"], "holds_sticks", False):
            logits = numpyro.sample(f"_sticks_{msg['name']}", fn.weights_law())
            msg["fn"] = BernoulliProcess(logits=logits, num_rows=fn.num_rows)


class _Temper(Messenger):
    def __init__(self, fn: Model, power: Array) -> None:
        super().__init__(fn)
        self._power = power

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "sample" and msg["is_observed"]:
            msg["scale"] = self._power * (1 if msg["scale"] is None else msg["scale"])


@dataclass(frozen=True, eq=False)
class _TemperedGaussian(Gaussian):
    """A power of a Gaussian likelihood is one with more noise, as far as Z and A can tell."""

    power: Array

    def sweep(self, seed: Seed, data: Prepared, parts: Parts[Array], given: Conditions) -> Sweep:
        given = given._replace(dispersion=given.dispersion / jnp.sqrt(self.power))
        return super().sweep(seed, data, parts, given)

    def change(self, summary: Errors, old: Array, new: Array) -> Array:
        return self.power * super().change(summary, old, new)


class _Kernel(NamedTuple):
    program: Program
    step: Callable[[Array, Values, Array, Array], Values]  # (key, values, power, scale)
    slopes: Callable[[Values, Array], Array] | None = None  # from which its scale is tuned


def _tuned(program: Program, plan: TunedPlan) -> _Kernel:
    def step(key: Array, values: Values, power: Array, _: Array) -> Values:
        tempered = replace(plan, family=_TemperedGaussian(power))
        return tempered.step(tempered.state(key, program, values), program).z

    return _Kernel(program, step)


def _general(program: Program) -> _Kernel:
    shapes = program.shapes()
    continuous = [name for name, x in shapes.items() if jnp.issubdtype(x.dtype, jnp.floating)]
    discrete = analyse(program).discrete if len(continuous) < len(shapes) else ()
    counted = [site.name for site in discrete if site.counted]

    def tempered(power: Array) -> Program:
        return replace(program, model=_Temper(program.model, power))

    def target(
        values: Values, power: Array
    ) -> tuple[Array, Callable[[Array], Values], Callable[[Array], Array]]:
        trace = program.trace(values)
        priors = {k: Counted.at(trace[k]["fn"], values[k]) for k in counted}
        start, unravel = ravel_pytree({name: sites.unconstrain(trace[name]) for name in continuous})

        def log_density(x: Array) -> Array:
            trace, jacobian = tempered(power).constrain(values, unravel(x))
            return jacobian + sum(
                priors[name].log_kernel(site["fn"]) if name in priors else log_prob(site)
                for name, site in sites.sample_sites(trace).items()
            )

        return start, unravel, log_density

    def step(key: Array, values: Values, power: Array, scale: Array) -> Values:
        seeds = rng.stream(rng.split(key)[1])
        at_power = tempered(power)
        for site in discrete:
            trace = at_power.trace(values)
            name = site.name
            prior = Counted.at(trace[name]["fn"], values[name]) if site.counted else None
            values = values | {name: general.sweep(next(seeds), at_power, trace, site, prior)}
        if not continuous:
            return values
        start, unravel, log_density = target(values, power)
        new = hamiltonian.step(next(seeds), log_density, start, scale)
        return sites.latent_values(program.constrain(values, unravel(new))[0])

    def slopes(values: Values, power: Array) -> Array:
        start, _, log_density = target(values, power)
        return jax.grad(log_density)(start)

    return _Kernel(program, step, slopes if continuous else None)


def _kernel(program: Program) -> _Kernel:
    def check(trace: Trace) -> list[str]:
        for name, site in trace.items():
            odd = isinstance(sites.unwrap(site.get("fn")), ImproperUniform | MaskedDistribution)
            if sites.is_latent(site) and (odd or site["scale"] is not None):
                raise ValueError(
                    f"The prior of {name!r} is improper, masked or scaled, so the model has no "
                    "evidence. Give it a proper prior."
                )
        return list(sites.observed_sites(trace))

    if not (observed := program.read(check)):
        raise ValueError("The model observes nothing. Pass its data after the model.")
    program = replace(program, model=_ExplicitSticks(program.model))
    try:
        plan = tuned_plan(expanded := uncollapsed(program))
    except NotTunable:
        return _general(program)
    fast = plan.family is GAUSSIAN and len(observed) == 1
    return _tuned(expanded, plan) if fast else _general(program)


@full_precision()
def log_evidence(
    key: Array,
    model: Model,
    *args: Any,
    num_chains: int = 64,
    num_steps: int = 2000,
    **kwargs: Any,
) -> Evidence:
    """Estimate log p(data) by annealed importance sampling, and warn if that is unreliable.

    The observed sites and factors are the likelihood, and every latent site is integrated out.

    :param key: a JAX random key.
    :param model: a NumPyro model with proper priors. It gets `args` and `kwargs`.
    :param num_chains: independent runs from the prior to the posterior.
    :param num_steps: of each run. To lower a large error, raise this first.

    >>> from numpyro_ibp import CollapsedGaussian, FiniteIBP
    >>> def model(X):
    ...     Z = numpyro.sample("Z", FiniteIBP(1.0, num_rows=1, truncation=1))
    ...     numpyro.sample("X", CollapsedGaussian(Z, 1.0, 1.0), obs=X)
    >>> round(log_evidence(jax.random.key(0), model, np.zeros((1, 1)), num_steps=100).value, 1)
    -1.1
    """
    if is_traced(key, args, kwargs):
        raise TypeError("log_evidence compiles its own steps. Call it outside jit, vmap and grad.")
    num_chains = check_count("num_chains", num_chains, minimum=2)
    num_steps = check_count("num_steps", num_steps)
    program, step, slopes = _kernel(Program(check_model(model), args, kwargs))
    shapes = program.shapes()

    def scored(key: Array, values: Values) -> tuple[_Chain, Array]:
        values = {name: jnp.asarray(values[name], x.dtype) for name, x in shapes.items()}
        trace = program.trace(values)
        return (key, values), sum(
            map(log_prob, sites.observed_sites(trace).values()), jnp.zeros(())
        )

    @jax.jit
    @jax.vmap
    def start(key: Array) -> tuple[_Chain, Array]:
        key, own = jax.random.split(key)
        seeded = handlers.trace(handlers.seed(program.model, own))
        return scored(key, sites.latent_values(seeded.get_trace(*args, **kwargs)))

    def advance(chain: _Chain, power: Array, scale: Array) -> tuple[_Chain, Array]:
        key, own = jax.random.split(chain[0])
        return scored(key, step(own, chain[1], power, scale))

    moves = jax.jit(jax.vmap(advance, (0, None, None)))
    gradients = slopes and jax.jit(jax.vmap(slopes, (0, None)))

    def move(chains: _Chain, power: float, scale: np.ndarray | None) -> tuple[_Chain, Array]:
        return moves(chains, float(power), scale)

    def tune(chains: _Chain, power: float) -> np.ndarray | None:
        if gradients is None:
            return None
        # The mean squared slope is the mean curvature. A quantile estimates it more robustly.
        sizes = np.nan_to_num(abs(np.asarray(gradients(chains[1], float(power)))))
        return 1.3 / np.maximum(np.quantile(sizes, 0.8, axis=0), 1e-6).astype(sizes.dtype)

    trial, (chains, log_likelihoods) = map(start, jax.random.split(typed_key(key), (2, num_chains)))
    _check_weights(np.asarray(log_likelihoods))
    powers, tunings = annealing.pilot(move, tune, *trial)
    weights = annealing.log_weights(move, chains, log_likelihoods, powers, tunings, num_steps)
    _check_weights(weights)

    value, error, effective = annealing.summarise(weights)
    # A jackknife of fewer effective weights cannot see how heavy their tail is.
    reliable = effective >= max(num_chains / 5, 8)
    if not reliable:
        warnings.warn(
            f"log_evidence is unreliable: only {effective:.1f} of its {num_chains} chains carry "
            f"the estimate, which is probably too low, and by more than its standard error of "
            f"{error:.2g} may suggest. Raise num_steps, and keep num_chains at 32 or more.",
            stacklevel=2,
        )
    return Evidence(value, error, effective, reliable)


def _check_weights(logs: np.ndarray) -> None:
    if np.isnan(logs).any() or not np.isfinite(logs.max()):
        raise FloatingPointError(
            "The likelihood is NaN at some draws of the prior, or zero at all of them. If the data "
            "has NaN, mask those cells or use GaussianFactors. If a rate can be 0, add a positive "
            "background to it."
        )
