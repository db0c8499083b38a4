import jax.numpy as jnp
import numpy as np
from scipy import sparse

from numpyro_ibp.likelihoods import cells, weighted


def test_the_product_over_held_slots_is_the_whole_product():
    rng = np.random.default_rng(0)
    held = rng.normal(size=(7, 30)) * (rng.random((7, 30)) < 0.3)
    held[:, 0], held[:, 1], features = 0, 1, rng.normal(size=(7, 50))
    X = sparse.csr_array((held.T @ features) * (rng.random((30, 50)) < 0.25))
    side = cells.from_sparse(X).rows
    found = side.held_product(jnp.asarray(held), jnp.asarray(features))
    np.testing.assert_allclose(found * side.stored, side.values, atol=1e-5)


def test_slots_in_blocks_give_what_slots_one_by_one_give():
    """The joint-distribution tests have too few slots for a whole block."""
    rng = np.random.default_rng(0)
    seen, wanted = rng.random((30, 20)) < 0.7, np.arange(24) % 3 > 0
    own, other, R = (rng.normal(size=shape) for shape in ((24, 30), (24, 20), (30, 20)))
    by_row, by_column = rng.uniform(0.5, 2, 30), rng.uniform(0.5, 2, 20)

    def draw(_, k, slope, curvature):
        return None, (slope / (1 + curvature), None)

    for mask, axis in ((1.0 * seen, 0), (1.0 * seen, 1), (None, 0), (None, 1)):
        M, expected = np.ones(R.shape) if mask is None else mask, own.copy()
        left = R * M
        for k in np.flatnonzero(wanted):
            left += M * np.outer(expected[k], other[k])
            slope, curvature = (x @ (other[k] * by_column) * by_row for x in (left, M * other[k]))
            expected[k] = slope / (1 + curvature)
            left -= M * np.outer(expected[k], other[k])
        first, stored = (jnp.asarray(x.T if axis else x) for x in (R * M, M))
        side = cells.Grid(first, None if mask is None else stored, axis)
        *factors, a, b, marks = map(jnp.asarray, (own, other, by_row, by_column, wanted))
        rest, _, (new, _) = weighted.scan(side, first, *factors, (a, b), draw, wanted=marks)
        np.testing.assert_allclose(new, expected, atol=1e-4)
        np.testing.assert_allclose(rest.T if axis else rest, left, atol=1e-4)
