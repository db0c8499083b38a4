"""What a `Fit` is made from: the draws with their data, and the aligned features in each draw."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse

from numpyro_ibp.core.axes import Matrix, T
from numpyro_ibp.core.memory import check_memory, chunks
from numpyro_ibp.core.shard import Gather
from numpyro_ibp.data.containers import densified
from numpyro_ibp.data.observed import Observed, Units
from numpyro_ibp.data.tables import Labels
from numpyro_ibp.families.law import Parameters
from numpyro_ibp.results.alignment import Alignment, Form, align, shares
from numpyro_ibp.results.draws import Chain, Draw, lagging
from numpyro_ibp.results.sites import Run, Sites


def spaced(items: Sequence[T], count: int) -> list[T]:
    """At most `count` of the items, evenly spaced."""
    return [items[i] for i in np.unique(np.linspace(0, len(items) - 1, count).round().astype(int))]


class Posterior(NamedTuple):
    """Rows and columns here are those of Z A, so they are X's transpose if the form is."""

    form: Form
    observed: Observed  # at unit scale, and not transposed
    units: Units
    labels: Labels
    chains: list[Chain]
    alignment: Alignment
    truncation: int
    num_rows: int  # of Z, over all processes
    sites: Sites | None = None  # of a user's own model
    run: Run | None = None  # the same, unless the fit was loaded
    max_memory: float | None = None  # in bytes, if not the machine's. No file holds it
    coarse: "Coarse | None" = None

    def check_memory(self, what: str, needed: float, fix: str) -> None:
        check_memory(what, needed, fix, self.max_memory)

    @property
    def shape(self) -> tuple[int, int]:
        return self.observed.X.shape[::-1] if self.form.transposed else self.observed.X.shape

    @property
    def one_mode(self) -> bool:
        """Whether there are several chains, and all found the same features."""
        return len(self.alignment.agreeing) == len(self.chains) > 1

    @property
    def of_new_rows(self) -> bool:
        """Whether `Fit.given` made it: a template's own run also traces its scalar sites."""
        return set(self.chains[0].traces) == {
            "log_density",
            "log_likelihood",
            "num_features",
            "tail_mass",
        }

    @property
    def draws(self) -> list[Draw]:
        return [draw for chain in self.chains for draw in chain.draws]

    @property
    def ordered(self) -> bool:
        return self.chains[0].draws[0].parameters.transitions is not None

    @property
    def left_out(self) -> list[int]:
        X = self.observed.X
        others = set(range(len(self.chains))) - set(self.alignment.agreeing)
        stored = np.isnan(self.form.law.absent) or self.form.law.coupled
        cells = X.nnz if sparse.issparse(X) and stored else None
        return sorted(others & set(lagging(self.chains, cells or self.num_rows * self.shape[1])))

    @property
    def predictive(self) -> list[Draw]:
        """The draws that predictions use."""
        out = self.left_out
        return [draw for c, chain in enumerate(self.chains) if c not in out for draw in chain.draws]

    def on_rows(self, rows: np.ndarray, draw: Draw) -> tuple[np.ndarray, Parameters]:
        """`at`, for some rows of X, and laid out as X is."""
        given = draw.parameters
        transposed = self.form.transposed
        if transposed:
            predictor = draw.predictor()[:, rows].T
            noise = given.dispersion
            given = given._replace(dispersion=noise if noise is None else noise.T)
        else:
            more = 0 if given.row_offset is None else given.row_offset[rows, None]
            predictor = draw.held()[rows] @ draw.A + given.offset + more
        predictor = self.form.law.known(self.observed.take(rows), given).predictor(predictor)
        if given.row_factor is None:
            return predictor, given
        return self.form.law.in_rows(predictor, given, given.row_factor.reshape(-1, 1)[rows])

    def sample(self, cells: int) -> tuple[np.ndarray, np.ndarray]:
        """Evenly spaced rows of X, with about so many cells in all, and NaN where missing."""
        X = self.observed.X
        rows = np.array(spaced(range(X.shape[0]), max(cells // X.shape[1], 200)))
        return rows, self._filled(X[rows])

    def _filled(self, part: Matrix) -> np.ndarray:
        return np.array(densified(part, self.form.law.absent), float)

    def agreeing(self) -> tuple[np.ndarray, list[Draw]]:
        """The members and draws of the chains that the summaries come from."""
        draws = self.draws
        index = self.agreeing_draws
        return self.alignment.members[:, index], [draws[i] for i in index]

    @property
    def agreeing_draws(self) -> np.ndarray:
        length = len(self.chains[0].draws)
        return np.concatenate([c * length + np.arange(length) for c in self.alignment.agreeing])

    def like_X(self, matrix: np.ndarray) -> np.ndarray:
        return np.swapaxes(matrix, -2, -1) if self.form.transposed else matrix

    def in_units(self, matrix: np.ndarray) -> np.ndarray:
        """A matrix like Z A, turned in place into one like X."""
        matrix = self.like_X(matrix)
        matrix *= self.units.scale
        matrix += self.units.location
        return matrix

    def cells(self, rows: slice) -> np.ndarray:
        """Some rows of the data, with NaN where they are missing."""
        X = self.observed.X
        return self._filled((X.T if self.form.transposed else X)[rows])

    def at(self, draw: Draw, rows: slice) -> tuple[np.ndarray, Parameters]:
        """The predictor of some rows, and the draw's parameters for them."""
        given = draw.parameters
        known = self.observed
        if given.dispersion is not None and given.dispersion.ndim == 2:
            given = given._replace(dispersion=given.dispersion[rows])
        cut = rows
        if known.covariates is not None:
            if not self.form.transposed:
                known = known.take(rows)
                cut = slice(None)
            known = self.form.law.known(known, given)
        known = known._replace(
            offset=None if known.offset is None else self.like_X(np.asarray(known.offset))
        )
        predictor = known.predictor(draw.predictor(rows), cut)
        if (factor := given.row_factor) is None:
            return predictor, given
        return self.form.law.in_rows(predictor, given, factor[rows] if factor.ndim == 2 else factor)

    def _signed(self, member: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """The aligned features' entries of an array whose last axis is a draw's slots."""
        padded: np.ndarray = np.concatenate([np.zeros((len(slots), 1), slots.dtype), slots], axis=1)
        return padded[:, np.abs(member)] * np.sign(member).astype(np.int8)

    def values_in(self, member: np.ndarray, draw: Draw) -> np.ndarray:
        """(features, columns); zero for a feature that the draw lacks."""
        return self._signed(member, draw.A.T).T

    def held_in(self, member: np.ndarray, draw: Draw, rows: slice = slice(None)) -> np.ndarray:
        """(rows, features) of Z ⊗ V."""
        return self._signed(member, draw.held(rows)) + (self.form.complement & (member < 0))

    def features_in(self, member: np.ndarray, draw: Draw) -> np.ndarray:
        """(features, X's columns), in X's units."""
        found = (
            self.held_in(member, draw).T if self.form.transposed else self.values_in(member, draw)
        )
        return found.astype(float) * self.units.scale


def held_draws(posterior: Posterior, count: int) -> np.ndarray:
    """About so many draws to hold for new rows. Together they have every feature."""
    index = posterior.agreeing_draws
    has = posterior.alignment.whole().members != 0
    chosen = spaced(index.tolist(), count)
    for feature in has:
        if not feature[chosen].any():
            chosen.append(int(index[feature[index].argmax()]))
    return np.array(chosen)


class Summary(NamedTuple):
    """Means over the agreeing chains at unit scale, given that each feature exists."""

    existence: np.ndarray
    assignments: np.ndarray
    held: np.ndarray
    columns_held: np.ndarray  # (features, columns): how often a value is not zero
    parameters: Parameters  # of the aligned features

    def take(self, features: np.ndarray) -> "Summary":
        given = self.parameters
        by_slot = {name: getattr(given, name)[features] for name in ("A", "counts", "next_row")}
        if given.transitions is not None:
            by_slot["transitions"] = given.transitions[features]
        for name in ("affinities", "correlations"):
            if (pairs := getattr(given, name)) is not None:
                by_slot[name] = pairs[np.ix_(features, features)]
        sides = self.assignments[:, features], self.held[:, features], self.columns_held[features]
        return Summary(self.existence[features], *sides, given._replace(**by_slot))


class Coarse(NamedTuple):
    """Features that replicate better than the posterior's own. `results.coarse` makes them."""

    summary: Summary
    support: np.ndarray
    errors: np.ndarray  # (features, columns of X): standard errors
    # For each of the posterior's features, the stable one that it is or is a part of, or else −1.
    counterparts: np.ndarray | None = None
    shown: int | None = None  # how many of them a `Fit` shows, if it does not show the posterior's

    def take(self, features: np.ndarray) -> "Coarse":
        return Coarse(self.summary.take(features), self.support[features], self.errors[features])

    def only(self, keep: np.ndarray) -> "Coarse":
        """Showing those of the first features that are to be kept."""
        hidden = np.append(~keep, np.ones(len(self.support) - len(keep)))
        return self.take(np.argsort(hidden, kind="stable"))._replace(shown=int(keep.sum()))


def _by_pair(members: np.ndarray, values: list[np.ndarray]) -> np.ndarray:
    """Means over the draws that have both features."""
    total = np.zeros((len(members),) * 2)
    for member, x in zip(members.T, values, strict=True):
        signs = np.sign(member)
        total += np.pad(x, (1, 0))[np.ix_(abs(member), abs(member))] * np.outer(signs, signs)
    return total / np.maximum(1.0 * (members != 0) @ (members != 0).T, 1)


def _transitions(members: np.ndarray, draws: list[Draw], complement: bool) -> np.ndarray:
    total = np.zeros((len(members), 2, 2))
    for member, draw in zip(members.T, draws, strict=True):
        own = np.pad(np.asarray(draw.parameters.transitions), ((1, 0), (0, 0), (0, 0)))[abs(member)]
        total += np.where(complement & (member < 0)[:, None, None], own[:, ::-1, ::-1], own)
    return total / np.count_nonzero(members, axis=1)[:, None, None]


def summarise(posterior: Posterior) -> Summary:
    members, draws = posterior.agreeing()
    form = posterior.form
    rows, columns = posterior.shape
    seen = np.count_nonzero(members, axis=1)
    assignments = np.zeros((rows, len(members)))
    weighted = draws[0].V is not None
    held = np.zeros_like(assignments) if weighted else assignments
    A, columns_held = np.zeros((2, len(members), columns))
    mean_row = np.zeros(columns)
    row_offset = np.zeros(rows if form.transposed else 0)
    others = np.zeros(columns)
    for member, draw in zip(members.T, draws, strict=True):
        values = posterior.values_in(member, draw)
        A += values
        columns_held += values != 0
        for part in chunks(rows, len(draw.A)):
            found = posterior.held_in(member, draw, part)
            assignments[part] += found != 0
            if weighted:
                held[part] += found
        # The features that are left out live on in the offset, by their mean.
        if form.transposed:
            row_offset += draw.held() @ draw.A.mean(1) / len(draws)
        else:
            means = draw.held().mean(0) if weighted else draw.parameters.counts / posterior.num_rows
            mean_row += means @ draw.A / len(draws)
            left_out = ~np.isin(np.arange(len(means)) + 1, member)
            others += means[left_out] @ draw.A[left_out] / len(draws)
    assignments /= seen
    if weighted:
        held /= seen

    A = A / seen[:, None]
    share = shares(members, draws, form, posterior.num_rows)
    if (consensus := posterior.alignment.consensus) is not None:
        A = consensus[: len(A)]
    # The slots of different draws do not line up, so their means come from the alignment.
    by_slot = dict.fromkeys(("A", "counts", "next_row"), share)
    unpaired = (x.parameters._replace(affinities=None, correlations=None) for x in draws)
    rest = (x._replace(**by_slot, transitions=None) for x in unpaired)
    mean = jax.tree.map(lambda *x: sum(each.astype(float) for each in x) / len(x), *rest)
    if form.transposed:
        before = 0 if mean.row_offset is None else mean.row_offset
        mean = mean._replace(row_offset=before + row_offset - held @ A.mean(1))
    else:
        offset = mean.offset + mean_row - (held.mean(0) if weighted else share) @ A
        if form.law.counts:
            # That also makes up for how weights and features covary. With large counts it would
            # put a row that holds nothing further off than its own noise does.
            exposure = posterior.observed.exposure
            direct = mean.offset + others
            noise = np.sqrt((direct + 1) / (1 if exposure is None else np.mean(exposure))) / 3
            offset = np.maximum(offset.clip(direct - noise, direct + noise), mean.offset / 2)
        mean = mean._replace(offset=offset)
    for name in ("affinities", "correlations"):
        if getattr(draws[0].parameters, name) is not None:
            pairs = _by_pair(members, [getattr(x.parameters, name) for x in draws])
            mean = mean._replace(**{name: pairs})
    if posterior.ordered:
        mean = mean._replace(transitions=_transitions(members, draws, form.complement))
    counts = share * posterior.num_rows
    mean = mean._replace(A=A, counts=counts, next_row=counts / (posterior.num_rows + 1))
    return Summary(seen / len(draws), assignments, held, columns_held / seen[:, None], mean)


def other_chains(posterior: Posterior, gather: Gather = lambda x: [x]) -> Iterator[Summary]:
    """Each chain that has other features than the best, from ten of its draws."""
    for c, chain in enumerate(posterior.chains):
        if c not in (*posterior.alignment.agreeing, *posterior.left_out):
            own = [chain._replace(draws=spaced(chain.draws, 10))]
            alignment = align(own, posterior.form, gather)
            yield summarise(posterior._replace(chains=own, alignment=alignment))
