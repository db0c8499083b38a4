import warnings

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import sparse
from sklearn.datasets import load_digits

from numpyro_ibp import IBP, BernoulliProcess, BetaProcess, fit
from numpyro_ibp.fitting import exact
from tests import cases
from tests.fits import quiet

BLOCKS = cases.blocks(0)


def run(X, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return fit(X, progress_bar=False, **options)


def solved(case, result, factor=1):
    return (
        case.found(result.features / factor).all()
        and abs(result.num_features - len(case.A)) <= 1
        and result.noise_scale / factor == pytest.approx(cases.NOISE, rel=0.05)
    )


@pytest.mark.parametrize(("factor", "shift"), [(1, 0), (1e3, 0), (1e-3, 0), (1, 1e3), (1e200, 0)])
def test_blocks_in_any_units(factor, shift):
    result = run(BLOCKS.X * factor + shift)
    assert solved(BLOCKS, result, factor)
    truth = BLOCKS.Z @ BLOCKS.A
    for fitted in (result.impute(), result.assignments @ result.features + result.offset):
        assert np.sqrt((((fitted - shift) / factor - truth) ** 2).mean()) < 0.15
    assert (result.assignments.mean(0) <= 0.5).all()


@pytest.mark.slow
@pytest.mark.parametrize("make", [cases.flat, cases.positive, cases.buffet])
def test_planted_features(make):
    case = make(100)
    result = run(case.X)
    assert solved(case, result)
    assert result.assignments.shape == (len(case.X), result.num_features)


@pytest.mark.slow
@pytest.mark.parametrize("make", [cases.blocks, cases.flat, cases.positive, cases.buffet])
def test_planted_features_over_seeds(make):
    def succeeds(seed):
        try:
            return solved(make(seed), run(make(seed).X, seed=seed))
        except UserWarning:
            return False

    assert sum(map(succeeds, range(10, 20))) >= 9


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The truncation binds")
def test_digits():
    X = load_digits().data
    seen, hidden = cases.hide(X)
    assert np.sqrt(((fit(seen, progress_bar=False).impute() - X)[hidden] ** 2).mean()) <= 2.65


def test_pure_noise_has_no_features():
    with pytest.warns(UserWarning, match="collapsed to no features"):
        result = fit(np.random.default_rng(0).standard_normal(BLOCKS.X.shape), progress_bar=False)
    assert result.features.shape == (0, 36)
    assert result.assignments.shape == (100, 0)
    assert result.noise_scale == pytest.approx(1, rel=0.05)


def test_missing_cells_rows_and_columns():
    X, hidden = cases.hide(BLOCKS.X)
    X[3], X[:, 5] = np.nan, np.nan
    original, masked = X.copy(), np.ma.masked_array(np.nan_to_num(X, nan=np.inf), np.isnan(X))
    with pytest.warns(UserWarning, match=r"columns \[5\] of X have no observed cell") as caught:
        result, masked = (fit(each, progress_bar=False) for each in (X, masked))
    assert len(caught) == 2
    np.testing.assert_array_equal(X, original)
    assert result.num_features == 4
    assert np.isfinite(result.impute()).all()
    hidden[3], hidden[:, 5] = False, False
    assert np.sqrt(((result.impute() - BLOCKS.Z @ BLOCKS.A)[hidden] ** 2).mean()) < 0.2
    np.testing.assert_array_equal(masked.impute(), result.impute())


def own_weights(num_rows, truncation):
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 1.0))
    logits = numpyro.sample("weights", BetaProcess(alpha, truncation=truncation, as_logits=True))
    return BernoulliProcess(logits=logits, num_rows=num_rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    "prior",
    [
        "two_parameter",
        "stick_breaking",
        "finite",
        own_weights,
        lambda rows, slots: IBP(1.0, discount=0.2, num_rows=rows, truncation=slots),
    ],
)
def test_every_prior(prior):
    assert solved(BLOCKS, run(BLOCKS.X, prior=prior, num_chains=2))


@pytest.mark.slow
@pytest.mark.parametrize("num_warmup", [0, 100])
def test_the_truncation_grows_until_it_does_not_bind(monkeypatch, num_warmup):
    monkeypatch.setattr(exact, "slots_for", lambda features: 5)
    result = run(BLOCKS.X, num_warmup=num_warmup)
    assert result.truncation > 5
    assert solved(BLOCKS, result)


@pytest.mark.parametrize("argument", ["truncation", "max_truncation"])
def test_a_truncation_that_binds_warns(argument):
    with pytest.warns(UserWarning) as caught:
        assert fit(BLOCKS.X, progress_bar=False, **{argument: 3}).truncation == 3
    assert f"Raise {argument}" in str(caught[0].message)


def test_data_without_noise():
    X = BLOCKS.Z @ BLOCKS.A
    with pytest.warns(UserWarning, match="upper bound"):
        result = fit(X, "gaussian", progress_bar=False)
    assert result.num_features == 4
    np.testing.assert_allclose(result.impute(), X, atol=1e-4)
    with pytest.warns(UserWarning, match="upper bound"):
        assert fit(np.full(X.shape, 0.1), progress_bar=False).num_features == 0


def test_the_seed_alone_decides_the_result(capsys):
    first = fit(BLOCKS.X, seed=1)
    assert "sampling" in capsys.readouterr().err
    for same in (BLOCKS.X.tolist(), sparse.csr_array(BLOCKS.X), np.asfortranarray(BLOCKS.X)):
        np.testing.assert_array_equal(run(same, seed=1).impute(), first.impute())
    assert not np.array_equal(run(BLOCKS.X, seed=2).impute(), first.impute())


@pytest.mark.slow
def test_float64():
    with jax.enable_x64():
        assert solved(BLOCKS, run(BLOCKS.X))


@pytest.mark.slow
def test_one_row():
    assert quiet([[1.0, 2.0]], num_chains=1, num_samples=1).impute().shape == (1, 2)


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (np.ones(5), {}, "X must be a 2-D matrix"),
        (np.ones((0, 3)), {}, "X is empty"),
        ([[1.0, 2.0], [3.0, -np.inf]], {}, "infinite in row 1, column 1"),
        (np.full((2, 2), np.nan), {}, "nothing to fit"),
        ([["a", "b"]], {"model": "gaussian"}, "real numbers"),
        ([[1.0], [1.0, 2.0]], {}, "rectangular"),
        (np.ones((2, 2)) * 1j, {}, "real numbers"),
        (BLOCKS.X, {"model": "normal"}, "model must be one of"),
        (BLOCKS.X, {"method": "magic"}, "method must be one of"),
        (BLOCKS.X, {"prior": "IBP"}, "prior must be one of"),
        (BLOCKS.X, {"prior": IBP}, "prior must be one of"),
        (BLOCKS.X, {"prior": lambda n, k: IBP(1.0, num_rows=n, truncation=3)}, "must return"),
        (BLOCKS.X, {"prior": lambda n, k: IBP(0.0, num_rows=n, truncation=k)}, "alpha must be"),
        (BLOCKS.X, {"truncation": 0}, "truncation must be at least 1"),
        (BLOCKS.X, {"num_samples": 2.5}, "num_samples must be an integer"),
    ],
)
def test_bad_input_is_refused_before_anything_is_compiled(X, options, message, caplog):
    jax.clear_caches()
    with jax.log_compiles(), pytest.raises((TypeError, ValueError), match=message):
        run(X, **options)
    assert "Compiling" not in caplog.text
