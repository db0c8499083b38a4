"""The paths of two slots at a time, under known features that overlap."""

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_ibp import MarkovIBP
from numpyro_ibp.core import rng
from numpyro_ibp.likelihoods import weighted
from numpyro_ibp.likelihoods.cells import Grid
from numpyro_ibp.samplers import pairs, slots
from tests.monte_carlo import MAX_Z, worst_matrix_z
from tests.oracles import all_matrices, matrix_index

A = jnp.array([[1.0, 0.4], [0.8, 0.7], [-0.3, 0.9]])
X = jnp.array([[1.1, 0.6], [1.7, 1.0], [0.7, 1.2]])
PRIOR = MarkovIBP(2.0, stay_on=2.0, num_rows=3, truncation=3)


def worst_z():
    def step(Z, key):
        odds = PRIOR.slot_odds(key, PRIOR.count(Z.T))
        seeds = rng.stream(rng.seed_of(jax.random.fold_in(key, 1)))
        opened = slots.open_slots(next(seeds), Z.sum(1), odds, 3)
        cells = pairs.gaussian_cells(Grid(X, None, 0), X - Z.T @ A, A, (jnp.ones(()), jnp.ones(1)))
        Z = pairs.sweep(next(seeds), cells, Z, Z.sum(1), odds, opened)[1]
        return Z, matrix_index(1 * Z.T)

    def chain(keys):
        return jax.lax.scan(step, jnp.ones((3, 3), bool), keys)[1][300:]

    indices = jax.jit(jax.vmap(chain))(jax.random.split(jax.random.key(0), (24, 4000)))
    matrices = all_matrices(3, 3)
    log_posterior = PRIOR.log_prob(matrices) - ((X - matrices @ A) ** 2).sum((1, 2)) / 2
    return worst_matrix_z(np.asarray(indices), np.asarray(log_posterior, float), matrices)


def test_they_match_the_enumerated_posterior_unless_the_overlap_is_ignored(monkeypatch):
    assert worst_z() < MAX_Z
    right = weighted.moments

    def wrong(*args):
        slopes, overlaps = right(*args)
        return slopes, overlaps.at[1].set(0)

    monkeypatch.setattr(weighted, "moments", wrong)
    assert worst_z() > MAX_Z
