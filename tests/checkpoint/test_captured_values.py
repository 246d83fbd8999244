"""A captured value is identified or named, and an unchanged one is the same in every process and every Python."""

import collections
import dataclasses
import importlib
import io
import logging
import os
import queue
import re
import runpy
import socket
import sqlite3
import struct
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import headrace as hr
from headrace.checkpoint.fingerprints.digests import CodeIdentity
from headrace.checkpoint.fingerprints.read_log import ReadLog
from tests.support import python


def capturing(value):
    return CodeIdentity(lambda: value)


def with_attribute(base):
    def make(n):
        value = type("Subclass", (base,), {})()
        value.n = n
        return value

    return make


class Sealed:
    def __init__(self, n):
        self.n = n

    def __getstate__(self):
        raise TypeError("It cannot be pickled.")


def in_memory(n):
    database = sqlite3.connect(":memory:")
    database.executescript(f"create table t(x); insert into t values ({n})")
    return database


def module_with(n):
    module = types.ModuleType("lab_settings")
    module.n = n
    return [module]


MAKERS = {
    "regex": lambda n: re.compile(str(n)).sub,
    "regex flags": lambda n: re.compile("a", re.I * (n - 1)),
    "struct": lambda n: struct.Struct(f"{n}h"),
    "mapping proxy": lambda n: types.MappingProxyType({"n": n}),
    "view": lambda n: {"n": n}.items(),
    "default": lambda n: collections.defaultdict([int, list][n - 1]),
    "fields": lambda n: collections.namedtuple("Row", ["a b", "b a"][n - 1])(1, 2),
    "made class": lambda n: dataclasses.make_dataclass("Made", [("n", int, n)]),
    "memoryview": lambda n: memoryview(bytes([n])),
    "weak reference": lambda n: weakref.ref([Sealed, in_memory][n - 1]),
    "record array": lambda n: np.zeros(1, [(f"field{n}", "i4")]),
    "unpicklable object": Sealed,
    "database": in_memory,
    "whole module": module_with,
    **{f"{base.__name__} subclass": with_attribute(base) for base in (dict, list, set, tuple, str, int, bytes)},
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_value_that_pickle_does_not_show_whole_counts_whole(make):
    first, same, other = (capturing(make(n)) for n in (1, 1, 2))
    assert first.digest == same.digest != other.digest
    assert not first.unidentified


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tensors_and_scripted_models_count_by_their_values():
    torch = pytest.importorskip("torch")

    def scripted(n):
        torch.nn.init.constant_((model := torch.nn.Linear(1, 1, bias=False)).weight, n)
        return torch.jit.script(model)

    for make in (
        scripted,
        lambda n: torch.jit.trace(lambda x: x * n, torch.ones(1)),
        lambda n: (torch.eye(2) * n).to_sparse(),
        lambda n: torch.full((2,), n).to(torch.float8_e4m3fn),
    ):
        first, same, other = (capturing(make(n)) for n in (1, 1, 2))
        assert first.digest == same.digest != other.digest
        assert not first.unidentified


def test_an_open_file_counts_by_its_content_and_position_and_may_be_moved(tmp_path):
    def digest(name, text, skip=0):
        (tmp_path / name).write_text(text)
        with open(tmp_path / name) as file:
            file.read(skip)
            return capturing(file).digest

    assert digest("a", "12") == digest("b", "12")
    assert len({digest("a", "12"), digest("a", "13"), digest("a", "12", skip=1)}) == 3


def test_what_cannot_be_identified_is_written_once_and_then_named(tmp_path):
    with socket.socket() as sock:
        client = types.SimpleNamespace(link=sock)

        def write(version=None, **options):
            pipeline = hr.items([1]).map(lambda x: client and x, version=version)
            return pipeline.write(tmp_path / "out.parquet", **options)

        assert write().finished
        with pytest.raises(hr.OutputError, match=r"client\.link .*overwrite=True.*version="):
            write()
        assert not write(version=1, overwrite=True).reused
        assert write(version=1).reused


def test_data_that_is_nested_too_deeply_is_named():
    chain = None
    for _ in range(5000):
        chain = [chain]
    assert "nested too deeply" in capturing(chain).unidentified[0]


def test_locks_loggers_and_progress_bars_do_not_count(tmp_path):
    tqdm = pytest.importorskip("tqdm").tqdm

    def bystanders(n, file):
        (bar := tqdm(file=io.StringIO())).update(n)
        logger = logging.LoggerAdapter(logging.getLogger(f"job{n}"), {})
        return capturing([bar, logger, threading.RLock(), threading.Event(), queue.Queue(), sys.stderr, file])

    with open(tmp_path / "1.log", "w") as one, open(tmp_path / "2.log", "a") as two:
        first, second = bystanders(1, one), bystanders(2, two)
    assert first.digest == second.digest
    assert not first.unidentified


def test_a_cache_that_the_function_filled_is_no_change_and_an_edit_of_it_is(tmp_path):
    cache = {}

    def write():
        squares = hr.items(range(3)).map(lambda x: cache.setdefault(x, x * x), executor="inline")
        return squares.write(tmp_path / "out.parquet")

    assert not write().reused
    assert write().reused
    cache[2] = 5
    with pytest.raises(hr.OutputError):
        write()


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Returns a function that writes a module below a folder, and imports it."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(text, folder="."):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "lab_steps.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path / folder)
        sys.modules.pop("lab_steps", None)
        return importlib.import_module("lab_steps")

    yield load
    sys.modules.pop("lab_steps", None)


