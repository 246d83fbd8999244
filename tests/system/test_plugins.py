import abc
import os
import sys

import pytest

import headrace as hr
from headrace.extend import register
from headrace.system import plugins
from tests.support import python

KIND = """
from headrace.system.plugins import plugin_kind, registered

@plugin_kind
class Greeter: ...

def names(_=None):
    return [each.__name__ for each in registered(Greeter)]
"""
PLUGIN = """
from headrace.extend import register
from greeters import Greeter

@register
class Hello(Greeter): ...
"""


@pytest.fixture
def kind(monkeypatch):
    plugins.registered(object)  # Or else the installed ones would be registered in the copy.
    monkeypatch.setattr(plugins, "_kinds", [])
    monkeypatch.setattr(plugins, "_classes", {})

    @plugins.plugin_kind
    class Greeter(abc.ABC):
        @abc.abstractmethod
        def greet(self): ...

    return Greeter


def installed(folder, source, entry="hello"):
    """Lays out a package as pip does, and returns the environment that has it."""
    (folder / "greeters.py").write_text(KIND)
    (folder / "hello.py").write_text(source)
    (info := folder / "hello_there-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: hello-there\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[headrace.plugins]\nhello = {entry}\n")
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}


def test_an_installed_plugin_is_imported_when_it_is_first_looked_for_in_any_process(tmp_path):
    code = """import sys, greeters, headrace as hr
print(list(hr.items([0]).map(greeters.names, executor="process")), "hello" in sys.modules)
print(greeters.names())"""
    assert python(code, env=installed(tmp_path, PLUGIN)) == "[['Hello']] False\n['Hello']\n"


@pytest.mark.parametrize(
    ("source", "entry", "cause"),
    [("import absent", "hello", "No module named 'absent'"), (PLUGIN, "hello:Hello", "must name a module")],
)
def test_a_broken_plugin_is_named_each_time_with_its_fault_and_the_way_out(tmp_path, source, entry, cause):
    code = """import greeters, headrace as hr
for _ in range(2):
    try: greeters.names()
    except hr.UsageError as error: print(error)"""
    first, second = python(code, env=installed(tmp_path, source, entry)).splitlines()
    assert (cause in first, first.endswith("pip uninstall hello-there"), second) == (True, True, first)


def test_a_class_that_is_defined_again_replaces_the_earlier_one(kind):
    first, second = (register(type("Hello", (kind,), {"greet": print})) for _ in range(2))
    assert plugins.registered(kind) == [second] != [first]


def test_what_is_no_whole_plugin_is_refused(kind):
    with pytest.raises(hr.UsageError, match="until it defines greet"):
        register(type("Mute", (kind,), {}))
    with pytest.raises(hr.UsageError, match="subclass of one of these: Greeter"):
        register(int)
    with pytest.raises(hr.UsageError, match="Pass its class, Hello"):
        register(type("Hello", (kind,), {"greet": print})())
    assert plugins.registered(kind) == []
