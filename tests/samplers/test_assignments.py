"""The fast forms of the Gaussian updates against plain ones that use the same noise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_ibp.core import rng
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.likelihoods import gaussian
from numpyro_ibp.samplers import assignments
from tests import cases

SEED = jnp.array([1, 2], jnp.uint32)
CASE = cases.flat(0, rows=2101, columns=60, features=4)


@pytest.mark.parametrize("missing", [0, 0.2])
def test_the_scan_is_the_one_that_visits_each_slot_in_turn(missing):
    X = cases.hide(CASE.X, missing)[0]
    data = gaussian.prepare(jnp.asarray(X), complete=not missing, centered=False)
    logits = jnp.full(6, -1.0)
    A, noise = np.vstack([CASE.A, CASE.A[:2] + 3]), np.asarray(rng.logistic(SEED, (len(X), 6)))

    @jax.jit
    def scan(Z):
        factors = gaussian.Factors(Z, jnp.asarray(A), jnp.full(60, 0.1))
        return assignments.step(SEED, data, factors, Z.sum(0), 0.5, logits, Shard(len(X)))

    # Few rows change and then many. The fifth slot would lose its rows, and the sixth is empty.
    for wrong in (0.005, 0.3):
        Z = np.pad(
            1.0 * (CASE.Z ^ (np.random.default_rng(0).random(CASE.Z.shape) < wrong)),
            [(0, 0), (0, 2)],
        )
        Z[[5, 2100], 4] = 1
        found, errors = scan(Z)
        for k in range(5):
            off, on = (
                np.nansum((X - 0.1 - Z @ A - np.outer(z - Z[:, k], A[k])) ** 2, 1) for z in (0, 1)
            )
            new = 2 * (off - on) + float(logits[k]) + noise[:, k] > 0
            Z[:, k] = new if new.any() else Z[:, k]
        np.testing.assert_array_equal(found, Z)
        np.testing.assert_allclose(errors, np.nansum((X - 0.1 - Z @ A) ** 2, 1), rtol=1e-3)


def test_wide_data_gives_the_same_features_in_pieces(monkeypatch):
    data = gaussian.prepare(jnp.asarray(cases.hide(CASE.X)[0]), complete=False, centered=False)
    factors = gaussian.Factors(jnp.asarray(CASE.Z, float), jnp.asarray(CASE.A), jnp.zeros(60))
    scales = gaussian.Scales(0.5, 1.0, 1.0, jnp.zeros(60))

    def draw():
        return jax.jit(lambda: gaussian.draw_features(SEED, data, factors, scales, Shard(2101)))()

    whole = draw()
    monkeypatch.setattr(gaussian, "_GRAM_ENTRIES", 90)
    np.testing.assert_allclose(draw().A, whole.A, atol=1e-5)
    # A draw and the truth each lie one standard error from the posterior mean.
    assert (whole.A - CASE.A).std() == pytest.approx(0.5 * (2 / (2101 * 0.8 * 0.16)) ** 0.5, 0.15)
