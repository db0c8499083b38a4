"""`MixedFactors`: every column is a hidden Gaussian one, so all share the weighted sweep."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution
from scipy import special

from numpyro_ibp import search
from numpyro_ibp.core import rng
from numpyro_ibp.core.axes import AnyArray, Seed
from numpyro_ibp.core.layout import Layout
from numpyro_ibp.core.parts import Parts
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.distributions.mixed import MixedFactors
from numpyro_ibp.families import base
from numpyro_ibp.families.base import Conditions, Family, Sweep, dense, site_of
from numpyro_ibp.families.law import Description, Numbers, Parameters, Rows
from numpyro_ibp.families.robust import WeightedRows
from numpyro_ibp.likelihoods import hidden, mixed, nominal
from numpyro_ibp.likelihoods.cells import from_dense
from numpyro_ibp.likelihoods.mixed import SIZES, Blocks, Curve, Law, take
from numpyro_ibp.samplers import mixed_cells, weighted_gibbs
from numpyro_ibp.samplers.mixed_cells import Block, Data
from numpyro_ibp.search.factorisations import Factorisation
from numpyro_ibp.search.start import Outline, Start
from numpyro_ibp.tracing.program import Trace

_SUMMED = 6  # counts whose probabilities are summed one by one; an integral stands for the rest
_NODES = np.linspace(-4.5, 4.5, 46)  # evenly spaced, since a count is a step function
_WEIGHTS = np.exp(-(_NODES**2) / 2)


def _curved_mean(curve: Curve, top: np.ndarray, mean: np.ndarray, scale: AnyArray) -> np.ndarray:
    """Of the cell, cut off at `top`. A lognormal's own mean rests on a tail that no data shows."""
    rate = curve.bend / curve.typical
    step = curve.step
    whole = np.exp(np.minimum(rate * mean + (rate * scale) ** 2 / 2, 25))

    def short_of(x: np.ndarray) -> np.ndarray:
        """The mean of how far the cell, before any rounding, falls short of x."""
        z = (curve.hidden(x, np) - mean) / scale
        return (
            (curve.rest + rate * x) * special.ndtr(z) - whole * special.ndtr(z - rate * scale)
        ) / rate

    first = np.minimum(_SUMMED * step, top)
    found = top - first - short_of(top) + short_of(first)
    for k in np.arange(_SUMMED * bool(step.any())) + 0.5:
        found += step * (k * step < top) * special.ndtr((mean - curve.hidden(k * step, np)) / scale)
    return found.clip(0, top)


