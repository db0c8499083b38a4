"""`IBPGibbs`, the NumPyro kernel."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer import HMC, NUTS
from numpyro.infer.mcmc import MCMCKernel
from scipy import sparse

from numpyro_ibp.core.checks import is_traced
from numpyro_ibp.families.base import NotTunable
from numpyro_ibp.infer import binding
from numpyro_ibp.plans import shapes
from numpyro_ibp.plans.general import GeneralPlan
from numpyro_ibp.plans.starts import can_call_back, checked_values, compiled
from numpyro_ibp.plans.state import IBPGibbsState
from numpyro_ibp.plans.tunable import tuned_plan
from numpyro_ibp.plans.tuned import TunedPlan
from numpyro_ibp.tracing.program import (
    Args,
    Densified,
    Kwargs,
    Model,
    Program,
    Values,
    full_precision,
)
from numpyro_ibp.tracing.sites import matrix_sites
from numpyro_ibp.tracing.structure import analyse


class Plan(NamedTuple):
    """How `IBPGibbs` samples a model, and why."""

    name: str  # "tuned", "row-parallel" or "entry-by-entry"
    reason: str
    search: str  # which one finds the start

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}. Search: {self.search}."


def typed_key(key: Array) -> Array:
    return key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)


class IBPGibbs(MCMCKernel):
    """Exact Gibbs sampling, with births and deaths of features, for `numpyro.infer.MCMC`.

    :param model: a NumPyro model with a binary matrix site, or a `NUTS` or `HMC` kernel on one,
        which then samples its continuous sites wherever the tuned plan does not apply.
    :param search: start from the result of a search for the features. Sites in `init_params`
        keep their values either way.

    >>> from numpyro_ibp import models
    >>> IBPGibbs(models.gaussian).explain(np.eye(3)).name
    'tuned'
    """

    sample_field = "z"
    default_fields = ("z", "diverging")

    def __init__(self, model: Model | HMC, *, search: bool = True) -> None:
        self._own_kernel = not callable(model)
        if callable(model):
            # Z changes between trajectories, so very long ones are wasted.
            model = NUTS(model, adapt_mass_matrix=False, max_tree_depth=7)
        if not isinstance(model, HMC) or model.model is None:
            raise TypeError(
                "model must be a NumPyro model function, or a NUTS or HMC kernel built on one, "
                f"but got {model!r}."
            )
        self._inner = model
        self._search = search
        self._summary: Plan | None = None
        self._sparse = False
        self._slots = 0
        self._forget()

    def _forget(self) -> None:
        # While `_sample_fn` is None, `MCMC` calls `init` even when it resumes from a state.
        self._sample_fn: Callable[[IBPGibbsState, Program], IBPGibbsState] | None = None
        self._prepared: tuple[Program, int, Callable[..., IBPGibbsState]] | None = None

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_sample_fn": None, "_prepared": None}

    @property
    def model(self) -> Model:
        """After a run on sparse data it observes a dense copy, as ArviZ needs."""
        return Densified(self._inner.model) if self._sparse else self._inner.model

    @property
    def plan(self) -> Plan | None:
        """The plan of the last run: its `name`, `reason` and `search`. None before any run."""
        return self._summary

    def explain(self, *args: Any, **kwargs: Any) -> Plan:
        """The plan that a run with these model arguments would take."""
        return self._described(self._choose(Program(self._inner.model, args, kwargs)))

    def _described(self, plan: TunedPlan | GeneralPlan) -> Plan:
        search = getattr(plan, "search", "the likelihood's own")
        return Plan(plan.name, plan.reason, search if self._search else "none, as asked")

    def _choose(self, program: Program) -> TunedPlan | GeneralPlan:
        try:
            return tuned_plan(program)
        except NotTunable as refusal:
            reason = str(refusal)
        if not (structure := analyse(program)).discrete:
            raise ValueError(
                "The model has no discrete latent site, so IBPGibbs has nothing to do. Use NUTS. "
                "If the model is wrapped in IBPReparam, pass the original model instead."
            )
        sliced = () if self._own_kernel else shapes.find(program, structure)
        return GeneralPlan(structure, self._inner, reason, sliced)

    def _starter(self, program: Program, num_warmup: int) -> Callable[..., IBPGibbsState]:
        """The compiled start of a chain. The chains of one run share it."""
        if self._prepared:
            last, last_warmup, start = self._prepared
            if (
                last.args is program.args
                and last.kwargs is program.kwargs
                and last_warmup == num_warmup
            ):
                return start
        plan = self._choose(program)
        start = compiled(
            program,
            lambda key, given: plan.init(key, num_warmup, program, given, self._search),
        )
        self._summary = self._described(plan)
        self._sample_fn = plan.step
        self._prepared = program, num_warmup, start
        self._slots = program.read(binding.count_slots)
        self._sparse = program.read(
            lambda trace: any(sparse.issparse(x["value"]) for x in trace.values())
        )
        return start

    @full_precision()
    def init(
        self,
        rng_key: Array,
        num_warmup: int,
        init_params: Values | None,
        model_args: Args,
        model_kwargs: Kwargs | None,
    ) -> IBPGibbsState:
        program = Program(
            self._inner.model, model_args, {} if model_kwargs is None else model_kwargs
        )
        start = self._starter(program, num_warmup)
        key = typed_key(rng_key)

        def chain(key: Array, given: Values | None) -> IBPGibbsState:
            state = start(key, checked_values(program, given))
            if not is_traced(state) and not np.isfinite(state.log_density):
                raise ValueError(
                    "IBPGibbs found no start at which the log density and its gradient are finite. "
                    "If the data has NaN, replace it with 0 and mask those cells, or use "
                    "GaussianFactors. If a rate can be 0, add a positive background to it. "
                    "Otherwise pass init_params."
                )
            if self._search:
                searched = program.read(matrix_sites)
                binding.warn_if_empty(state.z, [k for k in searched if k not in (given or {})])
            return state._replace(binding=binding.start(num_warmup))

        if not key.ndim:
            return chain(key, init_params)
        given = [jax.tree.map(lambda x, i=i: x[i], init_params) for i in range(len(key))]
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(chain, key, given))

    @full_precision()
    def sample(
        self, state: IBPGibbsState, model_args: Args, model_kwargs: Kwargs | None
    ) -> IBPGibbsState:
        advance = self._sample_fn
        program = Program(self._inner.model, model_args, model_kwargs or {})
        if advance is None:
            raise RuntimeError("Call init before sample.")

        def step(state: IBPGibbsState) -> IBPGibbsState:
            new = advance(state._replace(rng_key=typed_key(state.rng_key)), program)
            # `MCMC` may swap in a key of the older, untyped kind, and needs the same kind back.
            if state.rng_key.dtype != new.rng_key.dtype:
                new = new._replace(rng_key=jax.random.key_data(new.rng_key))
            return new

        new = jax.vmap(step)(state) if jnp.ndim(state.num_features) else step(state)
        if not self._slots or state.binding is None or not can_call_back():
            return new._replace(binding=state.binding)
        return new._replace(binding=binding.watched(state.binding, new, self._slots))

    def postprocess_fn(
        self, model_args: Args, model_kwargs: Kwargs | None
    ) -> Callable[[Values], Values]:
        program = Program(self._inner.model, model_args, model_kwargs or {})

        @full_precision()
        def with_deterministic(z: Values) -> Values:
            trace = program.trace(z)
            return z | {k: s["value"] for k, s in trace.items() if s["type"] == "deterministic"}

        return with_deterministic

    def get_diagnostics_str(self, state: IBPGibbsState) -> str:
        return f"{self._summary and self._summary.name}, {state.num_features} features"

    # What a block of `numpyro.infer.Gibbs` needs.

    def refresh(
        self, state: IBPGibbsState, model_args: Args, model_kwargs: Kwargs | None
    ) -> IBPGibbsState:
        """Nothing to do: a step carries over no quantity that depends on the other blocks."""
        return state

    def wrap_model(self, wrapper: Callable[[Model], Model]) -> "IBPGibbs":
        kernel = copy.copy(self)
        kernel._inner = self._inner.wrap_model(wrapper)
        kernel._forget()
        return kernel

    def get_constrain_fn(
        self, model_args: Args, model_kwargs: Kwargs | None
    ) -> Callable[[Values], Values]:
        return dict
