"""Searching under covariates: take their effects out, search, and fit the effects again.

Features that are commoner at some covariates bias a first regression, so one round is too few.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from numpyro_ibp.search import counts
from numpyro_ibp.search.score import Matrix
from numpyro_ibp.search.start import Start

_ROUNDS = 4  # at most, which bounds the time
_SETTLED = 0.2  # of the noise: a change in the effects that no search would notice
_KNOWN = 0.8  # a feature with so much of its variance explained by the covariates is their effect
_PARALLEL = 0.9  # the cosine of two features that are amounts of one
_CLIP = 6.0  # times the 90% quantile of the residuals, beyond which a cell is drawn in
_RIDGE = 10.0  # cells' worth
_SETTLED_LOGS = 0.03  # as `_SETTLED`, for effects on the log of a rate
_PASSES = 200  # of their fit at most
_STILL = 1e-3  # a step that ends it, far below `_SETTLED_LOGS`
_HELD = 0.5  # of a slot's usual amount; less may be only a trace


def regress(X: Matrix, design: Matrix) -> Matrix:
    """Each column's coefficients, unmoved by a few wild cells. NaN is missing."""
    seen = ~np.isnan(X)
    inverse = np.linalg.pinv(design, 1e-6)
    centre = np.ma.median(np.ma.array(X, mask=~seen), axis=0).filled(0)
    X, found = np.where(seen, X - centre, 0), np.zeros((design.shape[1], X.shape[1]))
    for _ in range(8):
        R = (X - design @ found) * seen
        # Cells that fit exactly, as most of a column's may, must not close the bound.
        limit = _CLIP * np.quantile(abs(R[:: 1 + len(R) // 2000]), 0.9, axis=0) + 1e-3 * X.std(0)
        found += inverse @ R.clip(-limit, limit) / np.maximum(seen.mean(0), 0.7)
    return found


def sizes(held: Matrix, A: Matrix, C: Matrix) -> tuple[Matrix, np.ndarray]:
    """Each feature's variance beyond the covariates, and whether it is parallel to a larger one."""
    design = np.column_stack([C, np.ones(len(C))])
    found = (held - design @ np.linalg.lstsq(design, held)[0]).var(0) * (A**2).sum(1)
    unit = A / (np.linalg.norm(A, axis=1, keepdims=True) + 1e-30)
    parallel = (abs(unit @ unit.T) > _PARALLEL) & (found > found[:, None])
    return found, parallel.any(1) & (A.shape[1] >= 8)


def effects(X: Matrix, C: Matrix, held: Matrix | None = None, A: Matrix | None = None) -> Matrix:
    """Fitted jointly with these features, but for those that only make up for wrong effects."""
    design = np.column_stack([C, np.ones(len(C))])
    if held is not None and A is not None:
        own, echoes = sizes(held, A, C)
        keep = ~echoes & (own > (1 - _KNOWN) * held.var(0) * (A**2).sum(1))
        design = np.column_stack([design, held[:, keep]])
    return regress(X, design)[: C.shape[1]]


def _sparse_effects(X: sparse.csr_array, C: Matrix) -> Matrix:
    """On ratings, where a column has few cells and needs a ridge."""
    design = np.column_stack([C, np.ones(len(C))])
    seen = X.copy()
    seen.data[:] = 1
    grams = np.stack([seen.T @ (design * x[:, None]) for x in design.T], axis=1)
    grams += np.diag(np.append(np.full(C.shape[1], _RIDGE), 1))
    return np.linalg.solve(grams, (X.T @ design)[..., None])[:, :-1, 0].T


def _at_cells(X: sparse.csr_array, C: Matrix, found: Matrix) -> Matrix:
    rows, columns = X.tocoo().coords
    return np.einsum("ip,pi->i", C[rows], found[:, columns])


def _less(X: sparse.csr_array, C: Matrix, found: Matrix) -> sparse.csr_array:
    values = X.data - _at_cells(X, C, found)
    return sparse.csr_array((values, X.indices, X.indptr), X.shape)


def _in_rounds(
    first: Matrix,
    search: Callable[[Matrix], Start],
    refit: Callable[[Start, Matrix], Matrix],
    settled: Callable[[Start, Matrix], bool],
) -> Start:
    """The last search, with the effects that were taken out for it. `settled` sees their change."""
    start = search(taken := first)
    for _ in range(_ROUNDS - 1):
        new = refit(start, taken)
        if settled(start, new - taken):
            break
        start = search(taken := new)
    return start._replace(effects=taken)


def around(
    find: Callable[[Matrix], Start], X: Matrix, C: Matrix | None, transposed: bool = False
) -> Start:
    """A search of real cells. If X is transposed, the covariates follow its columns."""
    if C is None:
        return find(X)
    if sparse.issparse(X):
        found = _sparse_effects(X, C)
        return find(_less(X, C, found))._replace(effects=found)
    X = np.asarray(X.T if transposed else X, float)
    C = np.asarray(C, float)

    def search(taken: Matrix) -> Start:
        rest = X - C @ taken
        return find(rest.T if transposed else rest)

    def refit(start: Start, _: Matrix) -> Matrix:
        held, A = (start.A.T, start.held.T) if transposed else (start.held, start.A)
        return effects(X, C, held, A)

    def settled(start: Start, change: Matrix) -> bool:
        return bool(np.linalg.norm(change / np.ravel(start.noise_scale), 2) < _SETTLED)

    return _in_rounds(effects(X, C), search, refit, settled)


def removed(X: Matrix, C: Matrix | None, start: Start) -> Matrix:
    if C is None or start.effects is None:
        return X
    if sparse.issparse(X):
        return _less(X, C, start.effects)
    known = start.known(C)
    return X - (known.T if np.ndim(start.noise_scale) == 2 else known)


def _rescaled(
    rng: np.random.Generator, X: sparse.csr_array, C: Matrix, effects: Matrix
) -> sparse.csr_array:
    """The counts as they might be without the effects."""
    values = np.floor(X.data * np.exp(-_at_cells(X, C, effects)) + rng.random(X.nnz))
    X = sparse.csr_array((values, X.indices, X.indptr), X.shape, copy=True)
    X.eliminate_zeros()
    return X


def _level(amounts: Matrix, C: Matrix) -> Matrix:
    """The effect on all columns alike, from each row's counts of each slot.

    Free weights take it up, and a search would then see it as features or as depths.
    """
    gram = np.eye(C.shape[1])
    moments = np.zeros(C.shape[1])
    for x, usual in zip(amounts.T, counts.usual(amounts) + 1e-12, strict=True):
        weights = usual * np.minimum(x / (_HELD * usual), 1) ** 2
        centred = C - weights @ C / (weights.sum() + 1e-12)
        gram += centred.T * weights @ centred
        moments += centred.T * weights @ np.log(x + 1e-12)
    return np.linalg.solve(gram, moments)[:, None]


def _count_effects(X: Matrix, seen: Matrix, C: Matrix, H: Matrix, A: Matrix, B: Matrix) -> Matrix:
    """Fisher scoring of log-linear effects, in turn with multiplicative updates of the factors."""
    factors = seen * np.exp(C @ B)
    B = B.copy()
    for _ in range(_PASSES):
        H = H * ((X / (H @ A + 1e-12)) @ A.T) / (factors @ A.T + 1e-12)
        A = A * (H.T @ (X / (H @ A + 1e-12))) / (H.T @ factors + 1e-12)
        rate = H @ A * factors
        old = B.copy()
        for p, c in enumerate(C.T):
            step = ((c @ (X - rate) - B[p]) / (c**2 @ rate + 1)).clip(-0.5, 0.5)
            change = np.exp(np.outer(c, step))
            B[p] = B[p] + step
            factors = factors * change
            rate = rate * change
        if ((B - old) ** 2).mean() < _STILL**2:
            break
    return B + _level(H * A.sum(1), C)


def around_counts(
    rng: np.random.Generator,
    find: Callable[[sparse.csr_array], Start],
    X: sparse.csr_array,
    missing: sparse.csr_array,
    exposure: Matrix,
    C: Matrix | None,
) -> Start:
    if C is None:
        return find(X)
    rows = rng.permutation(len(C))[: max(2**19 // X.shape[1], 1000)]
    sample = X[rows].toarray(), (1 - missing[rows].toarray()) * exposure[rows, None], C[rows]
    rank_one = np.ones((len(rows), 1)), sample[0].mean(0)[None] + 1e-3

    def refit(start: Start, taken: Matrix) -> Matrix:
        depths = 1 if start.row_factor is None else start.row_factor
        H = (np.column_stack([start.held + 0.02, np.ones(len(C))]) * depths)[rows]
        return _count_effects(*sample, H, np.vstack([start.A, start.offset]), taken)

    return _in_rounds(
        _count_effects(*sample, *rank_one, np.zeros((C.shape[1], X.shape[1]))),
        lambda taken: find(_rescaled(rng, X, C, taken)),
        refit,
        lambda _, change: (C[rows] @ change).std(0).mean() < _SETTLED_LOGS,
    )


def removed_from_counts(X: sparse.csr_array, C: Matrix | None, start: Start) -> sparse.csr_array:
    if C is None or start.effects is None:
        return X
    return _rescaled(np.random.default_rng(0), X, C, start.effects)
