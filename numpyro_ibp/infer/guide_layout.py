"""What `AutoIBP` must know about a model before it trains: its sites, rows and minibatches."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.distributions import Distribution, ImproperUniform, constraints
from numpyro.primitives import Messenger
from scipy import sparse

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.core.checks import is_traced
from numpyro_ibp.distributions import BinaryMatrix
from numpyro_ibp.tracing.program import (
    Args,
    Kwargs,
    Model,
    Program,
    Site,
    Trace,
    WholePlates,
    whole,
)
from numpyro_ibp.tracing.sites import (
    entry_support,
    is_latent,
    matrix_sites,
    neutral_value,
    unmask,
    unwrap,
)
from numpyro_ibp.tracing.structure import DiscreteSite, slot_axes
from numpyro_ibp.tracing.terms import Owners, Probe

DEPENDENTS = "ibp_dependents"  # the key, in a discrete site's `infer`, that `IBP_ELBO` reads
# Each kind of site has these parameters.
PARAMETERS = {
    "continuous": ("loc", "scale"),
    "bits": ("odds",),
    "sticks": ("odds", "loc", "scale"),
    "levels": ("odds",),
}


def label(site: str, prefix: str, role: str) -> str:
    """The name of a parameter, in the form that the stock autoguides use."""
    return f"{site}_{prefix}_{role}"


class Dependents(NamedTuple):
    """What a discrete site feeds."""

    site: DiscreteSite  # its `terms` are those of its children
    features: tuple[tuple[str, int], ...]  # continuous sites with a slot axis, and that axis


class Layout(NamedTuple):
    kinds: dict[str, str]
    dependents: dict[str, Dependents]
    slots: dict[str, list[tuple[str, int]]]  # of each matrix, the sites with a slot axis, and that
    data: dict[str, tuple[tuple, Matrix]]  # observed sites that are arguments: which, and its value
    scanned: dict[str, Distribution]  # stand-ins for the sites inside `scan` or `cond`
    matrix: str  # the one that an encoder gives
    by_row: bool  # whether any other latent site has an axis as long as its rows


class _Unscaled(Messenger):
    def process_message(self, msg: Site) -> None:
        if msg["type"] == "sample":
            msg["scale"] = None


def _survey(program: Program) -> Trace:
    """The sites and plates, for their shapes and types alone."""
    found: Trace = {}

    def run(zero: Array) -> None:
        def neutral(site: Site) -> Array | None:
            if is_latent(site) and site["value"] is None:
                return neutral_value(site, zero)
            return None

        model = handlers.substitute(handlers.seed(program.model, 0), substitute_fn=neutral)
        with warnings.catch_warnings(action="ignore"):
            found.update(handlers.trace(model).get_trace(*program.args, **program.kwargs))

    jax.eval_shape(run, 0.0)
    return found


def _check_minibatches(batched: Program) -> None:
    trace = _survey(batched)
    plates = {k: site["args"] for k, site in trace.items() if site["type"] == "plate"}
    for name, site in trace.items():
        if not is_latent(site) or not isinstance(fn := unmask(site["fn"]), BinaryMatrix):
            continue
        for plate, (size, batch) in plates.items():
            inside = any(frame.name == plate for frame in site["cond_indep_stack"])
            if batch in (None, size) or fn.num_rows not in (batch, size if inside else None):
                continue
            # The sizes may agree by chance. If so, the site is the same without the minibatch.
            try:
                again = _survey(replace(batched, model=WholePlates(batched.model)))
                same = unmask(again[name]["fn"]).num_rows == fn.num_rows
            except (TypeError, ValueError):
                same = False
            if inside or not same:
                raise ValueError(
                    f"The site {name!r} has num_rows={fn.num_rows} and shape {site['fn'].shape()}, "
                    f"while the plate {plate!r} draws {batch} of {size} rows. The rows share their "
                    f"features, so a minibatch has no prior of its own. Sample {name!r} outside "
                    f"the plate with num_rows={size}, and take the minibatch's rows inside it "
                    f"with numpyro.subsample({name}, event_dim=1)."
                )


def _kind(site: Site) -> str:
    if not site["fn"].support.is_discrete:
        return "continuous"
    support = entry_support(site)
    if support is constraints.boolean:
        return "sticks" if getattr(unwrap(site["fn"]), "holds_sticks", False) else "bits"
    if not hasattr(support, "lower_bound"):
        raise ValueError(
            f"AutoIBP cannot fit the discrete site {site['name']!r}, whose entries are tied "
            f"together by the support {support}. Write it with Bernoulli, Categorical or count "
            "sites."
        )
    return "levels"


def _stand_in(site: Site) -> Distribution:
    """A law with the site's shape and support over all the steps."""
    fn = site["fn"]
    if is_traced(fn.support):
        raise ValueError(
            f"The site {site['name']!r} is inside scan or cond, and AutoIBP cannot see the bounds "
            "of its support there. Sample it outside, and pass its value in."
        )
    return ImproperUniform(fn.support, fn.batch_shape, fn.event_shape)


