"""Independent answers for the tests, from NumPy, SciPy, mpmath and exact fractions."""

import itertools
import math
from collections import Counter, defaultdict
from fractions import Fraction

import mpmath
import numpy as np
from scipy import stats

# A context of our own, so that mpmath's global precision is left alone.
mp = mpmath.mp.clone()
mp.dps = 120


def all_matrices(num_rows, truncation):
    """Every binary matrix of the shape, in the order of `matrix_index`."""
    entries = list(itertools.product([0, 1], repeat=num_rows * truncation))
    return np.array(entries, np.int32).reshape(-1, num_rows, truncation)


def matrix_index(Z):
    flat = Z.reshape(*Z.shape[:-2], -1)
    return flat @ 2 ** np.arange(flat.shape[-1])[::-1]


def matrix_with_counts(counts, num_rows):
    return (np.arange(num_rows)[:, None] < np.asarray(counts)).astype(np.int32)


def patterns(Z):
    """The left-ordered class of a matrix, as its non-empty slots in decreasing order."""
    return tuple(sorted(tuple(slot) for slot in np.asarray(Z).T.tolist() if any(slot))[::-1])


def buffet_classes(num_rows, most_features, alpha, beta=1.0, discount=0.0):
    """{class: probability}, by following every path of the sequential buffet process."""
    classes = {(): 1.0}
    for n in range(num_rows):
        rate = float(new_feature_rate(n, alpha, beta, discount))
        grown = defaultdict(float)
        for slots, prob in classes.items():
            shares = [(sum(slot) - discount) / (n + beta) for slot in slots]
            for row in itertools.product([0, 1], repeat=len(slots)):
                old = [(*slot, z) for slot, z in zip(slots, row, strict=True)]
                taken = math.prod(p if z else 1 - p for p, z in zip(shares, row, strict=True))
                for new in range(most_features - len(slots) + 1):
                    key = tuple(sorted(old + [(0,) * n + (1,)] * new, reverse=True))
                    grown[key] += prob * taken * math.exp(-rate) * rate**new / math.factorial(new)
        classes = dict(grown)
    return classes


def ibp_probs(num_rows, truncation, alpha, beta=1.0, discount=0.0):
    """P(Z) for `all_matrices`: each class that fits, shared equally among its matrices."""
    classes = buffet_classes(num_rows, truncation, alpha, beta, discount)
    keys = [patterns(Z) for Z in all_matrices(num_rows, truncation)]
    sizes = Counter(keys)
    return np.array([classes[key] / sizes[key] for key in keys]) / sum(classes.values())


def new_feature_rate(earlier_rows, alpha, beta, discount):
    beta = mp.mpf(beta)
    return alpha * mp.rf(beta + discount, earlier_rows) / mp.rf(beta + 1, earlier_rows)


def feature_rate(num_rows, alpha, beta, discount):
    """λ: term by term for few rows, and in closed form at 120 digits for many."""
    if num_rows <= 20:
        return mp.fsum(new_feature_rate(n, alpha, beta, discount) for n in range(num_rows))
    alpha, beta, discount = map(mp.mpf, (alpha, beta, discount))
    if discount == 0:
        return alpha * beta * (mp.digamma(beta + num_rows) - mp.digamma(beta))
    ratio = mp.rf(beta + discount, num_rows) / mp.rf(beta + 1, num_rows - 1)
    return alpha * (ratio - beta) / discount


def ibp_log_prob(counts, num_rows, alpha, beta, discount):
    alpha, beta, discount = map(mp.mpf, (alpha, beta, discount))
    slots, features = len(counts), [int(m) for m in counts if m]
    rate = feature_rate(num_rows, alpha, beta, discount)
    scale = alpha * mp.gamma(1 + beta) / (mp.gamma(1 - discount) * mp.gamma(beta + discount))
    weights = [scale * mp.beta(m - discount, num_rows - m + beta + discount) for m in features]
    cdf = mp.exp(-rate) * mp.fsum(rate**k / mp.factorial(k) for k in range(slots + 1))
    placement = mp.factorial(slots - len(features)) / mp.factorial(slots)
    return -rate + mp.log(placement * mp.fprod(weights) / cdf)


