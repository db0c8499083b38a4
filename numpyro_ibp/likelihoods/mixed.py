"""What each kind of cell shows of its hidden value, which is its predictor plus Gaussian noise.

A real cell shows the value itself, and its noise has one of a few sizes. A positive cell shows it
through a curve between a line and a logarithm, and a count through the same curve, rounded. A zero
shows only a bound. A binary or ordinal cell shows the cuts between which it lies.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_ibp.core.axes import AnyArray, T
from numpyro_ibp.core.layout import BEYOND, Layout
from numpyro_ibp.likelihoods import intervals, nominal
from numpyro_ibp.likelihoods.intervals import log_pdf, special

SIZES = np.array([1.0, 2.5, 8.0, 100.0])  # of a real cell's noise; the last is a gross error's
# The prior deviations of a bend's logit, and of the log of a gap between cuts.
_BEND_SCALE = 1.5
_GAP_SCALE = 0.4
_STRAIGHTEST, _MOST_LOGIT = 1e-3, 12.0  # within these a bend keeps its digits


class Blocks(NamedTuple, Generic[T]):
    """Something for each group of kinds that is handled alike; None if the table has none."""

    real: T | None = None
    curved: T | None = None
    graded: T | None = None
    nominal: T | None = None


def blocks(layout: Layout) -> Blocks[np.ndarray]:
    kinds = ("real", "constant"), ("positive", "count"), ("binary", "ordinal"), ("nominal",)
    return Blocks(*(x if len(x := layout.where(*each)) else None for each in kinds))


def take(x: T, columns: np.ndarray) -> T:
    """A block of the last axis. A slice costs nothing."""
    whole = len(columns) == columns[-1] - columns[0] + 1
    return x[..., slice(columns[0], columns[-1] + 1) if whole else columns]  # type: ignore[index]


def joined(layout: Layout, parts: Blocks[AnyArray], xp: ModuleType = jnp) -> AnyArray:
    """The blocks side by side, in the table's order."""
    order = np.argsort(np.concatenate([x for x in blocks(layout) if x is not None]))
    whole = xp.concatenate([x for x in parts if x is not None], axis=-1)
    return whole if (np.diff(order) > 0).all() else whole[..., order]


def noise_scales(layout: Layout, scale: AnyArray, xp: ModuleType = jnp) -> AnyArray:
    """Nothing shows the unit of a binary or nominal column, so its noise is the unit."""
    return xp.where(np.isin(layout.kind, ("binary", "nominal")), 1.0, scale)


def size_terms(noise: AnyArray, shares: AnyArray, xp: ModuleType = jnp) -> list[AnyArray]:
    """The log density of a real cell's noise, jointly with each size."""
    logs = xp.log(shares / SIZES + 1e-35)
    return [logs[..., i] + log_pdf(noise / size) for i, size in enumerate(SIZES.tolist())]


def real_log_prob(noise: AnyArray, shares: AnyArray, xp: ModuleType = jnp) -> AnyArray:
    terms = size_terms(noise, shares, xp)
    # The last is the largest, or so near it that no exponential overflows.
    return terms[-1] + xp.log(1 + sum(xp.exp(xp.minimum(x - terms[-1], 85)) for x in terms[:-1]))


class Curve(NamedTuple):
    """x ↦ typical · log(1 + bend · (x / typical − 1)) / bend: of slope 1 at the typical value."""

    typical: AnyArray
    bend: AnyArray
    rest: AnyArray  # 1 − bend
    step: AnyArray  # between two counts; 0 for a positive column

    @classmethod
    def of(cls, curves: np.ndarray, moved: AnyArray | float, xp: ModuleType = jnp) -> "Curve":
        typical, logit, step = curves[:3]
        logit = xp.minimum(logit + _BEND_SCALE * moved, _MOST_LOGIT)
        rest = (1 - _STRAIGHTEST) * special(xp).expit(-logit)
        return cls(typical, 1 - rest, rest, step)

    def _inner(self, x: AnyArray) -> AnyArray:
        return self.rest + self.bend * x / self.typical

    def hidden(self, x: AnyArray, xp: ModuleType = jnp) -> AnyArray:
        return self.typical / self.bend * xp.log(self._inner(x))

    def shown(self, hidden: AnyArray, xp: ModuleType = jnp) -> AnyArray:
        inner = xp.exp(xp.minimum(self.bend * hidden / self.typical, 40))
        x = xp.maximum(self.typical * (inner - self.rest) / self.bend, 0)
        return xp.where(self.step > 0, xp.round(x / (self.step + 1e-30)) * self.step, x)

    def bounds(self, x: AnyArray, xp: ModuleType = jnp) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Of the hidden value, and the curve's mean slope between them."""
        least = xp.maximum(x - self.step / 2, 0)
        growth = xp.maximum(self.bend * self.step / (self.typical * self._inner(least)), 1e-12)
        slope = xp.log1p(growth) / growth / self._inner(least)
        low = self.hidden(least, xp)
        zero = self.hidden(self.step / 2, xp)
        return xp.where(x > 0, low, -BEYOND), xp.where(x > 0, low + slope * self.step, zero), slope

    def log_prob(
        self, x: AnyArray, predictor: AnyArray, scale: AnyArray, xp: ModuleType = jnp
    ) -> AnyArray:
        """A count's probability is divided by the step, so that all change with units alike."""
        low, high, slope = self.bounds(x, xp)
        low = (low - predictor) / scale
        high = (high - predictor) / scale
        width = slope / scale
        # A zero takes the path of a wide interval, whose width then cancels.
        unit = xp.where(self.step > 0, self.step, 1)
        found = intervals.log_mean_pdf(low, high, xp.where(x > 0, width * self.step, 1), xp)
        return found + xp.log(xp.where(x > 0, width, 1 / unit))


def cuts(layout: Layout, moved: AnyArray, xp: ModuleType = jnp) -> AnyArray:
    """(binary and ordinal columns, most levels + 1): the bounds of each level."""
    found = layout.cuts
    learned = layout.gaps
    if learned.any():
        places = layout.curves.shape[1] + np.maximum(learned.cumsum() - 1, 0).reshape(learned.shape)
        old = np.diff(found) * learned
        new = old * xp.exp(_GAP_SCALE * moved[places])
        new *= old.sum(1, keepdims=True) / (
            new.sum(1, keepdims=True) + ~learned.any(1, keepdims=True)
        )
        found = found + xp.pad((new - old).cumsum(1), ((0, 0), (1, 0)))
    return xp.pad(found, ((0, 0), (1, 1)), constant_values=((0, 0), (-BEYOND, BEYOND)))


class Law(NamedTuple):
    """All of the law of a row but its predictor."""

    layout: Layout
    scale: AnyArray  # (hidden columns,)
    shares: AnyArray | None  # (views, sizes)
    moved: AnyArray | None  # the numbers of `Layout.owners`
    xp: ModuleType = jnp

    def scales(self, columns: np.ndarray) -> AnyArray:
        return take(noise_scales(self.layout, self.scale, self.xp), columns)

    def real_shares(self, columns: np.ndarray) -> AnyArray:
        assert self.shares is not None
        return self.shares[self.layout.view[columns]]

    @property
    def curve(self) -> Curve:
        assert self.moved is not None
        return Curve.of(self.layout.curves, self.moved[: self.layout.curves.shape[1]], self.xp)

    @property
    def cuts(self) -> AnyArray:
        return cuts(self.layout, np.zeros(0) if self.moved is None else self.moved, self.xp)

    def by_column(self, block: str, function: Callable[..., T], *cells: AnyArray) -> T:
        """`function(scale, own, *cells)`, where `own` is what the block's kind has for each column.

        Under JAX the cells are columns by rows: along a short last axis, XLA does not vectorise.
        """
        columns = getattr(blocks(self.layout), block)
        own = (
            self.real_shares(columns)
            if block == "real"
            else self.curve
            if block == "curved"
            else self.cuts
        )
        run = function if self.xp is np else jax.vmap(function)
        return run(self.scales(columns), own, *cells)

    def bounds(self, own: "Curve | AnyArray", x: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Of the hidden values, within `by_column`."""
        if isinstance(own, Curve):
            return own.bounds(x, self.xp)[:2]
        places = x.astype(int) + (own.shape[1] * np.arange(len(own)) if own.ndim > 1 else 0)
        return own.ravel()[places], own.ravel()[places + 1]

    def block_log_prob(self, block: str, x: AnyArray, predictor: AnyArray) -> AnyArray:
        """Of cells as `by_column` takes them, with zeros where missing.

        A nominal cell's is under its winner.
        """
        xp = self.xp
        groups = self.layout.groups

        def cells(
            scale: AnyArray, own: Curve | AnyArray, x: AnyArray, predictor: AnyArray
        ) -> AnyArray:
            if isinstance(own, Curve):
                return own.log_prob(x, predictor, scale, xp)
            if block == "real":
                return real_log_prob((x - predictor) / scale, own, xp) - xp.log(scale)
            low, high = self.bounds(own, x)
            return intervals.log_mass((low - predictor) / scale, (high - predictor) / scale, xp)

        if block != "nominal":
            return self.by_column(block, cells, x, predictor)
        if xp is np:
            return x * nominal.log_prob(x.T, predictor.T, groups, np)[groups].T
        return x * nominal.log_prob(x, predictor, groups)[groups]

    def log_prob(self, x: AnyArray, predictor: AnyArray) -> AnyArray:
        def turned(cells: AnyArray) -> AnyArray:
            return cells if self.xp is np else cells.T

        parts = {
            block: turned(
                self.block_log_prob(block, *(turned(take(y, columns)) for y in (x, predictor)))
            )
            for block, columns in blocks(self.layout)._asdict().items()
            if columns is not None
        }
        return joined(self.layout, Blocks(**parts), self.xp)

    def noise(self, normal: AnyArray, uniform: AnyArray, gross: bool) -> AnyArray:
        """A draw of it, from so many random numbers; with or without gross errors."""
        xp = self.xp
        noise = normal * noise_scales(self.layout, self.scale, self.xp)
        if self.shares is None:
            return noise
        sums = self.shares[self.layout.view, : None if gross else -1].cumsum(1)
        size = xp.asarray(SIZES)[(sums[:, :-1] < uniform[..., None] * sums[:, -1:]).sum(-1)]
        return noise * xp.where(self.layout.kind == "real", size, 1)

    def shown(self, hidden: AnyArray) -> AnyArray:
        """The cells that these hidden values give."""
        xp = self.xp
        real, curved, graded, levels = blocks(self.layout)
        parts = Blocks(None if real is None else take(hidden, real))
        if curved is not None:
            parts = parts._replace(curved=self.curve.shown(take(hidden, curved), xp))
        if graded is not None:
            passed = take(hidden, graded)[..., None] > self.cuts[:, 1:-1]
            parts = parts._replace(graded=1.0 * passed.sum(-1))
        if levels is not None:
            ends = np.flatnonzero(np.diff(self.layout.groups)) + 1
            each = xp.split(take(hidden, levels), ends, axis=-1)
            won = [xp.arange(x.shape[-1]) == x.argmax(-1)[..., None] for x in each]
            parts = parts._replace(nominal=1.0 * xp.concatenate(won, axis=-1))
        return joined(self.layout, parts, xp)
