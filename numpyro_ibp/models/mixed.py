"""The template for tables with columns of several kinds, and for several views of the same rows."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike
from scipy import special

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.core.layout import Layout, Link, layout_of
from numpyro_ibp.core.shard import Gather
from numpyro_ibp.data.labels import Labels, Schema, Variable
from numpyro_ibp.data.observed import Observed, Units
from numpyro_ibp.data.schema import read_schema
from numpyro_ibp.data.tables import Table
from numpyro_ibp.distributions.mixed import MixedFactors, ViewFeatures
from numpyro_ibp.families.mixed import MIXED
from numpyro_ibp.likelihoods.mixed import Curve
from numpyro_ibp.models import scaling
from numpyro_ibp.models.observing import template
from numpyro_ibp.models.priors import Prior, entries, feature_scale, sample_matrix, with_effects
from numpyro_ibp.models.template import Template
from numpyro_ibp.tracing.program import Kwargs

_SHARES = np.array([30.0, 1.0, 0.5, 0.5])  # of each size of noise: about one cell in 16 is loud
_LOGITS = np.arange(-4.0, 9.0)[:, None]  # of the bends that are tried: from a line to a log
_LEAST_NOISE = 0.01  # of a column's deviation: about what three digits show


@template(needs=["layout"])
def mixed(
    X: Table,
    *,
    prior: Prior = "ibp",
    truncation: int = 32,
    kinds: object = None,
    covariates: ArrayLike | None = None,
    layout: str | None = None,
    noise_floor: ArrayLike | None = None,
) -> None:
    """Each cell shows part of a hidden value (Z ⊗ V) A + offset + noise, according to its kind.

    X is a table or a dict of them. V is Normal about 1, with a learned scale, and a feature has a
    size of its own, and may be absent from a view.

    All sites are on the hidden scale of the standardised columns, where a nominal column takes one
    place for each level. They are the prior's own, `Z`,
    `weight_scale`, `V`, `feature_scale`, `A`, `offset`, `noise_scale` (unused by binary and nominal
    columns), `noise_shares` if any column is real, `links` if any has a bend or cuts to learn,
    `effects` under covariates, and `X`.

    :param kinds: as in `fit`.
    :param covariates: (rows, covariates) of numbers, centred and of about unit size.
    :param layout: `fit`'s own, as is `noise_floor`, when it has encoded X already.
    """
    if layout is None:
        schema = read_schema(X, kinds)
        X, _, found = standardised(schema.matrix(), schema)
        layout = found["layout"]
        noise_floor = found["noise_floor"]
    known = layout_of(layout)
    rows, columns = np.shape(X)

    Z = sample_matrix(prior, rows, truncation)
    weight_scale = numpyro.sample("weight_scale", dist.Uniform(0.1, 3.0))
    V = entries("V", dist.Normal(1.0, weight_scale), rows, truncation)
    A = numpyro.sample("A", ViewFeatures(known, feature_scale(0.25), truncation))
    offset = entries("offset", dist.Normal(0.0, 3.0), columns)
    floor = _LEAST_NOISE if noise_floor is None else noise_floor
    noise_scale = entries("noise_scale", dist.Uniform(floor, 2.0), columns)
    shares = links = None
    if len(known.where("real", "constant")):
        law = dist.Dirichlet(_SHARES).expand([known.num_views]).to_event(1)
        shares = numpyro.sample("noise_shares", law)
    if len(known.owners):
        links = entries("links", dist.Normal(), len(known.owners))
    likelihood = MixedFactors(known, Z, A, V, offset, noise_scale, shares, links)
    numpyro.sample("X", with_effects(likelihood, covariates, 1.0), obs=X)


def _short(*values: float) -> list[float]:
    """So that data in other units gives the same text, and shares compiled code.

    The hidden values have a deviation of 1, so even a large number keeps its hundredths.
    """
    return [float(f"{x:.4g}" if abs(x) < 100 else f"{x:.2f}") for x in values]


def _curve(x: np.ndarray, count: bool) -> tuple[list[float], float]:
    """The bend under which the cells look most Gaussian (Box and Cox 1964), and their scale."""
    typical = np.exp(np.log(x[x > 0]).mean())
    x = np.concatenate([x[:: 1 + len(x) // 5000], [x.min(), x.max()] * (len(x) >= 5000)]) / typical
    curve = Curve.of(np.array([[1], [0], [count / typical]]), _LOGITS / 1.5, np)
    values = curve.hidden(np.maximum(x, curve.step / 4), np)
    mean, scale = values.mean(1, keepdims=True), values.std(1, keepdims=True)
    best = np.argmax(curve.log_prob(x, mean, scale, np).sum(1) - _LOGITS[:, 0] ** 2 / 32)
    unit = float(typical * scale[best, 0])
    unit = 1 / _short(1 / unit)[0] if count else unit
    return _short(typical / unit, _LOGITS[best, 0], count / unit, x.max() * typical / unit), unit


def _link(variable: Variable, view: int, x: np.ndarray) -> tuple[Link, float]:
    """With the column's scale. Its hidden values then have a deviation of about 1."""
    link = Link(variable.kind, view, variable.width)
    x = x[~np.isnan(x)]
    if link.kind in ("positive", "count"):
        curve, scale = _curve(x, link.kind == "count")
        return link._replace(curve=curve), scale
    if link.kind in ("binary", "ordinal"):
        below = np.bincount(x.astype(int)).cumsum()[:-1] / len(x)
        link = link._replace(cuts=special.ndtri(below).round(6).tolist())
    return link, 1.0


def standardised(X: np.ndarray, schema: Schema) -> tuple[Matrix, Units, Kwargs]:
    views = (v for v, view in enumerate(schema.views) for _ in view.variables)
    links, scales = zip(*map(_link, schema.variables, views, schema.cells.T), strict=True)
    layout = Layout.of(links)
    location = np.zeros(X.shape[1])
    scale = np.array(scales)[layout.column]
    if len(real := layout.where("real")):
        location[real], scale[real] = scaling.typical(X[:, real], by_column=True)
    idle = layout.kind == "constant"
    location[idle] = np.nan_to_num(np.fmax.reduce(X[:, idle]))
    floor = np.where(layout.kind == "real", scaling.rounding(X, scale), 0.05).clip(_LEAST_NOISE)
    units = Units(location, scale)
    X = units.remove(X, jnp.result_type(float), scaling.FARTHEST)
    X[:, idle] = np.nan
    return X, units, {"layout": layout.text, "noise_floor": floor}


class _Mixed(Template):
    reads_matrix = False

    def table(
        self, X: Table, layer: str | None, options: Kwargs, max_memory: float | None = None
    ) -> tuple[Table, Labels]:
        schema = read_schema(X, options.get("kinds"), layer, max_memory)
        return schema.matrix(), schema.labels()

    def scaled(
        self, observed: Observed, labels: Labels, gather: Gather
    ) -> tuple[Matrix, Units, Kwargs]:
        assert labels.schema
        return standardised(np.asarray(observed.X), labels.schema)


MIXED_TABLE = _Mixed(mixed, MIXED, options=["kinds", "covariates"])
