import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from numpyro_ibp.estimator import IBPTransformer
from tests import cases


def test_in_a_pipeline():
    train, test = cases.blocks(0), cases.blocks(1)
    step = IBPTransformer(num_warmup=100, num_samples=100, num_chains=2).set_output(
        transform="pandas"
    )
    pipeline = make_pipeline(step, LogisticRegression()).fit(pd.DataFrame(train.X), train.Z[:, 1])
    assert pipeline.score(pd.DataFrame(test.X), test.Z[:, 1]) > 0.95
    assert train.found(step.components_).all()
    assert (step.inverse_transform(step.transform(test.X)) - test.Z @ test.A).std() < 0.2
    assert step.score(test.X) > step.score(test.X[:, ::-1])
    with pytest.raises(ValueError, match="the 4 columns that transform gives"):
        step.inverse_transform(np.ones((1, 5)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_scikit_learns_own_checks():
    check_estimator(IBPTransformer(truncation=4, num_warmup=10, num_samples=10, num_chains=1))
