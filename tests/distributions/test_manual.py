"""The examples in the manual and in the docstrings run as written."""

import doctest
import re
from pathlib import Path

import pytest

from numpyro_ibp.distributions import priors
from numpyro_ibp.process import buffet, left_ordered, moments, truncation


@pytest.mark.slow
def test_the_manual():
    text = (Path(__file__).parents[2] / "docs" / "distributions.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", text, flags=re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.parametrize("module", [priors, buffet, left_ordered, moments, truncation])
def test_docstrings(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed
