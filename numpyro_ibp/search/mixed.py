"""The search for a mixed table: guess the hidden values, search them, and guess again.

Hidden values are drawn. If they were set to their means, each label would pass for a feature.
"""

import numpy as np

from numpyro_ibp.core.layout import Layout
from numpyro_ibp.core.memory import chunks
from numpyro_ibp.likelihoods import hidden, nominal
from numpyro_ibp.likelihoods.mixed import Law
from numpyro_ibp.search import candidates, covariates, dictionary, linear, robust
from numpyro_ibp.search.score import Matrix
from numpyro_ibp.search.spectral import leading
from numpyro_ibp.search.start import Outline, Start, sample_of

_MAX_CELLS = 2**18  # the search sees a sample of larger data
_GUESSES = 8  # of the hidden values, each under a regression on the last
_WEIGHT_SCALES = 0.15, 2.8  # for weights that are all alike, and for those of either sign
_FEW = 10  # features
_GAP = 1.2  # a ratio of singular values that parts signal from noise
_EXPLAINED = 0.85  # of the signal. A Gaussian factor cut in two keeps 0.64 of its variance
_ECHOES = 0.1  # of the variance, in features that are parallel to others
_SPARSE = 0.6  # of the rows, on average, at most hold such features
_WILD = 6.0  # deviations
_LEFT = 2.0  # times what noise has in its largest direction: the most that they may leave
_REFILLS = 30  # of the missing cells, before principal components are taken
SHARES = np.array([0.97, 0.02, 0.008, 0.002])  # of the sizes of noise, at the start


class _Guess:
    """The hidden values of some rows."""

    def __init__(
        self, rng: np.random.Generator, layout: Layout, X: Matrix, C: Matrix | None
    ) -> None:
        self.rng = rng
        self.layout = layout
        self.missing = np.isnan(X)
        self.X = np.nan_to_num(X)
        self.C = np.zeros((len(X), 0)) if C is None else np.asarray(C, float)
        self.values = self.X
        self.fixed = np.isin(layout.kind, ("binary", "nominal"))
        self.exact = np.isin(layout.kind, ("real", "constant")).all()

    def redraw(self, predictor: Matrix, scale: Matrix) -> Matrix:
        if not self.exact:
            law = Law(self.layout, scale, None, np.zeros(len(self.layout.owners)), np)
            uniform = self.rng.uniform(1e-9, 1, self.X.shape)
            self.values = hidden.step(law, self.X, predictor, self.values, uniform)
        return np.where(self.missing, np.nan, self.values)

    def under(self, start: Start) -> Matrix:
        known = start.known(self.C)
        return self.redraw(
            start.held @ start.A + start.offset + known, np.asarray(start.noise_scale)
        )

    def refitted(self, start: Start) -> Start:
        """With its holders kept, and all else fitted to the hidden values and they to it."""
        design = np.column_stack([start.held, self.C, np.ones(len(self.X))])
        count = len(start.A)
        ridge = np.append(np.full(count, 1.0), np.full(design.shape[1] - count, 0.1))
        inverse = np.linalg.solve(design.T @ design + np.diag(ridge), design.T)
        effects = (
            np.zeros((self.C.shape[1], self.X.shape[1])) if start.effects is None else start.effects
        )
        found = np.vstack([start.A, effects, start.offset])
        scale = np.asarray(start.noise_scale)
        cells = np.maximum((~self.missing).sum(0), 1)
        levels = self.layout.where("nominal")
        for _ in range(_GUESSES):
            predictor = design @ found
            R = np.nan_to_num(self.redraw(predictor, scale) - predictor).clip(-5 * scale, 5 * scale)
            found = inverse @ (predictor + R)
            R += ~self.missing * (predictor - design @ found)
            scale = np.sqrt(((R**2).sum(0) + count * scale**2 + 0.1) / (cells + 1))
            scale = np.where(self.fixed, 1, scale.clip(0.02, 1.5))
            if len(levels):  # only the differences between levels show
                groups = self.layout.groups
                sums = nominal.total(found[:, levels].T, groups, np) / np.bincount(groups)[:, None]
                found[:, levels] -= sums[groups].T
        start = start._replace(A=found[:count], effects=found[count:-1], offset=found[-1])
        return start._replace(noise_scale=scale)


def _spectrum(X: Matrix) -> tuple[Matrix, Matrix, int]:
    """Singular values, left vectors, and how many stand above the noise."""
    R = np.nan_to_num(X - linear.column_means(X))
    if not R.any():
        return np.zeros(1), np.zeros((len(X), 1)), 0
    values, vectors = candidates.leading_directions(R)
    return values, vectors, candidates.signal_rank(values, R.shape)


