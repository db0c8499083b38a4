"""The package keeps to the architecture that the manual describes."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = sorted((ROOT / "numpyro_ibp").glob("*/*.py"))
LAYERS = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text("utf-8"), re.M)
PRIORS = {"IBP", "FiniteIBP", "StickBreakingIBP", "BernoulliProcess"}


def nodes(path):
    return ast.walk(ast.parse(path.read_text("utf-8")))


def imported(path):
    """The folders of the package that a file imports from, at any depth of the file."""
    for node in nodes(path):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            for alias in node.names:
                words = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if words[0] == "numpyro_ibp":
                    yield words[1]


def test_the_manual_lists_every_folder():
    assert sorted(LAYERS) == sorted({path.parent.name for path in SOURCES})


@pytest.mark.parametrize("layer", LAYERS)
def test_a_folder_imports_only_from_those_above_it(layer):
    allowed = set(LAYERS[: LAYERS.index(layer) + 1])
    files = [path for path in SOURCES if path.parent.name == layer]
    assert {path.name: set(imported(path)) - allowed for path in files} == {
        path.name: set() for path in files
    }


def modules_imported(path):
    """The package's files that a file imports from, in functions and for types too."""
    for node in nodes(path):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            name = ROOT.joinpath(*f"{getattr(node, 'module', '')}.{alias.name}".split("."))
            files = (
                y for x in (name, name.parent) for y in (x.with_suffix(".py"), x / "__init__.py")
            )
            yield from list(filter(Path.is_file, files))[:1]


def test_no_files_import_each_other_in_a_circle():
    graph = {path: set(modules_imported(path)) - {path} for path in SOURCES}
    assert ROOT / "numpyro_ibp/data/labels.py" in graph[ROOT / "numpyro_ibp/data/tables.py"]
    graphlib.TopologicalSorter(graph).prepare()


def test_nothing_switches_on_the_class_of_a_prior():
    for path in SOURCES:
        for node in nodes(path):
            check = isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance"
            if check or isinstance(node, ast.Compare):
                names = {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}
                assert not names & PRIORS, f"{path.name}: {ast.unparse(node)}"


def test_any_is_only_for_a_users_arguments():
    for path in (ROOT / "numpyro_ibp").rglob("*.py"):
        lines = path.read_text("utf-8").splitlines()
        for node in nodes(path):
            if isinstance(node, ast.Name) and node.id == "Any":
                assert re.search(r"args|Args|\*\*options", lines[node.lineno - 1]), (
                    path,
                    node.lineno,
                )
