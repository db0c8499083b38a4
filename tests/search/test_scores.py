"""The search that reads the model."""

import jax
import numpy as np
import pytest

from numpyro_ibp.core.compilation import jit_for
from numpyro_ibp.plans.warm_start import warm_start
from numpyro_ibp.search import scores
from numpyro_ibp.tracing.program import Program
from numpyro_ibp.tracing.structure import analyse
from tests import gallery

QUICK = ("covariates", "sparse_loadings")


def searched(name):
    case = gallery.planted(name, 0)
    program = Program(gallery.MODELS[name], case.args, {})
    structure = analyse(program)
    found = jit_for((), lambda key: warm_start(key, program, structure))(jax.random.key(0))
    held = np.asarray(found["Z"] * found.get("V", 1))
    return case.found(held).all() and held.any(0).sum() == case.held.shape[1]


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x in QUICK else pytest.mark.slow) for x in gallery.NAMES]
)
def test_it_finds_just_the_planted_features(name):
    assert searched(name)


def evidence(held, features, lacking=0.0, sides=0.0):
    """Under Gaussian noise of scale 1, in 6 slots."""
    G = np.random.default_rng(0).standard_normal((len(held), 20)) + lacking
    held, features = (np.pad(x, ((0, 0), (0, 6 - x.shape[1]))) for x in (held, features.T))
    gains = held.sum(0) * (features**2).sum(0) / 2 / G.var()
    return scores.Evidence(G, held, features.T, sides * np.ones(20), gains, np.full(6, 40.0))


def proposes(now, wanted):
    pool = scores.propose(np.random.default_rng(0), now, weighted=False)
    found = [x[:, x.any(0)] > 0 for x in pool if not np.isnan(x).any()]
    # A proposal is only a start, whose rows the model then revises.
    alike = [(x[:, :, None] == wanted[:, None]).mean(0) > 0.9 for x in found]
    return any(len(x) == wanted.shape[1] and x.any(0).all() for x in alike)


def test_births_merges_and_splits_are_proposed():
    rng = np.random.default_rng(1)
    Z, A, odd = 1.0 * (rng.random((120, 2)) < 0.3), 3 * rng.normal(size=(2, 20)), np.arange(120) % 2
    assert proposes(evidence(Z[:, :1], A[:1], Z[:, 1:] @ A[1:]), Z)
    cut = np.column_stack([Z[:, 0] * odd, Z[:, 0] * (1 - odd), Z[:, 1]])
    assert proposes(evidence(cut, A[[0, 0, 1]]), Z)
    both, mean = Z.max(1, keepdims=True), (Z @ A)[Z.any(1)].mean(0, keepdims=True)
    assert proposes(evidence(both, mean, Z @ A - both @ mean), Z)
    assert not proposes(evidence(Z, A), Z)  # the present fit needs no second look


def test_a_positive_feature_is_put_on_its_own_side():
    Z = 1.0 * (np.random.default_rng(1).random((120, 1)) < 0.8)
    none = evidence(Z[:, :0], np.zeros((0, 20)), 4 * (Z - Z.mean()), sides=1.0)
    assert proposes(none, Z) and not proposes(none, 1 - Z)
