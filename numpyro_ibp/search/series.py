"""The search for X = Z A + offset + noise, where each slot is a Markov chain down the rows.

It is structured mean field (Ghahramani and Jordan 1997), with births and deaths judged by its
bound. Features seldom switch together, so a jump in X is a guess at one. NaN is a missing cell.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.special import gammaln

from numpyro_ibp.process import filtering, markov
from numpyro_ibp.search import linear
from numpyro_ibp.search.score import Matrix
from numpyro_ibp.search.spectral import cosines, leading
from numpyro_ibp.search.start import Start, sample_of

_WIDTHS = 1, 4, 16  # rows that are averaged. Each halves the noise, and blurs shorter runs
_SWEEPS = 4  # after each change. A change that needs more to pay is left to the sampler
# Each change refits every path, so this many bounds the time. It allows a climb to 12 features.
_PATHS = 100
_LEAST_NOISE = 0.03  # of X's deviation, or a column that hardly varies would claim every slot
_DF = 3.0  # degrees of freedom of robust noise: the heaviest tails that have a variance
_PATIENCE = 2  # births that fail in a row, since each tries other jumps


class _Data(NamedTuple):
    X: Matrix  # of unit scale, and zero where missing
    seen: Matrix
    robust: bool = False  # whether the noise is Student's, with a scale for each column

    def losses(self, squares: Matrix, variance: Matrix) -> Matrix:
        """Each cell's negative log density, but for its scale."""
        if self.robust:
            return self.seen * np.log1p(squares / (_DF * variance)) * (_DF + 1) / 2
        return self.seen * squares / (2 * variance)

    def weights(self, squares: Matrix, variance: Matrix) -> Matrix:
        return self.seen * ((_DF + 1) / (_DF + squares / variance) if self.robust else 1)

    def gains(self, R: Matrix, on: Matrix | float, feature: Matrix, variance: Matrix) -> Matrix:
        """Each row's from having the feature, where R is its residual with so much of it."""
        if not self.robust:
            pull = feature / variance
            return R @ pull + (on - 0.5) * (self.seen @ (feature * pull))
        R = R + np.outer(on, feature)
        return (self.losses(R**2, variance) - self.losses((R - feature) ** 2, variance)).sum(1)

    def variance(self, errors: Matrix) -> Matrix:
        """From each column's weighted sum of squares."""
        cells = self.seen.sum(0)
        if self.robust:
            return np.maximum(errors / np.maximum(cells, 1), _LEAST_NOISE**2)
        return np.full(len(cells), max(errors.sum() / max(cells.sum(), 1), 1e-8))


class _Fit(NamedTuple):
    on: Matrix  # (slots, rows)
    counts: Matrix  # (slots, 2, 2): the expected transitions
    A: Matrix
    offset: Matrix
    variance: Matrix  # of each column's noise
    bound: float = -np.inf

    def take(self, slots: np.ndarray) -> "_Fit":
        rest = self.on.mean(1) @ self.A - self.on[slots].mean(1) @ self.A[slots]
        own = self.on[slots], self.counts[slots], self.A[slots]
        return _Fit(*own, self.offset + rest, self.variance)


def _residual(data: _Data, fit: _Fit) -> Matrix:
    return (data.X - fit.on.T @ fit.A - fit.offset) * data.seen


def _log_beta(a: Matrix, b: Matrix) -> Matrix:
    """SciPy's is infinite near a + b = 171.5 in XLA's threads, which flush tiny numbers to zero."""
    return gammaln(a) + gammaln(b) - gammaln(a + b)


def _paths(gains: Matrix, counts: Matrix) -> tuple[Matrix, Matrix, Matrix]:
    """The chance of being on, the expected transitions, and the path's part of the bound."""
    moves = (counts + 0.5) / (counts + 0.5).sum(-1, keepdims=True)
    on, counts, entropy = filtering.smoothed(gains, np.moveaxis(moves, (-2, -1), (0, 1)))
    prior = _log_beta(np.maximum(counts[0, 1], 1), counts[0, 0] + 1) + _log_beta(*(counts[1] + 1))
    return on, np.moveaxis(counts, (0, 1), (-2, -1)), entropy + prior


