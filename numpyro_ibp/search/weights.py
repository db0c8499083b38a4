"""The weights of a network's links as counts, in a unit that the weights themselves give.

Poisson counts vary as much as their mean. So the unit is the weights' variance over their mean, as
in a quasi-Poisson model (Wedderburn 1974), and a change of the user's unit changes no count.
"""

import numpy as np
from scipy import sparse

from numpyro_ibp.data import graphs
from numpyro_ibp.data.observed import Units
from numpyro_ibp.search.network import leading, normalised

_RANK = 16  # directions that are taken for structure, and the rest for noise
_FINEST = 16  # counts in a mean link. A sweep visits each count, and more would show little more
_HEAVIEST = 4  # times the weight that one link in 20 passes; a heavier one counts as this
_CLEARER = 1.2  # two draws of the noise's edge differ by about a tenth
_POISSON = 0.75, 2.0  # the dispersions between which 1 is the nearest whole number, or nearly so


def _dispersion(links: sparse.csr_array) -> float:
    """The variance over the mean, about a fit of low rank."""
    rank = min(_RANK, links.shape[0] // 8)
    values = leading(np.random.default_rng(0), links, rank + 1)[1]
    # Each of those directions also took noise with it, about as much as the next one has.
    fitted = np.sum(values**2 - values[-1] ** 2)
    return float(((links.data**2).sum() - fitted) / links.sum())


def _clarity(links: sparse.csr_array) -> float:
    """How far the first direction besides the degrees stands above the noise."""
    rng = np.random.default_rng(0)
    even, edge, _ = normalised(rng, links, directed=True)
    return float(leading(rng, even, 2)[1][-1] / edge)


def _rounded(links: sparse.csr_array, unit: float) -> sparse.csr_array:
    counts = links.copy()
    # A weight that lies halfway between two counts must go the same way in every unit.
    counts.data = np.floor(links.data / unit + 0.5001)
    counts.eliminate_zeros()
    return counts


def _counts(links: sparse.csr_array, pairs: int) -> sparse.csr_array:
    """:param links: whose least weight is 1."""
    whole = np.allclose(links.data, links.data.round(), 1e-6, 1e-5)
    if whole and links.max() < 1.5:
        return links.sign()
    unit = max(_dispersion(links), links.data.mean() / _FINEST)
    if whole and _POISSON[0] < unit < _POISSON[1]:
        return _rounded(links, 1)
    counts = _rounded(links, unit)
    if 2 * counts.nnz < pairs:
        # Most pairs have no link and the rest a sizeable one, as no Poisson counts would.
        counts = _rounded(links, (links.data**2).sum() / links.sum())
        counts = counts.sign() if _dispersion(counts) < _POISSON[0] else counts
    # Rounding drops the light links, which is a loss where having a link at all says more.
    return counts if _clarity(counts) > _CLEARER * _clarity(links.sign()) else links.sign()


def as_counts(X: sparse.csr_array) -> tuple[sparse.csr_array, Units]:
    """The counts, and what turns them back into weights on average."""
    given, unknown = graphs.split(X)
    pairs = X.shape[0] * (X.shape[0] - 1) - unknown.nnz
    links = given.copy()
    links.data = np.minimum(links.data, _HEAVIEST * np.quantile(links.data, 0.95, method="lower"))
    # Where nearly all pairs are linked, the weight that they have in common marks no community.
    rank = links.nnz - int(0.95 * pairs)
    floor = np.sort(links.data)[rank - 1] if rank > 0 else 0.0
    floor = floor if floor < links.max() else 0.0
    links.data = np.maximum(links.data - floor, 0)
    links.eliminate_zeros()
    counts = _counts(links / links.data.min(), pairs)
    if not (counts != given).nnz:
        return X, Units()
    return graphs.joined(counts, unknown), Units(float(floor), float(links.sum() / counts.sum()))


def counted_like(
    X: sparse.csr_array, weights: sparse.csr_array, counts: sparse.csr_array
) -> sparse.csr_array:
    """New links, each with the count that a fitted link of its weight got."""
    fitted = graphs.split(weights)[0].tocoo()
    known, first = np.unique(fitted.data, return_index=True)
    levels = counts[fitted.row[first], fitted.col[first]]
    found = X.copy()
    found.data = np.where(X.data > 0, np.interp(X.data, known, levels).round(), X.data)
    found.eliminate_zeros()
    return found