@dataclass(frozen=True)
class Mixed(Family[Data, Array]):
    """A cell's mean is a label's probability, or the mean place among an ordinal column's levels.

    Means, variances and draws leave gross errors out.
    """

    layout: Layout = Layout("[]")  # noqa: RUF009

    linear = light = False
    roomy = True
    cell_bytes = (24, 64)
    run_length = 0.5
    few_cells = 2**14

    def law(self, given: Parameters) -> Law:
        scale = np.asarray(given.dispersion, float)
        links = given.links
        return Law(
            self.layout,
            scale,
            given.noise_shares,
            links if links is None else links.astype(float),
            np,
        )

    def above(self, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        """(rows, binary and ordinal columns, cuts): the chance of a level above each cut."""
        law = self.law(given)
        columns = self.layout.where("binary", "ordinal")
        gaps = take(predictor, columns)[..., None] - law.cuts[:, 1:-1]
        return special.ndtr(gaps / law.scales(columns)[:, None])

    def mean(self, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        law = self.law(given)
        mean = np.array(predictor, float)
        _, curved, graded, levels = mixed.blocks(self.layout)
        if curved is not None:
            mean[:, curved] = _curved_mean(
                law.curve, self.layout.curves[3], mean[:, curved], law.scales(curved)
            )
        if graded is not None:
            mean[:, graded] = self.above(predictor, given).sum(-1)
        if levels is not None:
            mean[:, levels] = nominal.probabilities(mean[:, levels].T, self.layout.groups).T
        return mean

    def variance(self, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        law = self.law(given)
        mean = self.mean(predictor, given)
        real, curved, graded, _ = mixed.blocks(self.layout)
        found = mean * (1 - mean)
        if real is not None:
            shares = law.real_shares(real)[:, :-1]
            found[:, real] = law.scales(real) ** 2 * (shares @ SIZES[:-1] ** 2) / shares.sum(1)
        if curved is not None:
            values = (predictor[:, curved] + x * law.scales(curved) for x in _NODES)
            errors = ((law.curve.shown(x, np) - mean[:, curved]) ** 2 for x in values)
            found[:, curved] = sum(map(np.multiply, _WEIGHTS / _WEIGHTS.sum(), errors))
        if graded is not None:
            above = self.above(predictor, given)
            found[:, graded] = above @ (2 * np.arange(above.shape[-1]) + 1) - mean[:, graded] ** 2
        return np.maximum(found, 0)

    def log_prob(self, x: np.ndarray, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        return np.asarray(self.law(given).log_prob(x.astype(float), predictor.astype(float)))

    def deviance(self, x: np.ndarray, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        """For numbers, the squared distance to the hidden values that would give the cell."""
        found = -2 * self.log_prob(x, predictor, given)
        real, curved, *_ = mixed.blocks(self.layout)
        if real is not None:
            found[:, real] = (x - predictor)[:, real] ** 2
        if curved is not None:
            low, high, _ = self.law(given).curve.bounds(x[:, curved], np)
            found[:, curved] = (predictor[:, curved] - predictor[:, curved].clip(low, high)) ** 2
        return found

    def gross(self, x: np.ndarray, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        found = np.zeros(x.shape)
        law = self.law(given)
        if (real := mixed.blocks(self.layout).real) is not None:
            noise = (x - predictor)[:, real] / law.scales(real)
            found[:, real] = special.softmax(mixed.size_terms(noise, law.real_shares(real), np), 0)[
                -1
            ]
        return found

    def sample(
        self, rng: np.random.Generator, predictor: np.ndarray, given: Parameters
    ) -> np.ndarray:
        law = self.law(given)
        shape = predictor.shape
        noise = law.noise(rng.standard_normal(shape), rng.random(shape), gross=False)
        return np.asarray(law.shown(predictor + noise))

    def new_rows(self, observed: Observed, given: Parameters) -> Rows:
        return MixedRows(observed, given, self)

    def covers(self, fn: Distribution) -> bool:
        return type(fn) is MixedFactors

    def of(self, fn: Distribution) -> "Mixed":
        return Mixed(fn.layout)

    def roles(self, trace: Trace, X: str) -> Parts[str]:
        """Only the template builds this likelihood, so its priors need no checks."""
        fn = trace[X]["fn"]
        own = {"dispersion": fn.noise_scale, "tails": fn.shares, "links": fn.links}
        names = {part: site_of(trace, x) or "" for part, x in own.items() if x is not None}
        base.require(all(names.values()), "a site of the noise or the links is fixed")
        return base.factor_roles(trace, X)._replace(**names)

    def dispersion(self, fn: Distribution) -> Array:
        return fn.noise_scale

    def describe(self, found: Description[Array], fn: Distribution) -> Description[Array]:
        """Without what no cell shows: a constant column's values, or a shift of all levels."""
        layout = self.layout
        sizes = np.bincount(layout.column)[layout.column]

        def shown(values: Array) -> Array:
            means = nominal.total(values.T, layout.column)[layout.column].T / sizes
            return (values - (sizes > 1) * means) * (layout.kind != "constant")

        return found._replace(
            A=shown(found.A),
            offset=shown(found.offset),
            effects=None if found.effects is None else shown(found.effects),
            dispersion=jnp.asarray(mixed.noise_scales(layout, fn.noise_scale)),
            links=fn.links,
            noise_shares=fn.shares,
        )

    def prepare(self, observed: Observed, complete: bool | None = None) -> Data:
        X = dense(observed)
        blocks = mixed.blocks(self.layout)
        return Blocks(
            *(x if x is None else Block(*from_dense(take(X, x).T.copy(), complete)) for x in blocks)
        )

    def search(self, rng: np.random.Generator, observed: Observed, outline: Outline) -> Start:
        return search.mixed.find(
            rng, self.layout, dense(observed), observed.covariates, outline.slots
        )

    def factorisation(self, outline: Outline) -> Factorisation:
        return search.factorisations.SIGNED_PARTS

    def gaussian_cells(self, observed: Observed, mean: Parameters) -> np.ndarray:
        return search.mixed.hidden_values(self.layout, dense(observed), observed.covariates)

    def extend(self, observed: Observed, start: Start) -> Start:
        return search.mixed.extend(self.layout, dense(observed), observed.covariates, start)

    def sweep(self, seed: Seed, data: Data, parts: Parts[Array], given: Conditions) -> Sweep:
        seeds = rng.stream(seed)
        parts, cells = mixed_cells.hidden(next(seeds), self.layout, data, parts, given)
        unit = given._replace(dispersion=jnp.ones(()))
        parts, counts, _ = weighted_gibbs.step(next(seeds), cells, parts, unit)
        if parts.links is None:
            return parts, counts, self.summarise(data, parts, given)
        links, total = mixed_cells.links(next(seeds), self.layout, data, parts, given.shard)
        return parts._replace(links=links), counts, total

    def summarise(self, data: Data, parts: Parts[Array], given: Conditions) -> Array:
        return mixed_cells.log_likelihood(self.layout, data, parts, given.shard)


MIXED = Mixed()


class MixedRows(WeightedRows):
    """Each sweep draws the hidden values and the sizes of the noise, and is then Gaussian."""

    burn = 8  # hidden values make the sweeps slower to forget

    def __init__(self, observed: Observed, given: Parameters, family: Mixed) -> None:
        super().__init__(observed, given)
        self.cells = family.law(given)
        self.X = np.nan_to_num(np.asarray(observed.X, float))
        self.values = self.X  # `R` is these less the predictor

    def begin(self, u: float, power: float) -> Numbers:
        predictor = self.values - self.R
        law = self.cells
        width = self.X.shape[1]
        numbers = np.random.default_rng(int(u * 2**53)).uniform(1e-12, 1, width)
        numbers = numbers if u != 0.5 else np.full(width, 0.5)
        self.values = hidden.step(law, self.X, predictor, self.values, numbers)
        self.R = self.values - predictor
        weights = self.seen / self.scale**2
        if (real := mixed.blocks(law.layout).real) is not None:
            # Under tempering, what the features have yet to explain must not pass for an error.
            noise = self.R[:, real] / self.scale[real] * np.sqrt(power)
            sums = special.softmax(mixed.size_terms(noise, law.real_shares(real), np), 0).cumsum(0)
            weights[:, real] /= SIZES[(sums[:-1] < numbers[real]).sum(0)] ** 2
        self.weigh(weights)
        return 0.0

    def evaluate(self) -> tuple[np.ndarray, np.ndarray]:
        terms = self.cells.log_prob(self.X, self.values - self.R)
        return np.where(self.seen, terms, 0).sum(1), self.held
