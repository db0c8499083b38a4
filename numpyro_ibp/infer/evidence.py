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

from numpyro_ibp import rng
from numpyro_ibp.checks import check_count, is_traced
from numpyro_ibp.distributions import BernoulliProcess, StickBreaking, StickBreakingIBP
from numpyro_ibp.infer import general
from numpyro_ibp.infer.analysis import analyse
from numpyro_ibp.infer.collapsed import uncollapsed
from numpyro_ibp.infer.families import NotTunable
from numpyro_ibp.infer.families.base import Conditions
from numpyro_ibp.infer.families.gaussian import Gaussian
from numpyro_ibp.infer.matrix_prior import MatrixPrior
from numpyro_ibp.infer.program import (
    Program,
    Site,
    Trace,
    Values,
    full_precision,
    is_latent,
    latent_values,
    log_prob,
    unconstrain,
    unwrap,
)
from numpyro_ibp.infer.tunable import tuned_plan
from numpyro_ibp.infer.tuned import TunedPlan
from numpyro_ibp.samplers import annealing, hamiltonian

_LEAST_EFFECTIVE_SHARE, _LEAST_EFFECTIVE = 0.2, 8


class Evidence(NamedTuple):
    value: float  # log p(data), in nats
    standard_error: float
    effective_chains: float  # how many equal weights the chains' weights are worth
    reliable: bool  # False if so few carry the estimate that its error is a guess too


class _ExplicitSticks(Messenger):
    """Gives `StickBreakingIBP` a site for its weights, so that they start from their prior too."""

    def process_message(self, msg: Site) -> None:
        if is_latent(msg) and type(fn := msg["fn"]) is StickBreakingIBP:
            sticks = StickBreaking(fn.alpha, truncation=fn.truncation, as_logits=True)
            logits = numpyro.sample(f"_sticks_{msg['name']}", sticks)
            msg["fn"] = BernoulliProcess(logits=logits, num_rows=fn.num_rows)


class _Temper(Messenger):
    def __init__(self, fn: Callable[..., Any], power: Array) -> None:
        super().__init__(fn)
        self._power = power

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "sample" and msg["is_observed"]:
            msg["scale"] = self._power * (1 if msg["scale"] is None else msg["scale"])


@dataclass(frozen=True, eq=False)
class _TemperedGaussian(Gaussian):
    """A power of a Gaussian likelihood is one with more noise, as far as Z and A can tell."""

    power: Any

    def sweep(
        self, seed: Array, data: Any, state: Values, counts: Array, given: Conditions
    ) -> tuple[Values, Array, Any]:
        given = given._replace(spread=given.spread / jnp.sqrt(self.power))
        return super().sweep(seed, data, state, counts, given)

    def change(self, summary: Any, old: Any, new: Any) -> Array:
        return self.power * super().change(summary, old, new)


class _Kernel(NamedTuple):
    program: Program
    step: Callable[[Array, Values, Array, Any], Values]  # (key, values, power, scale)
    slopes: Callable[[Values, Array], Array] | None = None  # from which its scale is tuned


def _observed(trace: Trace) -> list[str]:
    return [k for k, site in trace.items() if site["type"] == "sample" and site["is_observed"]]


def _tuned(program: Program, plan: TunedPlan) -> _Kernel:
    def step(key: Array, values: Values, power: Array, _: Any) -> Values:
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

    def target(values: Values, power: Array) -> tuple[Array, Any, Callable[[Array], Array]]:
        trace = program.trace(values)
        priors = {k: MatrixPrior(trace[k]["fn"], values[k].sum(0)) for k in counted}
        start, unravel = ravel_pytree({name: unconstrain(trace[name]) for name in continuous})

        def log_density(x: Array) -> Array:
            trace, jacobian = tempered(power).constrain(values, unravel(x))
            return jacobian + sum(
                priors[name].log_kernel(site["fn"]) if name in priors else log_prob(site)
                for name, site in trace.items()
                if site["type"] == "sample"
            )

        return start, unravel, log_density

    def step(key: Array, values: Values, power: Array, scale: Any) -> Values:
        seeds, heated = rng.stream(rng.split(key)[1]), tempered(power)
        for site in discrete:
            trace, name = heated.trace(values), site.name
            prior = MatrixPrior(trace[name]["fn"], values[name].sum(0)) if site.counted else None
            values = values | {name: general.sweep(next(seeds), heated, trace, site, prior)}
        if not continuous:
            return values
        start, unravel, log_density = target(values, power)
        new = hamiltonian.step(next(seeds), log_density, start, scale)
        return latent_values(program.constrain(values, unravel(new))[0])

    def slopes(values: Values, power: Array) -> Array:
        start, _, log_density = target(values, power)
        return jax.grad(log_density)(start)

    return _Kernel(program, step, slopes if continuous else None)