def test_code_counts_as_it_was_loaded(tmp_path, imported):
    text = "def scale(x):\n    return x * {}\n"
    old, moved = imported(text.format(20)).scale, imported(text.format(300)).scale
    (tmp_path / "lab_steps.py").write_text("# A remark\n" + text.format(300))
    before, after_a_remark = CodeIdentity(old), CodeIdentity(moved)
    assert before.digest != CodeIdentity(imported(text.format(300)).scale).digest == after_a_remark.digest
    reloaded = CodeIdentity(imported(text.format(4000)).scale)
    assert reloaded.digest != after_a_remark.digest
    assert not reloaded.without_source


def test_the_version_of_a_package_counts_for_its_own_stages_alone(tmp_path, imported):
    def install(version):
        (info := tmp_path / "site-packages" / "lab_steps-1.dist-info").mkdir(parents=True, exist_ok=True)
        (info / "METADATA").write_text(f"Name: lab_steps\nVersion: {version}\n")
        os.utime(info.parent, (version, version))

    install(1)
    steps = imported("class Scale:\n    def __call__(self, x):\n        return x\n", "site-packages")
    logs = []
    for stage in (steps.Scale, steps.Scale(), lambda x: steps.Scale()(x)):
        logs.append(log := ReadLog())
        log.add(CodeIdentity(stage).reads)
    assert not any(log.changed() for log in logs)
    install(2)
    assert [bool(log.changed()) for log in logs] == [True, True, False]


def test_declared_defaults_and_decorated_special_methods_count(tmp_path):
    pytest.importorskip("pydantic")
    text = """
import functools, pydantic
class Settings(pydantic.BaseModel):
    scale: int = {}
class Data:
    @functools.cache
    def __getitem__(self, index):
        return Settings().scale * {}
"""
    digests = set()
    for numbers in ((1, 1), (1, 1), (20, 1), (1, 300)):
        (tmp_path / "data.py").write_text(text.format(*numbers))
        digests.add(CodeIdentity(runpy.run_path(str(tmp_path / "data.py"))["Data"]()).digest)
    assert len(digests) == 3


PORTABLE = """
import collections, dataclasses, enum, functools, json, logging, threading
from pathlib import Path
from headrace.checkpoint.fingerprints.digests import CodeIdentity

@dataclasses.dataclass(frozen=True)
class Settings:
    names: list = dataclasses.field(default_factory=list)

class Mode(enum.Enum):
    FAST, SLOW, EXACT = 1, 2, 3

Row = collections.namedtuple("Row", "a b")
held = [Settings(), set(Mode), Row(1, 2), json.loads, Path.read_text, logging.getLogger("a"), threading.Event()]

def job(row):
    return f"{row['a']:>{row['width']}} {held}"

print(CodeIdentity(job).digest[:8])
"""


def test_a_digest_is_the_same_under_every_hash_seed_and_version_of_python(tmp_path):
    """Pythons 3.11, 3.13 and 3.14 all gave this digest."""
    (tmp_path / "job.py").write_text(PORTABLE)
    code = "import runpy; runpy.run_path('job.py', run_name='__main__')"
    found = {python(code, cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "123"}
    assert found == {"0b1e033d\n"}
