import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_ibp.process import sticks


@pytest.mark.parametrize("slots", [8, 128])
def test_the_first_sticks_fill_few_slots_however_many_are_empty(slots):
    counts = jnp.zeros(slots, int).at[:3].set(jnp.array([40, 50, 40]))
    weights = np.exp(np.asarray(sticks.init(counts, 100, 1.5), float))
    assert (np.diff(weights) < 0).all()
    np.testing.assert_allclose(weights[:3], [0.5, 0.4, 0.4], rtol=0.05)
    assert 100 * weights[3:].sum() < 1
