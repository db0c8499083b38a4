import numpy as np
import pytest

from numpyro_ibp.fitting import steadiness
from numpyro_ibp.results.draws import Chain
from tests import cases
from tests.fits import quiet


def chains(length=250, **more):
    """Independent draws, with these added to them."""
    rng = np.random.default_rng(0)
    names = "log_likelihood", "num_features", "alpha"
    traces = {name: rng.normal(size=(4, length)) + more.get(name, 0) for name in names}
    return [Chain([], {name: x[c] for name, x in traces.items()}) for c in range(4)]


RISE, MODES = np.linspace(0, 4, 250), np.arange(4)[:, None]


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, True),
        ({"log_likelihood": RISE}, False),
        ({"num_features": -RISE}, False),
        ({"alpha": MODES}, False),
        ({"log_likelihood": MODES}, False),  # they overlap, and may yet mix
        ({"num_features": 10 * MODES, "alpha": MODES}, False),  # spare features may yet be shed
        ({"log_likelihood": 10 * MODES}, True),
        ({"log_likelihood": 10 * MODES, "num_features": RISE}, False),
    ],
)
def test_chains_are_steady_once_they_have_mixed_or_settled_apart(more, expected):
    assert steadiness.steady(chains(**more), planned=500) == expected
    assert steadiness.warm(chains(**more)) == expected


def test_at_least_half_the_draws_are_made_and_enough_effective_ones():
    assert not steadiness.steady(chains(alpha=2 * np.sin(RISE * 3 + MODES)), planned=500)
    assert not steadiness.steady(chains(), planned=600)
    assert not steadiness.steady(chains(150), planned=250)


def test_chains_that_have_settled_apart_need_fewer_draws():
    assert steadiness.steady(chains(100, log_likelihood=10 * MODES), planned=500)
    assert not steadiness.steady(chains(50, log_likelihood=10 * MODES), planned=500)


def test_a_default_fit_ends_early_and_its_checkpoint_holds_the_end(tmp_path):
    X = cases.blocks(0).X
    first, again = (quiet(X, checkpoint=tmp_path / "run", checkpoint_seconds=0) for _ in range(2))
    length = first.traces["alpha"].shape[1]
    assert 250 <= length < 500 and first.diagnostics().ok
    np.testing.assert_array_equal(first.traces["alpha"], again.traces["alpha"])
    assert first.resume(20, progress_bar=False).traces["alpha"].shape == (4, length + 20)
    for given in ({"num_samples": 500}, {"num_warmup": 300}):
        assert quiet(X, **given).traces["alpha"].shape == (4, 500)
