"""Bad arguments get a clear error, whatever `validate_args` says."""

from functools import partial

import jax
import numpy as np
import pytest

import numpyro_ibp as ibp
from numpyro_ibp.core.checks import check_count, check_positive

SIZES = {"num_rows": 4, "truncation": 3, "validate_args": False}
IBP, FINITE = partial(ibp.IBP, **SIZES), partial(ibp.FiniteIBP, **SIZES)
BETA_PROCESS = partial(ibp.BetaProcess, truncation=3, as_logits=True, validate_args=False)
BERNOULLI = partial(ibp.BernoulliProcess, num_rows=4, validate_args=False)
WITH_ALPHA = [
    IBP,
    FINITE,
    BETA_PROCESS,
    partial(ibp.StickBreakingIBP, **SIZES),
    partial(ibp.StickBreaking, truncation=3, validate_args=False),
    partial(ibp.expected_num_features, num_rows=4),
    partial(ibp.choose_truncation, num_rows=4),
    partial(ibp.sample_buffet, None, num_rows=4),
    partial(ibp.predict_next_row, np.eye(2)),
    partial(ibp.left_ordered_log_prob, np.eye(2)),
]


@pytest.mark.parametrize("alpha", [0, -1.0, np.inf, np.nan, [1.0, -2.0]])
def test_bad_alpha(alpha):
    for build in WITH_ALPHA:
        with pytest.raises(ValueError, match="alpha must be positive and finite"):
            build(alpha)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (partial(IBP, 1.0, 0.0), ValueError, "beta must be positive"),
        (partial(IBP, 1.0, np.inf), ValueError, "beta must be positive and finite"),
        (partial(IBP, 1.0, -0.5, discount=0.5), ValueError, "greater than -discount, but got -0.5"),
        (partial(IBP, 1.0, discount=1.0), ValueError, r"discount must be in \[0, 1\)"),
        (partial(IBP, 1.0, discount=-0.1), ValueError, r"discount must be in \[0, 1\)"),
        (partial(IBP, 1.0, discount=np.nan), ValueError, r"discount must be in \[0, 1\)"),
        (partial(IBP, "1"), TypeError, "alpha must be a real number"),
        (partial(IBP, None), TypeError, "alpha must be a real number"),
        (partial(IBP, [1.0, 2.0], [1.0, 2.0, 3.0]), ValueError, "must broadcast"),
        (partial(IBP, 1.0, num_rows=0), ValueError, "num_rows must be at least 1"),
        (partial(IBP, 1.0, num_rows=2.0), TypeError, "num_rows must be an integer"),
        (partial(IBP, 1.0, truncation=0), ValueError, "truncation must be at least 1"),
        (partial(IBP, 1.0, truncation=True), TypeError, "truncation must be an integer"),
        (partial(FINITE, 1.0, truncation=None), TypeError, "truncation must be an integer"),
        (partial(FINITE, 1.0, -1.0), ValueError, "beta must be positive"),
        (partial(BETA_PROCESS, 1.0, 0.0), ValueError, "beta must be positive"),
        (partial(BETA_PROCESS, 1.0, truncation=0), ValueError, "truncation must be at least 1"),
        (BERNOULLI, ValueError, "exactly one of probs and logits"),
        (partial(BERNOULLI, [0.5], logits=[0.0]), ValueError, "exactly one of probs and logits"),
        (partial(BERNOULLI, 0.5), ValueError, "probs must have shape"),
        (partial(BERNOULLI, [0.5, 1.5]), ValueError, r"probs must be in \[0, 1\], but got 1.5"),
        (partial(BERNOULLI, logits=[np.nan]), ValueError, "logits must be in"),
    ],
)
def test_bad_arguments_are_caught_even_while_tracing(build, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: build())


def test_traced_parameters_need_a_truncation():
    with pytest.raises(ValueError, match=r"Pass a fixed one, such as truncation="):
        jax.eval_shape(lambda alpha: ibp.IBP(alpha, num_rows=4), 1.0)


def test_tracers_pass_as_parameters_but_not_as_sizes():
    assert jax.jit(lambda x: check_positive("x", x) or x)(-1.0) == -1
    with pytest.raises(TypeError, match="n sets an array's shape"):
        jax.eval_shape(partial(check_count, "n"), 3)
    assert type(check_count("n", np.int64(0), minimum=0)) is int


def test_a_missing_key():
    with pytest.raises(ValueError, match="key is None"):
        IBP(1.0).sample(None)
