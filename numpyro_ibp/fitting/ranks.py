"""Fits of the parts of the data at each of several ranks, and the consensus of those that agree.

On real data the posterior cuts each feature in pieces, and no piece comes back. So the rank is
chosen by replication, as in Wu and others (2016), and the whole is fitted from the consensus.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from numpyro_ibp.core.axes import Matrix
from numpyro_ibp.core.memory import chunks
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.families.base import Family
from numpyro_ibp.families.law import Parameters
from numpyro_ibp.fitting.splits import Splits
from numpyro_ibp.results import support
from numpyro_ibp.results.coarse import Refit
from numpyro_ibp.results.support import Found
from numpyro_ibp.search import each
from numpyro_ibp.search.factorisations import MOST_DENSE, Factorisation
from numpyro_ibp.search.start import Outline, Start

# What one column or a clique of four rows has of its own comes back in every part of the
# other side, though it is only their noise.
_FEW_COLUMNS = 1.5
_FEW_HOLDERS = 4.5
_GROWTH = 1.5  # from one rank to the next; most features of one are then also in the next
_PATIENCE = 2  # ranks that do no better than an earlier one, after which no higher is tried
_IDLE = 0.2  # what a slot must add to the stable features, since spare slots cut them in pieces
_CANDIDATE = 0.75  # the score of features that are fitted beside the stable ones; noise gives less


class Fitter(Protocol):
    most: int  # features that a part can tell apart

    def profiles(self, found: Found) -> np.ndarray:
        """What fits are compared by: a vector for each feature."""

    def cold(self, rng: np.random.Generator, rank: int, exact: bool) -> list[Found]:
        """A fit of each part, with at most so many features or, if it can, exactly so many."""

    def refit(self, rank: int, first: int, keep: np.ndarray, profiles: np.ndarray) -> Refit:
        """Of all the data, from a consensus about some features of one part's fit at this rank."""

    def confirmed(self, refit: Refit, ranks: list[int]) -> np.ndarray | float:
        """The most that each of its features can score, by what `profiles` leave out."""


def _lines(squares: np.ndarray) -> np.ndarray:
    """For each slot, the number of equal entries that would be as concentrated as its own."""
    return squares.sum(1) ** 2 / ((squares**2).sum(1) + 1e-300)