def _size(A: Matrix) -> float:
    """The variance of the features' values. As in the templates, its prior vanishes at zero."""
    return float(((A**2).sum() + 1) / (A.size + 4))


def _occam(on: Matrix, A: Matrix, variance: Matrix) -> Matrix:
    """What each feature's values cost."""
    narrowing = np.log1p(on.var(1, keepdims=True) * on.shape[1] * _size(A) / variance)
    return (narrowing + A**2 / _size(A)).sum(1) / 2


def _regressed(data: _Data, fit: _Fit) -> tuple[_Fit, Matrix]:
    """With the features, the offset and the noise fitted to the paths; and its residuals.

    Its bound lacks the paths' part.
    """
    design = np.vstack([fit.on, np.ones(len(data.X))])
    spread = design * (1 - design)
    A = np.vstack([fit.A, fit.offset])
    R = _residual(data, fit)
    weights = data.weights(R**2 + spread.T @ A**2, fit.variance)
    ridge = fit.variance / np.append(np.full(len(fit.A), _size(fit.A)), 1)[:, None]
    slope = design @ (weights * R) - (spread @ weights + ridge) * A
    # One Gram matrix bounds those of all the columns, and so gives a step that none overshoots.
    rows = weights.max(1)
    A += np.linalg.solve((design * rows) @ design.T + np.diag(spread @ rows + ridge.max(1)), slope)
    fit = fit._replace(A=A[:-1], offset=A[-1])
    R = _residual(data, fit)
    squares = R**2 + spread.T @ A**2
    variance = fit.variance
    for _ in range(_SWEEPS if data.robust else 1):
        variance = data.variance((data.weights(squares, variance) * squares).sum(0))
    misfit = data.seen.sum(0) @ np.log(variance) / 2 + data.losses(squares, variance).sum()
    return fit._replace(variance=variance, bound=-misfit - _occam(fit.on, fit.A, variance).sum()), R


def _swept(data: _Data, fit: _Fit, R: Matrix) -> tuple[_Fit, float]:
    """With each path fitted to the rest in turn; and the paths' part of the bound."""
    on = fit.on.copy()
    counts = fit.counts.copy()
    total = 0.0
    for k, feature in enumerate(fit.A):
        gains = data.gains(R, on[k], feature, fit.variance)
        new, counts[k], own = _paths(gains, counts[k])
        R = R - np.outer(new - on[k], feature) * data.seen
        on[k] = new
        total += float(own)
    return fit._replace(on=on, counts=counts), total


def _ascend(data: _Data, fit: _Fit, regress_first: bool = True) -> _Fit:
    bound = fit.bound
    fit, R = _regressed(data, fit) if regress_first else (fit, _residual(data, fit))
    for _ in range(_SWEEPS):
        fit, paths = _swept(data, fit, R)
        fit, R = _regressed(data, fit)
        fit = fit._replace(bound=fit.bound + paths)
        if abs(fit.bound - bound) < 1:
            break
        bound = fit.bound
    return fit


