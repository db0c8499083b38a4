import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from numpyro_ibp.core import rng

SEEDS = [rng.split(jax.random.key(i))[1] for i in range(3)]


@pytest.mark.parametrize(
    ("draw", "law"),
    [(rng.uniform, stats.uniform), (rng.normal, stats.norm), (rng.logistic, stats.logistic)],
)
def test_draws_follow_their_law_into_both_tails(draw, law):
    x = np.asarray(draw(SEEDS[0], (4_000_000,)), float)
    assert np.isfinite(x).all()
    assert stats.kstest(x, law.cdf).pvalue > 1e-3
    for rare in (x < law.ppf(2e-5), x > law.isf(2e-5)):
        assert stats.binomtest(int(rare.sum()), len(x), 2e-5).pvalue > 1e-3


@pytest.mark.parametrize("a", [0.001, 0.3, 1.0, 7.5, 1e6])
def test_log_gamma(a):
    x = np.asarray(rng.log_gamma(SEEDS[1], jnp.full(100_000, a)), float)
    assert stats.kstest(x, stats.loggamma(a).cdf).pvalue > 1e-3


def assert_independent(*uniforms):
    bins = [(np.asarray(u) * 16).astype(int).ravel() for u in uniforms]
    cells = np.ravel_multi_index(bins, (16,) * len(bins))
    assert stats.chisquare(np.bincount(cells, minlength=16 ** len(bins))).pvalue > 1e-4


@pytest.mark.parametrize("lag", [1, 2, 32, 2**16])
def test_neighbouring_positions_are_independent(lag):
    u = np.asarray(rng.uniform(SEEDS[0], (16 * 2**16 // lag, 4, lag)))
    assert_independent(*u.swapaxes(0, 1))


def test_folded_streams_are_independent():
    assert_independent(*(rng.uniform(rng.fold(SEEDS[2], i), (10**6,)) for i in range(4)))
    scalars = jax.vmap(lambda i: rng.uniform(rng.fold(SEEDS[2], i)))(jnp.arange(3 * 10**6))
    assert_independent(*scalars.reshape(-1, 3).T)


def test_nested_folds_never_meet():
    """Every path of up to three folds, and so every order and sum of the same indices."""
    index, levels = jnp.arange(100), [SEEDS[0][None]]
    for _ in range(3):
        children = jax.vmap(lambda seed: jax.vmap(lambda i: rng.fold(seed, i))(index))(levels[-1])
        levels.append(children.reshape(-1, 2))
    words = np.concatenate(levels).view(np.uint64)
    assert len(np.unique(words)) == len(words)
    draws = jax.vmap(rng.uniform)(levels[3]).reshape(100, 100, 100)
    i, j = np.triu_indices(100, 1)
    assert_independent(draws[i, j], draws[j, i])


def test_a_stream_has_as_many_independent_seeds_as_are_asked_for():
    seeds = rng.stream(SEEDS[1])
    assert_independent(*(rng.uniform(next(seeds), (10**6,)) for _ in range(4)))


def test_categorical():
    p = np.array([0.1, 0.6, 0.0, 0.3])
    picks = rng.categorical(SEEDS[0], jnp.broadcast_to(jnp.log(p), (100_000, 4)))
    counts = np.bincount(picks, minlength=4)
    assert counts[2] == 0
    assert stats.chisquare(counts[p > 0], p[p > 0] * len(picks)).pvalue > 1e-3
