"""The reader and the writer of fits and checkpoints. docs/format.md describes their content.

Every key of a file is spelled out here, so no change to a type elsewhere can change a file.
Each version only adds to the one before, so one reader serves them all.
"""

import os
import warnings
from collections.abc import Callable

import numpy as np

from numpyro_ibp.core.layout import layout_of
from numpyro_ibp.core.parts import Parts
from numpyro_ibp.data.observed import Observed, Units
from numpyro_ibp.families import GAUSSIAN, POISSON, RATINGS
from numpyro_ibp.families.law import Description, Law, Parameters
from numpyro_ibp.families.mixed import MIXED, Mixed
from numpyro_ibp.families.network import NETWORK, Network
from numpyro_ibp.families.normal import NormalNoise
from numpyro_ibp.families.parts import PARTS
from numpyro_ibp.families.probit import PROBIT
from numpyro_ibp.families.robust import ROBUST
from numpyro_ibp.families.stock import LOGISTIC, STUDENT_T, UNKNOWN
from numpyro_ibp.families.varied_counts import VARIED
from numpyro_ibp.models import TEMPLATES, name_of
from numpyro_ibp.models.template import Template, variant
from numpyro_ibp.results import archive
from numpyro_ibp.results.alignment import Alignment, Form
from numpyro_ibp.results.archive import Record
from numpyro_ibp.results.draws import Chain, Draw
from numpyro_ibp.results.labels import write_labels
from numpyro_ibp.results.posterior import Coarse, Posterior, Summary
from numpyro_ibp.results.run import Origin, Progress, State
from numpyro_ibp.results.sites import Sites
from numpyro_ibp.results.tables import read_tables, write_tables


