"""Comparing samplers with exact answers, at tolerances set by the Monte Carlo error."""

import jax
import numpy as np
from scipy import stats

# Hundreds of statistics are tested, each of which passes this by chance with probability 7e-6.
MAX_Z = 4.5


def each_key(function, keys):
    """One after another on a CPU. A GPU is fast only if it has them all at once."""
    if jax.default_backend() == "cpu":
        return jax.jit(lambda keys: jax.lax.map(function, keys))(keys)
    return jax.jit(jax.vmap(function))(keys)


def run_chains(kernel, args, record, *, chains, burn, steps, seed=0, init_params=None):
    """`record(z)` at each iteration of independent chains, as (chains, steps, ...)."""
    state = kernel.init(jax.random.key(seed), burn, init_params, args, {})

    def step(state, _):
        state = kernel.sample(state, args, {})
        return state, record(state.z)

    def chain(key):
        # A composite kernel has a key in each block.
        leaves, tree = jax.tree.flatten(state)
        leaves = [
            jax.random.fold_in(key, i) if x.dtype == key.dtype else x for i, x in enumerate(leaves)
        ]
        return jax.lax.scan(step, tree.unflatten(leaves), length=burn + steps)[1]

    keys = jax.random.split(jax.random.key(seed + 1), chains)
    return np.asarray(each_key(chain, keys))[:, burn:]


def z_scores(chain_means, expected):
    """Errors in units of the standard error, which comes from the spread of independent chains."""
    error = chain_means.std(0, ddof=1) / np.sqrt(len(chain_means))
    t = (chain_means.mean(0) - expected) / np.maximum(error, 1e-12)
    return stats.norm.isf(stats.t.sf(abs(t), len(chain_means) - 1))


def worst_joint_z(kernel, state, simulate, statistics, *, chains, steps, burn=0):
    """Alternating the kernel with fresh data must leave the joint law of both unchanged.

    `simulate(key, z)` returns data and all the sites, and draws those that z lacks.
    """

    def chain(key):
        def step(state, key):
            X = simulate(key, state.z)[0]
            state = kernel.sample(state, (X,), {})
            return state, statistics(X, state.z)

        keys = jax.random.split(key, 3)
        start = state._replace(z=simulate(keys[0], {})[1], rng_key=keys[1])
        return jax.lax.scan(step, start, jax.random.split(keys[2], burn + steps))[1][burn:].mean(0)

    means = each_key(chain, jax.random.split(jax.random.key(1), chains))
    keys = jax.random.split(jax.random.key(2), chains * 10)
    reference = each_key(lambda key: statistics(*simulate(key, {})), keys)
    reference = np.asarray(reference, float).reshape(chains, 10, -1).mean(1)
    return z_scores(np.asarray(means, float) - reference, 0).max()


def worst_matrix_z(indices, log_posterior, matrices):
    """The largest z over the likely matrices, the entries, and the law of the feature count."""
    posterior = np.exp(log_posterior - np.max(log_posterior))
    posterior /= posterior.sum()
    used = matrices.any(1).sum(1)
    events = np.column_stack(
        [
            np.eye(len(matrices)),
            matrices.reshape(len(matrices), -1),
            used[:, None] == np.arange(matrices.shape[2] + 1),
        ]
    )
    expected = posterior @ events
    # Rarer events have too few visits in a chain for the spread to be a fair standard error.
    common = np.minimum(expected, 1 - expected) * indices.shape[1] > 10
    assert common.sum() >= 10
    visits = np.stack([np.bincount(chain, minlength=len(matrices)) for chain in indices])
    return z_scores(visits @ events[:, common] / indices.shape[1], expected[common]).max()
