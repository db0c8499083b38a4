"""The template and the method of a call of `fit`."""

from functools import partial

from numpyro_ibp.data.nature import nature_of
from numpyro_ibp.data.tables import Table
from numpyro_ibp.fitting.methods import METHODS, Method
from numpyro_ibp.fitting.placement import Placement
from numpyro_ibp.models import TEMPLATES, is_ours, name_of
from numpyro_ibp.models.template import Template
from numpyro_ibp.tracing.program import Kwargs

# For each kind of data, the templates that can read it, best first.
_SUITED = {
    "graph": ("network", "poisson", "gaussian"),
    "views": ("mixed",),
    "categories": ("mixed", "gaussian", "poisson"),
    "binary": ("binary", "mixed", "gaussian", "poisson", "network"),
    "counts": ("poisson", "gaussian", "mixed", "network"),
    "real": ("gaussian", "mixed", "parts", "factor_analysis", "poisson", "network"),
}


def choose_template(
    X: Table,
    layer: str | None,
    method: str,
    options: Kwargs,
    saved: Kwargs | None,
    placement: Placement,
) -> Template:
    """The best for the data among those that take the method and the options."""
    if saved and saved["model"] in TEMPLATES:
        return TEMPLATES[saved["model"]]
    found = set(placement.gather(nature_of(X, layer)))
    if len(found) > 1:
        raise ValueError(f"The processes' rows are of the kinds {sorted(found)}. Name the model.")
    suited = [TEMPLATES[name] for name in _SUITED[found.pop()]]
    how = METHODS.get(method) if isinstance(method, str) else None
    return next((x for x in suited if how and not _refusal(x, method, options)), suited[0])


def with_saved(template: Template, options: Kwargs, saved: Kwargs | None) -> Kwargs:
    """The options, with what a checkpoint's run chose for those that the caller leaves to `fit`."""
    if not saved:
        return options
    chosen: dict[str, object] = {"noise": "robust" if saved.get("noise") == "'robust'" else "plain"}
    chosen |= {
        k: saved[k] == "True" for k in ("depths", "overdispersed", "correlated") if k in saved
    }
    given = {k: x for k, x in options.items() if not (isinstance(x, str) and x == "auto")}
    own = {k: x for k, x in chosen.items() if k in template.options and is_ours(template)}
    return own | given


def _refusal(template: Template, method: str, options: Kwargs) -> Exception | None:
    how = METHODS[method]
    model = name_of(template)
    if unknown := sorted(set(options) - {*template.options, *how.options}):
        return TypeError(
            f"fit has no argument {unknown[0]!r} for model={model!r}, whose own options are "
            f"{list(template.options)}, or for method={method!r}, whose are {list(how.options)}."
        )
    if how.templates and template.robust and options.get("noise") == "robust":
        return ValueError(f'method={method!r} covers only plain noise. Use method="gibbs".')
    if how.templates and model not in how.templates:
        return ValueError(
            f"method={method!r} covers only the templates {list(how.templates)}, not {model!r}. "
            'Use method="gibbs".'
        )
    return None


def choose_method(template: Template, method: str, options: Kwargs, checkpoint: object) -> Method:
    """With its own options checked and bound."""
    if method not in [*METHODS]:
        raise ValueError(f"method must be one of {list(METHODS)}, but got {method!r}.")
    if refusal := _refusal(template, method, options):
        raise refusal
    how = METHODS[method]
    if checkpoint is not None and how.chains:
        raise ValueError(f'method={method!r} has no checkpoint. Use method="gibbs", or drop it.')
    own = {
        name: check(name, options[name]) for name, check in how.options.items() if name in options
    }
    return how._replace(chains=how.chains and partial(how.chains, **own))
