"""R-hat and the effective sample sizes against ArviZ's."""

import arviz
import numpy as np
import pytest
from scipy import signal

from numpyro_ibp.results.mixing import mixing

NOISE = np.random.default_rng(0).standard_normal((4, 501))
TRACES = {
    "independent": NOISE,
    "correlated": signal.lfilter([1], [1, -0.8], NOISE),
    "heavy tails": NOISE / NOISE[::-1, ::-1] + np.arange(4)[:, None] / 3,
    "one chain stuck near the centre": NOISE * np.array([[1], [1], [1], [1e-6]]),
    "antithetic": signal.lfilter([1], [1, 0.95], NOISE),
    "counts": np.round(3 * NOISE).astype(int),
}


def test_draws_that_alternate_have_a_size():
    x = NOISE / 100 + (-1.0) ** np.arange(501)
    assert mixing("x", x)[1] == pytest.approx(float(arviz.ess(x, method="bulk")), rel=0.15)


@pytest.mark.parametrize("name", TRACES)
def test_against_arviz(name):
    r_hat, bulk, tail = mixing("x", x := TRACES[name])
    assert r_hat == pytest.approx(float(arviz.rhat(x)), rel=1e-3)
    assert bulk == pytest.approx(float(arviz.ess(x, method="bulk")), rel=0.1)
    assert tail == pytest.approx(float(arviz.ess(x, method="tail", prob=(0.05, 0.95))), rel=0.1)
