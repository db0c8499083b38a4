"""The moves on whole features, with only births and deaths to help them."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_ibp import IBPGibbs
from numpyro_ibp.core import rng
from numpyro_ibp.core.shard import Shard
from numpyro_ibp.families.gaussian import Gaussian
from numpyro_ibp.likelihoods import gaussian
from numpyro_ibp.likelihoods.gaussian import Factors, Scales
from numpyro_ibp.process import odds as slot_odds
from numpyro_ibp.samplers import gaussian_gibbs, shear, split_merge
from tests import cases
from tests.infer.test_tuned_exact import COMPLETE, MISSING, enumeration_z, joint_z
from tests.monte_carlo import MAX_Z

slow = pytest.mark.slow


class MovesAlone(Gaussian):
    def sweep(self, seed, data, parts, given):
        plain, (odds, shard) = data.data, (given.odds, given.shard)
        factors, scales, seeds = data.factors(parts), data.scales(given), rng.stream(seed)
        errors = shard.real((gaussian.residual(plain, factors) ** 2).sum(1))
        born = gaussian_gibbs.births_and_deaths(
            next(seeds), plain, factors, errors, scales, odds, shard
        )
        factors, counts, error = split_merge.step(next(seeds), plain, born, scales, odds, shard, 3)
        return data.parts(parts, factors), counts, (error, shard.sum(plain.row_cells.sum()))


class OnTwoShards(MovesAlone):
    """Three rows as two and one, with `vmap` standing in for the devices."""

    def sweep(self, seed, data, parts, given):
        seen, alone = data.data.observed, super().sweep
        X = jnp.where(True if seen is None else seen > 0, data.data.X + data.data.center, jnp.nan)

        def own(X, Z, size):
            plain = gaussian.prepare(X, complete=seen is None, centered=False)
            part = given._replace(shard=Shard(3, "rows", size))
            return alone(seed, data._replace(data=plain), parts._replace(Z=Z), part)

        X, Z = (
            jnp.pad(x, ((0, 1), (0, 0)), constant_values=padding).reshape(2, 2, -1)
            for x, padding in ((X, jnp.nan), (parts.Z, 0))
        )
        both = jax.vmap(own, axis_name="rows")(X, Z, jnp.array([2, 1]))
        parts, counts, summary = jax.tree.map(lambda x: x[0], both)
        return parts._replace(Z=both[0].Z.reshape(4, -1)[:3]), counts, summary


class Moves(IBPGibbs):
    family = MovesAlone()

    def _choose(self, program):
        return replace(super()._choose(program), family=self.family)


@pytest.mark.parametrize(
    ("prior", "X", "offset"),
    [
        ("three", MISSING, True),
        pytest.param("one", COMPLETE, False, marks=slow),
        pytest.param("finite", COMPLETE, True, marks=slow),
        pytest.param("sticks", MISSING, False, marks=slow),
        pytest.param("given", COMPLETE, True, marks=slow),
    ],
)
def test_matches_the_enumerated_posterior(prior, X, offset):
    assert enumeration_z(prior, X, offset, Moves) < MAX_Z


@slow
@pytest.mark.parametrize("X", [COMPLETE, MISSING])
def test_matches_it_on_padded_shards(X, monkeypatch):
    monkeypatch.setattr(Moves, "family", OnTwoShards())
    assert enumeration_z("one", X, True, Moves) < MAX_Z


@slow
def test_enumeration_catches_a_wrong_chance_of_the_pair(monkeypatch):
    right = split_merge._pair_weights
    monkeypatch.setattr(
        split_merge, "_pair_weights", lambda kind, *rest: right(kind, *rest) * (1 + 0.2 * kind)
    )
    assert enumeration_z("one", COMPLETE, False, Moves) > MAX_Z


@slow
@pytest.mark.parametrize(("prior", "missing"), [("three_parameter", False), ("finite", True)])
def test_joint_distribution(prior, missing):
    assert joint_z(prior, missing, rows=7, truncation=5, sampler=Moves) < MAX_Z


CASE = cases.flat(0, rows=300, columns=30, features=3, share=0.3)
a, b, c = CASE.Z.T
c = c & ~b  # so that b | c and c, with a difference for the second feature, fit equally well
PLANTED = np.array([a, b, c])
DATA = CASE.X + (1.0 * PLANTED.T - CASE.Z) @ CASE.A
RATE = split_merge.default_rate(DATA.size)
HALF = np.arange(300) % 2 == 0
TRAPS = {"merged": [a | b, c], "split": [a & HALF, a & ~HALF, b, c], "mixed": [a, b | c, c]}


@jax.jit
def _run(key, Z, rate):
    data, shard = gaussian.prepare(jnp.asarray(DATA), complete=True, centered=False), Shard(300)
    scales = Scales(jnp.array(cases.NOISE), jnp.array(1.0), None, jnp.zeros(30))

    def sweep(state, i):
        seeds = rng.stream(rng.fold(rng.split(key)[1], i))
        odds = slot_odds.ibp(next(seeds), state[1], 300, 0.01, 1.0, 0.0)
        state = shear.step(next(seeds), data, state[:2], scales, odds.logits, shard, rate)
        state = gaussian_gibbs.step(next(seeds), data, *state, scales, odds, shard)
        return split_merge.step(next(seeds), data, state, scales, odds, shard, rate), None

    start = Factors(Z, jnp.zeros((4, 30)), jnp.zeros(30)), Z.sum(0), jnp.zeros(())
    return jax.lax.scan(sweep, start, jnp.arange(300))[0][0].Z


def escapes(trap, rate, seeds=10):
    """From how many of the seeds a chain reaches exactly the three planted features."""
    start = np.zeros((300, 4), np.float32)
    start[:, : len(TRAPS[trap])] = np.transpose(TRAPS[trap])
    ends = [np.asarray(_run(jax.random.key(seed), start, rate)) for seed in range(seeds)]
    return sum(
        (Z.sum(0) > 1).sum() == 3 and ((Z.T[:, None] != PLANTED).sum(2).min(0) < 5).all()
        for Z in ends
    )


@slow
@pytest.mark.parametrize("trap", TRAPS)
def test_the_moves_free_a_chain_that_gibbs_leaves_trapped(trap):
    without, with_moves = escapes(trap, 0.0), escapes(trap, RATE)
    print(trap, without, with_moves)
    assert with_moves > without
    assert with_moves >= 8
