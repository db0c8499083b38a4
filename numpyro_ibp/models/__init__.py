"""Templates: ordinary NumPyro models of a matrix `X`, which `fit` runs by name.

The site `X` is a batch of cells. With X None it is drawn, in the shape of a posterior's sites or
of `shape=(rows, columns)`, or with the shape, units and kinds of the data in `like`.

>>> import numpy as np, numpyro
>>> from numpyro_ibp import models
>>> list(numpyro.handlers.trace(numpyro.handlers.seed(models.gaussian, 0)).get_trace(np.eye(3)))
['alpha', 'Z', 'feature_scale', 'A', 'offset', 'noise_scale', 'X']
"""

from numpyro_ibp.models.binary import BINARY, binary
from numpyro_ibp.models.factor_analysis import FACTOR_ANALYSIS, factor_analysis
from numpyro_ibp.models.gaussian import GAUSSIAN, gaussian
from numpyro_ibp.models.mixed import MIXED_TABLE, mixed
from numpyro_ibp.models.network import NETWORK_LINKS, network
from numpyro_ibp.models.parts import PARTS_TEMPLATE, parts
from numpyro_ibp.models.poisson import POISSON, poisson
from numpyro_ibp.models.ratings import RATINGS, ratings
from numpyro_ibp.models.sparse_coding import SPARSE_CODING, sparse_coding
from numpyro_ibp.models.template import Template

__all__ = [
    "binary",
    "factor_analysis",
    "gaussian",
    "mixed",
    "network",
    "parts",
    "poisson",
    "ratings",
    "sparse_coding",
]

TEMPLATES = {
    x.name: x
    for x in (
        BINARY,
        FACTOR_ANALYSIS,
        GAUSSIAN,
        MIXED_TABLE,
        NETWORK_LINKS,
        PARTS_TEMPLATE,
        POISSON,
        RATINGS,
        SPARSE_CODING,
    )
}


def template_of(model: str | Template) -> Template:
    if isinstance(model, Template):
        return model
    if isinstance(model, str) and model in TEMPLATES:
        return TEMPLATES[model]
    raise ValueError(f"model must be one of {list(TEMPLATES)} or a Template, but got {model!r}.")


def name_of(template: Template) -> str:
    """Its name in files and messages, where a user's own must not pass for one of ours."""
    return template.name if is_ours(template) else f"own {template.name}"


def is_ours(template: Template) -> bool:
    return any(template in (x, x.robust) for x in TEMPLATES.values())
