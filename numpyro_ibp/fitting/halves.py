"""Searching halves of the rows afresh under a user's own model, by cutting its arguments."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from numpy.typing import ArrayLike

from numpyro_ibp.data import groups
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.fitting import splits
from numpyro_ibp.infer.guide_start import starter
from numpyro_ibp.plans.starts import compiled
from numpyro_ibp.results import external, records
from numpyro_ibp.results.draws import scalars
from numpyro_ibp.results.posterior import Posterior, Summary
from numpyro_ibp.results.sites import Run
from numpyro_ibp.results.support import Found
from numpyro_ibp.search.start import stretches
from numpyro_ibp.tracing.program import Program, Values, full_precision


def _cut(run: Run, size: int, rows: np.ndarray, counts: bool) -> Program:
    """Each argument that runs along the `size` rows of X, or their records, keeps just these.

    :param counts: whether an integer that equals `size` is taken to count the rows.
    """
    long = [x.owners(1) for x in run.records.values()]

    def change(x: ArrayLike) -> ArrayLike:
        if isinstance(x, int):
            return len(rows) if counts and x == size else x
        for row in long:
            if np.shape(x)[:1] == row.shape:
                kept = np.asarray(x)[np.isin(row, rows)]
                return np.searchsorted(rows, kept) if np.array_equal(x, row) else kept
        return x[rows] if np.shape(x)[:1] == (size,) else x  # type: ignore[index]

    return records.with_arguments(run.program, change)


def _is_cut(posterior: Posterior, run: Run, rows: np.ndarray, counts: bool) -> bool:
    """Whether the model then has just those rows, and the same columns and slots."""
    size, columns = posterior.observed.X.shape
    half = _cut(run, size, rows, counts)
    try:
        shapes = half.read(lambda trace: {k: np.shape(x["value"]) for k, x in trace.items()})
        jax.eval_shape(lambda x: scalars(half.trace(x), run.matrix), half.shapes())
    except (TypeError, ValueError, IndexError):
        return False
    Z = (columns if posterior.form.transposed else len(rows)), posterior.truncation
    cut = (
        len(rows) in shapes[k] and size not in shapes[k] for k in run.outputs.keys() - run.records
    )
    return shapes[run.matrix] == Z and all(cut)


def _searched(run: Run, halves: list[Program]) -> Iterator[Values]:
    """Halves of one shape share their compiled code, if the model can take its data traced."""
    first = halves[0]
    leaves, tree = jax.tree.flatten((first.args, first.kwargs))
    arrays = [i for i, x in enumerate(leaves) if isinstance(x, np.ndarray | jax.Array)]

    @partial(compiled, first)
    def shared(key: jax.Array, data: dict[int, jax.Array]) -> Values:
        args, kwargs = jax.tree.unflatten(tree, [data.get(i, x) for i, x in enumerate(leaves)])
        return starter(replace(first, args=args, kwargs=kwargs), ())(key, {})

    for seed, half in enumerate(halves):
        key = jax.random.key(seed)
        own = jax.tree.leaves((half.args, half.kwargs))
        found = None
        if not run.records and len(arrays) == sum(map(bool, map(np.shape, own))):
            with contextlib.suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):
                found = shared(key, {i: own[i] for i in arrays})
        yield jax.device_get(found or compiled(half, starter(half, ()))(key, {}))


@full_precision()
def scores(
    posterior: Posterior, summary: Summary, enough: Callable[[np.ndarray], bool]
) -> np.ndarray | None:
    """`support.scores` of the fit's features, or None if its data cannot be cut.

    :param enough: says of the scores of the first two splits whether they leave no doubt.
    """
    run = posterior.run
    X = posterior.observed.X
    # Learned parameters have seen both halves, and the rows of a square X may be its columns too.
    if run is None or not run.outputs or run.program.has_params() or X.shape[0] == X.shape[1]:
        return None
    units = stretches(X.shape[0]) if posterior.ordered else groups.together(X, None)
    if units.max() < 3:
        return None
    plan = splits.of_rows(np.random.default_rng(0), Observed(X), units)
    parts = plan.rows or []
    counts = next((x for x in (False, True) if _is_cut(posterior, run, parts[0], x)), None)
    if counts is None:
        return None
    whole = Found.of(posterior.form, summary.parameters.A, summary.held)
    halves = [_cut(run, X.shape[0], rows, counts) for rows in parts]
    fits = []
    for rows, half, values in zip(parts, halves, _searched(run, halves), strict=True):
        used = [np.count_nonzero(values[run.matrix], axis=0) > 0]
        cells = {k: x.on(rows) for k, x in run.records.items()}
        own = run._replace(program=half, draws=[values], used=used, records=cells)
        reader, (draw,) = external.packed(own, [0])
        fits.append(Found.of(reader.form, draw.A, draw.held()))
        if len(fits) == splits.FIRST_PARTS and enough(plan.scores(whole, fits)):
            break
    return plan.scores(whole, fits)
