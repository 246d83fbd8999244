"""The shape of the source that `lint-imports` does not check."""

import ast
import collections
import graphlib

import pytest

import headrace as hr
from tests.support import ROOT

SOURCE = ROOT / "src"
# Stored pickles name a function in the first, which can only hand them on to the second.
ALLOWED_BACKWARDS = ("headrace.recordings.bridge.exported", "headrace.api.pickling")


@pytest.fixture(scope="module")
def modules():
    """The syntax of each module, by its name."""
    return {
        ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
        for path in SOURCE.rglob("*.py")
    }


def imported_by(name, modules):
    """Also within functions, and for types alone."""
    for node in ast.walk(modules[name]):
        if isinstance(node, ast.ImportFrom) and node.module in modules:
            inner = (f"{node.module}.{each.name}" for each in node.names)
            yield from (each if each in modules else node.module for each in inner)


def test_no_modules_import_each_other_in_a_cycle(modules):
    graph = {name: {it for it in imported_by(name, modules) if (name, it) != ALLOWED_BACKWARDS} for name in modules}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(modules)  # Its error names a cycle.


def test_no_two_classes_share_a_name(modules):
    places = collections.defaultdict(list)
    for name, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(name)
    assert {name: found for name, found in places.items() if len(found) > 1} == {}


def test_no_package_would_replace_an_exported_name_when_it_is_imported(modules):
    assert [name for name in hr.__all__ if f"headrace.{name}" in modules] == []
