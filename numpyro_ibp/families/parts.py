"""`SparseFactors`, whose weights are positive."""

import numpy as np
from numpyro.distributions import Distribution

from numpyro_ibp.core.parts import Parts
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.distributions.factors import SparseFactors
from numpyro_ibp.families import base
from numpyro_ibp.families.law import Numbers, Parameters, Rows, Slab
from numpyro_ibp.families.normal import NormalRows
from numpyro_ibp.families.weighted import Weighted
from numpyro_ibp.likelihoods import truncated
from numpyro_ibp.search import covariates, factorisations
from numpyro_ibp.search.factorisations import Factorisation
from numpyro_ibp.search.start import Outline, Start
from numpyro_ibp.tracing.program import Trace


class PositiveWeights(Weighted):
    run_length = 0.5  # a positive entry costs about twice a normal one
    first_values = (("weight_scale", 0.5), ("loading_share", 0.3))

    def covers(self, fn: Distribution) -> bool:
        return type(fn) is SparseFactors

    def roles(self, trace: Trace, X: str) -> Parts[str]:
        """Only the template builds this likelihood, so its priors need no checks."""
        roles = base.factor_roles(trace, X)
        Y, noise = (base.site_of(trace, x) for x in (trace[X]["fn"].Y, trace[X]["fn"].noise_scale))
        base.require(Y and noise and roles.offset, "the loadings, noise or offset are fixed")
        return roles._replace(Y=Y, dispersion=noise)

    def factorisation(self, outline: Outline) -> Factorisation:
        return factorisations.PARTS if outline.positive else factorisations.SIGNED_PARTS

    def search(self, rng: np.random.Generator, observed: Observed, outline: Outline) -> Start:
        def find(X: np.ndarray) -> Start:
            return factorisations.find_parts(rng, X, self.factorisation(outline), outline.room)

        return covariates.around(find, base.dense(observed), observed.covariates)

    def extend(self, observed: Observed, start: Start) -> Start:
        start = super().extend(observed, start)
        return start._replace(Z=start.held > 0)

    def new_rows(self, observed: Observed, given: Parameters) -> Rows:
        return _Rows(observed, given)

    def draw_weights(
        self, rng: np.random.Generator, prior: np.ndarray, shape: tuple[int, ...]
    ) -> np.ndarray:
        zero = np.zeros(shape)
        return np.asarray(
            truncated.slab(zero, zero, prior[0], prior[1], np).draw(1 - rng.random(shape))
        )

    def weight_moments(self, prior: np.ndarray) -> tuple[float, float]:
        loc, scale = prior
        mean = float(truncated.slab(np.zeros(1), np.zeros(1), loc, scale, np).mean[0])
        return mean, scale**2 + loc * mean


PARTS = PositiveWeights()


class _Rows(NormalRows):
    closed = False

    def slab(self, k: int, power: float) -> Slab:
        slope, curvature = (power * x for x in self.quadratic(k))
        law = truncated.slab(slope, curvature, self.loc, self.scale, np)

        def draw(u: Numbers) -> tuple[np.ndarray, np.ndarray]:
            weight = np.asarray(law.draw(np.atleast_1d(u)))
            return weight, law.gain - weight * (slope - curvature * weight / 2)

        return Slab(np.asarray(law.gain), np.asarray(law.mean), draw)

    def evaluate(self) -> tuple[np.ndarray, np.ndarray]:
        overlaps = np.einsum("knj,jn->kn", self.gram, self.held)
        return self.base + (self.held * (self.slopes - overlaps / 2)).sum(0), self.held
