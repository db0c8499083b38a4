"""What results need of a likelihood: a cell's law given its predictor, and new rows under it.

This is NumPy in float64, since shapes change from call to call.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, NoReturn

import numpy as np
from scipy import sparse, special

from numpyro_ibp.core.axes import Matrix, T
from numpyro_ibp.core.pickling import ByName
from numpyro_ibp.data.observed import Observed

Numbers = np.ndarray | float


class Description(NamedTuple, Generic[T]):
    """All of a draw but Z and V. A prior is a mean and a scale, or a gamma's shape and rate."""

    A: T  # (slots, columns), times Y where there is one
    offset: T  # (columns,)
    counts: T  # (slots,)
    next_row: T  # (slots,): the chance that a new row holds each
    new_rate: T  # of the features that it brings
    process: T  # N + β, the discount, and whether the slots' weights are random
    A_prior: T
    V_prior: T | None = None
    row_offset: T | None = None
    row_offset_prior: T | None = None
    dispersion: T | None = None  # the noise scale, or the overdispersion
    df: T | None = None
    outlier_rate: T | None = None
    row_factor: T | None = None  # each row's noise precision, or its depth of counts
    row_factor_prior: T | None = None  # None once `Law.in_rows` has applied the rows' own
    effects: T | None = None  # (covariates, columns of X)
    links: T | None = None  # of a mixed table
    noise_shares: T | None = None  # of the sizes of its real cells' noise, in each view
    affinities: T | None = None  # (slots, slots), of a network
    correlations: T | None = None  # (slots, slots), of factors that may have them
    transitions: T | None = (
        None  # (slots, from, to): how often a path has each, if rows are ordered
    )
    stay_prior: T | None = None  # the two shapes of the chance of staying on


Parameters = Description[np.ndarray]


