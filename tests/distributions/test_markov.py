"""`MarkovIBP` against the finite model, and the draws of paths against enumeration."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from numpyro_ibp import MarkovIBP
from numpyro_ibp.process import filtering
from numpyro_ibp.samplers import paths
from tests.monte_carlo import MAX_Z

LENGTHS = (3, 1)
PRIOR = MarkovIBP(1.3, stay_on=2.0, switch_off=0.7, num_rows=4, truncation=2, sequences=LENGTHS)
MATRICES = np.array(list(itertools.product((0, 1), repeat=8))).reshape(-1, 4, 2)


def finite_model(Z, lengths, alpha, gamma, delta, slots=1e7):
    """Up to a constant: the chance that so many chains show these paths, by their urns."""
    total = 0.0
    for path in filter(np.any, Z.T):
        urns = np.array([[1, alpha / slots], [delta, gamma]])
        for sequence in np.split(path, np.cumsum(lengths)[:-1]):
            for old, new in itertools.pairwise([0, *sequence]):
                total += np.log(urns[old, new] / urns[old].sum())
                urns[old, new] += 1
    used = Z.any(0).sum()
    return total + np.log(special.comb(slots, used) / special.comb(Z.shape[1], used))


def test_the_density_is_the_limit_of_the_finite_model():
    expected = special.log_softmax([finite_model(Z, LENGTHS, 1.3, 2.0, 0.7) for Z in MATRICES])
    np.testing.assert_allclose(PRIOR.log_prob(MATRICES), expected, atol=2e-5)


def test_the_density_keeps_its_digits_at_a_million_rows():
    Z = (np.arange(10**6) % 1000 < 300)[:, None]
    found = MarkovIBP(1.0, num_rows=len(Z), truncation=1).log_prob(Z)
    expected = special.betaln(1000, 699_001 + 1) + special.betaln(299_001, 1001)
    np.testing.assert_allclose(found, expected - np.log(1 + np.log(1e6) + 0.5772157), rtol=1e-5)


def test_draws_have_that_density():
    draws = np.asarray(PRIOR.sample(jax.random.key(0), (100_000,)))
    seen = np.bincount(draws.reshape(-1, 8) @ 2 ** np.arange(8)[::-1], minlength=256)
    expected = special.softmax(np.asarray(PRIOR.log_prob(MATRICES), float)) * len(draws)
    assert stats.chisquare(seen, expected).pvalue > 1e-4


def test_entry_odds_are_ratios_of_the_density():
    densities = np.asarray(PRIOR.log_prob(MATRICES))
    bits = 2 ** np.arange(8)[::-1]
    places = np.arange(256)[:, None]
    expected = densities[places | bits] - densities[places & ~bits]
    found = jax.jit(PRIOR.entry_odds)(MATRICES).reshape(-1, 8)
    np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize("sequences", [[2, 1], [5, -1], [1.5, 2.5], "ab"])
def test_lengths_must_cover_the_rows(sequences):
    with pytest.raises(ValueError, match="sequences must be positive whole lengths"):
        MarkovIBP(1.0, num_rows=4, sequences=sequences)


def every_path(gains, moves, starts):
    states = np.array(list(itertools.product(range(len(moves)), repeat=len(starts))))
    before = np.roll(states, 1, 1) * ~starts
    logs = (gains[states, np.arange(len(starts))] + np.log(moves[before, states])).sum(1)
    return states, special.softmax(logs)


@pytest.mark.parametrize("scan", ["in turn", "at once"])
@pytest.mark.parametrize("size", [2, 4])
def test_paths_are_drawn_from_their_posterior(size, scan, monkeypatch):
    if scan == "at once":
        monkeypatch.setattr(paths, "_filter_in_turn", paths._filter_at_once)
        monkeypatch.setattr(paths, "_follow_in_turn", paths._follow_at_once)
    rng = np.random.default_rng(0)
    starts = np.array([True, False, False, True, False])
    gains = rng.normal(size=(size, 5))
    moves = rng.dirichlet(np.full(size, 2.0), size)
    seeds = rng.integers(2**32, size=(50_000, 2), dtype=np.uint32)
    draw = jax.vmap(lambda x: paths.draw(x, *map(jnp.asarray, (gains, moves, starts))))
    places = np.asarray(jax.jit(draw)(seeds)) @ size ** np.arange(5)[::-1]
    expected = every_path(gains, moves, starts)[1] * len(seeds)
    errors = (np.bincount(places, minlength=len(expected)) - expected) / np.sqrt(expected)
    assert abs(errors[expected > 30]).max() < MAX_Z


def test_smoothing_matches_enumeration():
    gains = np.random.default_rng(0).normal(size=7) * 3
    moves = np.array([[0.9, 0.1], [0.3, 0.7]])
    states, chances = every_path(np.stack([0 * gains, gains]), moves, np.arange(7) == 0)
    on, counts, entropy = filtering.smoothed(gains, moves)
    np.testing.assert_allclose(on, chances @ states)
    np.testing.assert_allclose(counts[1, 1], chances @ (states[:, 1:] * states[:, :-1]).sum(1))
    np.testing.assert_allclose(entropy, stats.entropy(chances))
