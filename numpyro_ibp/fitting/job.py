"""A template with its data, at unit scale."""

from dataclasses import dataclass, field

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.core.checks import is_traced
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.families.base import NotTunable, site_of
from numpyro_ibp.fitting.placement import Placement
from numpyro_ibp.models.priors import Checked, Prior
from numpyro_ibp.models.template import Template
from numpyro_ibp.plans.tunable import tuned_plan
from numpyro_ibp.plans.tuned import TunedPlan
from numpyro_ibp.results.run import State
from numpyro_ibp.search import each
from numpyro_ibp.search.start import Outline, Start
from numpyro_ibp.tracing.program import Kwargs, Program, Trace
from numpyro_ibp.tracing.sites import entry_support, sample_sites, unwrap

_SHARED_ROWS = 8000  # that the processes pool for a search: twice the sample that it takes itself


@dataclass(frozen=True, eq=False)
class Job:
    template: Template
    prior: Prior
    X: Matrix  # this process's rows
    arguments: Kwargs  # the model's others
    placement: Placement
    groups: np.ndarray | None = None  # of the rows, which the test of replication keeps together
    max_memory: float | None = None
    sequences: tuple[int, ...] | None = None
    _plans: dict[int, TunedPlan] = field(default_factory=dict)

    def program(self, truncation: int) -> Program:
        arguments = {
            **self.arguments,
            "prior": Checked(self.prior, self.sequences),
            "truncation": truncation,
        }
        return Program(self.template.model, (self.X,), arguments)

    def plan(self, truncation: int) -> TunedPlan:
        try:
            if truncation not in self._plans:
                self._plans[truncation] = tuned_plan(self.program(truncation), self.template.family)
        except NotTunable as reason:
            raise ValueError(f"fit cannot run this model with this prior: {reason}.") from None
        return self._plans[truncation]

    @property
    def cells(self) -> int:
        """Over all processes, with the missing ones unless X's meaning lies in its stored ones."""
        X = self.X
        family = self.template.family
        stored = np.isnan(family.absent) or family.coupled
        return X.nnz if stored else self.placement.num_rows * X.shape[1]

    def on(self, X: Matrix, by_row: Kwargs) -> "Job":
        """The same model of other rows, on one device. Any sequences are run together."""
        arguments = {**self.arguments, **by_row}
        placement = Placement(X.shape[0])
        return Job(self.template, self.prior, X, arguments, placement, _plans=self._plans)

    @property
    def by_row(self) -> Kwargs:
        """The arguments that follow the rows."""
        return {k: x for k, x in self.arguments.items() if k in Observed._fields and np.ndim(x)}

    def check_priors(self, truncation: int) -> None:
        """The compiled sampler runs the model on stand-ins for the data, so only X may use them."""
        program = self.program(truncation)
        X = self.plan(truncation).X

        def model() -> None:
            data = {
                name: numpyro.sample(f"data {name}", dist.Normal().expand(np.shape(x)))
                for name, x in {"X": self.X, **self.by_row}.items()
            }
            program.model(data.pop("X"), **{**program.kwargs, **data})

        def read(trace: Trace) -> dict[str, object]:
            if trace[X]["value"] is not trace["data X"]["value"]:
                raise ValueError(f"{rule}, but {X!r} observes something else. {fix}")
            noise = self.plan(truncation).dispersion(trace)
            return {k: site["fn"] for k, site in sample_sites(trace).items()} | {X: [noise]}

        rule = (
            "A template's model must observe X unchanged, and use nothing else of it but its shape"
        )
        fix = 'Transform X before fit, or use scaling="standard", or pass the numbers as options.'
        try:
            found = Program(model, (), {}).sources(read)
        except jax.errors.JAXTypeError as cause:
            raise ValueError(f"{rule}, but it reads X's values. {fix}") from cause
        if wrong := [k for k, names in found.items() if any(x.startswith("data ") for x in names)]:
            raise ValueError(f"{rule}, but {wrong} depend on the data. {fix}")

    def state(self, rng: np.random.Generator, start: Start, limit: int) -> State:
        return self.program(limit).read(lambda trace: _state(rng, self.plan(limit), trace, start))

    def searched(self, limit: int) -> tuple[Observed, Outline]:
        """What a search is given."""
        plan = self.plan(limit)
        return self.program(limit).read(lambda trace: (plan.observed(trace), plan.outline(trace)))

    def search(self, rng: np.random.Generator, count: int, limit: int) -> list[State]:
        """Independent starts, with at most `limit` features."""
        plan = self.plan(limit)
        program = self.program(limit)
        gather = self.placement.gather
        observed, outline = self.searched(limit)
        family = plan.family
        if not self.placement.distributed:
            starts = each(lambda child: family.search(child, observed, outline), rng.spawn(count))
        else:
            # One process searches a sample of everyone's rows, so all start from equal features.
            size = observed.X.shape[0]
            share = _SHARED_ROWS / self.placement.num_rows
            rows = rng.spawn(1)[0].permutation(size)[: int(share * size) + 1]
            pooled = observed.joined(gather(observed.take(rows)))
            leader = jax.process_index() == 0
            found = each(lambda x: family.search(x, pooled, outline), rng.spawn(count * leader))
            shared = gather([[x if x is None else np.asarray(x) for x in start] for start in found])
            starts = each(lambda start: family.extend(observed, Start(*start)), shared[0])
        return program.read(lambda trace: [_state(rng, plan, trace, start) for start in starts])


def _state(rng: np.random.Generator, plan: TunedPlan, trace: Trace, start: Start) -> State:
    """With the search's guesses at whichever scales are sites, moved inside their supports."""
    laws = (unwrap(trace[name]["fn"]) if name else None for name in (plan.roles.A, plan.roles.V))
    fn = trace[plan.X]["fn"]
    sites = {}
    scales = (
        getattr(fn, "noise_scale", plan.dispersion(trace)),
        *(getattr(x, "scale", 0) for x in laws),
    )
    guesses = start.noise_scale, start.feature_scale, start.weight_scale
    named = [(trace[k]["value"], x) for k, x in plan.family.first_values if k in trace]
    for scale, guess in [*zip(scales, guesses, strict=True), *named]:
        if (name := site_of(trace, scale)) and not np.isnan(guess).any():
            support = entry_support(trace[name])
            shape = np.shape(scale)
            bounds = getattr(support, "lower_bound", 0), getattr(support, "upper_bound", np.inf)
            low, high = (0, np.inf) if is_traced(bounds) else map(np.asarray, bounds)
            sites[name] = np.clip(guess * np.ones(shape), 1.01 * low, 0.99 * high)
    noise = sites.pop(plan.roles.dispersion or "", start.parts().dispersion)
    key = rng.integers(2**32, size=2, dtype=np.uint32)
    return State.pack(key, start.parts()._replace(dispersion=noise), sites)
