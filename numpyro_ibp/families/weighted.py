"""`GaussianFactors` with Gaussian weights, and `RatingFactors`, whose columns hold features too."""

from functools import partial

import numpy as np
from jax import Array
from numpyro.distributions import Distribution
from scipy import sparse

from numpyro_ibp import search
from numpyro_ibp.core import rng, shrinkage
from numpyro_ibp.core.axes import Matrix, Seed
from numpyro_ibp.core.parts import Parts
from numpyro_ibp.data.containers import as_ratings
from numpyro_ibp.data.observed import Observed
from numpyro_ibp.distributions import GaussianFactors
from numpyro_ibp.distributions.ratings import RatingFactors
from numpyro_ibp.families import base
from numpyro_ibp.families.base import Conditions, Sweep, dense, require, site_of
from numpyro_ibp.families.normal import Errors, NormalNoise
from numpyro_ibp.likelihoods import cells
from numpyro_ibp.likelihoods.cells import Cells
from numpyro_ibp.samplers import weighted_gibbs
from numpyro_ibp.search.births import whitened
from numpyro_ibp.search.covariates import removed
from numpyro_ibp.search.start import Outline, Start
from numpyro_ibp.tracing.program import Trace


class Weighted(NormalNoise[Cells]):
    roomy = True

    def covers(self, fn: Distribution) -> bool:
        return type(fn) is GaussianFactors and fn.weights is not None

    def roles(self, trace: Trace, X: str) -> Parts[str]:
        roles = base.factor_roles(trace, X)
        fn = trace[X]["fn"]
        vectors = [fn.event_shape[1:], (fn.event_shape[0], 1)]
        if roles.offset:
            require(np.shape(fn.offset) in vectors, "the offset is not a row or a column")
            if np.ndim(fn.offset) == 2:
                roles = roles._replace(offset=None, row_offset=roles.offset)
        if not base.is_one_number(fn.noise_scale):
            require(np.shape(fn.noise_scale) in vectors, "the noise is not a row or a column")
            roles = roles._replace(dispersion=site_of(trace, fn.noise_scale))
        return base.normal_roles(trace, roles)

    def _cells(self, observed: Observed) -> Matrix:
        return observed.X if self.keeps_sparse and sparse.issparse(observed.X) else dense(observed)

    def prepare(self, observed: Observed, complete: bool | None = None) -> Cells:
        X = self._cells(observed)
        return cells.from_sparse(X) if sparse.issparse(X) else cells.from_dense(X, complete)

    def search(self, rng: np.random.Generator, observed: Observed, outline: Outline) -> Start:
        find = partial(search.dictionary.find, rng, outline=outline)
        X = self._cells(observed)
        transposed = bool(outline.noise[1:])
        return search.covariates.around(find, X, observed.covariates, transposed)

    def extend(self, observed: Observed, start: Start) -> Start:
        return search.dictionary.extend(
            removed(self._cells(observed), observed.covariates, start), start
        )

    def residuals(self, rng: np.random.Generator, observed: Observed, start: Start) -> Matrix:
        return whitened(removed(self._cells(observed), observed.covariates, start), start)

    def sweep(self, seed: Seed, data: Cells, parts: Parts[Array], given: Conditions) -> Sweep:
        seeds = rng.stream(seed)
        old = given.dispersion
        parts, counts, errors = weighted_gibbs.step(next(seeds), data, parts, given)
        if prior := given.priors.dispersion:
            new = shrinkage.positive(next(seeds), prior, lambda x: self.change(errors, old, x), old)
            parts = parts._replace(dispersion=new)
        return parts, counts, errors

    def summarise(self, data: Cells, parts: Parts[Array], given: Conditions) -> Errors:
        R = data.rows.adopt(weighted_gibbs.residual(data, parts, given.shard))
        return weighted_gibbs.errors(data, R, given.dispersion.shape, given.shard)


class Ratings(Weighted):
    keeps_sparse = True
    absent = np.nan
    every_cell = False
    cell_bytes = (100, 40)
    run_length = 0.5  # an iteration on sparse cells costs several dense ones

    def read(self, name: str, X: Matrix) -> Matrix:
        return as_ratings(name, X)

    def covers(self, fn: Distribution) -> bool:
        return type(fn) is RatingFactors

    def roles(self, trace: Trace, X: str) -> Parts[str]:
        Y, row_offset = (site_of(trace, x) for x in (trace[X]["fn"].Y, trace[X]["fn"].row_offset))
        require(Y and row_offset, f"{X!r} has a part that is not a latent site")
        return base.normal_roles(
            trace, super().roles(trace, X)._replace(Y=Y, row_offset=row_offset)
        )


WEIGHTED = Weighted()
RATINGS = Ratings()