class _Unrecorded(Law):
    def mean(self, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        warnings.warn(
            "This file does not record its likelihood, so these are the values of its loc, which "
            "for a law such as LogNormal is not the mean. Call Fit.from_mcmc again.",
            stacklevel=4,
        )
        return predictor


class _Absent(Law):
    refusal = "A file cannot hold a likelihood of your own. Use Fit.load(path, model=template)."


_LAWS = Record(normal=GAUSSIAN, poisson=POISSON, probit=PROBIT, logistic=LOGISTIC)
_LAWS |= {"student_t": STUDENT_T, "unknown": _Unrecorded(), "external": UNKNOWN, "own": _Absent()}
_LAWS |= {"robust": ROBUST, "varied_counts": VARIED, "mixed": MIXED, "network": NETWORK}
_LAWS |= {"parts": PARTS}
# A file's key, and the field that it holds.
_DRAW = {"A": "A", "offset": "offset", "counts": "counts", "next_row": "next_row"}
_DRAW |= {"new_rate": "new_rate", "process": "process", "A_prior": "A_prior"}
_OPTIONAL = {"V_prior": "V_prior", "row_offset": "row_offset", "spread": "dispersion", "df": "df"}
_OPTIONAL |= {"row_offset_prior": "row_offset_prior", "outlier_rate": "outlier_rate"}
_OPTIONAL |= {"row_factor": "row_factor", "row_factor_prior": "row_factor_prior"}
_OPTIONAL |= {"effects": "effects", "links": "links", "noise_shares": "noise_shares"}
_OPTIONAL |= {"affinities": "affinities", "correlations": "correlations"}
_OPTIONAL |= {"transitions": "transitions", "stay_prior": "stay_prior"}
_PARTS = {"A": "A", "V": "V", "Y": "Y", "offset": "offset", "row_offset": "row_offset"}
_PARTS |= {"spread": "dispersion"}
_NOISE = {"row_factor": "row_factor", "tails": "tails", "outlier_rate": "outlier_rate"}
_MORE = {"effects": "effects", "links": "links", "between": "between"}
_SITE = "site "  # before the name of a site that would pass for a part


def _write_chains(chains: list[Chain]) -> list[object]:
    def draw(x: Draw) -> list[object]:
        values = {key: getattr(x.parameters, field) for key, field in (_DRAW | _OPTIONAL).items()}
        values |= {"V": x.V, "iteration": np.array(x.iteration)}
        return [x.bits, {key: value for key, value in values.items() if value is not None}]

    return [[list(map(draw, chain.draws)), chain.traces] for chain in chains]


def _read_values(values: Record) -> Parameters:
    fields = {field: values[key] for key, field in _DRAW.items()}
    fields |= {field: values.get(key) for key, field in _OPTIONAL.items()}
    return Description(**fields)


def _read_chains(chains: list) -> list[Chain]:
    def draw(bits: np.ndarray, values: Record) -> Draw:
        return Draw(bits, values.get("V"), _read_values(values), int(values["iteration"]))

    return [Chain([draw(*each) for each in draws], dict(traces)) for draws, traces in chains]


def _write_coarse(coarse: Coarse) -> dict[str, object]:
    summary = coarse.summary
    values = {key: getattr(summary.parameters, field) for key, field in (_DRAW | _OPTIONAL).items()}
    return _present(
        assignments=summary.assignments,
        held=summary.held,
        columns_held=summary.columns_held,
        values=_present(**values),
        support=coarse.support,
        errors=coarse.errors,
        counterparts=coarse.counterparts,
        shown=coarse.shown,
    )


def _read_coarse(coarse: Record) -> Coarse:
    support = coarse["support"]
    sides = coarse["assignments"], coarse["held"], coarse["columns_held"]
    summary = Summary(np.ones(len(support)), *sides, _read_values(coarse["values"]))
    return Coarse(summary, support, coarse["errors"], *map(coarse.get, ("counterparts", "shown")))


def _write_state(state: State) -> dict[str, object]:
    parts = {key: getattr(state.parts, field) for key, field in _PARTS.items()}
    values = {key: x for key, x in parts.items() if x is not None}
    values |= {_SITE + k if _is_taken(k) else k: x for k, x in state.sites.items()}
    rest = {"key": state.key, "slots": state.slots, "sticks": state.sticks}
    for group, keys in (("noise", _NOISE), ("more", _MORE)):
        if found := {
            k: x for k, name in keys.items() if (x := getattr(state.parts, name)) is not None
        }:
            rest[group] = found
    return rest | {"bits": state.parts.Z, "values": values}


def _is_taken(name: str) -> bool:
    return name in _PARTS or name.startswith(_SITE)


def _read_state(state: Record, model: str) -> State:
    # In version 1 a prior's site could have the name of a part that its template lacks.
    plain = model in ("gaussian", "binary") and "noise" not in state
    lacking = ("spread", "row_offset") if plain else ()
    values = state["values"]
    keys = _PARTS.keys() - lacking
    parts = Parts(state["bits"], **{_PARTS[key]: values.get(key) for key in keys})
    parts = parts._replace(**{_NOISE[key]: x for key, x in state.get("noise", {}).items()})
    parts = parts._replace(**{_MORE[key]: x for key, x in state.get("more", {}).items()})
    sites = {name.removeprefix(_SITE): x for name, x in values.items() if name not in keys}
    return State(state["key"], parts, sites, state["sticks"])


def _write_sites(sites: Sites) -> list[object]:
    """As lists, since a user's name for a site could pass for one of the archive's own keys."""
    values = [[name, np.asarray(x), sites.axes.get(name)] for name, x in sites.values.items()]
    return [values, list(sites.predictions.items()), sites.outputs]


def _read_sites(content: list) -> Sites:
    values, predictions, outputs = content
    axes = {name: axis for name, _, axis in values if axis is not None}
    return Sites({name: x for name, x, _ in values}, axes, dict(predictions), outputs)


def _present(**values: object) -> dict[str, object]:
    return {key: x for key, x in values.items() if x is not None}


def write_fit(path: str | os.PathLike, posterior: Posterior, origin: Origin | None) -> None:
    X, exposure, offset, covariates = posterior.observed
    form = posterior.form
    plain = isinstance(form.law, NormalNoise) and form.law is not PARTS
    same = GAUSSIAN if plain else form.law
    same = MIXED if isinstance(same, Mixed) else NETWORK if isinstance(same, Network) else same
    observation = next((name for name, law in _LAWS.items() if law is same), "own")
    weights = "gamma" if form.law.counts else "normal"
    content: dict[str, object] = {
        "form": {
            "observation": observation,
            "weights": None if posterior.draws[0].V is None else weights,
            "complement": form.complement,
            "transposed": form.transposed,
            "ratings": form.columns_hold,
        },
        "X": X,
        "exposure": exposure,
        "units": {"location": posterior.units.location, "scale": posterior.units.scale},
        **write_labels(posterior.labels),
        "chains": _write_chains(posterior.chains),
        "alignment": {
            "members": posterior.alignment.members,
            "agreeing": posterior.alignment.agreeing,
        },
        "truncation": posterior.truncation,
        "num_rows": posterior.num_rows,
        "origin": origin
        and {
            "model": origin.name,
            "method": origin.method,
            "prior": origin.prior if isinstance(origin.prior, str) else None,
            "arguments": dict(origin.arguments),
            "fixed_truncation": origin.fixed_truncation,
            "thin": origin.thin,
            "states": list(map(_write_state, origin.states)),
            **_present(groups=origin.groups, fingerprint=origin.fingerprint),
            **_present(sequences=origin.sequences and np.array(origin.sequences)),
        },
    }
    added: dict[str, object] = {
        "offset": offset,
        "sites": posterior.sites and _write_sites(posterior.sites),
    }
    added |= {"covariates": covariates, **write_tables(posterior.labels)}
    if isinstance(form.law, Mixed):
        added["layout"] = form.law.layout.text
    if isinstance(form.law, Network):
        added["network"] = {"directed": form.law.directed, "counted": form.law.counted}
    added |= {"coarse": posterior.coarse and _write_coarse(posterior.coarse)}
    added |= {"consensus": posterior.alignment.consensus}
    added |= {"support": posterior.alignment.support, "set_aside": posterior.alignment.rest}
    archive.write(path, "fit", content | _present(**added))


def _known_offset(chains: list[Chain], transposed: bool) -> tuple[list[Chain], np.ndarray | None]:
    """Version 1 kept a known offset for each row in every draw. It belongs with the data."""
    first = chains[0].draws[0].parameters
    by_row = first.row_offset is not None and first.row_offset_prior is None and not transposed
    if first.offset.ndim < 2 and not by_row:
        return chains, None
    known = first.offset if first.row_offset is None else first.row_offset[:, None]
    zero = np.zeros(first.A.shape[1], first.A.dtype)

    def without(draw: Draw) -> Draw:
        return draw._replace(parameters=draw.parameters._replace(offset=zero, row_offset=None))

    chains = [chain._replace(draws=list(map(without, chain.draws))) for chain in chains]
    return chains, known.T if transposed else known


def _upgraded(arguments: dict, model: str, shown: Callable[[object], object]) -> dict:
    """Up to version 2, factors were uncorrelated, and plain noise could be called "column".

    :param shown: how the file holds an argument's value.
    """
    found = {k: x for k, x in arguments.items() if k != "noise" or x != shown("column")}
    return {"correlated": shown(False)} | found if model == "factor_analysis" else found


def _read_origin(origin: Record, template: Template | None) -> Origin:
    name = origin["model"]
    template = template or TEMPLATES.get(name)
    return Origin(
        name,
        template and variant(template, origin["arguments"].get("noise")),
        origin["method"],
        origin["prior"],
        _upgraded(origin["arguments"], name, lambda x: x),
        origin["fixed_truncation"],
        origin["thin"],
        [_read_state(state, name) for state in origin["states"]],
        origin.get("groups"),
        origin.get("fingerprint"),
        tuple(origin["sequences"].tolist()) if "sequences" in origin else None,
    )


def read_fit(path: str | os.PathLike, template: Template | None) -> tuple[Posterior, Origin | None]:
    def build(content: Record) -> tuple[Posterior, Origin | None]:
        origin = content["origin"] and _read_origin(content["origin"], template)
        if template and name_of(template) != (saved := origin and origin.name):
            raise ValueError(
                f"model is {name_of(template)!r}, but the file's template is {saved!r}. Pass the "
                "template that made it, or none."
            )
        flags = content["form"]
        units = content["units"]
        alignment = content["alignment"]
        law = RATINGS if flags["ratings"] else _LAWS[flags["observation"]]
        law = origin.template.family if template and origin and origin.template else law
        law = Mixed(layout_of(content["layout"])) if law is MIXED else law
        if law is NETWORK:
            law = Network(content["network"]["directed"], content["network"]["counted"])
        form = Form(law, flags["complement"], flags["transposed"], flags["ratings"])
        chains, offset = _known_offset(_read_chains(content["chains"]), form.transposed)
        support = content.get("support")
        if support is not None and "sites" in content:  # version 2 had a stand-in for the test
            support = np.full(len(support), np.nan)
        return Posterior(
            form,
            Observed(
                content["X"],
                content["exposure"],
                content.get("offset", offset),
                content.get("covariates"),
            ),
            Units(units["location"], units["scale"]),
            read_tables(content),
            chains,
            Alignment(
                alignment["members"],
                alignment["agreeing"],
                support,
                content.get("set_aside"),
                content.get("consensus"),
            ),
            content["truncation"],
            content["num_rows"],
            content.get("sites") and _read_sites(content["sites"]),
            coarse=content.get("coarse") and _read_coarse(content["coarse"]),
        ), origin

    return archive.read(path, "fit", build)


def write_checkpoint(path: os.PathLike, number: int, settings: dict, run: Progress) -> None:
    content = {
        "states": list(map(_write_state, run.states)),
        "truncation": run.truncation,
        "limit": run.limit,
        "num_warmup": run.num_warmup,
        "num_samples": run.num_samples,
        "thin": run.thin,
        "chains": _write_chains(run.chains),
    }
    archive.write(path, "checkpoint", {"number": number, "settings": settings, "run": content})


def read_checkpoint(path: os.PathLike) -> tuple[int, dict, Progress]:
    def build(content: Record) -> tuple[int, dict, Progress]:
        run = content["run"]
        settings = _upgraded(content["settings"], content["settings"]["model"], repr)
        states = [_read_state(state, settings["model"]) for state in run["states"]]
        sizes = run["truncation"], run["limit"], run["num_warmup"], run["num_samples"], run["thin"]
        return content["number"], settings, Progress(states, *sizes, _read_chains(run["chains"]))

    return archive.read(path, "checkpoint", build)
