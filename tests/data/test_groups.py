import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from numpyro_ibp import fit
from numpyro_ibp.data.groups import halves, read_groups, together
from numpyro_ibp.data.tables import Labels

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    "rows",
    [
        np.where(RNG.random((50, 10)) < 0.1, np.nan, RNG.normal(size=(50, 10))),
        1.0 * (RNG.random((50, 20)) < 0.5),
        RNG.poisson(0.3, (50, 60)),
    ],
    ids=["real", "binary", "counts"],
)
def test_copies_of_a_row_are_one_group(rows):
    original = RNG.permutation(200) % 50
    for X in (rows[original], sparse.csr_array(rows[original])):
        found = together(X, None)
        assert ((found[:, None] == found) == (original[:, None] == original)).all()


def test_rows_that_recur_in_their_own_right_stay_apart():
    Z = RNG.random((300, 3)) < 0.3
    answers = np.repeat(Z, 3, axis=1) ^ (RNG.random((300, 9)) < 0.1)
    assert together(Z @ RNG.normal(size=(3, 20)), None).max() == 299
    assert len(np.unique(answers, axis=0)) < 150 and together(1.0 * answers, None).max() > 280


def test_halves_share_no_group_and_are_of_one_size():
    groups = np.repeat(np.arange(7), [40, 5, 9, 30, 1, 12, 20])
    found = halves(RNG, groups, 6)
    assert len({len(x) for x in found}) == 1 and len(found[0]) >= 40
    for first, second in zip(found[::2], found[1::2], strict=True):
        assert not set(groups[first]) & set(groups[second])


def test_groups_are_matched_by_label_and_bad_ones_refused():
    donors = pd.Series(list("aabbc"), list("vwxyz"))
    expected = read_groups(list(donors), Labels(), 5)
    assert (read_groups(donors[::-1], Labels(donors.index), 5) == expected).all()
    assert len(set(expected)) == 3
    for groups, message in (
        ([1] * 5, "one label for all"),
        ([1, 2], "5 rows"),
        ([1, 2, None, 1, 2], "missing"),
    ):
        with pytest.raises(ValueError, match=message):
            fit(RNG.normal(size=(5, 3)), groups=groups)
