"""Rows in order: the lengths of their sequences, and their index of times."""

import warnings
from typing import TYPE_CHECKING

import narwhals.stable.v2 as nw
import numpy as np

from numpyro_ibp.core.checks import check_lengths
from numpyro_ibp.data.groups import read_groups
from numpyro_ibp.data.tables import Labels, Names, Table

if TYPE_CHECKING:
    from pandas import Index


def read_sequences(sequences: "Table | None", X: Labels, rows: int) -> tuple[int, ...]:
    """The lengths, from the lengths or from a label for each row."""
    if sequences is None:
        return (rows,)
    if np.shape(sequences)[:1] != (rows,) or rows == 1:
        return check_lengths("sequences", sequences, rows, "Or give a label for each row.")
    labels = read_groups(sequences, X, rows, "sequences")
    firsts = np.flatnonzero(np.append(True, labels[1:] != labels[:-1]))
    if len(firsts) > len(np.unique(labels)):
        raise ValueError(
            "The rows of each of the sequences must follow each other, but some label comes back "
            "after another. Sort X by sequence, and then by time."
        )
    return tuple(np.diff(firsts, append=rows).tolist())


def _times(index: Names) -> "Index | None":
    """A pandas index of times or numbers, which in a MultiIndex is the last level. Else None."""
    if not nw.dependencies.is_pandas_index(index):
        return None
    last = index.get_level_values(-1)
    return last if last.dtype.kind in "iufmM" or hasattr(last, "to_timestamp") else None


def _step(times: "Index") -> object:
    """From one row to the next: a difference, or a rule of the calendar. None if it varies."""
    if len(times) < 2:
        return getattr(times, "freq", None)
    if hasattr(times, "to_timestamp"):
        step = _step(type(times.to_timestamp())(times.asi8))
        return step and int(np.diff(times.asi8)[0])
    if rule := getattr(times, "inferred_freq", None):
        return nw.dependencies.get_pandas().tseries.frequencies.to_offset(rule)
    gaps = times[1:] - times[:-1]
    # Times that were rounded for printing are a little uneven, and a lost row doubles a gap.
    return (times[-1] - times[0]) / len(gaps) if gaps.max() < 1.5 * gaps.min() else None


def check_times(name: str, labels: Labels, lengths: tuple[int, ...]) -> None:
    """An index of numbers may be no time at all, and so gets only a warning."""
    if (times := _times(labels.rows)) is None:
        return
    for end, length in zip(np.cumsum(lengths), lengths, strict=True):
        own = times[end - length : end]
        if not (own.is_monotonic_increasing and own.is_unique):
            problem = f"is unsorted or repeats a time. Use {name}.sort_index()"
        elif length > 2 and _step(own) is None:
            problem = f"is unevenly spaced. Add the lacking rows as NaN, as {name}.asfreq does"
        else:
            continue
        message = (
            f"The Markov prior takes each row for one step, but the index of {name} {problem}; or "
            f"pass sequences; or take the rows as they are, with {name}.reset_index(drop=True)."
        )
        if times.dtype.kind not in "iuf":
            raise ValueError(message)
        warnings.warn(message, stacklevel=5)
        return


def following(index: Names, length: int, steps: int) -> Names:
    """The times after those of the last sequence, which has this length, if they are known."""
    if (times := _times(index)) is None or (step := _step(times[-length:])) is None:
        return None
    ahead = [times[-1] + i * step for i in range(1, steps + 1)]  # type: ignore[operator]
    found = nw.dependencies.get_pandas().Index(ahead, name=times.name)
    return found.round().astype(times.dtype) if times.dtype.kind in "iu" else found
