import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_ibp.samplers import blocks


@pytest.mark.parametrize("length", [8, 9, 12, 23])
def test_the_blocks_cover_every_row(length, monkeypatch):
    monkeypatch.setattr(blocks, "MOST_ROWS", 8)
    X = jnp.arange(1.0, 3 * length + 1).reshape(length, 3)
    sums, doubles = blocks.row_by_row(lambda X, nothing: (X.sum(1), 2 * X), X, None)
    np.testing.assert_array_equal(sums, X.sum(1))
    np.testing.assert_array_equal(doubles, 2 * X)
