"""The example package uses only what any other package may. `scripts/test` installs it."""

import ast
from importlib.metadata import entry_points

import pytest

import headrace as hr
from headrace import extend
from tests.support import ROOT

FILES = sorted((ROOT / "examples" / "plugin" / "headrace_example").glob("*.py"))
PUBLIC = {"headrace": {*hr.__all__, "extend"}, "headrace.extend": set(extend.__all__)}


def test_the_example_is_installed_with_its_entry_point():
    assert entry_points(group="headrace.plugins")["example"].load().__name__ == "headrace_example"


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_the_example_uses_nothing_private(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            assert all(each.name in PUBLIC for each in node.names if each.name.startswith("headrace."))
        elif isinstance(node, ast.ImportFrom) and str(node.module).partition(".")[0] == "headrace":
            assert {each.name for each in node.names} <= PUBLIC.get(node.module, set())
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            assert owner not in ("hr", "headrace") or node.attr in PUBLIC["headrace"]
            assert owner == "self" or not node.attr.startswith("_") or node.attr.endswith("__"), ast.unparse(node)