class Law(ByName):
    """A law of which nothing is known. Subclasses answer what they can."""

    linear = True  # whether the mean is the predictor
    counts = False  # whether A and V are gamma, and rows may have exposures
    keeps_sparse = False
    coupled = False  # whether the columns are the rows again, as in a network
    absent = 0.0  # the value of a cell that a sparse matrix lacks
    least_dispersion = 0.0  # that the templates allow
    refusal = (
        "This needs the likelihood's law, which Fit knows for the factor likelihoods, Normal, "
        "StudentT, Poisson and Bernoulli(logits=...), with one scale for each column at most. "
        "For new rows use given(). Use NumPyro's Predictive and log_likelihood for the rest."
    )

    def _refuse(self) -> NoReturn:
        raise ValueError(self.refusal)

    def read(self, name: str, X: Matrix) -> Matrix:
        """The checked matrix in one form, whether it came dense or sparse."""
        return X.toarray() if sparse.issparse(X) else X

    def known(self, observed: Observed, given: Parameters) -> Observed:
        """With the effects of the covariates as an offset, or for counts as exposures."""
        if observed.covariates is None or given.effects is None:
            return observed
        known = np.asarray(observed.covariates @ given.effects)
        if not self.counts:
            return Observed(observed.X, offset=known)
        exposure = 1 if observed.exposure is None else observed.exposure[:, None]
        return Observed(observed.X, exposure * np.exp(known))

    def in_rows(
        self, predictor: np.ndarray, given: Parameters, factor: np.ndarray
    ) -> tuple[np.ndarray, Parameters]:
        """For rows with these row factors. Until then, the law is that of a new row."""
        if not self.counts:
            self._refuse()
        return predictor * factor, given._replace(row_factor_prior=None)

    def mean(self, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        self._refuse()

    def variance(self, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        self._refuse()

    def log_prob(self, x: np.ndarray, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        self._refuse()

    def sample(
        self, rng: np.random.Generator, predictor: np.ndarray, given: Parameters
    ) -> np.ndarray:
        self._refuse()

    def deviance(self, x: np.ndarray, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        """How far each cell is from a perfect fit: by default, the squared error."""
        return (x - self.mean(predictor, given)) ** 2

    def gross(self, x: np.ndarray, predictor: np.ndarray, given: Parameters) -> np.ndarray:
        """The probability that each cell is a gross error."""
        return np.zeros(x.shape)

    def new_rows(self, observed: Observed, given: Parameters) -> "Rows":
        return Rows(observed, given, self)

    def draw_weights(
        self, rng: np.random.Generator, prior: np.ndarray, shape: tuple[int, ...]
    ) -> np.ndarray:
        """From a prior as `Description` holds it."""
        if self.counts:
            return rng.gamma(prior[0], 1 / prior[1], shape)
        return rng.normal(prior[0], prior[1], shape)

    def weight_moments(self, prior: np.ndarray) -> tuple[float, float]:
        """The mean and the mean square of such a prior."""
        a, b = prior
        return (a / b, a * (a + 1) / b**2) if self.counts else (a, a**2 + b**2)


def with_new_depths(rng: np.random.Generator, rates: np.ndarray, given: Parameters) -> np.ndarray:
    """The rates of new rows, if rows have depths and these have yet to get theirs."""
    if (prior := given.row_factor_prior) is None:
        return rates
    return rates * rng.gamma(prior[0], 1 / prior[1], (*rates.shape[:-1], 1))


class Slab(NamedTuple):
    """A slot's law in each row, if the row holds it."""

    gain: np.ndarray  # in log likelihood, over not holding it
    mean: Numbers = 1.0
    # From a uniform number: the weight, and the log of its prior density over this law's.
    draw: Callable[[Numbers], tuple[Numbers, Numbers]] = lambda u: (1.0, 0.0)


def gamma_draw(
    u: Numbers, shape: Numbers, rate: Numbers, prior: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """As `Slab.draw`, from a gamma law under a gamma prior."""
    value = np.maximum(special.gammaincinv(shape, u), 1e-100) / rate
    return value, gamma_ratio(value, shape, rate, prior)


def gamma_ratio(value: np.ndarray, shape: Numbers, rate: Numbers, prior: np.ndarray) -> np.ndarray:
    def log_density(shape: Numbers, rate: Numbers) -> np.ndarray:
        return shape * np.log(rate * value) - rate * value - special.gammaln(shape)

    return log_density(*prior) - log_density(shape, rate)


class Rows:
    """What each new row would gain from a slot: under any law, with Gaussian weights or none."""

    closed = False  # whether `evaluate` integrates all the weights out
    burn = 4  # sweeps; few, since they follow a cooling and each is costly

    def __init__(self, observed: Observed, given: Parameters, law: Law) -> None:
        X = observed.X
        self.X = np.nan_to_num(X)
        self.seen = ~np.isnan(X)
        self.given = given
        self.law = law
        self.A = given.A.astype(float)
        self.held = np.zeros((len(self.A), len(X)))
        self.predictor = observed.predictor(np.zeros(X.shape) + given.offset)
        # The noise of a probit is 1, and that of a logit 1.8.
        scale = 1.5 if given.dispersion is None else given.dispersion
        self.strength = ((self.A / scale) ** 2).sum(1).max(initial=1)

    def powers(self) -> np.ndarray:
        """Powers of the likelihood, from one at which no feature stands out."""
        span = np.log(max(self.strength / 4, 1))
        return np.exp(np.linspace(-span, 0, 2 + int(self.burn / 2 * span)))

    def _log_likelihood(self, predictor: np.ndarray) -> np.ndarray:
        return np.where(self.seen, self.law.log_prob(self.X, predictor, self.given), 0).sum(1)

    def along(self, feature: np.ndarray, predictor: np.ndarray) -> np.ndarray:
        """The rows' log likelihoods, with their slopes and curvatures in a feature's weight."""
        step = 0.05 / self.strength**0.5
        below, at, above = (self._log_likelihood(predictor + x * feature) for x in (-step, 0, step))
        return np.array([at, (above - below) / (2 * step), (2 * at - below - above) / step**2])

    def row_factors(self) -> np.ndarray | None:
        """(rows, 1), as last drawn, if rows have them."""
        return None

    def settle(self) -> None:
        """End the cooling."""

    def begin(self, u: float, power: float) -> Numbers:
        """Start a sweep. If rows have factors, draw them, and return as `Slab.draw` does."""
        return 0.0

    def slab(self, k: int, power: float) -> Slab:
        without = self.predictor - np.outer(self.held[k], self.A[k])
        zero = self._log_likelihood(without)

        if self.given.V_prior is None:
            return Slab(power * (self._log_likelihood(without + self.A[k]) - zero))
        # Two Newton steps find a Normal to stand in for the weight's law.
        loc, scale = self.given.V_prior.astype(float)
        mode = np.where(self.held[k] == 0, loc, self.held[k])
        for _ in range(2):
            predictor = without + np.outer(mode, self.A[k])
            at, slope, curvature = power * self.along(self.A[k], predictor)
            precision = np.maximum(curvature, 0) + scale**-2
            slope -= (mode - loc) / scale**2
            peak = at - power * zero - ((mode - loc) / scale) ** 2 / 2 + slope**2 / (2 * precision)
            mode = mode + slope / precision
        narrowing = np.log(precision * scale**2) / 2

        def draw(u: Numbers) -> tuple[np.ndarray, np.ndarray]:
            weight = mode + special.ndtri(u) / np.sqrt(precision)
            return weight, (special.ndtri(u) ** 2 - ((weight - loc) / scale) ** 2) / 2 - narrowing

        return Slab(peak - narrowing, mode, draw)

    def set(self, k: int, held: np.ndarray) -> None:
        self.predictor += np.outer(held - self.held[k], self.A[k])
        self.held[k] = held

    def evaluate(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's log likelihood, and its weights."""
        return self._log_likelihood(self.predictor), self.held
