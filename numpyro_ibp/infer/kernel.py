"""`IBPGibbs`, the NumPyro kernel."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.infer.mcmc import MCMCKernel

from numpyro_ibp.infer.program import Program, Values
from numpyro_ibp.infer.starts import checked_values
from numpyro_ibp.infer.state import IBPGibbsState
from numpyro_ibp.infer.tunable import NotTunable, tuned_plan
from numpyro_ibp.infer.tuned import TunedPlan


def _typed(key: Array) -> Array:
    return key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)


class IBPGibbs(MCMCKernel):
    """Exact Gibbs sampling, with births and deaths of features, for `numpyro.infer.MCMC`.

    :param model: a NumPyro model with a binary matrix site.
    :param search: start from the result of a search for the features. An initial value for the
        matrix site, in `init_params`, turns the search off too.
    """

    sample_field = "z"

    def __init__(self, model: Callable[..., Any], *, search: bool = True) -> None:
        if not callable(model):
            raise TypeError(f"model must be a NumPyro model function, but got {model!r}.")
        self._model, self._search = model, search
        self._plan: TunedPlan | None = None

    @property
    def model(self) -> Callable[..., Any]:
        return self._model

    @property
    def plan(self) -> TunedPlan | None:
        """After a run, how the model is sampled: see its `name` and `reason`."""
        return self._plan

    def get_diagnostics_str(self, state: IBPGibbsState) -> str:
        return f"{state.num_features} features"

    def init(
        self,
        rng_key: Array,
        num_warmup: int,
        init_params: Any,
        model_args: tuple[Any, ...],
        model_kwargs: Mapping[str, Any] | None,
    ) -> IBPGibbsState:
        program = Program(self._model, model_args, model_kwargs or {})
        try:
            plan = self._plan = tuned_plan(program)
        except NotTunable as reason:
            raise ValueError(f"IBPGibbs cannot run this model: {reason}.") from None
        start = jax.jit(lambda key, given: plan.init(key, program, given, self._search))
        key = _typed(rng_key)
        if not key.ndim:
            return start(key, checked_values(program, init_params))
        chains = [
            start(key[i], checked_values(program, jax.tree.map(lambda x, i=i: x[i], init_params)))
            for i in range(len(key))
        ]
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *chains)

    def sample(
        self,
        state: IBPGibbsState,
        model_args: tuple[Any, ...],
        model_kwargs: Mapping[str, Any] | None,
    ) -> IBPGibbsState:
        plan = self._plan
        if plan is None:
            raise RuntimeError("Call init before sample.")
        program = Program(self._model, model_args, model_kwargs or {})

        def step(state: IBPGibbsState) -> IBPGibbsState:
            new = plan.step(state._replace(rng_key=_typed(state.rng_key)), program)
            # `MCMC` may swap in a key of the older, untyped kind, and needs the same kind back.
            if state.rng_key.dtype != new.rng_key.dtype:
                new = new._replace(rng_key=jax.random.key_data(new.rng_key))
            return new

        return jax.vmap(step)(state) if jnp.ndim(state.num_features) else step(state)

    def postprocess_fn(
        self, model_args: tuple[Any, ...], model_kwargs: Mapping[str, Any] | None
    ) -> Callable[[Values], Values]:
        program = Program(self._model, model_args, model_kwargs or {})

        def with_deterministic(z: Values) -> Values:
            trace = program.trace(z)
            return z | {k: s["value"] for k, s in trace.items() if s["type"] == "deterministic"}

        return with_deterministic
