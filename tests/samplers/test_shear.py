"""From a draw of the model's joint law, shears alone must lead to another draw of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_ibp.core import rng
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.likelihoods import gaussian
from numpyro_ibp.likelihoods.gaussian import Factors, Scales
from numpyro_ibp.samplers import shear
from tests.monte_carlo import MAX_Z, each_key, z_scores

ROWS, COLUMNS, NOISE = 4, 2, 0.9
LOGITS = jnp.array([0.5, -0.5, 0.0, -1.0, -2.0])


def joint_z(missing, feature_scale=1.0, draws=40_000):
    def statistics(X, Z, A):
        R, gram = jnp.nan_to_num(X - Z @ A - 0.3), A[:4] @ A[:4].T
        cosines = gram**2 / jnp.outer(jnp.diag(gram), jnp.diag(gram))
        held = jnp.array([(R**2).sum(), Z[0] @ Z[1], cosines.sum(), Z.sum(0)[:4] @ jnp.diag(gram)])
        return jnp.concatenate([held, Z.sum(0)[:4], jnp.diag(gram)])

    def change(key):
        seeds = rng.stream(rng.split(key)[1])
        Z = 1.0 * (LOGITS + rng.logistic(next(seeds), (ROWS, 5)) > 0)
        A, noise = rng.normal(next(seeds), (5, COLUMNS)), rng.normal(next(seeds), (ROWS, COLUMNS))
        X = Z @ A + 0.3 + NOISE * noise
        X = X.at[1, 0].set(jnp.nan) if missing else X
        data = gaussian.prepare(X, complete=not missing, centered=False)
        scales = Scales(jnp.array(NOISE), jnp.array(feature_scale), None, jnp.zeros(COLUMNS))

        start = Factors(Z, A, jnp.full(COLUMNS, 0.3)), Z.sum(0)
        new, counts = shear.step(next(seeds), data, start, scales, LOGITS, Shard(ROWS), 8)
        found = statistics(X, new.Z, new.A)
        slips = abs(counts - new.Z.sum(0)).sum()
        return found - statistics(X, Z, A), slips, (new.A != A).any()

    changes, slips, moved = each_key(change, jax.random.split(jax.random.key(0), draws))
    assert not slips.any() and moved.mean() > 0.3
    return z_scores(np.asarray(changes, float), 0).max()


@pytest.mark.parametrize("missing", [False, True])
def test_joint_distribution(missing):
    assert joint_z(missing) < MAX_Z


def test_it_catches_a_wrong_prior():
    assert joint_z(False, feature_scale=1.1) > MAX_Z


def test_it_catches_a_choice_of_slots_that_is_not_corrected_for(monkeypatch):
    right = shear._chances
    monkeypatch.setattr(shear, "_chances", lambda *x: (0 * right(*x)[0] + 1, right(*x)[1]))
    assert joint_z(False) > MAX_Z
