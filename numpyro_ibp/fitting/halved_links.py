"""Support in a network. Its rows are not a sample, so the links are split, and not the nodes."""

from functools import partial

import numpy as np
import scipy
from scipy import sparse

from numpyro_ibp import search
from numpyro_ibp.data import graphs
from numpyro_ibp.families.network import Network
from numpyro_ibp.fitting.job import Job, each
from numpyro_ibp.results import support
from numpyro_ibp.results.alignment import cosines
from numpyro_ibp.results.posterior import Posterior, Summary

Half = tuple[sparse.csr_array, sparse.csr_array]  # links, and unknown pairs
_SPLITS, _FEWER = 4, 2**18  # half as many splits where there are more links than that
_FAINT = 0.2  # of the links of the average feature


def _halves(rng: np.random.Generator, X: sparse.csr_array, directed: bool) -> list[Half]:
    """Two halves of a Poisson count are independent, as two samples would be."""
    links, unknown = graphs.split(X)
    first = sparse.csr_array(links if directed else sparse.triu(links), copy=True)
    first.data = 1.0 * rng.binomial(first.data.astype(int), 0.5)
    first = first if directed else first + first.T
    first.eliminate_zeros()
    return [(sparse.csr_array(x), unknown) for x in (first, links - first)]


def tested(job: Job, posterior: Posterior, summary: Summary, seed: int) -> np.ndarray:
    """A feature's match in a half is its holders, weighed by degree and less their mean."""
    law = posterior.form.law
    rng = np.random.default_rng([seed, 1])
    assert isinstance(law, Network)
    if not len(summary.existence):
        return np.zeros(0)
    links = graphs.split(job.X)[0]
    degrees = links.sum(0) + links.sum(1)

    def profiles(held: np.ndarray) -> np.ndarray:
        return (held - np.average(held, 0, degrees)).T * np.sqrt(degrees)

    def matches(held: np.ndarray) -> np.ndarray:
        found, other = np.zeros(whole.shape), profiles(held)
        i, j = scipy.optimize.linear_sum_assignment(cosines(whole, other), maximize=True)
        found[i] = other[j] / (np.linalg.norm(other[j], axis=1, keepdims=True) + 1e-30)
        return found

    whole = profiles(summary.assignments)
    splits = _SPLITS // (1 + (links.nnz > _FEWER))
    halves = [x for _ in range(splits) for x in _halves(rng, job.X, law.directed)]
    tasks = list(zip(rng.spawn(len(halves)), halves, strict=True))
    kind = law.directed, law.counted

    def scored(least: int) -> np.ndarray:
        find = partial(search.network.find, slots=posterior.truncation, least=least)
        starts = each(lambda task: find(task[0], *task[1], *kind), tasks)
        return support.scores(whole, np.array([matches(1.0 * start.Z) for start in starts]))

    # Half the links show fewer directions, so the search is told how many to try, but not which.
    # If it cannot see the faint features, it spends their directions on splitting the strong ones.
    sizes = summary.held.sum(0) * summary.parameters.A.sum(1)
    ranks = {len(whole), int((sizes > _FAINT * sizes.mean()).sum())}
    scores = np.max([scored(rank) for rank in ranks], 0)
    return support.from_scores(scores, summary.assignments.sum(0).round(), posterior.one_mode)