def _jumps(rng: np.random.Generator, data: _Data, R: Matrix, variance: Matrix) -> Iterator[Matrix]:
    """Changes in the mean of R, at rows picked for how little the noise explains them."""
    sums, cells = (np.pad(x.cumsum(0), ((1, 0), (0, 0))) for x in (R, data.seen))
    for width in (min(x, len(R) // 2) for x in _WIDTHS):
        seen = cells[width:] - cells[:-width]
        means = (sums[width:] - sums[:-width]) / np.maximum(seen, 1)
        jumps = (means[width:] - means[:-width]) * (seen[width:] * seen[:-width] > 0)
        sizes = (data._replace(seen=np.ones(1)).losses(jumps**2, variance)).sum(1)
        yield from jumps[(sizes**2 / rng.exponential(size=(2, len(jumps)))).argmax(1)]


def _born(rng: np.random.Generator, data: _Data, fit: _Fit) -> _Fit:
    """With the best of several features, each fitted on its own to the residuals."""
    R = _residual(data, fit)
    A = np.array(list(_jumps(rng, data, R, fit.variance)))
    # The residuals are centred, so a common feature is at first taken to be on half the time.
    shares = np.repeat([0.5, 0.0, 0.0], len(A))
    A = np.vstack([A, A, -A])
    counts = np.broadcast_to(len(R) ** 0.5 * np.eye(2) + 1, (len(A), 2, 2))

    def refitted(on: Matrix, feature: Matrix) -> tuple[Matrix, float]:
        """The feature, and what it gains."""
        centred = on - on.mean()
        spread = on * (1 - on)
        squares = (R - np.outer(centred, feature)) ** 2 + np.outer(spread, feature**2)
        weights = data.weights(squares, fit.variance)
        feature = centred @ (weights * R) / ((centred**2 + spread) @ weights + fit.variance)
        variance = data.variance((weights * squares).sum(0))
        return feature, -data.seen.sum(0) @ np.log(variance) / 2 - data.losses(
            squares, variance
        ).sum()

    for _ in range(_SWEEPS):
        gains = np.array([data.gains(R, *x, fit.variance) for x in zip(shares, A, strict=True)])
        on, counts, own = _paths(gains, counts)
        shares = on.mean(1)
        A, fits = map(np.array, zip(*map(refitted, on, A), strict=True))
    k = (own + fits - _occam(on, A, fit.variance)).argmax()
    offset = fit.offset - shares[k] * A[k]
    on, counts, A = (
        np.concatenate([x, y[k, None]]) for x, y in zip(fit, (on, counts, A), strict=False)
    )
    return _Fit(on, counts, A, offset, fit.variance)


def _pruned(data: _Data, fit: _Fit) -> _Fit:
    """Without the features whose work the others can do. Those that add least are tried first."""
    for _ in range(min(len(fit.A), _PATHS // (len(fit.A) + 1))):
        centred = fit.on - fit.on.mean(1, keepdims=True)
        inverse = np.linalg.inv(centred @ centred.T + fit.variance.mean() * np.eye(len(fit.A)))
        losses = (fit.A**2 / fit.variance).sum(1) / np.diag(inverse) / 2
        losses += _log_beta(fit.counts[..., 0] + 1, fit.counts[..., 1] + 1).sum(1)
        others = (np.arange(len(fit.A)) != k for k in np.argsort(losses)[:_PATIENCE])
        tried = (_ascend(data, fit.take(x)) for x in others)
        if (better := next((x for x in tried if x.bound > fit.bound), None)) is None:
            break
        fit = better
    return fit


def _with_sums(data: _Data, fit: _Fit) -> Iterator[_Fit]:
    """Where two features often switch together, their sum or difference may be the true one."""
    changes = np.diff(fit.on)
    together = np.triu(cosines(changes, changes), 1)
    for place in np.argsort(-abs(together), axis=None)[:_PATIENCE]:
        j, k = np.unravel_index(place, together.shape)
        sign = np.sign(together[j, k])
        for new, other in ((j, k), (k, j)) if sign else ():
            A = fit.A.copy()
            A[new] += sign * A[other]
            # So far as it can, the other one leaves the sum as it was.
            on = fit.on.copy()
            wanted = on[other] - sign * on[new]
            low = max(
                (-1, 0) if sign > 0 else (0, 1), key=lambda x: (abs(wanted - x - 0.5) < 1).sum()
            )
            on[other] = (wanted - low).clip(0, 1)
            yield _ascend(data, fit._replace(on=on, A=A, offset=fit.offset + low * A[other]), False)


def _split(rng: np.random.Generator, data: _Data, fit: _Fit) -> _Fit:
    """A slot may stand for two features that are mostly on together. Their difference then leads
    the slow part of the residuals and, if they are orthogonal, is as long as their sum."""
    R = _residual(data, fit)
    slow = uniform_filter1d(R * data.weights(R**2, fit.variance), _WIDTHS[1], axis=0)
    direction = leading(rng, slow / np.sqrt(fit.variance), 1)[2][0] * np.sqrt(fit.variance)
    # The difference lies in the columns of the sum.
    k = int(cosines(abs(fit.A), abs(direction)[None]).argmax())
    difference = direction * np.linalg.norm(fit.A[k]) / (np.linalg.norm(direction) + 1e-30)
    slots = np.append(np.arange(len(fit.A)), k)
    A = fit.A[slots]
    A[[k, -1]] = (A[k] + np.outer([1, -1], difference)) / 2
    return _ascend(data, fit._replace(on=fit.on[slots], counts=fit.counts[slots], A=A), False)


def _proposals(rng: np.random.Generator, data: _Data, fit: _Fit, room: bool) -> Iterator[_Fit]:
    yield from _with_sums(data, fit)
    if room:
        yield _ascend(data, _born(rng, data, fit))
    if room and len(fit.A):
        yield _split(rng, data, fit)


def _climb(rng: np.random.Generator, data: _Data, fit: _Fit, most: int) -> _Fit:
    fit = _pruned(data, _ascend(data, fit))
    failures = spent = 0
    while failures < _PATIENCE and (spent := spent + len(fit.A) + 1) < _PATHS:
        fit = _ascend(data, fit)
        tried = _proposals(rng, data, fit, len(fit.A) < most and len(data.X) > 1)
        better = next((x for x in tried if x.bound > fit.bound + 1), None)
        failures = failures + 1 if better is None else 0
        fit = better or fit
    return _pruned(data, fit)


def _data(X: Matrix, centre: Matrix, scale: float) -> _Data:
    return _Data(np.nan_to_num((X - centre) / scale), 1.0 * ~np.isnan(X))


def _from(Z: np.ndarray, A: Matrix, offset: Matrix) -> _Fit:
    counts = 1.0 * np.asarray(markov.transitions(Z, [len(Z)]))
    return _Fit(1.0 * Z.T, counts, A, offset, np.ones(len(offset)))


def _pooled(rng: np.random.Generator, data: _Data, width: int, most: int) -> _Fit:
    """The search that ignores the order, on the means of so many rows at a time."""
    firsts = np.arange(0, len(data.X), width)
    sums, cells = (np.add.reduceat(x, firsts) for x in (data.X, data.seen))
    found = linear.find(rng, sums / np.where(cells, cells, np.nan), True, most)
    return _from(np.repeat(found.Z, width, axis=0)[: len(data.X)], found.A, found.offset)


def find(rng: np.random.Generator, X: Matrix, most: int, robust: bool = False) -> Start:
    """The better of a climb from no features and one from the best search of pooled rows."""
    if (sample := sample_of(rng, X.shape, ordered=True)) is not None:
        return extend(X, find(rng, X[sample], most, robust))
    X = np.asarray(X, float)
    centre = linear.column_means(X)
    scale = float(np.sqrt(np.nanmean((X - centre) ** 2))) or 1.0
    data = _data(X, centre, scale)._replace(robust=robust)
    pooled = [_ascend(data, _pooled(rng, data, x, most)) for x in _WIDTHS if x < len(X)]
    empty = _from(np.zeros((len(X), 0), bool), data.X[:0], 0 * centre)
    firsts = [empty, *sorted(pooled, key=lambda x: x.bound)[-1:]]
    best = max((_climb(rng, data, x, most) for x in firsts), key=lambda x: x.bound)
    flip = best.on.mean(1) > 0.5
    on = (best.on > 0.5) ^ flip[:, None]
    A = best.A * (1 - 2 * flip[:, None])
    best = best._replace(on=1.0 * on, A=A, offset=best.offset + flip @ best.A)
    held = on.sum(1)
    kept = best.take(np.argsort(-held, kind="stable")[: np.count_nonzero(held)])
    return Start(
        kept.on.T > 0,
        scale * kept.A,
        centre + scale * kept.offset,
        noise_scale=scale * float(best.variance.mean()) ** 0.5,
        feature_scale=scale * float(np.sqrt((kept.A**2).mean())) if len(kept.A) else scale,
        ordered=True,
    )


def extend(X: Matrix, start: Start) -> Start:
    """The paths over another series."""
    data = _data(X, start.offset, noise := float(start.noise_scale))
    fit = _from(start.Z, start.A / noise, 0 * start.offset)
    fit = fit._replace(on=np.repeat(fit.on.mean(1, keepdims=True), len(X), axis=1))
    # While the other features are unknown, they are noise to each.
    loudest = 1 + (fit.A**2).sum(1).max(initial=0) / 4
    for variance in np.geomspace(loudest, 1, _SWEEPS + int(np.log2(loudest))):
        fit = _swept(
            data, fit._replace(variance=np.full(X.shape[1], variance)), _residual(data, fit)
        )[0]
    return start._replace(Z=fit.on.T > 0.5)
