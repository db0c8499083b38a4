"""The continuous sites' step: the user's HMC kernel, on the model given its discrete sites."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import factor, handlers
from numpyro.infer import HMC
from numpyro.infer.hmc import HMCState
from numpyro.infer.hmc_util import HMCAdaptState
from numpyro.primitives import Messenger

from numpyro_ibp.distributions.counted import Counted
from numpyro_ibp.samplers import metric
from numpyro_ibp.tracing.handlers import ForInference
from numpyro_ibp.tracing.program import Keyed, Kwargs, Model, Program, Site, Trace, Values
from numpyro_ibp.tracing.sites import latent_values, unconstrain

_HELD = "_ibp_held"  # the model keyword through which the discrete sites travel
_ADAPTING = 0.85  # of the warm-up; the step size then settles on the final metric


class _Hold(Messenger):
    def __init__(self, priors: Mapping[str, Counted]) -> None:
        super().__init__()
        self._priors = priors
        self.log_kernels: Values = {}

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "sample" and (name := msg["name"]) in self._priors:
            # Cheaper than the site's own density, and free of its huge constant term.
            self.log_kernels[name] = self._priors[name].log_kernel(msg["fn"])
            msg["fn"] = msg["fn"].mask(False)


def _held(model: Model, *args: Any, **kwargs: Any) -> None:
    values, priors = kwargs.pop(_HELD)
    hold = _Hold(priors)
    # HMC would keep the parameters of its first run, whose values may be traced.
    own = handlers.block(hide_fn=lambda site: site["type"] in ("param", "mutable"))
    with hold, handlers.condition(data=values), own:
        Keyed(ForInference(model))(*args, **kwargs)
    for name, log_kernel in hold.log_kernels.items():
        factor(f"_{name}_log_kernel", log_kernel)


def _hold(model: Model) -> Model:
    return partial(_held, model)


class ContinuousState(NamedTuple):
    hmc: HMCState
    precisions: dict[str, metric.Precision]
    adapt_until: Array


class Continuous:
    """Runs an `HMC` or `NUTS` kernel, and replaces its diagonal metric with one that follows Z."""

    def __init__(self, kernel: HMC, names: tuple[str, ...]) -> None:
        self._kernel = kernel.wrap_model(_hold)
        self.names = names

    def _kwargs(self, program: Program, trace: Trace, priors: Mapping[str, Counted]) -> Kwargs:
        held = {k: value for k, value in latent_values(trace).items() if k not in self.names}
        return {**program.kwargs, _HELD: (held, priors)}

    def init(
        self,
        key: Array,
        num_warmup: int,
        program: Program,
        trace: Trace,
        priors: Mapping[str, Counted],
        holders: Values,
    ) -> ContinuousState:
        free = {name: unconstrain(trace[name]) for name in self.names}
        kwargs = self._kwargs(program, trace, priors)
        hmc = self._kernel.init(key, num_warmup, free, program.args, kwargs)
        precisions = {name: metric.init(jnp.shape(x), holders[name]) for name, x in free.items()}
        return ContinuousState(hmc, precisions, jnp.array(int(_ADAPTING * num_warmup)))

    def step(
        self,
        key: Array,
        state: ContinuousState,
        program: Program,
        trace: Trace,
        priors: Mapping[str, Counted],
        holders: Values,
    ) -> tuple[ContinuousState, Trace]:
        values = latent_values(trace)
        kwargs = self._kwargs(program, trace, priors)
        # HMC's own coordinates are finer near a bound; they hold unless the site has been moved.
        own = program.constrain(values, state.hmc.z)[0]
        free = {
            k: jnp.where(jnp.all(own[k]["value"] == values[k]), x, unconstrain(trace[k]))
            for k, x in state.hmc.z.items()
        }
        hmc = state.hmc._replace(z=free, rng_key=key)
        hmc = hmc._replace(adapt_state=self._with_metric(hmc.adapt_state, state, holders))
        hmc = self._kernel.sample(
            self._kernel.refresh(hmc, program.args, kwargs), program.args, kwargs
        )

        precisions = {}
        for name, old in state.precisions.items():
            new = metric.adapt(old, holders[name], hmc.z_grad[name], state.hmc.i)
            adapting = state.hmc.i < state.adapt_until
            precisions[name] = jax.tree.map(partial(jnp.where, adapting), new, old)
        return state._replace(hmc=hmc, precisions=precisions), program.constrain(values, hmc.z)[0]

    @staticmethod
    def _with_metric(
        adapt_state: HMCAdaptState, state: ContinuousState, holders: Values
    ) -> HMCAdaptState:
        """Overwrite the diagonal blocks. Dense ones, which a user may ask for, stay NumPyro's."""
        inverse = dict(adapt_state.inverse_mass_matrix)
        root = dict(adapt_state.mass_matrix_sqrt)
        inverse_root = dict(adapt_state.mass_matrix_sqrt_inv)
        for names, block in adapt_state.inverse_mass_matrix.items():
            if block.ndim == 1:
                mass = jnp.concatenate([state.precisions[k].at(holders[k]).ravel() for k in names])
                inverse[names] = 1 / mass
                root[names] = mass**0.5
                inverse_root[names] = mass**-0.5
        return adapt_state._replace(
            inverse_mass_matrix=inverse, mass_matrix_sqrt=root, mass_matrix_sqrt_inv=inverse_root
        )