class ByAscent:
    """:param rows: all of this process's, of which `sample` has some."""

    def __init__(
        self,
        family: Family,
        kind: Factorisation,
        mean: Parameters,
        splits: Splits,
        sample: Observed,
        rows: Observed | None,
    ) -> None:
        self._read = lambda observed: family.gaussian_cells(observed, mean)
        self._kind = kind
        self._halved_rows = splits.rows is not None
        self._parts = splits.cells(self._read)
        self._sample = self._read(sample)
        self._rows = rows
        self._family = family
        # Halves of the columns show no more features than halves of the rows could.
        count, width = self._parts[0].shape
        self.most = kind.most((count if splits.columns is None else count // 2, width))

    def cold(self, rng: np.random.Generator, rank: int, exact: bool) -> list[Found]:
        def fit(task: tuple[np.random.Generator, Matrix]) -> Found:
            # The bound is that of Gaussian cells, and so is no judge of counts.
            found = self._kind.cold(*task, rank, exact or self._family.counts)
            extended = self._halved_rows and self._kind.by_rows
            rows = self._kind.extend(self._sample, found) if extended else found.rows
            if self._halved_rows:
                keep = exact | (_lines(found.columns.square * found.precision) > _FEW_COLUMNS)
            else:
                keep = exact | (found.rows.on.sum(1) > _FEW_HOLDERS)
            return Found(found.columns.mean[keep], rows.mean[keep].T)

        return each(fit, zip(rng.spawn(len(self._parts)), self._parts, strict=True))

    def profiles(self, found: Found) -> np.ndarray:
        """Weights are compared on all the rows, as in the comparability of Everett (1983)."""
        return support.by_rows(found) if self._kind.by_rows else found.features

    def refit(self, rank: int, first: int, keep: np.ndarray, profiles: np.ndarray) -> Refit:
        kind = self._kind
        fit = (kind.from_weights if kind.by_rows else kind.from_features)(self._sample, profiles)
        sides = [fit.rows]
        if (rows := self._rows) is not None:
            count, width = rows.X.shape
            parts = (self._read(rows.take(x)) for x in chunks(count, width, MOST_DENSE))
            sides = [kind.extend(part, fit) for part in parts]
        weights = np.vstack([x.mean.T for x in sides]).clip(fit.rows.least)
        found = Found(fit.columns.mean, fit.rows.mean.T)
        # With many columns, any trace of a feature is beyond doubt. So a row is said to hold one as
        # its weight goes from a sixth to a half of the usual.
        refit = Refit(found, weights, np.interp(weights / fit.rows.scale, (1 / 6, 1 / 2), (0, 1)))
        if self._family.counts or not self._family.linear:
            return refit._replace(even_totals=True)
        return refit._replace(columns_held=fit.columns.on, gram=fit.rows.gram())

    def confirmed(self, refit: Refit, ranks: list[int]) -> float:
        return 1.0


class BySearch:
    """With the family's own search, for features that no pair of sides describes."""

    def __init__(
        self,
        family: Family,
        outline: Outline,
        splits: Splits,
        sample: Observed,
        rows: Observed | None,
    ) -> None:
        self._family = family
        self._outline = outline
        self._splits = splits
        self._parts = splits.parts
        self._sample = sample
        self._rows = rows
        self._starts: dict[int, list[Start]] = {}
        self.most = max(self._parts[0].X.shape[0] // 3, 1)  # as in `Factorisation.most`

    def cold(self, rng: np.random.Generator, rank: int, exact: bool) -> list[Found]:
        outline = self._outline._replace(slots=rank)
        tasks = zip(rng.spawn(len(self._parts)), self._parts, strict=True)
        starts = each(lambda task: self._family.search(*task, outline).without_births(), tasks)
        self._starts[rank] = starts
        found = [Found(x.A, x.held) for x in starts]
        return found if starts[0].V is not None else list(map(support.joined, found))

    def profiles(self, found: Found) -> np.ndarray:
        return found.features

    def refit(self, rank: int, first: int, keep: np.ndarray, profiles: np.ndarray) -> Refit:
        start = self._starts[rank][first]
        A = start.A.copy()
        A[keep] = profiles * np.linalg.norm(A[keep], axis=1, keepdims=True)
        start = start._replace(A=A)
        sample = self._family.extend(self._sample, start)
        own = sample if self._rows is None else self._family.extend(self._rows, start)
        found = Found(A[keep], sample.held[:, keep])
        return Refit(found, own.held[:, keep], 1.0 * own.Z[:, keep])

    def confirmed(self, refit: Refit, ranks: list[int]) -> np.ndarray:
        """Features of few columns are alike by chance, so the same rows must hold them too."""
        fits = ([Found(x.A, x.held) for x in self._starts[rank]] for rank in ranks)
        return support.best(np.vstack([self._splits.scores(refit.sample, x) for x in fits]))


class Rung(NamedTuple):
    """The fits at one rank."""

    rank: int
    fits: list[np.ndarray]  # their profiles
    first: int  # the fit whose features the others agree with best
    scores: np.ndarray  # of those features

    @property
    def replicated(self) -> float:
        """How many are stable, with those near the threshold counted in part."""
        return float(support.graded(self.scores).sum())

    @property
    def merit(self) -> float:
        return self.replicated - _IDLE * len(self.scores)


def _agreed(first: np.ndarray, fits: list[np.ndarray]) -> tuple[np.ndarray, ...]:
    """The consensus that grows from one fit's profiles, and its scores."""
    profiles = first
    for _ in range(2):
        matches = np.array([support.nearest(profiles, x) for x in fits])
        profiles = support.unit(matches.sum(0))
    return profiles, support.best(support.scores(profiles, matches))


def rung(rng: np.random.Generator, fitter: Fitter, rank: int, exact: bool) -> Rung:
    fits = [support.unit(fitter.profiles(x)) for x in fitter.cold(rng, rank, exact)]
    scores = (_agreed(x, fits)[1] for x in fits)
    rungs = (Rung(rank, fits, *each) for each in enumerate(scores))
    if exact:
        return max(rungs, key=lambda x: (len(x.scores), x.scores.sum()))
    return max(rungs, key=lambda x: (x.replicated, x.scores.sum()))


def ladder(rng: np.random.Generator, fitter: Fitter, least: int, most: int) -> Iterator[Rung]:
    """Ever higher ranks, for as long as the fits fill them and more features replicate.

    :param least: a rank to reach even so.
    """
    rank = min(2, most)
    best = -np.inf
    most_stable = 0.0
    waited = 0
    while True:
        found = rung(rng, fitter, rank, exact=False)
        yield found
        # Many features of one size replicate only at a rank that has room for nearly all of them.
        waited = 0 if found.merit > best or most_stable < 1 else waited + 1
        best = max(best, found.merit)
        most_stable = max(most_stable, found.replicated)
        filled = np.median([len(x) for x in found.fits]) > rank / _GROWTH
        if rank == most or (rank >= least and (waited >= _PATIENCE or not filled)):
            return
        rank = min(round(_GROWTH * rank), most)


def consensus(
    fitter: Fitter, rungs: list[Rung], exact: bool = False
) -> tuple[Refit, np.ndarray] | None:
    """The fit of the whole and its features' scores, unless there are none.

    Which features replicate moves with the rank, so the best rank is pooled with its neighbours.
    """
    place = int(np.argmax([x.merit for x in rungs]))
    chosen = rungs[place]
    near = rungs[max(place - 1, 0) : place + 2]
    fits = [fit for x in near for fit in x.fits]
    profiles, scores = _agreed(chosen.fits[chosen.first], fits)
    keep = np.flatnonzero(exact | (scores > _CANDIDATE))
    if not len(keep):
        return None
    refit = fitter.refit(chosen.rank, chosen.first, keep, profiles[keep])
    return refit, np.minimum(scores[keep], fitter.confirmed(refit, [x.rank for x in near]))
