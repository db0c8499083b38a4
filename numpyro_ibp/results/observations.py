"""The law of a cell given its predictor, in NumPy. `values` are a draw's."""

from typing import Any

import numpy as np
from scipy import special

Values = dict[str, Any]


class Observation:
    """A likelihood of which only the centre is known."""

    linear = True  # whether the mean is the predictor

    def mean(self, predictor: np.ndarray) -> np.ndarray:
        return predictor

    def _refuse(self) -> Any:
        raise ValueError(
            "This needs the likelihood's law, which Fit knows for the factor likelihoods, Normal, "
            "StudentT, Poisson and Bernoulli(logits=...), with one scale for each column at most. "
            "Use NumPyro's Predictive and log_likelihood on the draws."
        )

    def variance(self, predictor: np.ndarray, values: Values) -> Any:
        return self._refuse()

    def log_prob(self, x: np.ndarray, predictor: np.ndarray, values: Values) -> np.ndarray:
        return self._refuse()

    def sample(self, rng: np.random.Generator, predictor: np.ndarray, values: Values) -> np.ndarray:
        return self._refuse()


class Normal(Observation):
    def variance(self, predictor: np.ndarray, values: Values) -> Any:
        return values["spread"] ** 2

    def log_prob(self, x: np.ndarray, predictor: np.ndarray, values: Values) -> np.ndarray:
        scale = values["spread"]
        return -(((x - predictor) / scale) ** 2) / 2 - np.log(np.sqrt(2 * np.pi) * scale)

    def sample(self, rng: np.random.Generator, predictor: np.ndarray, values: Values) -> np.ndarray:
        return predictor + values["spread"] * rng.standard_normal(predictor.shape)


class StudentT(Observation):
    def variance(self, predictor: np.ndarray, values: Values) -> Any:
        df = values["df"]
        return np.where(df > 2, values["spread"] ** 2 * df / np.maximum(df - 2, 1e-30), np.inf)

    def log_prob(self, x: np.ndarray, predictor: np.ndarray, values: Values) -> np.ndarray:
        df, scale = values["df"], values["spread"]
        tail = np.log1p(((x - predictor) / scale) ** 2 / df)
        return -special.betaln(df / 2, 0.5) - np.log(np.sqrt(df) * scale) - (df + 1) / 2 * tail

    def sample(self, rng: np.random.Generator, predictor: np.ndarray, values: Values) -> np.ndarray:
        return predictor + values["spread"] * rng.standard_t(values["df"], predictor.shape)


class Bernoulli(Observation):
    linear = False

    def __init__(self, link: Any, log_link: Any) -> None:
        self._link, self._log_link = link, log_link

    def mean(self, predictor: np.ndarray) -> np.ndarray:
        return self._link(np.asarray(predictor, float))

    def variance(self, predictor: np.ndarray, values: Values) -> Any:
        return self.mean(predictor) * self.mean(-predictor)

    def log_prob(self, x: np.ndarray, predictor: np.ndarray, values: Values) -> np.ndarray:
        return self._log_link((2 * x - 1) * predictor)

    def sample(self, rng: np.random.Generator, predictor: np.ndarray, values: Values) -> np.ndarray:
        return 1.0 * (rng.random(predictor.shape) < self.mean(predictor))


class Counts(Observation):
    """Poisson, or negative binomial where the draw has a spread."""

    def zero_slope(self, values: Values) -> Any:
        return np.log1p(values["spread"]) / values["spread"] if "spread" in values else 1.0

    def variance(self, predictor: np.ndarray, values: Values) -> Any:
        return predictor * (1 + values.get("spread", 0))

    def log_prob(self, x: np.ndarray, predictor: np.ndarray, values: Values) -> np.ndarray:
        rate = np.maximum(np.asarray(predictor, float), 1e-300)
        if "spread" not in values:
            return special.xlogy(x, rate) - rate - special.gammaln(x + 1)
        spread = float(values["spread"])
        ways = -np.log(x + rate / spread) - special.betaln(rate / spread, x + 1)
        return ways - x * np.log1p(1 / spread) - self.zero_slope(values) * rate

    def sample(self, rng: np.random.Generator, predictor: np.ndarray, values: Values) -> np.ndarray:
        rate = np.maximum(predictor, 0)
        if "spread" in values:
            rate = rng.gamma(rate / values["spread"], values["spread"])
        return 1.0 * rng.poisson(rate)


OBSERVATIONS = {
    "normal": Normal(),
    "student_t": StudentT(),
    "probit": Bernoulli(special.ndtr, special.log_ndtr),
    "logistic": Bernoulli(special.expit, special.log_expit),
    "poisson": Counts(),
    "unknown": Observation(),
}
