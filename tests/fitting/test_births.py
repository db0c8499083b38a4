"""Chains grow the features that their search missed, and shed the rest of what is proposed."""

import pytest

from numpyro_ibp.search import dictionary
from numpyro_ibp.search.births import whitened, with_births
from tests import planted
from tests.fits import quiet


@pytest.mark.parametrize("kept", [1, 100])
def test_the_count_does_not_depend_on_the_start(monkeypatch, kept):
    case, find = planted.TEMPLATES["sparse_coding"](0), dictionary.find

    def poor(rng, X, outline):
        """It keeps so many features of the real search, and proposes too few births."""
        start = find(rng, X, outline)
        start = start._replace(Z=start.Z[:, :kept], V=start.V[:, :kept], A=start.A[:kept])
        return with_births(rng, whitened(X, start), start, 2 if kept == 1 else 12)

    monkeypatch.setattr(dictionary, "find", poor)
    result = quiet(case.X, "sparse_coding", noise="plain", num_samples=100, num_chains=2)
    assert case.found(result.features).all() and result.num_features <= len(case.A) + 1
