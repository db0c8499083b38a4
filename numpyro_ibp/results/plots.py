"""A fit's pictures. Each draws on the axes that it is given, or on a new figure."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from numpyro_ibp.core.axes import Shape
from numpyro_ibp.core.checks import check_count, optional
from numpyro_ibp.data.tables import Names

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

_BLUE = "#2166ac"
_RED = "#b2182b"
_MAX_PIXELS = 500  # about as many as a figure has
_MAX_TICKS = 30  # more labels would overlap
_MAX_ITEMS = 150  # lines of small print on an axis that grows with them


def _subplots(*shape: int, **options: object) -> np.ndarray:
    pyplot = optional("matplotlib.pyplot", "plot")
    return pyplot.subplots(*shape, layout="constrained", squeeze=False, **options)[1]


def _ticks(
    axis: Axis, labels: Names, rotation: float = 0, size: str = "medium", most: int = _MAX_TICKS
) -> None:
    if labels is not None and len(labels) <= most:
        # A label is text, whatever dollar signs it holds.
        axis.set_ticks(range(len(labels)), [str(x) for x in labels], parse_math=False)
        axis.set_tick_params(labelrotation=rotation, labelsize=size)
    else:
        axis.set_major_locator(
            optional("matplotlib.ticker", "plot").MaxNLocator("auto", integer=True)
        )


def assignments(
    ax: Axes | None,
    probs: np.ndarray,
    best: np.ndarray,
    stable: np.ndarray,
    names: Names,
    what: str,
) -> Axes:
    ax = ax or _subplots(figsize=(5, 5)).item()
    order = np.lexsort(np.packbits(best == 0, axis=0)[::-1])
    if len(order):
        ax.imshow(probs[:, order], cmap="Greys", vmin=0, vmax=1, aspect="auto")
    ax.set(
        xlabel="feature" + " (* stable)" * bool(stable.any()),
        ylabel=what,
        title="Assignments, left-ordered",
    )
    _ticks(ax.xaxis, [f"{k}{'*' * int(stable[k])}" for k in order], size="x-small")
    if len(order) > _MAX_TICKS:
        ax.set_xticks([])
    _ticks(ax.yaxis, names)
    return ax


def timeline(ax: Axes | None, probs: np.ndarray, stable: np.ndarray, times: Names) -> Axes:
    """A band for each feature, filled as far as it is likely to be on."""
    rows, count = probs.shape
    ax = ax or _subplots(figsize=(9, min(1.2 + 0.35 * count, 12))).item()
    dated = getattr(getattr(times, "dtype", None), "kind", "O") in "iufM"
    x = np.asarray(times) if dated and times.is_monotonic_increasing else np.arange(rows)  # type: ignore[union-attr]
    # A long series is shown by each feature's share of short stretches.
    firsts = np.arange(0, rows, math.ceil(rows / (8 * _MAX_PIXELS)))
    shares = np.add.reduceat(probs, firsts) / np.diff(firsts, append=rows)[:, None]
    for k, share in enumerate(shares.T):
        colour = _RED if stable[k] else "grey"
        ax.fill_between(x[firsts], k + 0.4, k + 0.4 - 0.8 * share, step="post", color=colour, lw=0)
    ax.set(xlabel="time" if dated else "row", ylim=(max(count, 1) - 0.5, -0.5), xmargin=0)
    ax.set(ylabel="feature" + " (* stable)" * bool(stable.any()))
    _ticks(ax.yaxis, [f"{k}{'*' * int(stable[k])}" for k in range(count)])
    return ax


def features(
    axes: np.ndarray | None,
    values: np.ndarray,
    titles: list[str],
    names: Names,
    shape: Shape | None,
    top: int,
    most: int,
) -> np.ndarray:
    if shape is not None and (len(shape) not in (2, 3) or math.prod(shape) != values.shape[1]):
        raise ValueError(
            f"image_shape must be (height, width) or (height, width, 3), with {values.shape[1]} "
            f"pixels in all, but got {shape}."
        )
    top = check_count("top", top)
    count = min(len(values), check_count("max_features", most))
    if axes is None:
        across = max(min(count, 4 if shape is None else 8), 1)
        down = max(math.ceil(count / across), 1)
        size = (1.2, 1.35) if shape else (2.6, 0.7 + top / 6)
        axes = _subplots(down, across, figsize=(size[0] * across, size[1] * down))
    axes = np.asarray(axes, object)
    for k, ax in enumerate(axes.flat):
        if k >= count:
            ax.set_axis_off()
            continue
        ax.set_title(titles[k], fontsize=9)
        largest = abs(values[k]).max() or 1.0
        if shape is None:
            chosen = np.argsort(-abs(values[k]))[:top][::-1]
            ax.barh(
                range(len(chosen)),
                values[k, chosen],
                color=np.where(values[k, chosen] > 0, _RED, _BLUE),
            )
            labels = [str(j if names is None else names[j]) for j in chosen]
            ax.set_yticks(range(len(chosen)), labels, parse_math=False)
            ax.tick_params(labelsize=8)
            continue
        image = values[k].reshape(shape)
        if len(shape) == 3:
            ax.imshow(0.5 + image / (2 * largest))
        else:
            ax.imshow(image, cmap="RdBu_r", vmin=-largest, vmax=largest)
        ax.set(xticks=[], yticks=[])
    return axes


def support(ax: Axes | None, explained: np.ndarray, support: np.ndarray, least: float) -> Axes:
    ax = ax or _subplots(figsize=(5, 3.5)).item()
    stable = support > least
    ax.axhline(least, color="grey", linewidth=0.8, linestyle="--")
    shown = np.maximum(explained, 1e-5)
    ax.scatter(shown, support, color=np.where(stable, _RED, "grey"))
    for k in np.flatnonzero(stable)[:_MAX_TICKS]:
        ax.annotate(str(k), (shown[k], support[k]), (3, 3), textcoords="offset points", size=8)
    ax.set(xlabel="variance explained", ylabel="support", xscale="log", ylim=(-0.05, 1.1))
    return ax


def replication(ax: Axes | None, ranks: np.ndarray, stable: np.ndarray) -> Axes:
    ax = ax or _subplots(figsize=(4.5, 3.5)).item()
    ax.axline((0, 0), slope=1, color="grey", linewidth=0.8, linestyle="--", label="all")
    ax.plot(ranks, stable, "o-", color=_RED, label="stable")
    ax.set(xlabel="features fitted", ylabel="features found again", xlim=0)
    ax.set_ylim(0, 1.2 * stable.max(initial=0) + 1)
    for axis in (ax.xaxis, ax.yaxis):
        _ticks(axis, None)
    ax.legend(fontsize=8)
    return ax


def loadings(ax: Axes | None, values: np.ndarray, names: list, least: float) -> Axes:
    """Columns by factors, with the loadings of at least this size written in."""
    rows, factors = values.shape
    ax = ax or _subplots(figsize=(2.5 + 0.45 * factors, min(1.2 + 0.2 * rows, 30))).item()
    if factors:
        image = ax.imshow(values, cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
        ax.figure.colorbar(image, ax=ax, label="standardised loading", shrink=min(25 / rows, 1))
    if rows <= _MAX_ITEMS:
        for i, k in np.argwhere(abs(values) >= least):
            colour = "white" if abs(values[i, k]) > 0.6 else "black"
            ax.text(k, i, f"{values[i, k]:.2f}", ha="center", va="center", size=7, color=colour)
    _ticks(ax.xaxis, list(map(str, range(factors))), most=_MAX_ITEMS)
    _ticks(ax.yaxis, names, size="x-small", most=_MAX_ITEMS)
    ax.set(xlabel="factor")
    return ax


def adjacency(ax: Axes | None, links: sparse.csr_array, order: np.ndarray, names: Names) -> Axes:
    """A large network is shown by the density of links in blocks of nodes."""
    nodes = len(order)
    named = nodes <= _MAX_ITEMS
    ax = ax or _subplots(figsize=(max(5, named * nodes / 11),) * 2).item()
    i, j = links[order][:, order].nonzero()
    ends = -0.5, nodes - 0.5
    image = np.histogram2d(i, j, min(nodes, _MAX_PIXELS), (ends, ends))[0]
    most = np.quantile(image[image > 0], 0.95)
    ax.imshow(image, cmap="Greys", vmin=0, vmax=most, extent=(*ends, *ends[::-1]))
    ax.set(xlabel="node", ylabel="node", title="Links, with nodes ordered by feature")
    shown = list(order) if names is None else [names[k] for k in order]
    for axis, rotation in ((ax.xaxis, 90), (ax.yaxis, 0)):
        _ticks(axis, shown, rotation, "x-small" if nodes <= _MAX_TICKS else "xx-small", _MAX_ITEMS)
        if not named:
            axis.set_ticks([])
    return ax


def explained(ax: Axes | None, shares: np.ndarray, views: list[str]) -> Axes:
    """Features by views."""
    ax = ax or _subplots(figsize=(2.2 + 0.6 * len(views), min(1.5 + len(shares) / 4, 9))).item()
    if len(shares):
        image = ax.imshow(100 * shares, cmap="Blues", vmin=0, aspect="auto")
        ax.figure.colorbar(image, ax=ax, label="variance explained (%)")
        _ticks(ax.yaxis, list(map(str, range(len(shares)))))
    ax.set(xlabel="view", ylabel="feature")
    _ticks(ax.xaxis, views, rotation=45)
    return ax


def num_features(axes: np.ndarray | None, counts: np.ndarray) -> np.ndarray:
    axes = np.ravel(_subplots(1, 2, figsize=(8, 3), width_ratios=(2, 1)) if axes is None else axes)
    if len(axes) != 2:
        raise ValueError(f"axes must be two, for the trace and the histogram, not {len(axes)}.")
    for index, chain in enumerate(counts):
        axes[0].plot(chain, drawstyle="steps-mid", linewidth=0.8, alpha=0.8, label=f"chain {index}")
    axes[0].set(
        xlabel="iteration", ylabel="slots in use", ylim=(counts.min() - 1, counts.max() + 2)
    )
    axes[0].legend(fontsize=7, ncols=4, loc="upper left")
    levels, times = np.unique(counts, return_counts=True)
    axes[1].bar(levels, times / counts.size, color=_BLUE)
    axes[1].set(
        xlabel="slots in use", ylabel="probability", xlim=(levels[0] - 1.5, levels[-1] + 1.5)
    )
    for axis in (axes[0].yaxis, axes[1].xaxis):
        _ticks(axis, None)
    return axes


def covariance(ax: Axes | None, matrix: np.ndarray, names: Names) -> Axes:
    ax = ax or _subplots(figsize=(5.5, 4.5)).item()
    # The diagonal would take up the whole range of colour.
    largest = abs(matrix - np.diag(np.diag(matrix))).max() or matrix.max()
    image = ax.imshow(matrix, cmap="RdBu_r", vmin=-largest, vmax=largest)
    ax.figure.colorbar(image, ax=ax, label="covariance", extend="max")
    ax.set(xlabel="column", ylabel="column")
    _ticks(ax.xaxis, names, rotation=90)
    _ticks(ax.yaxis, names)
    return ax
