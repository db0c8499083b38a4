"""Correlated factors, and the tables and plots of factor analysis."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from numpyro_ibp import Fit, models
from numpyro_ibp.search.spectral import cosines
from tests import planted
from tests.fits import fitted, quiet

CASE, BETWEEN = planted.survey(0)
TABLE = pd.DataFrame(CASE.X, columns=[f"$item {j}$" for j in range(20)])


@pytest.fixture(scope="module")
def stable():
    return quiet(TABLE, "factor_analysis", num_warmup=100, num_samples=100, num_chains=2).stable()


def test_each_scale_is_a_factor_with_its_correlations(stable):
    alike = cosines(CASE.A, stable.standardised_loadings.to_numpy().T)
    assert stable.num_features == 4 and abs(alike).max(1).min() > 0.97
    turn = np.sign(alike) * (abs(alike) > 0.9)
    found = turn @ stable.factor_correlations.to_numpy() @ turn.T
    np.testing.assert_allclose(found, BETWEEN, atol=0.12)
    # Rounding to six answers loses about a tenth of the common variance.
    np.testing.assert_allclose(stable.communalities, 0.92 * (CASE.A**2).sum(0), atol=0.1)


def test_new_rows_and_the_covariance_allow_for_the_correlations(stable):
    np.testing.assert_allclose(stable.transform(TABLE[:50]), stable.weights[:50], atol=0.25)
    np.testing.assert_allclose(stable.covariance(), TABLE.cov(), atol=0.25)
    drawn = stable.sample_predictive(20, num_rows=500).reshape(-1, 20)
    np.testing.assert_allclose(np.cov(drawn.T), TABLE.cov(), atol=0.3)


def test_the_table_has_each_item_under_its_factor(stable, tmp_path):
    table = stable.loadings()
    shown = table.filter(like="factor").notna().to_numpy()
    assert (shown == np.repeat(np.eye(4, dtype=bool), 5, 0)).all()
    np.testing.assert_allclose(table["communality"], stable.communalities[table.index])
    ax = stable.plot_loadings()
    ax.figure.canvas.draw()
    assert [x.get_text() for x in ax.get_yticklabels()] == list(table.index)
    plt.close(ax.figure)
    stable.save(tmp_path / "fit")
    pd.testing.assert_frame_equal(Fit.load(tmp_path / "fit").loadings(), table)


def test_ordered_categories_are_evenly_spaced_numbers(stable, tmp_path):
    words = dict(zip(np.unique(CASE.X), "fedcba", strict=True))
    text = TABLE.map(words.get)
    table = text.astype(pd.CategoricalDtype(list(words.values()), ordered=True))
    result = quiet(table, "factor_analysis", num_warmup=100, num_samples=100, num_chains=2)
    np.testing.assert_allclose(result.stable().communalities, stable.communalities, atol=0.01)
    result.save(tmp_path / "fit")
    new = Fit.load(tmp_path / "fit").transform(text.iloc[:3, ::-1])
    pd.testing.assert_frame_equal(new, result.transform(table[:3]))
    with pytest.raises(ValueError, match="labels other than the fit's"):
        result.transform(text[:3] + "?")
    with pytest.raises(TypeError, match="labels with no order"):
        quiet(text, "factor_analysis")


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="loadings is for the template"):
        fitted("gaussian")[1].loadings()
    with pytest.raises(TypeError, match="correlated must be True or False"):
        models.factor_analysis(CASE.X, correlated="no")
    with pytest.raises(ValueError, match='loadings must be "positive" or "signed"'):
        quiet(CASE.X, "parts", loadings="negative")
