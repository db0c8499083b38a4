"""Hidden values of a mixed table on the host, for the search and for new rows."""

import numpy as np

from numpyro_ibp.likelihoods import intervals, mixed, nominal
from numpyro_ibp.likelihoods.mixed import Law, take


def _nominal(
    x: np.ndarray, predictor: np.ndarray, old: np.ndarray, groups: np.ndarray, uniform: np.ndarray
) -> np.ndarray:
    """A Gibbs step: the losers given the winner, and then the winner given the best of them."""
    x = x.T
    predictor = predictor.T
    old = old.T
    logs = np.log(np.atleast_2d(uniform).T)
    bound = nominal.total(x * old, groups, np)[groups] - predictor
    losers = predictor + intervals.draw_below(logs, bound, intervals.log_cdf(bound, np), np)
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    bound = predictor - np.maximum.reduceat(np.where(x > 0, -np.inf, losers), starts)[groups]
    winners = predictor - intervals.draw_below(logs, bound, intervals.log_cdf(bound, np), np)
    return np.where(x > 0, winners, losers).T


def step(
    law: Law, x: np.ndarray, predictor: np.ndarray, old: np.ndarray, uniform: np.ndarray
) -> np.ndarray:
    """New hidden values from old ones. x has zeros where it is missing, and rows may share the
    uniform numbers."""
    new = np.array(x, float)
    _, curved, graded, levels = mixed.blocks(law.layout)
    for columns in (curved, graded):
        if columns is not None:
            cells = take(x, columns)
            mean = take(predictor, columns)
            scale = law.scales(columns)
            ends = law.bounds(law.curve if columns is curved else law.cuts, cells)
            low, high = ((end - mean) / scale for end in ends)
            new[:, columns] = mean + scale * intervals.draw(take(uniform, columns), low, high, np)
    if levels is not None:
        cells, mean, before = (take(each, levels) for each in (x, predictor, old))
        new[:, levels] = _nominal(cells, mean, before, law.layout.groups, take(uniform, levels))
    return new
