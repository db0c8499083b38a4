"""New rows under a user's own model: their own sites are sampled, with the rest held at draws."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro import handlers
from numpyro.infer import NUTS
from numpyro.primitives import Messenger

from numpyro_ibp.core.compilation import jit_for
from numpyro_ibp.distributions import BernoulliProcess, BinaryMatrix
from numpyro_ibp.distributions.markov import KnownChains, MarkovIBP
from numpyro_ibp.plans.general import GeneralPlan
from numpyro_ibp.plans.state import IBPGibbsState
from numpyro_ibp.results import any_model
from numpyro_ibp.results import sites as named
from numpyro_ibp.results.draws import Chain, Draw, describe_prior, scalars
from numpyro_ibp.results.external import read_run
from numpyro_ibp.results.posterior import Posterior, held_draws
from numpyro_ibp.results.sites import Run
from numpyro_ibp.tracing import sites
from numpyro_ibp.tracing.program import Args, Kwargs, Model, Program, Site, Values, full_precision
from numpyro_ibp.tracing.structure import analyse
from numpyro_ibp.tracing.terms import Probe

_HELD = "_ibp_given"  # the model keyword through which a draw travels
_HELD_DRAWS = 4  # one chain for each, as `fit` has four
_KEPT = 25  # of each chain, which makes a hundred draws, as `Fit.from_svi` takes
# The likelihood's powers in warm-up. At the first no feature stands out, and each is a quarter more
# than the last. NUTS then adapts its step at full power.
_TEMPERING = np.append(np.geomspace(1e-3, 1, 30), np.ones(20))


class _NewRows(Messenger):
    def __init__(self, probs: Values, power: Array) -> None:
        super().__init__()
        self._probs = probs
        self._power = power

    def process_message(self, msg: Site) -> None:
        if msg["type"] != "sample":
            return
        if msg["name"] in self._probs and isinstance(fn := sites.unmask(msg["fn"]), MarkovIBP):
            msg["fn"] = KnownChains(self._probs[msg["name"]], fn)
        elif msg["name"] in self._probs:
            rows = sites.unmask(msg["fn"]).num_rows
            msg["fn"] = BernoulliProcess(self._probs[msg["name"]], num_rows=rows)
        elif msg["is_observed"]:
            msg["scale"] = self._power * (1 if msg["scale"] is None else msg["scale"])


class _LeftOut(Messenger):
    """These sites hold values that only stand in, and have no say in the density."""

    def __init__(self, model: Model, values: Values) -> None:
        super().__init__(handlers.condition(model, values))
        self._names = set(values)

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "sample" and msg["name"] in self._names:
            msg["fn"] = msg["fn"].mask(False)


def _chances(fn: BinaryMatrix, Z: Array) -> Array:
    if isinstance(fn, MarkovIBP):
        return fn.chances(Z)
    return describe_prior(fn, Z)["next_row"] * Z.any(0)


def _held(model: Model, *args: Any, **kwargs: Any) -> None:
    values, probs, power = kwargs.pop(_HELD)
    with (
        handlers.block(hide=list(values)),
        handlers.substitute(data=values),
        _NewRows(probs, power),
    ):
        model(*args, **kwargs)


def _along_rows(run: Run, transposed: bool) -> list[str]:
    """The latent sites that have a part for each row of X, which touches that row alone."""
    probe = Probe(run.program)
    found: list[str] = []
    axes = dict.fromkeys(run.outputs, 0) if transposed else run.outputs
    X = run.program.read(lambda trace: [np.shape(trace[k]["value"])[x] for k, x in axes.items()])
    rows = X[0] if X and not run.records else len(run.draws[0][run.matrix])
    first = np.arange(rows) % 2 == 0
    point = probe.point(0.7)

    def confined(name: str, terms: np.ndarray) -> bool:
        if long := run.records.get(name):
            return not terms[~first[long.owners(terms.ndim)]].any()
        among = [axes[name]] if name in axes else range(terms.ndim)
        fits = (a for a in among if terms.shape[a : a + 1] == (rows,))
        return any(not terms.compress(~first, a).any() for a in fits)

    for name, shape in reversed(probe.free_shapes.items()):
        if (set(probe.children(name)) & set(probe.shapes)) - set(found):
            continue
        for axis in (a for a, size in enumerate(shape) if size == rows):
            where = np.expand_dims(first, [a for a in range(len(shape)) if a != axis])
            changed = probe.changed(point, probe.vary(point, name, where))
            touched = {k: x for k, x in changed.items() if k != name and x.any()}
            if touched and all(confined(*each) for each in touched.items()):
                found.append(name)
    return found


def _program(run: Run, args: Args, kwargs: Kwargs) -> Program:
    """The model on new rows, where data that is left out is only to be predicted."""
    new = replace(run.program, args=args, kwargs=kwargs)
    try:
        shapes = new.shapes()
    except (AttributeError, TypeError, ValueError) as cause:
        raise ValueError(
            f"The model did not run on these arguments ({cause}). Pass all that it takes, for the "
            "new rows, and have it read its number of rows from them."
        ) from cause
    absent = shapes.keys() & run.program.read(named.observed)
    if shapes.keys() - absent != run.draws[0].keys():
        raise ValueError(
            f"With these arguments the model's latent sites are {list(shapes)}, but the fit's are "
            f"{list(run.draws[0])}. Pass the arguments of the run, but for the new rows."
        )
    if not absent:
        return new
    if needed := absent & set().union(*Probe(new).parents.values()):
        raise ValueError(
            f"Other sites depend on {sorted(needed)}, which therefore cannot be left out. Pass the "
            "data too, with NaN or a mask for what is missing."
        )
    trace = new.trace({}, lambda site: sites.neutral_value(site, jnp.zeros(())))
    return replace(new, model=_LeftOut(new.model, {k: trace[k]["value"] for k in absent}))


def _local_sites(run: Run, new: Program, transposed: bool) -> list[str]:
    shapes = new.shapes()
    changed = [k for k, x in shapes.items() if x.shape != run.draws[0][k].shape]
    features = [k for k in changed if k in run.axes and not run.axes[k].by_entry]
    slots = shapes[run.matrix].shape[1] != run.draws[0][run.matrix].shape[1]
    if (
        slots
        or (changed and (run.matrix in changed) == bool(features))
        or (features and not transposed)
    ):
        raise ValueError(
            f"These arguments change the shapes of {changed}, so the learned features do not "
            "apply. Give new rows with the same columns, and the same number of slots."
        )
    if local := changed or _along_rows(run, transposed):
        return local
    raise ValueError("No latent site has a part for each row alone, so new rows cannot be added.")


def _sample(run: Run, new: Program, local: list[str], parents: np.ndarray) -> list[Values]:
    """Draws of all latent sites, which take the held draws in turn."""

    @jax.jit
    def hold(values: Values) -> tuple[Values, Values]:
        trace = run.program.trace(values)
        laws = {name: sites.unmask(trace[name]["fn"]) for name in local}
        probs = {
            name: _chances(fn, values[name])
            for name, fn in laws.items()
            if isinstance(fn, BinaryMatrix)
        }
        return {k: x for k, x in values.items() if k not in local}, probs

    def program(held: tuple[Values, Values], power: Array) -> Program:
        return Program(model, new.args, {**new.kwargs, _HELD: (*held, power)})

    model = partial(_held, new.model)
    held = [hold(run.draws[i]) for i in parents]
    kernel = NUTS(model, adapt_mass_matrix=False, max_tree_depth=5)
    plan = GeneralPlan(analyse(program(held[0], jnp.ones(()))), kernel, "")
    powers = jnp.asarray(np.append(_TEMPERING, np.ones(_KEPT)))

    @partial(jit_for, (new.args, new.kwargs))
    def chain(key: Array, held: tuple[Values, Values]) -> tuple[Values, Array]:
        def step(state: IBPGibbsState, power: Array) -> tuple[IBPGibbsState, Values]:
            state = plan.step(state, program(held, power))
            return state, state.z

        start = plan.init(key, len(_TEMPERING), program(held, powers[0]), {}, search=False)
        end, draws = lax.scan(step, start, powers)
        return {name: x[-_KEPT:] for name, x in draws.items()}, end.log_density

    chains, densities = zip(*(chain(jax.random.key(i), x) for i, x in enumerate(held)), strict=True)
    if not np.isfinite(densities).all():
        raise ValueError(
            "The new rows' density is not finite. If they have NaN, replace it with 0 and mask "
            "those cells, and check that the values lie in the likelihood's support."
        )
    pairs = jax.device_get(list(zip(held, chains, strict=True)))
    return [x[0] | {k: v[i] for k, v in own.items()} for i in range(_KEPT) for x, own in pairs]


@full_precision()
def given(posterior: Posterior, old: Run, args: Args, kwargs: Kwargs) -> Posterior:
    program = _program(old, args, kwargs)
    parents = held_draws(posterior, _HELD_DRAWS)
    local = _local_sites(old, program, posterior.form.transposed)
    draws = _sample(old, program, local, parents)
    parents = np.tile(parents, _KEPT)
    Z = old.matrix
    before = posterior.draws
    used = [old.used[i] for i in parents]
    long = read_run(program, draws, Z).records if old.records else {}
    run = old._replace(program=program, draws=draws, used=used, records=long)
    form, observed, pack = any_model.reader(run)

    def packed(i: int) -> Draw:
        if Z not in local:
            return pack(draws[i], i)
        own = before[parents[i]]
        held = draws[i][Z][:, used[i]] > 0
        V = None if own.V is None else np.ones(held.shape)[held]
        if own.V is not None and run.weights:
            V = draws[i][run.weights][:, used[i]][held]
        others = dict.fromkeys(("dispersion", "row_factor", "outlier_rate", "row_offset"))
        others["row_offset"] = np.zeros(len(held)) if form.transposed else None
        return Draw(np.packbits(held, axis=1), V, own.parameters._replace(**others), i)

    record = jax.jit(lambda values: scalars(program.trace(values), Z))
    traces = jax.tree.map(lambda *x: np.stack(x), *map(record, draws))
    chain = Chain(
        list(map(packed, range(len(draws)))), {k: x for k, x in traces.items() if k not in draws[0]}
    )
    alignment = posterior.alignment.of_draws(parents)
    known = posterior.sites
    form = form._replace(complement=posterior.form.complement)
    assert known is not None
    values, axes = named.aligned(
        run, {Z: alignment.members}, np.arange(len(draws)), form.complement
    )
    own = {k: x for k, x in values.items() if k in local or k not in draws[0]}
    predictions = named.predictions(run, named.observed(program.trace(draws[0])))
    return posterior._replace(
        form=form,
        observed=observed,
        chains=[chain],
        alignment=alignment,
        num_rows=len(draws[0][Z]),
        sites=named.Sites(known.values | own, known.axes | axes, predictions, known.outputs),
        run=run,
    )
