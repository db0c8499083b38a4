"""The examples in the manual and in the docstrings run as written."""

import doctest
import inspect
import re
from pathlib import Path

import matplotlib
import pytest

import numpyro_ibp
from numpyro_ibp.estimator import IBPTransformer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.docs
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.stem)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples(page)), {"__name__": "example"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("name", [*numpyro_ibp.__all__, "IBPTransformer"])
def test_every_public_name_has_an_example_that_runs(name):
    thing = IBPTransformer if name == "IBPTransformer" else getattr(numpyro_ibp, name)
    namespace = dict(vars(inspect.getmodule(thing)))
    example = doctest.DocTestParser().get_doctest(thing.__doc__, namespace, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