def site_kinds(program: Program) -> dict[str, str]:
    """The key in `PARAMETERS` of each latent site."""
    return {name: _kind(site) for name, site in _survey(program).items() if is_latent(site)}


def read_layout(model: Model, args: Args, kwargs: Kwargs) -> Layout:
    """This works under `jit` too: the layout needs the arguments' shapes, not their values."""
    traced = {path for path, x in jax.tree.leaves_with_path((args, kwargs)) if is_traced(x)}
    blind = any(
        is_traced(x) and jnp.issubdtype(x.dtype, jnp.integer)
        for x in jax.tree.leaves((args, kwargs))
    )
    args, kwargs = jax.tree.map(
        lambda x: np.ones(x.shape, x.dtype) if is_traced(x) else x, (args, kwargs)
    )
    with jax.core.eval_context():
        layout = _read_layout(model, args, kwargs, blind)
    return layout._replace(
        data={k: each for k, each in layout.data.items() if each[0] not in traced}
    )


def _read_layout(model: Model, args: Args, kwargs: Kwargs, blind: bool) -> Layout:
    """:param blind: whether ones stand in for integers, which may be the indices of rows."""
    _check_minibatches(Program(model, args, kwargs))
    program = whole(model, args, kwargs)
    trace = _survey(program)
    kinds = site_kinds(program)
    if set(kinds.values()) <= {"continuous"}:
        raise ValueError(
            "The model has no discrete latent site, so AutoIBP has nothing to do. Use AutoNormal. "
            "If the model is wrapped in IBPReparam, pass the original model instead."
        )
    # A scale changes no dependence, but would hide a matrix distribution from the probe.
    probe = Probe(replace(program, model=_Unscaled(program.model)))
    dependents = {}
    slots: dict[str, list[tuple[str, int]]] = {}
    for name in probe.discrete:
        along, axes = probe.rows(name, name in matrix_sites(trace))
        others = (k for k in probe.shapes if k not in (*probe.discrete, *probe.parents[name]))
        found = [(k, x) for k in others for x in slot_axes(probe, [name], k)]
        if name in matrix_sites(trace) and len(shape := probe.shapes[name].shape) == 2:
            slots |= {name: [(k, x.axis) for k, x in found]} if min(shape) > 1 else {}
        features = tuple(
            (k, x.axis) for k, x in found if not x.by_entry and kinds[name] != "levels"
        )
        row_axes = None if isinstance(axes, str) else axes
        if blind and any(isinstance(x, Owners) for x in (row_axes or {}).values()):
            row_axes = None
        site = DiscreteSite(name, False, tuple(probe.children(name)), row_axes, "", along)
        dependents[name] = Dependents(site, features)

    rows = {size for name in probe.discrete for size in probe.shapes[name].shape[:1]}
    data: dict[str, tuple[tuple, Matrix]] = {
        name: (path, leaf)
        for path, leaf in jax.tree.leaves_with_path((args, kwargs))
        if rows & set(np.shape(leaf))
        for name, site in trace.items()
        if site["type"] == "sample" and site["is_observed"] and site["value"] is leaf
    }
    scanned = {k: _stand_in(trace[k]) for k in kinds if trace[k].get("_control_flow_done")}
    matrix = next(iter(matrix_sites(trace)), probe.discrete[0])
    sizes = {size for name, x in probe.shapes.items() if name != matrix for size in x.shape}
    by_row = bool(sizes & set(probe.shapes[matrix].shape[:1]))
    return Layout(kinds, dependents, slots, data, scanned, matrix, by_row)


def check_same_rows(layout: Layout, args: Args, kwargs: Kwargs) -> None:
    """Refuse new observations, to which the old rows' Z would be applied without a word."""
    leaves = dict(jax.tree.leaves_with_path((args, kwargs)))
    for name, (path, old) in layout.data.items():
        new = leaves.get(path, old)
        if new is old or is_traced(new):
            continue
        if sparse.issparse(new) and sparse.issparse(old):
            new, old = (np.append(x.tocoo().coords, x.tocoo().data) for x in (new, old))
        # A comparison with NaN is false, so cells may be hidden or revealed.
        if (
            np.shape(new) != np.shape(old)
            or (
                abs(np.asarray(new, float) - np.asarray(old)) > 1e-6 * abs(np.asarray(old, float))
            ).any()
        ):
            raise ValueError(
                f"The data of {name!r} is not what AutoIBP was trained on. The guide holds Z for "
                "the training rows alone, so it says nothing of new rows. Pass the training data, "
                "or train again with the new rows added. For minibatches, pass all the data and "
                "use a plate's subsample_size."
            )
