"""The search for a network: its leading directions, rotated to where few nodes hold each (Rohe
and Zeng 2023), and then multiplicative updates of who holds them and of their affinities."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator, svds

from numpyro_ibp.search.score import Matrix
from numpyro_ibp.search.spectral import sparse_rotation
from numpyro_ibp.search.start import Start

_MARGIN = 1.03  # over the largest singular value that links of random signs give
_EVEN = 2.0  # links' worth of belief that a node's activity is 1
_TINY = 1e-12  # keeps rates off zero, far below one link


def leading(rng: np.random.Generator, M: sparse.csr_array, count: int) -> tuple[Matrix, Matrix]:
    """By Lanczos' method: a network's singular values lie too close for a few power steps."""
    if count >= min(M.shape) - 1 or M.shape[0] <= 300:
        U, values, _ = np.linalg.svd(M.toarray(), full_matrices=False)
        return U[:, :count], values[:count]
    U, values, _ = svds(aslinearoperator(M), count, tol=0.03, v0=rng.normal(size=min(M.shape)))
    return U[:, np.argsort(-values)], np.sort(values)[::-1]


def evened(links: sparse.csr_array) -> sparse.csr_array:
    """Each node's links over its degree, which is its activity, and with even noise in the columns.

    A degree is shrunk by a share of the mean, or else a node of one link would weigh most.
    """
    degrees = links.sum(1)
    degrees += degrees.mean() / 4
    return sparse.diags_array(1 / degrees) @ links @ sparse.diags_array(degrees**-0.5)


def normalised(
    rng: np.random.Generator, links: sparse.csr_array, directed: bool
) -> tuple[sparse.csr_array, float, Matrix]:
    """The links with the degrees evened out, the singular value that noise reaches, and those."""
    roots = links.sqrt()  # so that a few large counts do not make a direction each
    degrees = (roots.sum(0) + roots.sum(1)) / 2
    unit = sparse.diags_array((degrees + degrees.mean()) ** -0.5)
    even = unit @ roots @ unit
    signs = sparse.triu(roots + roots.T)
    signs.data = rng.choice([-1.0, 1.0], signs.nnz)
    null = even * (signs + signs.T)  # a link that is returned is no more news than one
    even, null = (sparse.hstack([x, x.T], "csr") if directed else x for x in (even, null))
    # What the degrees explain is no noise, and in a dense network that is most of each link.
    explained = leading(np.random.default_rng(0), even, 1)[1][0] ** 2 / (even.data**2).sum()
    edge = leading(rng, null, 1)[1][0] * np.sqrt(max(1 - explained, _TINY))
    return even, _MARGIN * edge, degrees


def _scores(
    rng: np.random.Generator, links: sparse.csr_array, directed: bool, least: int, most: int
) -> Matrix:
    """How much each node has of each direction that stands above the noise."""
    even, edge, degrees = normalised(rng, links, directed)
    count = max(12, least + 2)
    while (found := leading(rng, even, min(count, most + 1)))[1][-1] > edge and count <= most:
        count *= 2
    rank = max((found[1] > edge).sum(), least)
    U = found[0][:, : min(rank, most)]
    if rank < 2:  # the first is only the degrees
        return U[:, :0]
    # The rotation is judged by nodes at like lengths, or else hubs would decide it.
    lengths = np.linalg.norm(U, axis=1, keepdims=True)
    U, _ = np.linalg.qr(U / (lengths + 0.3 * lengths.mean()))
    rotations = [U @ sparse_rotation(rng, U, 3) for _ in range(4)]
    scores = max(rotations, key=lambda x: (x**3).sum())
    return np.maximum(scores, 0) * (degrees + 0.1)[:, None]


class _Fit:
    """The rate from i to j is H[i] M H[j], with the background last."""

    def __init__(
        self,
        links: sparse.csr_array,
        unknown: sparse.csr_array,
        counted: bool,
        directed: bool,
        H: Matrix,
    ) -> None:
        self.links = links
        self.cells = links.tocoo().coords
        self.counted = counted
        self.unknown = unknown
        self.H = H
        self.copies = 1 if directed else 2  # of each link
        self.M = H.T @ (links @ H) / np.outer(H.sum(0), H.sum(0)) + _TINY
        self.M[-1, :-1] = self.M[:-1, -1] = 0
        # Overlaps blur the affinities, which a power sharpens again.
        self.M *= (self.M / self.M.max(1, keepdims=True)) ** 2
        self.M *= links.sum() / (H.sum(0) @ self.M @ H.sum(0))

    def rates(self) -> Matrix:
        reach = (self.H @ self.M).astype(np.float32)
        H = self.H.astype(np.float32)
        parts = (slice(first, first + 4096) for first in range(0, self.links.nnz, 4096))
        found = (np.einsum("ik,ik->i", reach[self.cells[0][x]], H[self.cells[1][x]]) for x in parts)
        return np.concatenate([*found], dtype=float) + _TINY

    def like(self, values: Matrix) -> sparse.csr_array:
        return sparse.csr_array((values, self.links.indices, self.links.indptr), self.links.shape)

    def watched(self) -> tuple[Matrix, Matrix]:
        """The sum of H over each node's known pairs, outward and inward."""
        total = self.H.sum(0) - self.H
        return total - self.unknown @ self.H, total - self.unknown.T @ self.H

    def costs(self) -> Matrix:
        outward, inward = self.watched()
        return np.maximum(outward @ self.M.T + inward @ self.M, _TINY)

    def _ratios(self) -> sparse.csr_array:
        """Each link's expected count over its rate: a little less, or a clique's would run off."""
        rates = self.rates()
        if self.counted:
            return self.like(self.links.data / rates)
        return self.like(-1 / np.expm1(-rates) / (1 + rates / 20))

    def climb(self, passes: int, graded: bool) -> None:
        """Each step is damped, since both ends of a link move at once."""
        for _ in range(passes):
            ratios = self._ratios()
            H = self.H
            M = self.M
            outward = ratios @ H
            inward = ratios.T @ H
            gains = outward @ M.T + inward @ M
            costs = self.costs()
            self.M = M * np.sqrt((H.T @ outward) / np.maximum(H.T @ self.watched()[0], _TINY))
            if graded:
                self.H = H * (gains / costs) ** 0.7
                # A node keeps some background, so that no link is left without a cause.
                self.H[:, -1] = np.maximum(self.H[:, -1], 0.1 * self.H[:, -1].mean() + _TINY)
            else:
                owed, due = ((H * x).sum(1, keepdims=True) for x in (gains, costs))
                self.H = H * ((owed + _EVEN) / (due + _EVEN * H[:, -1:])) ** 0.7

    def holders(self) -> Matrix:
        """All or nothing, from graded weights: the features that give a node much of its links."""
        owed = self.H * self.costs()
        Z = owed[:, :-1] > np.maximum(0.3 * owed.max(1, keepdims=True), 0.8 * self.copies)
        return np.column_stack([Z[:, Z.sum(0) > 1], np.ones(len(Z))])

    def reassign(self) -> None:
        """Each feature in turn, for all nodes at once. A node's expected links are held, since its
        activity would make up for any change in them."""
        rates = self.rates()
        x = self.links.data
        ends = self.cells
        costs = self.costs()
        counts = self._ratios().data * rates
        owed = sum(np.bincount(end, counts, len(costs)) for end in ends)
        for k in range(self.H.shape[1] - 1):
            h = self.H[:, k]
            activity = self.H[:, -1]
            step = np.where(h > 0, -h, activity)
            due = (self.H * costs).sum(1) + _EVEN * activity
            gain = -(owed + _EVEN) * np.log1p(step * costs[:, k] / due)
            reaches = (self.H @ self.M[k])[ends[1]], (self.H @ self.M[:, k])[ends[0]]
            for own, reach in zip(ends, reaches, strict=True):
                change = np.maximum(step[own] * reach / rates, 1e-6 - 1)
                gain += np.bincount(own, (x if self.counted else counts) * np.log1p(change), len(h))
            share = (np.count_nonzero(h) + 0.5) / (len(h) + 1)
            step *= gain / self.copies + np.sign(step) * np.log(share / (1 - share)) > 0
            rates = np.maximum(
                rates + step[ends[0]] * reaches[0] + step[ends[1]] * reaches[1], _TINY
            )
            h += step