def _all_or_nothing(
    rng: np.random.Generator, Y: Matrix, C: Matrix, rank: int, slots: int
) -> Start | None:
    """Such features, if they explain what the rank can, and are not amounts of fewer."""
    start = linear.find(rng, Y, True, min(rank + 2 + rank // 4, slots))
    R = robust.residual(Y, start)
    squares = _spectrum(Y)[0] ** 2
    signal = squares[:rank].sum() - rank * np.median(squares[rank:])
    enough = squares.sum() - np.nansum(R**2) >= _EXPLAINED * signal
    enough &= _spectrum(R)[0][0] ** 2 <= _LEFT * squares[rank] + 1e-3 * signal
    sizes, echoes = covariates.sizes(start.held, start.A, C)
    return (
        start._replace(V=1.0 * start.Z)
        if enough and sizes @ echoes <= _ECHOES * sizes.sum()
        else None
    )


def _sparse(rng: np.random.Generator, Y: Matrix, rank: int, slots: int) -> Start | None:
    """Graded features, if many rows lack them. Dense ones would point anywhere in their span."""
    outline = Outline(min(2 * rank + 4, slots), True, noise=Y.shape[1:], weight_mean=0.0)
    start = dictionary.find(rng, Y, outline)
    sizes = start.held.var(0) * (start.A**2).sum(1)
    return start if sizes @ start.Z.mean(0) <= _SPARSE * sizes.sum() else None


def _completed(rng: np.random.Generator, Y: Matrix, rank: int) -> Matrix:
    """With its missing cells from ever more principal components, each shrunk by the next.

    With means in its place, a missing view gets components of its own, and a sampler keeps them.
    So does `linear.fill`, which starts at the full rank.
    """
    missing = np.isnan(Y)
    filled = np.where(missing, linear.column_means(Y), Y)
    for count in np.geomspace(1, rank, _REFILLS).round().astype(int):
        centre = filled.mean(0)
        U, values, directions = leading(rng, filled - centre, count + 1)
        shrunk = values - values[-1] ** 2 / (values + 1e-30)
        filled = np.where(missing, centre + U * shrunk @ directions, Y)
    return filled


def _dense(Y: Matrix, vectors: Matrix) -> Start:
    """Principal components, which every row holds."""
    offset = linear.column_means(Y)
    held = vectors * np.sqrt(len(Y))
    return Start(held != 0, held.T @ np.nan_to_num(Y - offset) / len(Y), offset, held)


def _tamed(X: Matrix) -> tuple[Matrix, Matrix]:
    """With its wildest cells drawn in, and its columns' deviations."""
    centre = np.ma.median(np.ma.masked_invalid(X), axis=0).filled(0)
    X = centre + (X - centre).clip(-_WILD, _WILD)
    return X, np.sqrt(linear.column_means((X - linear.column_means(X)) ** 2)).clip(0.05)


def _features(rng: np.random.Generator, X: Matrix, C: Matrix, slots: int) -> Start:
    """Of columns that have a deviation of about 1."""
    tame, deviations = _tamed(X)
    Y, noise = robust.cleaned(X)
    Y = Y / (unit := np.maximum(noise, np.median(noise) / 3))
    # With few rows that noise is ill known. With many, uneven noise would show as signal.
    even, scale = (Y, unit) if len(X) >= 2 * X.shape[1] else (tame / deviations, deviations)
    values, vectors, rank = _spectrum(even)
    # Where the signal fades into the noise, a careful search gains nothing over the sampler.
    clear = np.flatnonzero(values[:rank] > _GAP * values[1 : rank + 1]).max(initial=-1) + 1
    signal = values[:rank] ** 2 - values[rank] ** 2
    if rank <= _FEW or signal[:clear].sum() >= _EXPLAINED * signal.sum():
        most = min(_spectrum(Y)[2], max(clear, min(rank, _FEW)) + _FEW // 2)
        if start := _all_or_nothing(rng, Y, C, most, slots) or _sparse(rng, Y, most, slots):
            keep = robust.worthwhile(Y, start, False) & start.A.any(1)
            Z = start.Z[:, keep]
            A = start.A[keep] * unit
            V = start.held[:, keep]
            return Start(Z, A, start.offset * unit, V, noise_scale=noise)
    rank = min(rank, slots * 3 // 4 or 1)
    filled = tame
    if rank and (missing := np.isnan(X)).any():
        whole = _completed(rng, even, rank)
        vectors = _spectrum(whole)[1]
        filled = np.where(missing, whole * scale, tame)
    start = _dense(filled, vectors[:, :rank])
    return start._replace(noise_scale=_tamed(robust.residual(tame, start))[1])


def _with(start: Start, held: Matrix, A: Matrix) -> Start:
    held = np.hstack([start.held, held])
    return start._replace(Z=held != 0, V=held, A=np.vstack([start.A, A]))


def _in_views(
    rng: np.random.Generator, X: Matrix, C: Matrix, view: np.ndarray, slots: int
) -> Start:
    """What is private to a small view is too faint in all the columns, so each view is searched."""
    start = _features(rng, X, C, slots)
    dense = start.Z.size and start.Z.all()
    for own in (view == v for v in range(view.max() + 1) if view.max()):
        rows = ~np.isnan(X[:, own]).all(1)
        noise = np.asarray(start.noise_scale)[own]
        if rows.sum() < 2 or len(start.A) >= slots:
            continue
        R = robust.residual(X, start)[rows][:, own] / noise
        # The fit took the noise along its features too, and that gap would pass for signal.
        span = np.linalg.qr(start.held[rows])[0]
        R += span @ rng.normal(0, np.sqrt(np.nanmean(R**2)), (span.shape[1], len(noise)))
        # A large view has had its say in the search of all columns.
        if not _spectrum(R.clip(-_WILD, _WILD))[2] or (dense and own.mean() > 0.25):
            continue
        more = _features(rng, R, C[rows], slots - len(start.A))
        held = np.zeros((len(X), len(more.A)))
        A = np.zeros((len(more.A), len(own)))
        held[rows] = more.held
        A[:, own] = more.A * noise
        start.offset[own] += more.offset * noise
        start = _with(start, held, A)
    return start


def _on_prior_scale(start: Start) -> Start:
    """With weights about 1, as the model has them."""
    counts = np.maximum(start.Z.sum(0), 1)
    mean = start.held.sum(0) / counts
    size = np.sqrt((start.held**2).sum(0) / counts) + 1e-12
    graded = np.average(abs(mean) / size, weights=counts) < 0.9 if len(counts) else True
    scale = _WEIGHT_SCALES[bool(graded)]
    factor = np.where(mean < 0, -1, 1) * np.sqrt(1 + graded * scale**2) / size
    return start._replace(V=start.held * factor, A=start.A / factor[:, None], weight_scale=scale)


def extend(layout: Layout, X: Matrix, C: Matrix | None, start: Start) -> Start:
    """Z and V for these rows, with all else held."""
    rng = np.random.default_rng(0)
    noise = np.asarray(start.noise_scale)
    parts = []
    graded = start.weight_scale > 1
    size = np.sqrt(1 + start.weight_scale**2)
    even = Start(
        start.Z, start.A / noise * (size if graded else 1), 0 * noise, None, None, 1.0, 1.0
    )
    for rows in chunks(len(X), X.shape[1], _MAX_CELLS):
        own = None if C is None else C[rows]
        guess = _Guess(rng, layout, X[rows], own)
        held = np.tile(start.held.mean(0), (len(guess.X), 1))
        for _ in range(1 if guess.exact else 3):
            values = guess.under(start._replace(Z=held != 0, V=held))
            Y = ((covariates.removed(values, own, start) - start.offset) / noise).clip(-50, 50)
            held = (
                size * dictionary.extend(Y, even).held
                if graded
                else 1.0 * linear.extend(Y, even)[0]
            )
        parts.append(held)
    return start._replace(Z=np.vstack(parts) != 0, V=np.vstack(parts))


def _featureless(
    rng: np.random.Generator, layout: Layout, X: Matrix, C: Matrix | None
) -> tuple[_Guess, Start]:
    guess = _Guess(rng, layout, np.asarray(X, float), C)
    rows, columns = X.shape
    start = Start(np.zeros((rows, 0), bool), np.zeros((0, columns)), np.zeros(columns))
    return guess, guess.refitted(start._replace(noise_scale=np.ones(columns)))


def hidden_values(layout: Layout, X: Matrix, C: Matrix | None) -> Matrix:
    """Drawn as if X had no features, so that they have none but X's. The effects are taken out."""
    guess, start = _featureless(np.random.default_rng(0), layout, X, C)
    return _tamed(guess.under(start) - start.known(guess.C))[0]


def find(
    rng: np.random.Generator, layout: Layout, X: Matrix, C: Matrix | None, slots: int
) -> Start:
    if (sample := sample_of(rng, X.shape, _MAX_CELLS)) is not None:
        start = find(rng, layout, X[sample], None if C is None else C[sample], slots)
        return extend(layout, X, C, start)
    guess, start = _featureless(rng, layout, X, C)
    for _ in range(1 if guess.exact else 2):
        values = guess.under(start)
        start = covariates.around(
            lambda x: _in_views(rng, x, guess.C, layout.view, slots), values, C
        )
        start = guess.refitted(_on_prior_scale(start))
    shares = np.tile(SHARES, (layout.num_views, 1))
    return start._replace(noise_shares=shares, links=np.zeros(len(layout.owners)))