def _kernel(program: Program) -> _Kernel:
    observed: list[str] = []

    def check(trace: Trace) -> None:
        observed.extend(_observed(trace))
        for name, site in trace.items():
            odd = isinstance(unwrap(site.get("fn")), ImproperUniform | MaskedDistribution)
            if is_latent(site) and (odd or site["scale"] is not None):
                raise ValueError(
                    f"The prior of {name!r} is improper, masked or scaled, so the model has no "
                    "evidence. Give it a proper prior."
                )

    program.sources(check)
    if not observed:
        raise ValueError("The model observes nothing. Pass its data after the model.")
    program = replace(program, model=_ExplicitSticks(program.model))
    try:
        plan = tuned_plan(expanded := uncollapsed(program))
    except NotTunable:
        return _general(program)
    fast = type(plan.family) is Gaussian and len(observed) == 1
    return _tuned(expanded, plan) if fast else _general(program)


@full_precision()
def log_evidence(
    key: Array,
    model: Callable[..., Any],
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
    """
    if not callable(model):
        raise TypeError(f"model must be a NumPyro model function, but got {model!r}.")
    if is_traced(key, args, kwargs):
        raise TypeError("log_evidence compiles its own steps. Call it outside jit, vmap and grad.")
    num_chains = check_count("num_chains", num_chains, minimum=2)
    num_steps = check_count("num_steps", num_steps)
    program, step, slopes = _kernel(Program(model, args, kwargs))
    shapes = program.shapes()

    def scored(key: Array, values: Values) -> tuple[tuple[Array, Values], Array]:
        values = {name: jnp.asarray(values[name], x.dtype) for name, x in shapes.items()}
        trace = program.trace(values)
        return (key, values), sum((log_prob(trace[k]) for k in _observed(trace)), jnp.zeros(()))

    @jax.jit
    @jax.vmap
    def start(key: Array) -> Any:
        key, own = jax.random.split(key)
        seeded = handlers.trace(handlers.seed(program.model, own))
        return scored(key, latent_values(seeded.get_trace(*args, **kwargs)))

    def advance(chain: tuple[Array, Values], power: Array, scale: Any) -> Any:
        key, own = jax.random.split(chain[0])
        return scored(key, step(own, chain[1], power, scale))

    moves = jax.jit(jax.vmap(advance, (0, None, None)))
    gradients = slopes and jax.jit(jax.vmap(slopes, (0, None)))

    def move(chains: Any, power: float, scale: Any) -> Any:
        return moves(chains, float(power), scale)

    def tune(chains: Any, power: float) -> np.ndarray | None:
        if gradients is None:
            return None
        # The mean squared slope is the mean curvature. A quantile estimates it more robustly.
        sizes = np.nan_to_num(abs(np.asarray(gradients(chains[1], float(power)))))
        return 1.3 / np.maximum(np.quantile(sizes, 0.8, axis=0), 1e-6).astype(sizes.dtype)

    key = key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)
    trial, (chains, log_likelihoods) = map(start, jax.random.split(key, (2, num_chains)))
    _check_weights(np.asarray(log_likelihoods))
    powers, tunings = annealing.pilot(move, tune, *trial)
    weights = annealing.log_weights(move, chains, log_likelihoods, powers, tunings, num_steps)
    _check_weights(weights)

    value, error, effective = annealing.summarise(weights)
    reliable = effective >= max(_LEAST_EFFECTIVE_SHARE * num_chains, _LEAST_EFFECTIVE)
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