def find(
    rng: np.random.Generator,
    links: sparse.csr_array,
    unknown: sparse.csr_array,
    directed: bool,
    counted: bool,
    slots: int,
    least: int = 0,
) -> Start:
    """:param least: so many directions are tried, whether or not they stand above the noise."""
    degrees = (links.sum(0) + links.sum(1))[:, None] + 0.5
    if not links.nnz:  # as half of a tiny network's may be
        H = np.ones(degrees.shape)
        M = np.full((1, 1), _TINY)
    else:
        scores = _scores(rng, links, directed, least, max(slots * 3 // 4, 1))
        scores = scores / (scores.sum(0) + _TINY) + 0.02 * degrees / degrees.sum()
        H = np.hstack([scores, degrees])
        graded = _Fit(links, unknown, counted, directed, H / H.sum(0))
        graded.climb(30, graded=True)
        fit = _Fit(links, unknown, counted, directed, graded.holders())
        for _ in range(5):
            fit.climb(6, graded=False)
            fit.reassign()
        fit.climb(4, graded=False)
        H = fit.H
        M = fit.M / fit.copies + _TINY
    counts = np.count_nonzero(H[:, :-1], axis=0)
    order = np.argsort(-counts, kind="stable")[: (counts > 1).sum()]
    Z = H[:, order] > 0
    W = M[np.ix_(order, order)]
    start = Start(Z, np.diag(W)[:, None], np.asarray(M[-1, -1]), np.ones(Z.shape))
    return start._replace(row_factor=H[:, -1:], between=W)