def finite_log_prob(counts, num_rows, alpha, beta):
    alpha, beta = mp.mpf(alpha), mp.mpf(beta)
    a = alpha * beta / len(counts)
    return mp.fsum(
        copies * mp.log(mp.beta(m + a, num_rows - m + beta) / mp.beta(a, beta))
        for m, copies in Counter(map(int, counts)).items()
    )


def stick_breaking_prob(counts, num_rows, alpha):
    """P(Z) as an exact fraction, by expanding each integrand in powers of the weight."""
    alpha = Fraction(alpha)
    terms = {0: Fraction(1)}  # The coefficients of x^(α + j).
    for m in map(int, reversed(counts)):
        integral = defaultdict(Fraction)
        for j, coefficient in terms.items():
            for i in range(num_rows - m + 1):
                binomial = (-1) ** i * math.comb(num_rows - m, i)
                integral[j + m + i] += alpha * coefficient * binomial / (alpha + j + m + i)
        terms = integral
    return sum(terms.values())


def stick_breaking_log_prob(counts, num_rows, alpha):
    """log P(Z) with no quadrature and no cancellation, at a cost of order N K².

    Each integral is Σⱼ cⱼ x^(α + j) (1 − x)^(n − j), with positive cⱼ. Matching the terms of
    its derivative gives (α + j) cⱼ = (n − j + 1) cⱼ₋₁ + (the integrand's coefficient).
    Extended precision, where the platform has it, keeps the long running sums exact.
    """
    log_c, ones, degree = np.zeros(1, np.longdouble), 0, 0
    for m in map(int, reversed(counts)):
        ones, degree = ones + m, degree + num_rows
        j = np.arange(ones, degree + 1, dtype=np.longdouble)
        source = np.full(len(j), -np.inf, np.longdouble)
        source[: len(log_c)] = log_c
        growth = np.cumsum(np.log((degree - j + 1) / (alpha + j)))
        log_c = growth + np.logaddexp.accumulate(source + np.log(alpha / (alpha + j)) - growth)
    return float(log_c[-1])


def gradient(function, point):
    """Central differences in 120 digits, which are exact to far more than a float holds."""
    point, step = [mp.mpf(float(x)) for x in point], mp.mpf(10) ** -30

    def moved(i, by):
        return function(*(x + by * (i == j) for j, x in enumerate(point)))

    return np.array(
        [float((moved(i, step) - moved(i, -step)) / (2 * step)) for i in range(len(point))]
    )


def assert_frequencies(outcomes, probs):
    """A χ² test, at level 1e-4, that the outcomes 0, 1, … have these probabilities."""
    probs = np.asarray(probs, np.float64)
    observed = np.bincount(np.ravel(outcomes), minlength=len(probs))
    assert len(observed) == len(probs) and not observed[probs == 0].any()
    expected = probs / probs.sum() * observed.sum()
    # Pool the rarest outcomes until the pool, and every other outcome, expects 5 or more.
    order = np.argsort(expected)
    pooled = max((expected < 5).sum(), np.searchsorted(expected[order].cumsum(), 5) + 1)
    starts = [0, *range(pooled, len(probs))]
    test = stats.chisquare(*(np.add.reduceat(x[order], starts) for x in (observed, expected)))
    assert test.pvalue > 1e-4, test


def assert_mean(draws, expected, num_effective=None):
    """The mean along the first axis is within 4.5 standard errors of `expected`."""
    draws = np.asarray(draws, np.float64)
    size = len(draws) if num_effective is None else num_effective
    error = np.abs(draws.mean(0) - np.asarray(expected, np.float64))
    np.testing.assert_array_less(error, 4.5 * draws.std(0) / np.sqrt(size))
